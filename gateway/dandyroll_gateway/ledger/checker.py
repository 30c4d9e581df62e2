"""Compares records with the seals that name them. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dandyroll_gateway.ledger.checkpoint import Tampering
from dandyroll_gateway.ledger.page import minutes_of
from dandyroll_gateway.ledger.record import STATUS_BYTE, STATUSES
from dandyroll_gateway.ledger.seals import Part, Seal, digest, leaf, stamp_of

RECORD_FAULTS = ("removed", "added", "changed")


@dataclass(slots=True)
class _Expected:
    part: Part
    records: int
    found: int = 0
    leaves: list[bytes] = field(default_factory=list)
    statuses: bytearray = field(default_factory=bytearray)
    agrees: bool = False

    def fault(self) -> Tampering | None:
        if self.found == self.records and (self.agrees or not self.records):
            return None
        found = Counter[str](STATUSES[status] for status in self.statuses if status < len(STATUSES))
        lacking = Counter() if self.agrees else Counter(self.part.statuses) - found
        start = 60 * self.part.minute
        if self.found == self.records:
            return Tampering("changed", start, start + 59, self.records, gone=dict(lacking))
        difference = abs(self.found - self.records)
        return Tampering(
            "added" if self.found > self.records else "removed", start, start + 59, difference, gone=dict(lacking)
        )


class Checker:
    def __init__(self) -> None:
        self.sealed = 0
        self.strays: Counter[tuple[bytes, int]] = Counter()
        """Records that no expected seal names, by stamp and minute."""
        self._losses: Counter[int] = Counter()
        self._expected: dict[tuple[bytes, int], _Expected] = {}

    def expect(self, seal: Seal, is_read: Callable[[int], bool]) -> bool:
        """The seal's records of the minutes that are to be read. Whether there are any."""
        stamp, parts = seal.stamp.packed(), [part for part in seal.parts if is_read(part.minute)]
        for part in parts:
            self._expected[stamp, part.minute] = _Expected(part, part.records)
            self._losses[part.minute] += part.lost
        return bool(parts)

    def see(self, fields: list[bytes], values: list[bytes]) -> None:
        groups: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        for index, group in enumerate(zip(map(stamp_of, values), minutes_of(fields).tolist(), strict=True)):
            groups[group].append(index)
        for group, members in groups.items():
            if (expected := self._expected.get(group)) is None:
                self.strays[group] += len(members)
                continue
            self.sealed += len(members)
            expected.found += len(members)
            expected.statuses += bytes([values[index][STATUS_BYTE] for index in members])
            expected.leaves += [leaf(fields[index], values[index]) for index in members]
            if expected.found >= expected.records:  # so that memory holds only the minutes under way
                expected.agrees |= digest(expected.leaves) == expected.part.sha256
                expected.leaves = []
                if expected.agrees:
                    expected.statuses = bytearray()

    def faults(self) -> Iterator[Tampering]:
        return filter(None, (expected.fault() for expected in self._expected.values()))

    def hidden_losses(self, reported: Callable[[], Counter[int]]) -> list[Tampering]:
        """`reported` gives the lost records of each minute, as Redis has them."""
        hidden = self._losses - reported() if self._losses.total() else Counter()
        return [Tampering("loss_hidden", 60 * minute, 60 * minute + 59, count) for minute, count in hidden.items()]

    @property
    def minutes(self) -> set[int]:
        return {minute for _, minute in self._expected}
