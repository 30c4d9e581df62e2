"""The rule that decides a verdict, and what a verdict says."""

import ast
import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest

import dandyroll
import dandyroll_engine
import dandyroll_gateway
from dandyroll_engine.detect import DetectionError, Detector, Watermark
from dandyroll_engine.detect.verdict import Grounds, Power, decide
from dandyroll_engine.keys import commitment_of
from dandyroll_gateway.attribution.wording import parse_rate

GUMBEL = Watermark(key="k", scheme="gumbel")


def test_a_text_is_cleared_only_on_every_ground():
    doubts = [((), ("page 2 is a picture",)), (None, "it is in capitals"), ((), ("k.key is gone",)), (Power("."), "no")]
    verdicts = [decide(0.5, 0.001, lambda each=each: Grounds(*each)).verdict for each in itertools.product(*doubts)]
    assert verdicts == ["not_watermarked"] + ["uncertain"] * 15
    sound = Grounds((), None, (), Power("."))
    by_p_value = [decide(p, 0.001, lambda: sound).verdict for p in (0.001, 0.0011, 0.05, float("nan"), 0.051)]
    assert by_p_value == ["watermarked", "uncertain", "uncertain", "uncertain", "not_watermarked"]


def test_one_place_in_the_source_grants_a_denial():
    """No other file passes, assigns or returns that verdict."""

    def grants(path):
        for node in ast.walk(ast.parse(path.read_text())):
            values = (
                [*getattr(node, "args", []), *(each.value for each in node.keywords)]
                if isinstance(node, ast.Call)
                else []
            )
            values += [node.value] if isinstance(node, ast.Assign | ast.Return) else []
            values += [node.body, node.orelse] if isinstance(node, ast.IfExp) else []
            yield from (path.name for value in values if getattr(value, "value", None) == "not_watermarked")

    files = [
        path for package in (dandyroll_engine, dandyroll_gateway) for path in Path(*package.__path__).rglob("*.py")
    ]
    assert [name for path in files if "not_watermarked" in path.read_text() for name in grants(path)] == ["verdict.py"]


def test_the_detector_passes_on_what_was_not_read_or_tried(candidates, model):
    ids, own = list(range(3000)) * 2 + model.write(300, GUMBEL, 7), candidates(2)
    assert Detector(own, min_entropy=1, excluded=candidates(8)).detect(ids).verdict == "not_watermarked"
    results = (
        Detector(own, min_entropy=1).detect(ids, unread=["page 2 is a picture"]),
        Detector(own, min_entropy=1, untried=["k-9.key is gone"]).detect(ids),
        Detector(own, min_entropy=1, excluded=candidates(7)).detect(ids),
    )
    assert [(each.verdict, each.doubt, len(each.untested)) for each in results] == [
        ("uncertain", doubt, 1) for doubt in ("unread", "untried", "untried")
    ]
    assert "page 2" in results[0].reason and "k-9" not in results[1].reason and "k-7" not in repr(results[2])


@pytest.mark.parametrize("scored", [False, True], ids=["text alone", "with a scorer"])
def test_a_sentence_slipped_into_marked_text_is_not_surely_ours(scored, model, human, candidates):
    """Much of the rest still is, though this model's mark is faint."""
    words, rng = [word for word in human[:20_000].split() if word.isalpha()], random.Random(0)
    accused, sure_shares = [], []
    for key in range(40):
        story = model.text(400, GUMBEL, key, seed=key)
        at = min((end.end() for end in re.finditer(r"\. ", story)), key=lambda at: abs(at - len(story) / 2), default=0)
        slipped = " ".join(rng.choices(words, k=rng.randint(3, 12))).capitalize() + ". "
        spans = (
            Detector(candidates(key), scorer=model if scored else None).detect(story[:at] + slipped + story[at:]).spans
        )
        accused.append(any(max(span.start, at) < min(span.end, at + len(slipped)) for span in spans))
        sure_shares.append(sum(span.end - span.start for span in spans) / len(story))
    assert sum(accused) <= 2 and np.mean(sure_shares) > 0.4


@pytest.mark.parametrize("text", ["0.01", " 0,01", "1%", "1 %", "1e-2", "1 in 100", "1/100"])
def test_a_rate_is_read_as_people_type_it(text):
    assert parse_rate(text) == 0.01 and parse_rate("1 in 10,000") == 1e-4


@pytest.mark.parametrize("text", ["0.7", "6%", "1 in 2", "1 in 0", "0", "-1", "nan", "often", ""])
def test_a_meaningless_rate_is_refused(text, candidates):
    with pytest.raises(DetectionError, match="false-positive rate") as refused:
        parse_rate(text)
    assert refused.value.param == "alpha"
    with pytest.raises(DetectionError, match="1 in 20"):
        Detector(candidates(1), alpha=0.051)


@pytest.mark.parametrize(
    ("sure", "passage", "subject"),
    [
        (0.95, 1, "This text"),
        (0.1, 0.12, "About 10% of this text"),
        (0.2, 0.5, "Between 20% and 50% of this text"),
        (0.38, 0.998, "At least 38% of this text, and perhaps all of it,"),
        (0, 0.5, "This text, or part of it,"),
    ],
)
def test_a_find_says_how_much_of_the_text_is_marked(sure, passage, subject):
    spans = [dandyroll.Span("k", 1e-9, 0, 10)]
    found = dandyroll.Result("watermarked", "", 0.001, key="k", spans=spans, sure_share=sure, passage_share=passage)
    assert dandyroll.explain(found).headline == f"{subject} carries our watermark."


def test_a_commitment_is_the_documented_slow_hash():
    """Bundles hold these values, so the function can never change."""
    assert commitment_of("acme-1", 1234) == "cdcb9e5ee58bdb267ca2e84888065fe66623062e80d4115521027f85a31cc4a0"
    assert len({commitment_of(*each) for each in (("acme-1", 1234), ("acme-1", 1235), ("acme-2", 1234))}) == 3


def test_the_python_package_has_the_documented_names():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    assert dandyroll.__all__ == [
        "BundleError", "Candidate", "Check", "ConfigDetector", "ConfigError", "Detection", "DetectionError", "Detector",
        "Explanation", "GroupDetection", "Hints", "LedgerError", "PublicResult", "Reading", "Record", "Records",
        "Result", "Sampling", "Scorer", "SignedResult", "SigningError", "Span", "VerifiedBundle", "Watermark",
        "explain", "open_detector", "open_records", "reproduce", "verify_bundle", "verify_results",
    ]  # fmt: skip
    assert [
        name for name in dandyroll.__all__ if not (hasattr(dandyroll, name) and re.search(rf"\b{name}\b", page))
    ] == []
    assert Path(dandyroll.__file__).with_name("py.typed").exists()
