"""Seals: what one writer put into one tenant's ledger, signed, and chained to its seal before.

A record names its seal by a stamp: the writer's id and the seal's number. A writer opens its chain with an empty seal
before it delivers a record, and closes it when it goes idle or stops. So a record can wait for its seal only
while the chain is open.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

import msgspec

from dandyroll_gateway.ledger.record import STAMP_BYTES, STATUS_BYTE, STATUSES, VERSION, padded

_STAMP = struct.Struct("<QI")


class Stamp(NamedTuple):
    writer: str
    """Sixteen hex digits."""
    number: int

    def packed(self) -> bytes:
        return _STAMP.pack(int(self.writer, 16), self.number)

    @classmethod
    def unpacked(cls, packed: bytes) -> Self:
        writer, number = _STAMP.unpack(packed)
        return cls(f"{writer:016x}", number)


NO_STAMP = bytes(_STAMP.size)


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A seal's records of one minute."""

    minute: int
    statuses: dict[str, int]
    sha256: str
    lost: int = 0
    """Records that the writer reported as lost."""

    @property
    def records(self) -> int:
        return sum(self.statuses.values())


class Seal(msgspec.Struct, frozen=True):
    tenant: str
    writer: str
    number: int
    previous: str
    """The SHA-256 of the seal before, as signed."""
    time: int
    began: int
    """The time of the chain's first seal."""
    open: bool
    parts: tuple[Part, ...] = ()
    version: int = 1

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.writer, self.number)


class Head(msgspec.Struct, frozen=True, array_like=True):
    """How far a chain has come."""

    number: int = 0
    sha256: str = ""
    time: int = 0
    began: int = 0
    open: bool = False

    @classmethod
    def of(cls, seal: Seal, token: bytes) -> Self:
        return cls(seal.number, sha256(token), seal.time, seal.began, seal.open)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def stamped(value: bytes, stamp: bytes) -> bytes:
    if value[0] < VERSION:  # from the spool of an earlier version
        value = bytes([VERSION]) + padded(value)[1:]
    return value[: STAMP_BYTES.start] + stamp + value[STAMP_BYTES.stop :]


def stamp_of(value: bytes) -> bytes:
    return value[STAMP_BYTES] if len(value) >= STAMP_BYTES.stop and value[0] > 1 else NO_STAMP


def leaf(field: bytes, value: bytes) -> bytes:
    return hashlib.sha256(field + value).digest()


def digest(leaves: Iterable[bytes]) -> str:
    """Sorted, since Redis keeps no order."""
    return sha256(b"".join(sorted(leaves)))


class PartInMaking:
    def __init__(self) -> None:
        self.lost = 0
        self._statuses: dict[bytes, int] = {}

    def add(self, field: bytes, value: bytes) -> None:
        self._statuses[leaf(field, value)] = value[STATUS_BYTE]

    def finished(self, minute: int) -> Part:
        counts = sorted(Counter(self._statuses.values()).items())
        statuses: dict[str, int] = {STATUSES[status]: count for status, count in counts}
        return Part(minute, statuses, digest(self._statuses), self.lost)
