"""Code that was indented, given tabs, or run through a formatter."""

import re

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


def is_code(line: str) -> bool:
    return bool(_CODE.match(line[:300]))


def is_mostly_code(text: str) -> bool:
    """Judged by lines from all over it."""
    lines = [] if "```" in text else [line for line in text.split("\n") if line.strip()]
    sample = lines[:: len(lines) // 40 + 1]
    return sum(map(is_code, sample)) >= max(2, 0.3 * len(sample))


def fence_for(text: str) -> str:
    """What a model writes before code, and nothing for any other text."""
    if not is_mostly_code(text):
        return ""
    return "```python\n" if re.search(r"(?m)^ *(?:def \w+\(.*:|class \w.*:|import \w+)$", text) else "```\n"


def with_spaces(code: str) -> str:
    """Tabs become four spaces. If every line has an empty one after it, as paragraphs do, those go."""
    if "\n\n" in code and not re.search(r"[^\n]\n[^\n]", code):
        code = code.replace("\n\n", "\n")
    return re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), code) if "\t" in code else code


def dedented(code: str) -> str:
    """The margin is that of the least indented line, or of most that belong at the top of a Python file."""
    indents = [len(indent) for indent in re.findall(r"(?m)^ *(?=\S)", code)]
    tops = [len(indent) for indent in re.findall(rf"(?m)^( *){_TOP_LEVEL}", code)]
    inner = re.findall(r"(?m)^( +)(?:import |from \w|class |(?:async )?def \w+\((?!\s*(?:self|cls)\b))", code)
    margin = min(indents, default=0)
    if not margin and inner and tops.count(0) <= 1 and not code.lstrip().startswith(("def ", "import ", "from ")):
        margin = min(map(len, inner))
    return _without_margin(code, margin) if margin else code


def _without_margin(code: str, width: int) -> str:
    """Most tools leave a line of spaces alone, and it then stands a margin short of the line after it."""
    margin = f" {{{width}}}"
    indented_every_line = re.search(rf"\n{margin}\n{margin}\S", code)
    left_alone = "" if indented_every_line else rf"(?!( +)\n\1{margin}\S)"
    return re.sub(rf"(?m)^{left_alone}{margin}", "", code)


def looks_formatted(code: str) -> bool:
    return bool(_FORMATTED.search(code))


def unformatted(code: str) -> str:
    """With one empty line between definitions, and long calls on one line again."""

    def joined(match: re.Match[str]) -> str:
        return match[1] + " ".join(match[2].split()).removesuffix(",")

    return _EXPLODED.sub(joined, _EXPLODED.sub(joined, code.replace("\n\n\n", "\n\n")))


def single_quoted(code: str) -> str:
    return _DOUBLE_QUOTED.sub(lambda match: match[0] if match[1] is None else f"'{match[1]}'", code)


def layouts(code: str) -> list[str]:
    """Guesses for which the text itself gives no ground, so that only a scorer can weigh them."""
    inner = _EMPTIED_BLOCK.sub("", code)
    may_be_formatted = not _UNFORMATTED.search(code)
    return [inner, single_quoted(inner)] if may_be_formatted else [inner]
