"""Unmarked text that a Debian machine has at hand: the Python standard library and the system's documentation."""

import gzip
import random
import re
import sysconfig
from pathlib import Path

import numpy as np

from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.corpus.calibration import passages_of

_STDLIB, _DOCS = Path(sysconfig.get_path("stdlib")), Path("/usr/share/doc")
_SOURCES = {
    "prose": [(_DOCS, "README*"), (_DOCS, "*.txt*"), (_DOCS, "*.md*"), (_DOCS, "NEWS*"), (_DOCS, "FAQ*")],
    "code": [(_STDLIB, "*.py")],
    "templated": [(_DOCS, "changelog.Debian.gz"), (_DOCS, "copyright")],
}
KINDS = tuple(_SOURCES)


def texts(kind):
    """In a fixed random order, each cut to 20,000 characters so that no file dominates."""
    found = {path for folder, pattern in _SOURCES[kind] for path in folder.rglob(pattern) if path.is_file()}
    paths = sorted(path for path in found if "site-packages" not in path.parts)
    for path in random.Random(0).sample(paths, len(paths)):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", errors="replace") as file:
            yield file.read(20_000)


def passages(kind, count, length, tokenizer):
    """Different ones, of exactly `length` tokens."""
    found = {}
    for text in texts(kind):
        parts = passages_of(Tokens(text, tokenizer).ids, length)
        found |= {part.tobytes(): part for part in parts if len(part) == length}
        if len(found) >= count:
            return np.array(list(found.values())[:count])
    raise SystemExit(f"this machine has only {len(found):,} passages of {kind}; ask for fewer")


def sentences():
    """The different sentences of 12 to 35 plain words in the prose."""
    plain = re.compile(r"(?<=\. )[A-Z][a-z]*(?:,? [A-Za-z][a-z']*){11,34}\.(?= )")
    return list(dict.fromkeys(each for text in texts("prose") for each in plain.findall(" ".join(text.split()))))
