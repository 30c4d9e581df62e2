"""Copies of a reply, made with the tools that people use: a browser, a mail library, a Word writer, a formatter."""

import ast
import io
import random
import re
import subprocess
import sys
import textwrap
from email.message import EmailMessage

import docx
from bs4 import BeautifulSoup
from confusable_homoglyphs import confusables
from markdown_it import MarkdownIt

_STYLE = "<meta charset=utf-8><style>body { font: 12pt serif; max-width: 6.5in } pre { white-space: pre-wrap }</style>"


def rendered(markdown, *, curly=False):
    """As a chat page shows it."""
    options = {"html": False, "typographer": curly, "breaks": True}
    return MarkdownIt("commonmark", options).enable(["table", "smartquotes"]).render(markdown)


def copied(page, html):
    """Select all, copy, and paste into a plain text box."""
    page.set_content(_STYLE + html)
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.press("ControlOrMeta+c")
    page.set_content("<textarea></textarea>")
    page.focus("textarea")
    page.keyboard.press("ControlOrMeta+v")
    return page.input_value("textarea")


def pdf(page, html):
    page.set_content(_STYLE + html)
    return page.pdf()


def mail(text):
    """Wrapped and quoted in a reply."""
    lines = (f"> {part}".rstrip() for line in text.splitlines() for part in textwrap.wrap(line, 70) or [""])
    message = EmailMessage()
    message["Subject"] = "Re: your question"
    message.set_content("Is this one of ours?\n\nOn Monday, you wrote:\n" + "\n".join(lines), cte="base64")
    return bytes(message)


def word(html):
    """With Word's own styles for headings, lists and bold."""
    document = docx.Document()
    for block in BeautifulSoup(html, "html.parser").find_all(re.compile("^(h[1-6]|p|li|pre|tr)$")):
        item = block if block.name == "li" else block.parent if block.parent.name == "li" else None
        runs = [run for run in block.strings if run.find_parent(re.compile("^(h[1-6]|p|li|pre|tr)$")) is block]
        if not "".join(runs).strip():
            continue
        if block.name[0] == "h":
            paragraph = document.add_heading(level=int(block.name[1]))
        else:
            paragraph = document.add_paragraph(
                style=item and {"ol": "List Number", "ul": "List Bullet"}[item.parent.name]
            )
        for run in runs:
            added = paragraph.add_run(run.rstrip("\n") if run is runs[-1] else str(run))
            added.bold, added.italic = (bool(run.find_parent(name)) or None for name in ("strong", "em"))
    document.save(saved := io.BytesIO())
    return saved.getvalue()


def _with_some(text, pattern, change, share):
    rng = random.Random(text + pattern)
    return re.sub(pattern, lambda match: change(rng, match[0]) if rng.random() < share else match[0], text)


def _twin(rng, letter):
    """Any Cyrillic or Greek letter that Unicode lists as confusable with it."""
    twins = [twin["c"] for twin in confusables.confusables_data.get(letter, ()) if re.match("CYRIL|GREEK", twin["n"])]
    return rng.choice([twin for twin in twins if twin.isalpha()] or [letter])


DISGUISES = {
    "zero-width characters": lambda text: _with_some(
        text, r"\w", lambda rng, letter: letter + rng.choice("\u200b\u200c\u200d\u2060\ufeff"), 0.2
    ),
    "look-alike letters": lambda text: _with_some(text, "[A-Za-z]", _twin, 0.5),
    "full-width forms": lambda text: _with_some(text, "[!-~]", lambda _, sign: chr(ord(sign) + 0xFEE0), 0.5),
    "odd spaces": lambda text: _with_some(text, " ", lambda rng, _: rng.choice("\u2002\u2009\u202f\u205f\u3000"), 0.5),
    "doubled spaces": lambda text: _with_some(text, r"(?<=\S) (?=\S)", lambda *_: "  ", 0.5),
}


def disguised(text):
    """In all those ways at once."""
    for disguise in reversed(DISGUISES.values()):
        text = disguise(text)
    return text


def code_blocks(answer):
    """An answer without a fence is all code."""
    return "\n".join(re.findall(r"```\w*\n(.*?)(?:```|\Z)", answer, re.DOTALL)) or answer


def in_a_class(code):
    return "class Helpers:\n" + textwrap.indent(code, "    ")


def with_tabs(code):
    return subprocess.check_output(["unexpand", "--first-only", "-t", "4"], input=code, text=True)


def formatted(code):
    """By ruff. A reply that was cut off ends in lines that do not parse, and those stay as they are."""
    lines = code.splitlines(keepends=True)
    for end in range(len(lines), -1, -1):
        try:
            ast.parse(whole := "".join(lines[:end]))
            break
        except SyntaxError:
            continue
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "-"]
    return subprocess.check_output(command, input=whole, text=True) + "".join(lines[end:])


def edited(text, share=0.1):
    """That share of the words is replaced, each by another word of the same text."""
    rng, pieces = random.Random(text), re.split(r"(\w+)", text)
    places, words = range(1, len(pieces), 2), sorted(set(pieces[1::2]))
    for place in rng.sample(places, round(share * len(places))):
        pieces[place] = rng.choice([word for word in words if word != pieces[place]])
    return "".join(pieces)
