"""A real model's answers are found in copies that real tools make of them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from dandyroll_engine.detect import Candidate, Detector, Watermark
from dandyroll_engine.detect.tokens import Tokens
from dandyroll_engine.normalization.characters import words_of
from dandyroll_engine.normalization.versions import versions_of, worth_reading
from dandyroll_gateway.documents.files import read_document
from dandyroll_harness import copies
from dandyroll_harness.browser import chromium
from dandyroll_harness.local_engine import MODEL
from dandyroll_harness.processes import dandyroll

pytestmark = pytest.mark.model

ANSWERS = json.loads((Path(__file__).parents[1] / "data" / "marked-answers.json").read_text(encoding="utf-8"))
CHAT = [(scheme, answer) for scheme, answers in ANSWERS["chat"].items() for answer in answers]


def detector(answer, scheme="gumbel", **options):
    return Detector([Candidate(Watermark(key="k", scheme=scheme), answer["secret"], MODEL)], **options)


@pytest.fixture(scope="module")
def files():
    """For each of CHAT, its copies by file name."""

    def made(page, text):
        html, curly = copies.rendered(text), copies.rendered(text, curly=True)
        return {
            "page.html": html.encode(),
            "pasted.txt": copies.copied(page, html).encode("utf-16"),
            "windows.txt": copies.copied(page, curly).replace("\n", "\r\n").encode("cp1252"),
            "printed.pdf": copies.pdf(page, html),
            "reply.eml": copies.mail(copies.copied(page, curly)),
            "saved.docx": copies.word(html),
        }

    with chromium() as browser:
        page = browser.new_page()
        return [made(page, answer["text"]) for _, answer in CHAT]


@pytest.fixture(scope="module")
def texts(files):
    return [[read_document(*file).text for file in each.items()] for each in files]


def test_the_command_reads_every_kind_of_file(files, tmp_path):
    (folder := tmp_path / "copies").mkdir()
    for name, data in files[0].items():
        (folder / name).write_bytes(data)
    (tmp_path / "k.key").write_text(str(CHAT[0][1]["secret"]))
    keys = "--keys", tmp_path, "--scheme", "gumbel", "--tokenizer", MODEL
    rows = list(map(json.loads, dandyroll("detect", folder, *keys, "--format", "json").stdout.splitlines()))
    assert [row["verdict"] for row in rows] == ["watermarked"] * 6
    assert [row["format"] for row in rows] == ["html", "text", "pdf", "eml", "docx", "text"]


def test_restoring_wins_back_evidence_under_every_scheme(texts):
    evidence = []
    for (scheme, answer), copied in zip(CHAT, texts, strict=True):
        restored = [detector(answer, scheme).detect(text) for text in copied]
        assert max(result.p_value for result in restored) < 0.01
        plain = [detector(answer, scheme).detect(Tokens(text, MODEL).ids) for text in copied]
        evidence.append([-np.log([result.p_value for result in results]) for results in (restored, plain)])
    restored, plain = np.mean(evidence, axis=0)
    assert (restored > 1.25 * plain).all()


@pytest.mark.parametrize("scheme", ANSWERS["chat"])
def test_guesses_add_no_false_positives(texts, scheme):
    mark = Watermark(key="k", scheme=scheme)
    wrong = (Detector(Candidate(mark, 400 * row + key, MODEL) for key in range(400)) for row in range(100))
    p_values = np.array([next(wrong).p_values(text) for copied in texts for text in copied])
    for level in (0.01, 0.001):
        assert (p_values <= level).sum() <= stats.binom.isf(0.001, p_values.size, level)
    assert (p_values <= 0.01).mean() > 0.005


@pytest.mark.parametrize("disguise", [*copies.DISGUISES.values(), copies.disguised])
def test_a_disguise_hides_nothing_and_spans_point_into_it(disguise):
    for answer in ANSWERS["chat"]["gumbel"][:3]:
        clean, found = (detector(answer).detect(text) for text in (answer["text"], disguise(answer["text"])))
        assert found.p_value == pytest.approx(clean.p_value, abs=0)
        marked = disguise(answer["text"])[found.spans[0].start : found.spans[0].end]
        assert words_of(marked) == words_of(answer["text"][clean.spans[0].start : clean.spans[0].end])


@pytest.mark.parametrize("change", [copies.in_a_class, copies.with_tabs, copies.formatted])
def test_code_is_found_after_it_was_laid_out_again(change):
    for answer in ANSWERS["python"]:
        assert detector(answer, alpha=0.01).detect(change(copies.code_blocks(answer["text"]))).key == "k"


def test_text_as_served_is_tested_as_it_is():
    """In Russian, Greek and Chinese too. That keeps a detection in step with the reply's record."""
    for answer in [*ANSWERS["abroad"], *ANSWERS["python"], *(answer for _, answer in CHAT)]:
        assert versions_of(answer["text"]) == [(answer["text"].strip(), 1)]


def test_passages_of_fifty_words_keep_their_blocks_in_every_copy(texts):
    """Two whole blocks of the served reply are a match."""
    matched = []
    for (_, answer), copied in zip(CHAT, texts, strict=True):
        served = words_of(answer["text"])
        blocks = [" ".join(served[start : start + 8]) for start in range(0, len(served) - 7, 8)]
        for text in [*copied, copies.disguised(answer["text"])]:
            passage = " ".join(words_of("".join(re.split(r"(\s+)", text)[60:160])))
            matched.append(sum(block in passage for block in blocks) >= 3)
    assert np.mean(matched) >= 0.95


@pytest.fixture(scope="module")
def scorer():
    from dandyroll_engine.detect.local_scorer import LocalScorer

    return LocalScorer(MODEL)


def test_a_scorer_reads_code_without_the_class_that_it_was_pasted_into(scorer):
    for answer in ANSWERS["python"][:2]:
        code, detect = copies.code_blocks(answer["text"]), detector(answer, scorer=scorer, spans=False).detect
        alone, pasted = detect(code), detect(copies.in_a_class(code))
        assert alone.test == pasted.test == "rescored"
        assert np.log(pasted.p_value) == pytest.approx(np.log(alone.p_value), rel=0.03)


def test_a_scorers_choice_of_layout_adds_no_false_positives(scorer):
    code = copies.in_a_class(
        copies.formatted("\n".join(copies.code_blocks(each["text"]) for each in ANSWERS["python"][:2]))
    )
    assert len(worth_reading(versions_of(code))) > 1
    wrong = [Candidate(Watermark(key="k", scheme="gumbel"), key, MODEL) for key in range(5000)]
    p_values = Detector(wrong, scorer=scorer, spans=False).p_values(code)
    assert 0.005 * len(wrong) < (p_values <= 0.01).sum() <= stats.binom.isf(0.001, len(wrong), 0.01)


def test_a_scorer_puts_replaced_words_back(scorer, monkeypatch):
    def evidence():
        results = (
            detector(answer, scorer=scorer).detect(copies.edited(answer["text"])) for answer in ANSWERS["python"]
        )
        return -sum(np.log(result.p_value) for result in results)

    repaired = evidence()
    monkeypatch.setattr("dandyroll_engine.detect.scorer.looks_edited", lambda _: False)
    assert repaired > evidence()
