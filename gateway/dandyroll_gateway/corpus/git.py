"""What commits and patches added, as one row for each hunk, with the fields `author`, `commit` and `file`.

Only new writing counts. Otherwise whoever moves, merges or reformats marked code would be taken for its author.
"""

import email.policy
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from unidiff import PatchSet, UnidiffParseError
from unidiff.patch import Hunk

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.documents.rows import Row

PLACE = re.compile(r"[^:]*:(?P<file>.+):(?P<first>\d+)-(?P<last>\d+)")
"""The source of a hunk: its commit or patch, its file, and its lines there."""

_COMMIT = re.compile(r"(From|commit) ([0-9a-f]{40,64})\b")
_AUTHOR = re.compile(r"^(?:From|Author): +(.*(?:\n .*<.*)?)", re.MULTILINE)
_WORD = re.compile(r"\w+")
_VENDORED = re.compile(
    r"(?:^|/)(?:_?vendor(?:ed)?|third[-_]?party|3rdparty|node_modules|site-packages|Pods)/"
    r"|(?:\.min\.(?:js|css)|\.lock|-lock\.(?:json|yaml)|go\.sum|_pb2\.py|\.pb\.go)$",
    re.IGNORECASE,
)
_BY_ATTRIBUTE = [f":(exclude,attr:linguist-{kind}{on})" for kind in ("vendored", "generated") for on in ("", "=true")]
_LOG = (
    "log", "--reverse", "--date-order", "--no-merges", "--full-history", "--format=commit %H%nAuthor: %aN <%aE>",
    "--patch", "--root", "--unified=0", "--find-renames", "--src-prefix=a/", "--dst-prefix=b/", "--no-color",
    "--no-ext-diff", "--no-textconv", "--no-show-signature", "--submodule=short", "--encoding=UTF-8",
)  # fmt: skip
_LEAST_WORDS = 3
"""A shorter line, such as `return None`, is new if the line before it is."""


def resolved(repository: Path, revisions: str) -> str:
    """Return the commits that a range stands for now."""
    return "".join(_git(repository, "rev-parse", "--revs-only", "--end-of-options", revisions, "--"))


def history_rows(repository: Path, revisions: str) -> Iterator[Row]:
    """Yield the hunks of a range of commits, oldest first. Lines that the repository had before it are not new."""
    commits = [line.split() for line in _git(repository, "rev-list", "--parents", "--end-of-options", revisions, "--")]
    inside = {commit for commit, *_ in commits}
    before = {parent for _, *parents in commits for parent in parents} - inside
    if "true\n" in list(_git(repository, "rev-parse", "--is-shallow-repository")):
        cut_off = {commit for commit, *parents in commits if not parents}  # these would seem to add every file
        before, inside = before | cut_off, inside - cut_off
    if not inside:
        raise DetectionError("there is no commit to examine; a shallow clone needs `git fetch --unshallow`")
    seen: set[int] = set()
    for commit in sorted(before):
        lines = _git(repository, "grep", "-I", "-h", "--no-line-number", "--no-column", "--no-color", "", commit, "--")
        seen.update(hash(_words(line)) for line in lines)
    limits = [revisions, *(f"^{commit}" for commit in before)]
    yield from patch_rows("", _git(repository, *_LOG, "--end-of-options", *limits, "--", ".", *_BY_ATTRIBUTE), seen)


def patch_rows(name: str, lines: Iterable[str], seen: set[int]) -> Iterator[Row]:
    """Yield the hunks of a diff, `git format-patch` or `git log -p`. `seen` holds the hashes of old lines."""
    for commit, patch in _commits(lines):
        source, author = commit[:12] or name, _author(patch)
        try:
            files = PatchSet(patch)
        except UnidiffParseError:
            yield Row(source=source, error="the diff is damaged or cut short")
            continue
        if not files and not commit:
            yield Row(source=source, error="this is not a unified diff; make one with `git diff` or `diff -u`")
        seen.update(hash(_words(line.value)) for file in files for hunk in file for line in hunk if not line.is_added)
        for file in files:
            for hunk in () if _VENDORED.search(file.path) else file:
                if added := _new_lines(hunk, seen):
                    text, fields = "".join(added.values()), {"author": author, "commit": source, "file": file.path}
                    place = f"{source}:{file.path}:{min(added)}-{max(added)}"
                    yield Row(source=place, format="diff", text=text, fields=fields)


def _commits(lines: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Split lines by commit. A message may cite a commit, so all headers must be of the first one's kind."""
    kind, commit, patch = "", "", list[str]()
    for line in lines:
        if (start := _COMMIT.match(line)) and kind in ("", start[1]):
            if commit:
                yield commit, patch
            kind, commit, patch = start[1], start[2], []
        patch.append(line)
    yield commit, patch


def _author(patch: list[str]) -> str | None:
    """Return a commit's author. A patch in a mail encodes the name as a header, and quotes one with punctuation."""
    if not (header := _AUTHOR.search("".join(patch[:5]))):
        return None
    name = header[1].replace("\n", "").strip()
    return str(email.policy.default.header_factory("unstructured", name)).replace('"', "")


def _new_lines(hunk: Hunk, seen: set[int]) -> dict[int, str]:
    """Return by number the added lines that have not been seen and do not mostly repeat what the hunk removed."""
    removed = set(itertools.pairwise(word for line in hunk if line.is_removed for word in _words(line.value)))
    new, is_new = {}, False
    for line in hunk:
        if not line.is_added:
            continue
        if len(words := _words(line.value)) >= _LEAST_WORDS:
            repeated = sum(pair in removed for pair in itertools.pairwise(words))
            is_new = hash(words) not in seen and 2 * repeated < len(words) - 1
            seen.add(hash(words))
        if is_new:
            new[line.target_line_no or 0] = line.value
    return new


def _words(line: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(line))


def _git(repository: Path, *arguments: str) -> Iterator[str]:
    """Yield the lines that git prints. No program that the repository's own config names is run."""
    command = ["git", "-C", str(repository), "-c", "core.quotePath=false", "-c", "core.fsmonitor=false", *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as git:
            yield from (line.decode(errors="replace") for line in git.stdout or ())
        errors.seek(0)
        if git.returncode and (message := errors.readline().strip()):  # grep fails in silence if a tree is empty
            raise DetectionError(f"git: {message.removeprefix('fatal: ')}")
