"""Seals, and the check of records against them. No I/O.

A seal signs what one writer delivered to one tenant's ledger, and names the seal before it. A record names its seal by
a stamp. A writer opens its chain with an empty seal before it delivers, and closes it when it goes idle or stops, so a
record may wait for its seal only while the chain is open.
"""

import hashlib
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import ClassVar, Literal, NamedTuple, Self

from msgspec import Struct

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import (
    STAMP_BYTES,
    STATUS_BYTE,
    STATUSES,
    VERSION,
    minute_of,
    minutes_of,
    padded,
)
from dandyroll_gateway.ledger.signing import PublicKeys

_STAMP = struct.Struct("<QI")
NO_STAMP = bytes(_STAMP.size)

RECORD_FINDINGS = ("removed", "added", "changed")


class Stamp(NamedTuple):
    """The name of a seal, which each of its records bears."""

    writer: str
    """The id of the spool that made the seal, as sixteen hex digits."""
    number: int

    def packed(self) -> bytes:
        return _STAMP.pack(int(self.writer, 16), self.number)

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        writer, number = _STAMP.unpack(packed)
        return cls(f"{writer:016x}", number)


def stamped(value: bytes, stamp: bytes) -> bytes:
    """Return the record with this stamp. A record from the spool of an earlier version gets the present layout."""
    if value[0] < VERSION:
        value = bytes([VERSION]) + padded(value)[1:]
    return value[: STAMP_BYTES.start] + stamp + value[STAMP_BYTES.stop :]


def stamp_of(value: bytes) -> bytes:
    return value[STAMP_BYTES] if len(value) >= STAMP_BYTES.stop and value[0] > 1 else NO_STAMP


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def leaf(field: bytes, value: bytes) -> bytes:
    return hashlib.sha256(field + value).digest()


def digest(leaves: Iterable[bytes]) -> str:
    """Return the digest of some records, from the `leaf` of each, in any order."""
    return sha256(b"".join(sorted(leaves)))


class Part(Struct, frozen=True, omit_defaults=True):
    """A seal's records of one minute."""

    minute: int
    statuses: dict[str, int]
    sha256: str
    lost: int = 0
    """Records that the writer reported as lost."""

    @classmethod
    def of(cls, minute: int, statuses: Mapping[bytes, int], lost: int) -> Self:
        """Sum up a minute's records. `statuses` maps each record's hash (its `leaf`) to its status byte."""
        counts = sorted(Counter(statuses.values()).items())
        return cls(minute, {STATUSES[status]: count for status, count in counts}, digest(statuses), lost)

    @property
    def records(self) -> int:
        return sum(self.statuses.values())


