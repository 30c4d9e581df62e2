"""The Python API on marked text."""

import base64
import codecs
import quopri
import random
import subprocess
import sys
import unicodedata
import urllib.parse
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_engine.detect import DetectionError, Detector, Hints, Sampling, Watermark
from dandyroll_engine.detect.calibration import measure, read_calibrations, store_calibration
from dandyroll_engine.detect.detector import MOST_TOKENS_ON_CALL
from dandyroll_engine.detect.rescoring import sampled
from dandyroll_engine.detect.scorer import Reading
from dandyroll_engine.detect.tokens import MAX_CHARACTERS
from dandyroll_engine.normalization.characters import tidied

SCHEMES = ("gumbel", "dual_key_gumbel", "synthid", "greenlist")
GUMBEL = Watermark(key="k", scheme="gumbel")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_right_key_is_found_among_all_schemes(scheme, model, candidates):
    detector = Detector(candidate for each in SCHEMES for candidate in candidates(range(25), each))
    result = detector.detect(model.text(200, Watermark(key="k", scheme=scheme), 17))
    assert (result.verdict, result.key, result.scheme, result.candidates) == ("watermarked", "k-17", scheme, 100)


def test_each_candidate_is_read_with_its_own_tokenizer(model, other_model, candidates):
    detector = Detector(candidates(1) + candidates(2, tokenizer=other_model.tokenizer))
    assert detector.detect(model.text(200, GUMBEL, 1)).key == "k-1"
    assert detector.detect(other_model.text(200, GUMBEL, 2)).key == "k-2"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"\n  {text}\r\n\r\n",
        lambda text: text.replace(" ", "\u00a0").replace("tion", "\u00adtion"),
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_saving_and_pasting_change_nothing(change, model, candidates):
    text = model.text(150, GUMBEL, 1) + "\nViệt Nam 한국어 🙂 déjà\n" + model.text(150, GUMBEL, 1, seed=1)
    detector = Detector(candidates(1))
    assert change(text) != text
    changed, clean = detector.detect(change(text)), detector.detect(text)
    assert (changed.p_value, changed.tokens) == (clean.p_value, clean.tokens)
    assert tidied(change(text)[changed.spans[0].start : changed.spans[0].end]) == text[slice(*clean.spans[0].bounds)]


def test_an_excerpt_may_start_inside_a_word(model, candidates):
    text, detector = model.text(300, GUMBEL, 1), Detector(candidates(1))
    assert all(detector.detect(text[start:]).key == "k-1" for start in range(200, 230))


@given(st.text(max_size=200))
def test_any_text_gets_a_verdict(model, candidates, text):
    result = Detector(candidates(1), scorer=model, spans=True, alpha=1e-9).detect(text)
    assert result.verdict != "watermarked"
    assert 0 < result.p_value <= 1


@pytest.mark.parametrize("content", [[-1], [2**32], [1.5], "x" * (MAX_CHARACTERS + 1)], ids=range(4))
def test_bad_content_is_refused(content, candidates):
    with pytest.raises(DetectionError):
        Detector(candidates(1)).detect(content)


def test_not_watermarked_needs_enough_text_of_a_free_kind(candidates, model, human):
    words = random.Random(0).choices([word for word in human[:20_000].split() if word.isalpha()], k=900)
    prose, code, detector = " ".join(words), "".join(f"{word}[0] " for word in words[:200]), Detector(candidates(2))
    assert detector.detect(prose).verdict == "not_watermarked"
    assert detector.detect(prose[:400]).verdict == "uncertain"
    assert detector.detect(prose[:900].translate({ord("a") + n: 0x915 + n for n in range(26)})).verdict == "uncertain"
    assert detector.detect(code).verdict == "uncertain"
    assert "greedy" in detector.detect(prose, Hints(sampling=Sampling(0))).reason
    assert detector.detect(prose, Hints(sampling=Sampling(0.1))).verdict == "uncertain"
    assert Detector(candidates(1), min_entropy=0.05).detect(prose).verdict == "uncertain"
    assert Detector(candidates(2), scorer=model).detect(model.write(700)).verdict == "not_watermarked"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scorer_finds_faint_marks_and_never_denies_them(scheme, model, candidates):
    """At this temperature the bigram model soon repeats itself, which leaves few tokens to score."""
    mark, hints, found = Watermark(key="k", scheme=scheme), Hints("Go on.", Sampling(0.35)), np.zeros(2)
    for key in range(60):
        ids = model.write(30, mark, key, seed=key, temperature=0.35)
        for column, scorer in enumerate((None, model)):
            verdict = Detector(candidates(key, scheme), scorer=scorer).detect(ids, hints).verdict
            assert verdict != "not_watermarked"
            found[column] += verdict == "watermarked"
    assert found[1] >= found[0] + (10 if "gumbel" in scheme else 0), found


