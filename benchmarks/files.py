"""How often real human files are cleared, and what reading the largest files takes.

python -m benchmarks.files cleared FOLDER... [--peer PATH_OF_ANOTHER_DANDYROLL]
python -m benchmarks.files limits
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from dandyroll_gateway.documents import UnreadableError
from dandyroll_gateway.documents.files import read_document
from dandyroll_harness import containers
from dandyroll_harness.local_engine import MODEL

KINDS = {"txt": 120, "md": 60, "html": 120, "py": 60, "pdf": 40, "docx": 100, "eml": 60}
"""How many files of each kind are drawn."""


def cleared(folders, peer):
    commands = {"here": [sys.executable, "-m", "dandyroll_gateway.cli"]} | ({"peer": [peer]} if peer else {})
    with tempfile.TemporaryDirectory() as name:
        (keys := Path(name, "keys")).mkdir()
        (keys / "k.key").write_text("20270104")
        (sample := Path(name, "files")).mkdir()
        for kind, count in KINDS.items():
            paths = (path for folder in folders for path in folder.rglob(f"*.{kind}") if path.is_file())
            paths = sorted(
                path for path in paths if 3000 < path.stat().st_size < (500_000 if kind == "pdf" else 100_000)
            )
            for number, path in enumerate(random.Random(0).sample(paths, min(count, len(paths)))):
                shutil.copy(path, sample / f"{number}-{path.name}")
        outcomes = {}
        for label, command in commands.items():
            options = ["--keys", keys, "--scheme", "gumbel", "--tokenizer", MODEL, "--format", "json"]
            output = subprocess.run([*command, "detect", sample, *options], stdout=subprocess.PIPE, check=False).stdout
            outcomes[label] = {
                result["source"].removesuffix(":message 1"): result.get("doubt") or result["verdict"] or "error"
                for result in map(json.loads, output.splitlines())
            }
    for kind in KINDS:
        names = [name for name in outcomes["here"] if name.endswith(f".{kind}")]
        clear = {
            label: {name for name in names if own.get(name) == "not_watermarked"} for label, own in outcomes.items()
        }
        lost = Counter(outcomes["here"][name] for name in clear.get("peer", set()) - clear["here"])
        counts = ", ".join(f"{label} {len(each)}" for label, each in clear.items())
        if names:
            print(f"{kind:5} {len(names):4} files; cleared: {counts}; only by the peer, since here: {dict(lost)}")


def large_files(scale):
    """At `scale` 1, each is close to its limit."""
    sentence = "The quick brown fox jumps over the lazy dog, and then it runs away. "
    row = "<w:tr>" + "<w:tc><w:p><w:r><w:t>a</w:t></w:r></w:p></w:tc>" * 4 + "</w:tr>"
    yield "table.docx", containers.word("", f"<w:tbl>{row * int(90_000 * scale)}</w:tbl>")
    yield "table.html", b"<table>" + b"<tr><td>a<td>a" * int(280_000 * scale)
    yield "prose.html", f"<p>{sentence * 5}".encode() * int(55_000 * scale)
    yield "attachment.eml", bytes(containers.mail("Hello.", ("a.txt", sentence.encode() * int(280_000 * scale))))


def limits():
    """Each file is read in a new process, whose child does the parsing."""
    for scale in (0.25, 1):
        for name, data in large_files(scale):
            subprocess.run([sys.executable, "-m", "benchmarks.files", "read", name], input=data, check=True)


def read(name):
    def peak(process):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    before, data = peak(here := psutil.Process()), sys.stdin.buffer.read()
    try:
        outcome = f"{len(read_document(name, data).text):,} characters"
    except UnreadableError as error:
        outcome = str(error)
    (parser,) = here.children()
    seconds, memory = sum(parser.cpu_times()[:2]), peak(here) - before + peak(parser)
    print(f"{name:15} {len(data) / 1e6:5.1f} MB: {seconds:4.1f} s of CPU, {memory / 1e6:3.0f} MB, {outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cleared", "limits", "read"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--peer")
    given = parser.parse_args()
    if given.what == "cleared":
        cleared(given.paths, given.peer)
    else:
        limits() if given.what == "limits" else read(str(given.paths[0]))
