"""Rows that are examined together: an account's, an author's, or all of them."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.groups import MAX_TEXTS
from dandyroll_engine.detect.tokens import MAX_CHARACTERS
from dandyroll_gateway.attribution.result import Examined, unexamined
from dandyroll_gateway.attribution.search import Question, Search, question_of
from dandyroll_gateway.audit.words import counted
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.documents.rows import Row

_UNREAD_NAMED = 10


class RowGroup(NamedTuple):
    name: str
    contents: dict[str, str | list[int]]
    """By source."""
    unread: list[str]

    def examine(self, search: Search, defaults: Mapping[str, Any]) -> Examined:
        """Only the `defaults` are hints, since the rows of a group may disagree."""
        try:
            return search.examine_group(Question(**defaults), self.contents, self.name, self.unread)
        except DetectionError as error:
            return unexamined(error, self.name)


def members_of(row: Row, field: str | None) -> Iterator[tuple[str, Row]]:
    """The row with its text read, and the name of its group: its value in `field`, or "all" without a field.

    A row that has no such value gets the name "", and is examined alone. A bad row is given under both names: it
    is reported by itself, and it keeps its group from being cleared.
    """
    value = row.field(field) if field else "all"
    name = "" if value is None else str(value).strip()
    if name and not row.error:
        try:
            question_of(row)
            if row.file:
                text, _, unread = read_document(*row.file)
                row = replace(row, file=None, text=text, unread=unread)
        except DetectionError as error:
            row = replace(row, file=None, error=str(error))
    if name and row.error:
        yield "", replace(row, fields={"group": name}, size=0)
    yield name, replace(row, fields={}) if name else row


def is_stray(name: str, row: Row) -> bool:
    """Whether a member is so damaged that it could belong to any group."""
    return not name and bool(row.error) and not row.fields


def collect(name: str, rows: Iterable[Row], strays: int) -> RowGroup:
    """Gather a group's rows. Of more than a group may hold, it keeps a sample that does not depend on their order."""
    kept: dict[int, tuple[str, str | list[int]]] = {}
    unread = [f"{counted(strays, 'bad row')} of unknown group"] * bool(strays)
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
    return RowGroup(name, contents or {name: ""}, unread)


def examine_groups(
    search: Search, defaults: Mapping[str, Any], rows: Iterable[Row], field: str | None
) -> list[Examined]:
    """One answer for each value of `field`, or one for all rows. It holds the rows in memory."""
    groups = defaultdict(list)
    for row in rows:
        for name, member in members_of(row, field):
            groups[name].append(member)
    alone = groups.pop("", [])
    strays = sum(is_stray("", row) for row in alone)
    answers = [search.examine_row(row, defaults) for row in alone]
    return answers + [collect(name, groups[name], strays).examine(search, defaults) for name in sorted(groups)]
