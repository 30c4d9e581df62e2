"""The verdict on a group of texts, as statistics: its null, its power and its interval."""

import numpy as np
import pytest
from scipy import stats

from dandyroll_engine.detect import DetectionError, Detector, Watermark
from dandyroll_engine.detect.candidates import families_of
from dandyroll_engine.detect.groups import GroupTexts

GUMBEL = Watermark(key="k", scheme="gumbel")
SIGNATURE = "Sent from the library of the interpreter, with the best wishes of every object in it."


@pytest.fixture(scope="module")
def sentences(human):
    words = [word for word in human.split() if word.isascii() and word.strip(".,").isalpha()]
    return [" ".join(words[start : start + 20]) for start in range(0, 20_000, 20)]


@pytest.fixture(scope="module")
def ours(model):
    return [model.text(22, GUMBEL, 1, seed=seed) for seed in range(40)]


@pytest.mark.parametrize("scheme", ["gumbel", "dual_key_gumbel", "synthid", "greenlist"])
@pytest.mark.parametrize("account", ["varied", "repeats itself", "shares a template"])
def test_unmarked_groups_are_flagged_at_nearly_the_stated_rate(sentences, candidates, scheme, account):
    texts = {
        "varied": sentences[:20],
        "repeats itself": [f"{sentences[number % 3]} {number}" for number in range(20)],
        "shares a template": [f"{SIGNATURE} {sentence[:40]} {SIGNATURE}" for sentence in sentences[:20]],
    }[account]
    (run,) = GroupTexts(texts).runs(families_of(candidates(np.arange(3000), scheme)))
    assert (run.p_values <= 0.05).mean() > 0.4 * 0.05  # the two tests overlap, and green counts are discrete
    for rate in (0.05, 0.01, 0.001):
        assert (run.p_values <= rate).sum() <= stats.binom.isf(0.001, 3000, rate)


def test_texts_that_are_too_short_alone_are_found_together(model, candidates):
    detector, faint = Detector(candidates(1)), [model.text(7, GUMBEL, 1, seed=seed) for seed in range(30)]
    assert sum(detector.detect(text).verdict == "watermarked" for text in faint) < 8
    result = detector.detect_group(faint)
    assert (result.verdict, result.key, result.spans) == ("watermarked", "k-1", [])


def test_a_few_among_many_are_found_and_listed(sentences, ours, candidates):
    named = {f"human {at}": text for at, text in enumerate(sentences[:400])} | dict(zip("abcde", ours, strict=False))
    result = Detector(candidates([0, 1])).detect_group(named)
    assert (result.verdict, result.test, result.key) == ("watermarked", "mixture", "k-1")
    assert {member.source for member in result.strongest} == set("abcde")


@pytest.mark.parametrize("marked", [0, 4, 20, 40])
def test_the_interval_holds_the_marked_share_and_says_something(sentences, ours, candidates, marked):
    detector = Detector(candidates(1), min_entropy=0.8)
    for start in range(0, 400, 40):
        low, high = detector.detect_group(ours[:marked] + sentences[start : start + 40 - marked]).marked_share
        assert marked / 40 - 0.3 <= low <= marked / 40 <= high <= marked / 40 + 0.6


def test_a_repeated_text_adds_nothing(sentences, candidates):
    detector = Detector(candidates(1))
    assert detector.detect_group(sentences[:3] * 50) == detector.detect_group(sentences[:3])


def test_a_group_is_cleared_by_the_same_rule_as_a_text(sentences, ours, candidates):
    detector, many = Detector(candidates(2)), sentences[:600]
    cleared = detector.detect_group(many)
    assert (cleared.verdict, cleared.strongest) == ("not_watermarked", []) and "only some of them" in cleared.reason
    assert detector.detect_group(many[:2]).doubt == "too_little"
    assert detector.detect_group(many, unread=["row 7 is a picture"]).doubt == "unread"
    assert detector.detect_group([text.replace(" ", "%20") + "=3D" for text in many]).verdict == "uncertain"
    shouted = [text.upper() for text in many]
    assert detector.detect_group(shouted).doubt == detector.detect("\n\n".join(shouted)).doubt == "odd_form"
    hidden = Detector(candidates(2), excluded=candidates(1)).detect_group(many + ours)
    assert (hidden.doubt, hidden.marked_share) == ("untried", (0, 1))


def test_a_group_takes_token_ids_and_empty_texts_and_refuses_what_is_no_group(model, candidates):
    detector = Detector(candidates(1))
    assert detector.detect_group([model.write(20, GUMBEL, 1, seed=seed) for seed in range(5)] + [""]).key == "k-1"
    assert detector.detect_group(["", "Hi"]).marked_share == (0, 1)
    for bad in ([], "a text", ["a"] * 50_001):
        with pytest.raises(DetectionError, match="a group"):
            detector.detect_group(bad)


def test_the_screen_passes_on_what_the_full_tests_find_and_clears_nothing(model, sentences, human, candidates):
    detector, story = Detector(candidates(1)), model.text(150, GUMBEL, 1)
    copies = [story, story.replace("e", "\u0435"), "\u200b".join(story), human[:9000] + story + human[9000:18_000]]
    assert all(detector.detect(copy).verdict == "watermarked" and detector.screen(copy) is None for copy in copies)
    screened = list(filter(None, map(detector.screen, sentences)))
    assert len(screened) > 0.95 * len(sentences) and {each.verdict for each in screened} == {"uncertain"}
