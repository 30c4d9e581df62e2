"""The kind of output, as seen in the start of the answer."""

import re

SAMPLE_CHARACTERS = 2000

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*([\[{"]|\d+\s*,))|[^`]*```json')
_CODE_LINE = re.compile(r"\s*(def |class |import |from \S+ import |return\b|#include|SELECT |[\w.\[\]]+ [+-]?= )")
_CODE_ENDINGS = (";", "{", "}", "):")


def observed_workload(answer: str, called_tool: bool) -> str:
    if called_tool:
        return "tool_call"
    if _JSON.match(answer):
        return "json"
    if "```" in answer:
        return "code"
    lines = [line for line in answer.split("\n") if line.strip()]
    code = sum(line.rstrip().endswith(_CODE_ENDINGS) or bool(_CODE_LINE.match(line)) for line in lines)
    return "code" if code >= 2 and code >= 0.3 * len(lines) else "prose"
