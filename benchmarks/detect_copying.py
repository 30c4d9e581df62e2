"""Each kind of copy that the detection benchmarks measure, as the text that `dandyroll detect` reads from its file."""

import atexit
from contextlib import ExitStack
from functools import cache

from benchmarks.detect_corpus import cached
from dandyroll_gateway.documents.files import read_document
from dandyroll_harness import copies
from dandyroll_harness.browser import chromium


@cache
def _page():
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(chromium()).new_page()


def _pasted(answer):
    return copies.copied(_page(), copies.rendered(answer)).encode()


def _mailed(answer):
    return copies.mail(copies.copied(_page(), copies.rendered(answer, curly=True)))


def _pdf(answer):
    return copies.pdf(_page(), copies.rendered(answer))


def _word(answer):
    return copies.word(copies.rendered(answer))


def _html(answer):
    return copies.rendered(answer).encode()


def _tabs(answer):
    return copies.with_tabs(copies.code_blocks(answer)).encode()


def _formatted(answer):
    return copies.formatted(copies.code_blocks(answer)).encode()


def _saved(make, name=""):
    return lambda answer: read_document(name, cached(make, answer)).text


CHAT_COPIES = {
    "as served": str,
    "copied from Chromium": _saved(_pasted),
    "copied with curly quotes, wrapped and quoted in a mail": _saved(_mailed),
    "printed to PDF": _saved(_pdf),
    "Word": _saved(_word),
    "HTML": _saved(_html, "page.html"),
    "disguised in five ways at once": copies.disguised,
}
CODE_COPIES = {
    "as served": str,
    "code blocks alone": copies.code_blocks,
    "those pasted into a class": lambda answer: copies.in_a_class(copies.code_blocks(answer)),
    "those with tabs": _saved(_tabs),
    "those formatted by ruff": _saved(_formatted),
    "10% of words replaced": copies.edited,
    "disguised in five ways at once": copies.disguised,
}
