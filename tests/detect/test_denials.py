"""A long marked text is never cleared, whatever is done to it and wherever it stands. Unmarked text still is."""

import random
import re

import pytest

from dandyroll_engine.detect import Detector
from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.documents.files import read_document
from dandyroll_harness.bigram import Bigram, trained
from dandyroll_harness.containers import CASES, PLACES, UNREAD_PLACES, changed

KEY = 7


@pytest.fixture(scope="module")
def sentences(human):
    """The plain sentences of the human text."""
    found = re.findall(r"(?<=\. )[A-Z][a-z ,]{40,}\.(?= )", " ".join(human.split()))
    return list(dict.fromkeys(found))


@pytest.fixture(scope="module")
def unmarked(sentences):
    return " ".join(sentences)[:5000]


@pytest.fixture(scope="module")
def marked(model, sentences, candidates):
    writer = Bigram(model.tokenizer, Tokens(" ".join(sentences), model.tokenizer).ids)
    return writer.text(1000, candidates(KEY)[0].mark, KEY, temperature=0.7)


@pytest.fixture(scope="module")
def examine(candidates):
    detector = Detector(candidates(KEY))

    def examine(name, data):
        document = read_document(name, data)
        return detector.detect(document.text, unread=document.unread)

    return examine


@pytest.mark.parametrize("name", PLACES)
def test_marked_text_is_found_in_each_place_and_unmarked_text_is_cleared(name, marked, unmarked, sentences, examine):
    assert examine(name, PLACES[name](marked, unmarked)).verdict == "watermarked"
    cleared = examine(name, PLACES[name](unmarked, " ".join(sentences)[5000:8000]))
    assert cleared.verdict == "not_watermarked" or "near miss" in cleared.reason


@pytest.mark.parametrize("name", UNREAD_PLACES)
def test_a_place_that_is_not_read_is_named(name, marked, unmarked, examine):
    data = UNREAD_PLACES[name](marked, unmarked)
    assert len(read_document(name, data).unread) == 1
    assert examine(name, data).verdict == "uncertain"


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 400), marks=pytest.mark.slow)], ids=str)
def test_no_mix_of_changes_and_places_gets_marked_text_cleared(seeds, marked, unmarked, examine):
    for seed in seeds:
        text, changes = changed(marked, random.Random(seed))
        name = list(PLACES)[seed % len(PLACES)]
        assert examine(name, PLACES[name](text, unmarked)).verdict != "not_watermarked", (seed, name, changes)


@pytest.mark.parametrize("case", ["capitals", "lower case", "title case", "random case"])
@pytest.mark.parametrize("separator", [" ", "\t", "\n", ".", " | "])
def test_case_and_separators_are_restored(case, separator, marked, unmarked, examine):
    copy = CASES[case](marked, random.Random(0)).replace(" ", separator)
    result = examine("a.txt", f"{unmarked}\n\n{copy}".encode())
    assert result.verdict == "watermarked"
    assert result.spans[0].start > 0.9 * len(unmarked)


def test_capitals_that_the_model_wrote_are_still_found(tmp_path, sentences, candidates):
    writer = trained(tmp_path, " ".join(sentences).upper(), 1000)
    own = candidates(KEY, tokenizer=writer.tokenizer)
    result = Detector(own).detect(writer.text(300, own[0].mark, KEY))
    assert result.restored and result.verdict == "watermarked"
