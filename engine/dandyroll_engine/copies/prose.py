"""Prose that lost its Markdown on a page, or was wrapped by a mail program or a PDF writer."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dandyroll_engine.copies.code import is_code

_BULLETS = "•◦▪■●○‣·\uf0b7\uf0a7"
_MARKER = re.compile(rf"([ \t]*)(\d{{1,3}}\.|[-*+{_BULLETS}])[ \t]+")
_WORD_PROCESSOR = re.compile(rf"^[ \t]*(?:[{_BULLETS}]|\d{{1,3}}\.\t)", re.MULTILINE)
_MARKDOWN = re.compile(r"^(?:#{1,6}|[-*+]|\d{1,3}\.) |^```|\*\*", re.MULTILINE)
_TITLED = re.compile(r"([^\s*.:][^*.:]{1,60}):(?= |$)")
_SENTENCE_END = re.compile(r"[.:!?][\"'*)\u201d\u2019]*$")
_WRAP = re.compile(r"\n(?<=[^\n]{31}\n) *[a-z]")
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_LONGEST_HEADING = 60


class Style(NamedTuple):
    """One way in which models write lists."""

    chance: float
    numbered: bool
    bullet: str
    title: str
    heading: str
    gap: str | None
    """Between the items of a list. None keeps what the copy has."""


STYLES = (
    Style(0.28, True, "-", "{}:", "{}", None),
    Style(0.26, True, "-", "**{}**:", "## {}", None),
    Style(0.12, True, "*", "**{}:**", "**{}**", "\n\n"),
    Style(0.12, False, "-", "{}:", "### {}", "\n"),
    Style(0.12, False, "*", "**{}**:", "**{}**", "\n"),
)


class Line(NamedTuple):
    kind: Literal["heading", "item", "other"]
    text: str
    marker: str
    """What the copy still has of an item's: its indent, and a number or a bullet."""
    gap: str
    """Before it."""


def straightened(text: str) -> str:
    return text if text.isascii() else text.translate(_STRAIGHT).replace("\u2026", "...")


def is_as_written(text: str) -> bool:
    """It has Markdown, and none of what a word processor puts in its place."""
    return bool(_MARKDOWN.search(text)) and not _WORD_PROCESSOR.search(text)


def unwrapped(text: str) -> str:
    """A line goes on in the next if that begins in lower case, or if the line is full and its sentence is not over."""
    if not _WRAP.search(text):
        return text
    lines = text.split("\n")
    plain = [
        bool(line.strip()) and not fenced and not is_code(line)
        for line, fenced in zip(lines, _fenced(lines), strict=True)
    ]
    joints = [at for at in range(1, len(lines)) if plain[at - 1] and plain[at] and not _MARKER.match(lines[at])]
    sure = {at for at in joints if len(lines[at - 1]) > 30 and lines[at].lstrip()[0].islower()}
    if not sure:
        return text
    full = 0.85 * sorted(len(lines[at - 1]) for at in sure)[len(sure) // 2]
    sentences = sum(bool(_SENTENCE_END.search(lines[at - 1])) for at in joints) > len(joints) / 8
    for at in set(joints) - sure:
        before, after = lines[at - 1].rstrip(), lines[at].lstrip()
        if len(before) + len(after.split()[0]) >= full and not _TITLED.match(after) and after[0] != "#":
            # Where items have no full stops, a capital is the only sign of the next one.
            goes_on = not _SENTENCE_END.search(before) if sentences else not after[0].isupper()
            sure |= {at} if goes_on else set()
    pieces = [lines[0]]
    for at, line in enumerate(lines[1:], start=1):
        if at in sure:
            pieces[-1] = pieces[-1].rstrip()
            pieces.append(line.lstrip() if re.search(r"\w-$", pieces[-1][-2:]) else " " + line.lstrip())
        else:
            pieces.append("\n" + line)
    return "".join(pieces)


def outline(text: str) -> list[Line]:
    """What each line probably was."""
    lines = text.split("\n")
    rows, blank = [], 0
    for line, fenced in zip(lines, _fenced(lines), strict=True):
        if line.strip() or fenced:
            rows.append((line, "\n" * (blank + 1), fenced or is_code(line)))
        blank = 0 if line.strip() or fenced else blank + 1
    found: list[Line] = []
    for index, (line, gap, code) in enumerate(rows):
        last, previous = index + 1 == len(rows), found[-1] if found else Line("other", "", "", "")
        in_list = (previous.kind == "item" and gap == "\n") or previous.text.endswith((":", ":**"))
        short = len(line) < _LONGEST_HEADING and not _SENTENCE_END.search(line) and not last
        crowded = (not last and rows[index + 1][1] == "\n") or (index and gap == "\n")
        following = "" if last else rows[index + 1][0]
        opens_a_list = line.endswith(":") and (len(line) > 40 or _TITLED.match(following) or following[:1].isdigit())
        if code or (opens_a_list and not _MARKER.match(line)) or line[0] in "#|" or line.startswith("**"):
            found.append(Line("other", line, "", gap))
        elif marker := _MARKER.match(line):
            found.append(Line("item", line[marker.end() :], marker[1] + marker[2], gap))
        elif in_list or _TITLED.match(line):
            found.append(Line("item", line.strip(), "", gap))
        elif short and (gap != "\n" or not index or _SENTENCE_END.search(previous.text)):
            found.append(Line("heading", line.strip(), "", gap))
        else:
            found.append(Line("item" if crowded and line[-1] != ":" else "other", line, "", gap))
    return found


def in_style(lines: list[Line], style: Style) -> str:
    """Numbers go to the items with titles. Other items among those, or among numbers that were kept, get bullets."""
    has_numbers = any(line.marker[-1:] == "." for line in lines)
    has_titles = any(line.kind == "item" and _TITLED.match(line.text) for line in lines)
    keeps_bold = any("**" in line.text for line in lines)
    pieces, number, previous = [], 0, "other"
    for kind, text, marker, gap in lines:
        titled = _TITLED.match(text) if kind == "item" else None
        if titled and not keeps_bold:
            text = style.title.format(titled[1]) + text[titled.end() :]
        if kind == "item":
            if not marker and style.numbered and not has_numbers and (titled or not has_titles):
                marker = f"{(number := number + 1)}."
            elif marker.strip() in _BULLETS:
                marker = marker[:-1] + style.bullet
            text = f"{marker} {text}"
        else:
            text, number = style.heading.format(text) if kind == "heading" else text, 0
        if kind == previous == "item":
            gap = style.gap or gap
        elif "heading" in (kind, previous) or (gap == "\n" and kind != previous and style.gap != "\n"):
            gap = "\n\n"
        pieces.append(gap + text)
        previous = kind
    return "".join(pieces)


def _fenced(lines: list[str]) -> Iterator[bool]:
    inside = False
    for line in lines:
        fence = line.lstrip().startswith("```")
        yield inside or fence
        inside ^= fence