class Seal(Struct, frozen=True):
    TYP: ClassVar[str] = "dandyroll-seal"

    tenant: str
    writer: str
    number: int
    previous: str
    """The SHA-256 of the seal before, as signed."""
    time: int
    began: int
    """The time of the chain's first seal."""
    open: bool
    """Whether records may follow it."""
    parts: tuple[Part, ...] = ()
    version: int = 1

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.writer, self.number)

    @property
    def hours(self) -> set[int]:
        """The hours under which the seal is stored: those of its records, or if it has none, that of its time."""
        return {part.minute // 60 for part in self.parts} or {self.time // 3600}

    def is_of(self, tenant: str) -> bool:
        """Return whether the seal is that tenant's, with numbers that make sense. This checks no signature."""
        minutes = self.time // 60, self.began // 60, *[part.minute for part in self.parts]
        sound = 0 <= self.number < 2**32 and 0 <= min(minutes) <= max(minutes) < 10**8
        return sound and self.tenant == tenant and bool(re.fullmatch("[0-9a-f]{16}", self.writer))


class Countersignature(Struct, frozen=True):
    """A newer key vouches for seals that an earlier key signed, and so for the seals before them in their chains."""

    TYP: ClassVar[str] = "dandyroll-countersignature"

    seals: list[str]
    """The SHA-256 of each seal."""


class Head(Struct, frozen=True, array_like=True):
    """The latest seal of a chain."""

    number: int = 0
    sha256: str = ""
    time: int = 0
    began: int = 0
    open: bool = False

    @classmethod
    def of(cls, token: bytes, seal: Seal) -> Self:
        return cls(seal.number, sha256(token), seal.time, seal.began, seal.open)


class Run(Struct, frozen=True, array_like=True):
    """Seals of one writer that follow each other without a gap."""

    writer: str
    first: int
    first_time: int
    head: Head


class Finding(Struct, frozen=True, omit_defaults=True):
    """A place where the ledger differs from what was sealed."""

    kind: Literal["removed", "added", "changed", "seals_removed", "seal_forged", "file_changed", "loss_hidden"]
    first: float
    last: float
    """The Unix times between which it lies."""
    count: int
    subject: str
    """Identifies what was found there, so that a further change is a different finding."""
    detail: str = ""
    gone: dict[str, int] = {}
    """The records that are lacking, by status."""
    numbers: tuple[int, int] = (0, 0)
    """The first and last of the seals that are lacking."""


@dataclass(slots=True)
class VerifiedSeals:
    """Some tokens of one tenant, sorted into good and forged."""

    seals: dict[bytes, Seal] = field(default_factory=dict)
    """The good seals under their tokens, in the order of their chains."""
    countersignatures: list[bytes] = field(default_factory=list)
    forged: list[bytes] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    vouched_by: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For the digest of each run's last seal, the ids of the keys that have signed or countersigned it."""


def verify_seals(
    tokens: Iterable[bytes], belongs: Callable[[Seal], bool], keys: PublicKeys, vouched: Collection[str] = ()
) -> VerifiedSeals:
    """Sort one tenant's tokens into good and forged. Where there are no keys, no signature is checked.

    A good seal vouches for the one before it, so chains are walked backwards, and only the last seal of each run has
    its signature checked. The seals with the `vouched` digests are known to be good.
    """
    result, parsed = VerifiedSeals(), []
    for token in set(tokens):
        if seal := signing.parse(token, Seal):
            parsed.append((seal.stamp, token, seal))
        elif countersignature := signing.parse_trusted(token, Countersignature, keys):
            result.countersignatures.append(token)
            for name in countersignature.seals:
                result.vouched_by[name].add(signing.signer(token))
        elif not signing.parse(token, Countersignature):  # one by a key that is no longer trusted says nothing
            result.forged.append(token)

    def is_vouched_for(token: bytes) -> bool:
        own = sha256(token)
        if not result.vouched_by[own] and own not in vouched and signing.parse_trusted(token, Seal, keys):
            result.vouched_by[own].add(signing.signer(token))
        return bool(result.vouched_by[own]) or own in vouched

    previous = ""
    for _, token, seal in sorted(parsed, reverse=True):
        later = result.runs[-1] if result.runs else None
        in_run = later and later.writer == seal.writer and later.first - seal.number <= 1
        if (sha256(token) == previous if in_run else is_vouched_for(token)) and belongs(seal):
            head = result.runs.pop().head if in_run else Head.of(token, seal)
            result.runs.append(Run(seal.writer, seal.number, seal.time, head))
            result.seals[token], previous = seal, seal.previous
        else:
            result.forged.append(token)
    result.seals, result.runs = dict(reversed(result.seals.items())), result.runs[::-1]
    return result


def verify_hour(
    tenant: str, hour: int, tokens: Iterable[bytes], keys: PublicKeys, vouched: Collection[str] = ()
) -> VerifiedSeals:
    """Verify the tokens that are stored under an hour. A seal of another tenant or hour counts as forged."""
    return verify_seals(tokens, lambda seal: seal.is_of(tenant) and hour in seal.hours, keys, vouched)


def newest_heads(heads: Iterable[tuple[str, Head]]) -> dict[str, Head]:
    """Return, for each writer, the furthest of its heads."""
    return dict(sorted(heads, key=lambda item: item[1].number))


def find_gaps(runs: Iterable[Run], heads: Mapping[str, Head], horizon: float) -> Iterator[Finding]:
    """Find the seals that the chains lack, up to their known heads. Seals from before `horizon` may have expired."""
    ends = (Run(writer, head.number + 1, head.time, head) for writer, head in heads.items())
    ordered = sorted((*runs, *ends), key=lambda run: (run.writer, run.first))
    for writer, chain in groupby(ordered, key=lambda run: run.writer):
        reached, time = 0, None
        for run in chain:
            time = run.head.began if time is None else time
            first, last = reached + 1, run.first - 1
            if first <= last and time >= horizon:
                numbers = f"{first} to {last}" if last > first else first
                detail = f"number {numbers} of writer {writer}"
                start, end = sorted((time, run.first_time))
                yield Finding("seals_removed", start, end, last - first + 1, writer, detail, numbers=(first, last))
            if run.head.number > reached:
                reached, time = run.head.number, run.head.time


@dataclass(slots=True)
class _Group:
    """The records that share a stamp and a minute."""

    part: Part | None = None
    """What their seal says of them, if they have one."""
    may_have_expired: bool = False
    found: int = 0
    leaves: list[bytes] = field(default_factory=list)
    statuses: bytearray = field(default_factory=bytearray)
    agrees: bool = False
    """Whether the part's number of records were seen and matched it. Their leaves were then dropped, to save memory."""

    def add(self, fields: list[bytes], values: list[bytes], indexes: list[int]) -> None:
        self.found += len(indexes)
        self.leaves += [hashlib.sha256(fields[index] + values[index]).digest() for index in indexes]  # `leaf`, inlined
        if not (part := self.part):
            return
        if not self.agrees and self.found == part.records and digest(self.leaves) == part.sha256:
            self.agrees, self.leaves = True, []
        else:
            self.statuses += bytes([values[index][STATUS_BYTE] for index in indexes])

    def finding(self, stamp: bytes, minute: int) -> Finding | None:
        expected = self.part.records if self.part else 0
        is_whole = self.found == expected and (self.agrees or not expected)
        if is_whole or (self.may_have_expired and self.found < expected):
            return None
        seen = Counter[str](STATUSES[status] for status in self.statuses if status < len(STATUSES))
        gone = dict(Counter(self.part.statuses) - seen) if self.part and not self.agrees else {}
        subject = sha256(b"%b %d %d %b" % (stamp, minute, self.found, digest(self.leaves).encode()))[:32]
        kind = "changed" if self.found == expected else "added" if self.found > expected else "removed"
        count = abs(self.found - expected) or expected
        return Finding(kind, 60 * minute, 60 * minute + 59, count, subject, gone=gone)  # type: ignore[arg-type]


class Checker:
    """Compares the records of some whole minutes with their seals."""

    def __init__(self, may_lack_seal: Callable[[bytes, int], bool], horizon: float = 0) -> None:
        """`may_lack_seal` takes a stamp and a minute. Records that were sealed before `horizon` may have expired."""
        self._may_lack_seal, self._horizon = may_lack_seal, horizon
        self._groups: dict[tuple[bytes, int], _Group] = {}
        self.waiting: Counter[tuple[bytes, int]] = Counter()
        """The records that have no seal and need none, by stamp and minute."""
        self.losses: Counter[int] = Counter()
        """The records that the seals report as lost, by minute."""

    def expect(self, seal: Seal, is_read: Callable[[int], bool]) -> bool:
        """Expect the seal's records of the minutes that will be read. Returns whether it has any."""
        stamp, parts = seal.stamp.packed(), [part for part in seal.parts if is_read(part.minute)]
        for part in parts:
            self._groups[stamp, part.minute] = _Group(part, seal.time < self._horizon)
            self.losses[part.minute] += part.lost
        return bool(parts)

    def see(self, fields: list[bytes], values: list[bytes]) -> list[bool]:
        """Count and hash some records. Returns, for each, whether a seal names its stamp and minute."""
        members: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        for index, name in enumerate(zip(map(stamp_of, values), minutes_of(fields).tolist(), strict=True)):
            members[name].append(index)
        sealed = [True] * len(fields)
        for name, indexes in members.items():
            if name not in self._groups and (name in self.waiting or self._may_lack_seal(*name)):
                self.waiting[name] += len(indexes)
            else:
                self._groups.setdefault(name, _Group()).add(fields, values, indexes)
            if name in self.waiting or not self._groups[name].part:
                for index in indexes:
                    sealed[index] = False
        return sealed

    def findings(self, reported_losses: Mapping[int, int] | None = None) -> Iterator[Finding]:
        """Yield what differs from the seals. `reported_losses` are Redis's counts of lost records, by minute."""
        yield from filter(None, (group.finding(*name) for name, group in self._groups.items()))
        hidden = self.losses - Counter(reported_losses) if reported_losses is not None else {}
        for minute, count in hidden.items():
            yield Finding("loss_hidden", 60 * minute, 60 * minute + 59, count, f"{minute} hides {count}")

    def state_of(self, field: bytes, value: bytes) -> Literal["intact", "unsealed", "broken"]:
        """Return what the seals say of one of the records that were seen."""
        if not (group := self._groups.get((stamp_of(value), minute_of(field)))):
            return "unsealed"
        return "intact" if group.agrees and not group.leaves else "broken"

    def counts(self) -> tuple[int, int]:
        """Return how many records were checked against a seal, and how many could not be."""
        groups = self._groups.values()
        sealed = sum(group.found for group in groups if group.part and (group.agrees or not group.may_have_expired))
        return sealed, sum(group.found for group in groups) - sealed + self.waiting.total()