def test_a_scorer_with_another_vocabulary_still_weighs(model, other_model, candidates):
    texts = [model.text(200, GUMBEL, 1, seed=seed) for seed in range(5)]
    results = list(map(Detector(candidates(1), scorer=other_model).detect, texts))
    assert {result.key for result in results} == {"k-1"} and "rescored" in {result.test for result in results}


def test_a_long_text_is_read_in_windows_that_lose_no_token(model, human_ids, monkeypatch):
    whole = model.read([5], human_ids[:1000])
    monkeypatch.setattr(model, "window", 64)
    for part, expected in zip(model.read([1] * 100 + [5], human_ids[:1000]), whole, strict=True):
        assert np.array_equal(part, expected)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1), [0.3, 0.5, 0.15, 0.05]),
        (Sampling(1, top_p=0.9), np.array([0.3, 0.5, 0.15, 0]) / 0.95),
        (Sampling(1, top_k=2), [0.375, 0.625, 0, 0]),
        (Sampling(1, min_p=0.5), [0.375, 0.625, 0, 0]),
        (Sampling(0.5), np.array([0.09, 0.25, 0.0225, 0.0025]) / 0.365),
    ],
)
def test_sampling_settings_reshape_a_reading(sampling, expected):
    logprobs, _, chances = sampled(Reading(np.log([0.3]), np.array([[1, 2, 3]]), np.log([[0.5, 0.15, 0.05]])), sampling)
    assert [np.exp(logprobs[0]), *chances[0]] == pytest.approx(expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_marked_passage_is_outlined_in_a_long_document(scheme, model, human, candidates):
    """Little of the sure part is human, and the edges take in most of the passage."""
    sure, human_in_sure, outlined, whole = 0, 0, 0, 0
    for key in range(30):
        story, start = model.text(250, Watermark(key="k", scheme=scheme), key, seed=key), 1000 * key + 1
        document = "\ufeff" + f"{human[: start - 1]} {story} {human[start:40_000]}".replace("\n", "\r\n")
        start, story = document.index(story[:30].replace("\n", "\r\n")), story.replace("\n", "\r\n")
        truth, spans = (
            set(range(start, start + len(story))),
            Detector(candidates(key, scheme), alpha=0.01).detect(document).spans,
        )
        inner = {place for span in spans for place in range(span.start, span.end)}
        outer = {place for span in spans for place in range(span.outer_start, span.outer_end)}
        sure, human_in_sure = sure + len(inner), human_in_sure + len(inner - truth)
        outlined, whole = outlined + len(outer & truth), whole + len(truth)
    assert human_in_sure < 0.05 * sure
    assert outlined > (0.5 if scheme == "greenlist" else 0.85) * whole  # its one bit a token is a faint mark


def test_a_mark_too_thin_to_locate_has_no_span(model, human_ids, candidates):
    """One token in eight is marked, in snippets from end to end."""
    marked, thinned = model.write(1500, GUMBEL, 1), []
    for at in range(150):
        thinned += [*human_ids[70 * at : 70 * at + 70], *marked[10 * at : 10 * at + 10]]
    result = Detector(candidates(1)).detect(thinned)
    assert result.verdict == "watermarked"
    assert sum(span.token_end - span.token_start for span in result.spans) < 0.1 * len(thinned)


def test_passages_under_two_keys_are_told_apart(model, human_ids, candidates):
    first, second, third = (model.write(200, GUMBEL, key, seed=seed) for seed, key in enumerate((1, 2, 1)))
    result = Detector(candidates(range(5))).detect([*first, *human_ids[:900], *second, *human_ids[900:1600], *third])
    assert [span.key for span in result.spans] == ["k-1", "k-2", "k-1"]
    ends = [end for span in result.spans for end in (span.token_start, span.token_end)]
    assert ends == pytest.approx([0, 200, 1100, 1300, 2000, 2200], abs=50)
    assert result.windows > 1000


def test_calibration_brings_an_unlucky_key_back_to_the_nominal_rate(candidates, human_ids, tmp_path):
    """Every passage opens with one phrase, and the key is the one of 300 under which that scores best."""
    phrase, rng = human_ids[2000:2030], np.random.default_rng(0)
    (unlucky,) = candidates(Detector(candidates(range(300))).p_values(phrase).argmin())
    passages = [np.append(phrase, rng.integers(4000, size=70)) for _ in range(8000)]
    plain = Detector([unlucky])
    measured = measure(np.ravel([plain.p_values(ids) for ids in passages[:4000]]), GUMBEL, None, rescored=False)
    assert measured.levels[1].interval[0] > 0.03

    store_calibration(tmp_path, "k", measured)
    calibrated = Detector([replace(unlucky, calibrations=read_calibrations(tmp_path, "k"))], alpha=0.01)
    results = [calibrated.detect(ids) for ids in passages[4000:]]
    assert results[0].calibrated
    assert 0.005 < np.mean([result.verdict == "watermarked" for result in results]) < 0.016


def test_a_text_that_is_too_long_to_rescore_gets_the_text_only_calibration(model, candidates):
    strict, lenient = (measure(np.linspace(1e-7, top, 2000), GUMBEL, None, rescored=top == 1) for top in (0.1, 1))
    both = [replace(candidate, calibrations=(strict, lenient)) for candidate in candidates(1)]
    ids = np.arange(MOST_TOKENS_ON_CALL + 1) % 3999
    assert Detector(both, on_call={model.tokenizer: model}).detect(ids).p_value == Detector(both).detect(ids).p_value


def test_calibration_never_loosens_a_threshold():
    calibration = measure(np.linspace(0.2, 1, 2000), GUMBEL, None, rescored=False)
    assert [calibration.adjusted(p) for p in (1e-9, 0.01, 0.5)] == pytest.approx([1e-9, 0.01, 0.5])


def test_text_only_detection_imports_no_torch(model):
    code = (
        "import sys; from dandyroll_engine.detect import *; import dandyroll_gateway.attribution.service;"
        "Detector([Candidate(Watermark(key='k'), 1, sys.argv[1])]).detect('some words ' * 600);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, model.tokenizer], check=True)


@pytest.fixture(scope="module")
def prose(human):
    return " ".join(random.Random(0).choices([word for word in human[:20_000].split() if word.isalpha()], k=3000))


def test_a_near_miss_is_uncertain_and_a_clear_one_says_what_it_could_have_missed(prose, candidates):
    p_values = Detector(candidates(range(500))).p_values(prose)
    near, far = (Detector(candidates(np.abs(p_values - p).argmin())).detect(prose) for p in (0.014, 0.5))
    assert (near.verdict, near.missable_tokens) == ("uncertain", None) and "near miss" in near.reason
    assert far.verdict == "not_watermarked" and 100 < far.missable_tokens < far.tokens / 2
    assert "A marked passage of under about" in far.reason


@pytest.mark.parametrize(
    "garble",
    [
        lambda text: base64.encodebytes(text.encode()).decode(),
        lambda text: text.encode().hex(),
        lambda text: quopri.encodestring(text.encode()).decode(),
        urllib.parse.quote,
        lambda text: codecs.encode(text, "rot13"),
        lambda text: " ".join(text),
        lambda text: text.replace(" the ", " th\u00e9 ").encode().decode("latin-1"),
    ],
)
def test_garbled_text_is_never_cleared(garble, prose, candidates):
    results = [Detector(candidates(key)).detect(garble(prose[:8000])) for key in range(3)]
    assert {result.verdict for result in results} == {"uncertain"}
    assert any("garbled" in result.reason for result in results)


def test_a_scorer_on_call_reads_only_what_the_text_leaves_open(model, candidates, monkeypatch):
    detector = Detector(candidates(1), on_call={model.tokenizer: model})
    assert detector.detect(model.write(200, GUMBEL, 1)).scorer is None
    faint = (model.write(30, GUMBEL, 1, seed=seed, temperature=0.35) for seed in range(40))
    assert ("watermarked", "rescored", "bigram") in {(r.verdict, r.test, r.scorer) for r in map(detector.detect, faint)}
    assert detector.detect(np.arange(MOST_TOKENS_ON_CALL + 1) % 3999).scorer is None

    def fail(*_):
        raise DetectionError("it is down")

    monkeypatch.setattr(model, "read_window", fail)
    result = detector.detect(ids := model.write(100))
    assert (
        result.p_value == Detector(candidates(1)).detect(ids).p_value and "not re-scored: it is down" in result.reason
    )


def test_a_scorer_on_call_keeps_the_false_positive_rate(model, candidates, human_ids):
    def found(key):
        detector = Detector(candidates(key), on_call={model.tokenizer: model}, alpha=0.05)
        return detector.detect(human_ids[40 * key : 40 * key + 300]).verdict == "watermarked"

    assert 20 < sum(map(found, range(1000))) < 68


def test_a_scorer_finds_and_outlines_passages_that_the_text_alone_misses(model, human_ids, candidates):
    located = np.zeros(2)
    for key in range(20):
        ids = [*human_ids[:600], *model.write(40, GUMBEL, key, seed=key, temperature=0.6), *human_ids[600:1200]]
        for column, scorer in enumerate((None, model)):
            spans = Detector(candidates(key), scorer=scorer).detect(ids).spans
            located[column] += any(span.token_start < 630 and span.token_end > 610 for span in spans)
    assert located[1] >= located[0] + 3, located


def test_a_scorer_reads_a_text_once_for_all_schemes(model, candidates, monkeypatch):
    windows, read_window = [], model.read_window
    monkeypatch.setattr(model, "read_window", lambda *ids: windows.append(ids) or read_window(*ids))
    detector = Detector((candidate for scheme in SCHEMES for candidate in candidates(1, scheme)), scorer=model)
    assert detector.detect(model.write(200, GUMBEL, 1)).scorer == "bigram"
    assert len(windows) == 1
