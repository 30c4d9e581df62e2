"""Undoing what copying did, on plain strings."""

# ruff: noqa: RUF001
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_engine.detect.weighted import distinct_pairs, one_a_context
from dandyroll_engine.normalization.characters import places_in, undisguised
from dandyroll_engine.normalization.versions import versions_of, worth_reading

_PIECES = [
    "\n",
    "\n\n",
    "> ",
    "\t",
    "    ",
    " ",
    "1. ",
    "\u2022 ",
    "**",
    "```",
    ": ",
    ".",
    "-",
    "Title",
    "(\n",
    ")",
    '"',
]
_PIECES += [
    "some more words that fill up a line",
    "def f(x):",
    "x = 1",
    "\u200d",
    "\ufb01",
    "а",
    "\uff21",
    "\u4e2d",
]
PYTHON = "import os\n\ndef size(path):\n    if not path:\n        return 'none'\n    return os.stat(path).st_size"


def guesses(text):
    return [version.text for version in versions_of(text)]


@given(st.lists(st.sampled_from(_PIECES), max_size=60).map("".join) | st.text())
def test_any_text_has_versions_with_its_letters_and_with_chances_that_add_up(text):
    versions = versions_of(text)
    assert sum(version.chance for version in versions) == pytest.approx(1)
    assert len({"".join(filter(str.isalpha, version.text.upper().lower())) for version in versions}) == 1
    assert undisguised(text).strip() in guesses(text)


@pytest.mark.parametrize(
    "copy",
    [
        "Some tips:\n\nSleep: Go to bed at the same time every night.\nEat: Don\u2019t skip meals.",
        "Some tips:\n1. Sleep: Go to bed at the same time\nevery night.\n2. Eat: Don't skip meals.",
        "Al wrote:\n> Some tips:\n>\n> Sleep: Go to bed at the same time\n> every night.\n> Eat: Don't skip meals.",
        "Some tips:\n\n1.\t**Sleep**: Go to bed at the same time every night.\n2.\t**Eat**: Don't skip meals.",
    ],
)
def test_a_list_gets_its_markdown_back(copy):
    written = "Some tips:\n\n1. **Sleep**: Go to bed at the same time every night.\n2. **Eat**: Don't skip meals."
    assert any(guess.endswith(written) for guess in guesses(copy))


@pytest.mark.parametrize(
    "copy",
    [
        PYTHON.replace("    ", "\t"),
        "        " + PYTHON.replace("\n", "\n        ").replace("        \n", "\n"),
        PYTHON.replace("'", '"').replace("\n\n", "\n\n\n").replace("stat(path)", "stat(\n        path,\n    )"),
    ],
)
def test_code_gets_its_layout_back(copy):
    assert PYTHON in guesses(copy)[:2]


@pytest.mark.parametrize("indents_line", [str.strip, bool], ids=["spaces left alone", "every line"])
@pytest.mark.parametrize("gap", ["", "    "])
def test_a_gap_within_a_block_survives_indenting(indents_line, gap):
    code = PYTHON.replace("\n    return os", f"\n{gap}\n    return os")
    assert guesses(textwrap.indent(code, "    ", indents_line))[0] == code


@pytest.mark.parametrize("copy", [PYTHON.replace("'", '"'), "class Files:\n" + textwrap.indent(PYTHON, "    ")])
def test_a_scorer_is_offered_a_layout_of_which_the_text_has_no_trace(copy):
    assert PYTHON not in guesses(copy) and PYTHON in worth_reading(versions_of(copy))


@pytest.mark.parametrize("head", ["", "diff --git a/a.py b/a.py\n--- /dev/null\n+++ b/a.py\n@@ -0,0 +1,6 @@\n"])
def test_a_diffs_plus_signs_are_removed(head):
    assert guesses(head + textwrap.indent(PYTHON, "+", bool))[0].endswith(PYTHON)


def test_a_list_with_plus_signs_is_no_diff():
    assert guesses(text := "Buy:\n\n+ milk\n+ eggs\n+ bread") == [text]


def test_a_scorer_reads_once_what_no_formatter_has_touched():
    assert worth_reading(versions_of(PYTHON)) == [PYTHON]


@pytest.mark.parametrize(
    "text",
    [
        "А у нас сор и роса, а не Python.",
        "\u4f60\u597d\uff0c\u4e16\u754c\uff01",
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",
        "A family \U0001f468\u200d\U0001f469\u200d\U0001f467 and an angle \u03b1 of 30 degrees.",
        "x = 1  # one\ny = 2  # two",
    ],
    ids=["Russian", "Chinese", "Persian", "emoji and Greek", "comments"],
)
def test_what_a_model_writes_is_no_disguise(text):
    assert undisguised(text) == text


def test_a_place_is_found_through_ligatures_quote_marks_and_restored_numbers():
    given_text, restored = "> The \ufb01rst\n> o\u200dne, the second.", "1. The first one, the second."
    ((start, end),) = places_in(given_text, restored, np.array([[6, 16]]))
    assert given_text[start:end] == "\ufb01rst\n> o\u200dne"


@given(st.lists(st.lists(st.integers(0, 2), max_size=20), min_size=1, max_size=4))
def test_each_pair_counts_once_with_the_chances_of_the_versions_that_hold_it(versions):
    expected, chances = {}, [2.0**-number for number in range(len(versions))]
    for ids, chance in zip(versions, chances, strict=True):
        firsts = {tuple(ids[at - 2 : at]): ids[at] for at in reversed(range(2, len(ids)))}
        for context, token in firsts.items():
            expected[*context, token] = expected.get((*context, token), 0) + chance
    pairs = distinct_pairs([np.array(ids, np.int64) for ids in versions], chances, 2)
    found = [tuple(pairs.tokens[at - 2 : at + 1].tolist()) for at in pairs.positions]
    assert sorted(zip(found, pairs.chances, strict=True)) == sorted(expected.items())
    contexts = [tuple(pairs.tokens[at - 2 : at].tolist()) for at in one_a_context(pairs, 2).positions]
    assert sorted(contexts) == sorted({pair[:2] for pair in expected})
