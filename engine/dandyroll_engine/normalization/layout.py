"""Undo what editors, formatters, diffs, pages and mail programs do to the layout of code and prose."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_CODE = re.compile(
    r"\s*(?:(?:def|class|import|return|elif|except|raise|func|fn|const|let|var|public|private)\b.*[^.,\w ]"
    r"|(?:import|from) [\w., ]+$|return\b[^.]*$|(?:if|for|while|with|try|else)\b.*[:{]$|#include|//|\"\"\"|@\w"
    r"|[\w.\[\]'\", ]{1,60} [-+*]?= |[\w.]+\(.*[(),]$|[\])}]+[,;:]?$)|.*[{}]$|.*\);$"
)
_TOP_LEVEL = r"(?:import |from \w|class |if __name__|print\(|(?:async )?def \w+\((?!\s*(?:self|cls)\b))"
_EXPLODED = re.compile(r"([(\[{])\n((?: [^\n]*[^\n(\[{:]\n){1,40}?) *(?=[)\]}])")
_DOUBLE_QUOTED = re.compile(r'"""(?s:.*?)(?:"""|\Z)|#.*|\'[^\'\n]*\'|"([^"\'\n]*)"')
_FORMATTED = re.compile(r"\n\n\n(?:def|class|if|@)|\(\n [^\n]*\n *\)")
_UNFORMATTED = re.compile(r" \n|[(\[=,] ?'[^'\"\n]*'")
_EMPTIED_BLOCK = re.compile(r"^(?:class|def|if|try|with)\b.*:\n+(?=\S)", re.MULTILINE)
"""What is left of a block that code was pasted into, once that code is back at the margin."""

_BULLETS = "•◦▪■●○‣·\uf0b7\uf0a7"
_MARKER = re.compile(rf"([ \t]*)(\d{{1,3}}\.|[-*+{_BULLETS}])[ \t]+")
_WORD_PROCESSOR = re.compile(rf"^[ \t]*(?:[{_BULLETS}]|\d{{1,3}}\.\t)", re.MULTILINE)
_MARKDOWN = re.compile(r"^(?:#{1,6}|[-*+]|\d{1,3}\.) |^```|\*\*", re.MULTILINE)
_TITLED = re.compile(r"([^\s*.:][^*.:]{1,60}):(?= |$)")
_SENTENCE_END = re.compile(r"[.:!?][\"'*)\u201d\u2019]*$")
_WRAP = re.compile(r"\n(?<=[^\n]{31}\n) *[a-z]")
_STRAIGHT = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2026": "..."}
_LONGEST_HEADING = 60

_QUOTE_MARKS = re.compile(r"^(?:> ?)+", re.MULTILINE)
_BEFORE_A_QUOTE = re.compile(r"^([^>\n].*):\n+(?=>)", re.MULTILINE)
"""The line that says who wrote a quote. With its colon, it would seem to open a list."""
_HUNK = re.compile(r"^@@ -\d.*\n(?:[-+ \\].*\n?|\n)+|(?:^\+.*\n?){3,}", re.MULTILINE)
_DIFF_MARK = re.compile(r"^[-+ ]", re.MULTILINE)


def unquoted(text: str) -> str:
    """Remove what a diff or a mail's reply puts before each line."""
    if "\n+" in text:
        text = _HUNK.sub(_without_diff_marks, text)
    if text.count("\n>") >= 2 and ">>> " not in text:
        text = _QUOTE_MARKS.sub("", _BEFORE_A_QUOTE.sub(r"\1.\n\n", text))
    return text


def _without_diff_marks(hunk: re.Match[str]) -> str:
    is_bulleted_list = all(re.match(r"\+ \S|\+[-=+]{3}", line) for line in hunk[0].splitlines())
    return hunk[0] if is_bulleted_list else _DIFF_MARK.sub("", hunk[0])


def is_mostly_code(text: str) -> bool:
    """Return whether a sample of the lines is code. A text with a code fence is an answer that only contains code."""
    lines = [] if "```" in text else filled_lines(text)
    return are_code(lines[:: len(lines) // 40 + 1])


def filled_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def are_code(lines: list[str]) -> bool:
    """Return whether three lines in ten, and at least two, look like code."""
    return sum(map(_is_code, lines)) >= max(2, 0.3 * len(lines))


def _is_code(line: str) -> bool:
    return bool(_CODE.match(line[:300]))


def fence_for(text: str) -> str:
    """Return the code fence that a model would have written before this text, or nothing if it is not code."""
    if not is_mostly_code(text):
        return ""
    return "```python\n" if re.search(r"(?m)^ *(?:def \w+\(.*:|class \w.*:|import \w+)$", text) else "```\n"


def with_spaces(code: str) -> str:
    """Tabs become four spaces. If every line has an empty one after it, as paragraphs do, those go."""
    if "\n\n" in code and not re.search(r"[^\n]\n[^\n]", code):
        code = code.replace("\n\n", "\n")
    return re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), code) if "\t" in code else code


def dedented(code: str) -> str:
    """Remove the margin: that of the least indented line, or of indented lines that belong at Python's top level."""
    indents = [len(indent) for indent in re.findall(r"(?m)^ *(?=\S)", code)]
    tops = [len(indent) for indent in re.findall(rf"(?m)^( *){_TOP_LEVEL}", code)]
    inner = re.findall(r"(?m)^( +)(?:import |from \w|class |(?:async )?def \w+\((?!\s*(?:self|cls)\b))", code)
    margin = min(indents, default=0)
    if not margin and inner and tops.count(0) <= 1 and not code.lstrip().startswith(("def ", "import ", "from ")):
        margin = min(map(len, inner))
    return _without_margin(code, margin) if margin else code


def _without_margin(code: str, width: int) -> str:
    """Remove `width` spaces from each line, except from blank lines that the indenting tool left alone."""
    margin = f" {{{width}}}"
    indented_every_line = re.search(rf"\n{margin}\n{margin}\S", code)
    left_alone = "" if indented_every_line else rf"(?!( +)\n\1{margin}\S)"
    return re.sub(rf"(?m)^{left_alone}{margin}", "", code)


def looks_formatted(code: str) -> bool:
    """Return whether the code has a formatter's two empty lines before a definition, or a call spread over lines."""
    return bool(_FORMATTED.search(code))


def unformatted(code: str) -> str:
    """Undo a formatter: put one empty line between definitions, and long calls on one line again."""

    def joined(match: re.Match[str]) -> str:
        return match[1] + " ".join(match[2].split()).removesuffix(",")

    return _EXPLODED.sub(joined, _EXPLODED.sub(joined, code.replace("\n\n\n", "\n\n")))


def single_quoted(code: str) -> str:
    """Put strings in single quotes, where a formatter may have made them double."""
    return _DOUBLE_QUOTED.sub(lambda match: match[0] if match[1] is None else f"'{match[1]}'", code)


def other_layouts(code: str) -> list[str]:
    """Other layouts that the code may have had. The text shows no trace of them, so only a scorer can choose."""
    inner = _EMPTIED_BLOCK.sub("", code)
    may_be_formatted = not _UNFORMATTED.search(code)
    return [inner, single_quoted(inner)] if may_be_formatted else [inner]


class Style(NamedTuple):
    """One way in which models write lists."""

    chance: float
    numbered: bool
    bullet: str
    title: str
    heading: str
    gap: str | None
    """The line breaks between the items of a list. None keeps what the copy has."""


STYLES = (
    Style(0.28, True, "-", "{}:", "{}", None),
    Style(0.26, True, "-", "**{}**:", "## {}", None),
    Style(0.12, True, "*", "**{}:**", "**{}**", "\n\n"),
    Style(0.12, False, "-", "{}:", "### {}", "\n"),
    Style(0.12, False, "*", "**{}**:", "**{}**", "\n"),
)


class Line(NamedTuple):
    """A line of a copy, with a guess at what it was in the model's Markdown."""

    kind: Literal["heading", "item", "other"]
    text: str
    marker: str
    """An item's indent and its number or bullet, if the copy still has them."""
    gap: str
    """The line breaks before it."""


def straightened(text: str) -> str:
    """Undo a word processor's curly quotes and ellipses."""
    for curly, straight in _STRAIGHT.items():
        text = text.replace(curly, straight)
    return text


def is_as_written(text: str) -> bool:
    """Return whether the text still has its Markdown, and none of a word processor's bullets."""
    return bool(_MARKDOWN.search(text)) and not _WORD_PROCESSOR.search(text)


def unwrapped(text: str) -> str:
    """Join each line to the next if that begins in lower case, or if the line is full and its sentence not over."""
    if not _WRAP.search(text):
        return text
    lines = text.split("\n")
    plain = [line.strip() and not (fenced or _is_code(line)) for line, fenced in _with_fences(lines)]
    joints = [at for at in range(1, len(lines)) if plain[at - 1] and plain[at] and not _MARKER.match(lines[at])]
    sure = {at for at in joints if len(lines[at - 1]) > 30 and lines[at].lstrip()[0].islower()}
    if not sure:
        return text
    full = 0.85 * sorted(len(lines[at - 1]) for at in sure)[len(sure) // 2]
    has_full_stops = sum(bool(_SENTENCE_END.search(lines[at - 1])) for at in joints) > len(joints) / 8
    for at in set(joints) - sure:
        before, after = lines[at - 1].rstrip(), lines[at].lstrip()
        if len(before) + len(after.split()[0]) >= full and not _TITLED.match(after) and after[0] != "#":
            # Where items have no full stops, a capital is the only sign of the next one.
            ends_here = _SENTENCE_END.search(before) if has_full_stops else after[0].isupper()
            if not ends_here:
                sure.add(at)
    pieces = [lines[0]]
    for at, line in enumerate(lines[1:], start=1):
        if at in sure:
            pieces[-1] = pieces[-1].rstrip()
            pieces.append(line.lstrip() if re.search(r"\w-$", pieces[-1][-2:]) else " " + line.lstrip())
        else:
            pieces.append("\n" + line)
    return "".join(pieces)


def classified_lines(text: str) -> list[Line]:
    """Guess whether each line was a heading, an item of a list, or something else."""
    rows, blank = [], 0
    for line, fenced in _with_fences(text.split("\n")):
        if line.strip() or fenced:
            rows.append((line, "\n" * (blank + 1), fenced or _is_code(line)))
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
    """Write the lines as Markdown. Items with titles get numbers, and other items among numbered ones get bullets."""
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
                number += 1
                marker = f"{number}."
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


def _with_fences(lines: list[str]) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether it is a code fence or stands between two."""
    inside = False
    for line in lines:
        fence = line.lstrip().startswith("```")
        yield line, inside or fence
        inside ^= fence
