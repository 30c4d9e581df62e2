"""Sort rows into the groups that are examined together: an account's, an author's, or all of them.

`members_of` gives each row a position, the caller sorts the rows by it, and `gather` makes groups of them.
"""

import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.groups import MAX_TEXTS
from dandyroll_engine.detect.tokens import MAX_CHARACTERS
from dandyroll_gateway.attribution.search import TextGroup, question_of
from dandyroll_gateway.audit.words import counted
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.documents.rows import Row

_UNREAD_NAMED = 10


class Position(NamedTuple):
    """A place in the order of the results. Rows that are examined alone have no group, and so come first."""

    group: str = ""
    input: int = 0
    row: int = 0


Member = tuple[Position, Row]


def group_of(row: Row, field: str | None) -> str:
    """Return the name of a row's group: its value in `field`, "" if it has none, or "all" without a field."""
    value = row.field(field) if field else "all"
    return "" if value is None else str(value).strip()


def members_of(rows: Iterable[Member], field: str | None) -> Iterator[Member]:
    """Move each row to its group, with its text read.

    A bad row is given twice: it is reported by itself, and it keeps its group from being cleared.
    """
    for position, row in rows:
        if not (name := group_of(row, field)):
            yield position, row
            continue
        try:
            question_of(row)
            if row.file:
                text, _, unread = read_document(*row.file)
                row = replace(row, file=None, text=text, unread=unread)
        except DetectionError as error:
            row = replace(row, file=None, error=str(error))
            yield position, replace(row, fields={"group": name}, size=0)
        yield position._replace(group=name), replace(row, fields={})


def is_stray(position: Position, row: Row) -> bool:
    """Return whether a row is so damaged that it could belong to any group."""
    return bool(row.error) and not (position.group or row.fields)


def gather(members: Iterable[Member], strays: int = 0) -> Iterator[tuple[Position, Row | TextGroup]]:
    """Make groups of sorted members, and pass on the rows that have none.

    If these are only some of a run's members, `strays` is the number of strays among all.
    """
    strays_here = 0
    for name, own in itertools.groupby(members, lambda member: member[0].group):
        if name:
            yield Position(name), collect(name, (row for _, row in own), strays or strays_here)
        else:
            for position, row in own:
                strays_here += is_stray(position, row)
                yield position, row


def collect(name: str, rows: Iterable[Row], strays: int) -> TextGroup:
    """Make one group. Of more rows than a group may hold, it keeps a sample that does not depend on their order."""
    kept: dict[int, tuple[str, str | list[int]]] = {}
    unread = [f"{counted(strays, 'bad row')} of unknown group"] if strays else []
    ranks, lowest, characters, count = list[int](), -1, 0, 0
    for row in rows:
        if len(unread) < _UNREAD_NAMED:
            unread += (f"{row.source}: {part}" for part in ([row.error] if row.error else row.unread))
        if row.error:
            continue
        content, count = question_of(row).content, count + 1
        rank = int.from_bytes(hashlib.sha256(str(content).encode(errors="replace")).digest()[:8])
        if rank > lowest and rank not in kept:
            kept[rank], characters = (row.source, content), characters + len(content)
            heapq.heappush(ranks, rank)
        while len(kept) > MAX_TEXTS or characters > MAX_CHARACTERS:
            characters -= len(kept.pop(lowest := heapq.heappop(ranks))[1])
    if lowest >= 0:
        unread.append(f"only a random {len(kept):,} of its {count:,} rows were examined")
    contents: dict[str, str | list[int]] = {}
    for source, content in kept.values():
        contents[f"{source} ({len(contents)})" if source in contents else source] = content
    return TextGroup(name, contents or {name: ""}, unread)
