"""What a backend's own traffic says of its mark, pooled over records that are each too short to say it."""

from collections import deque

from dandyroll_engine.summary import FATES, Summary

# In nats of likelihood ratio. A sound backend's traffic falls by x with a chance of at most e^-x from each start.
_SUSPICIOUS, _ALARMING, _CONVINCING = 7.0, 14.0, 20.0
_UNKNOWN, _SUSPICIOUS_UNKNOWNS = FATES.index("unknown"), 100


class Evidence:
    """Page's cumulative sums, which a long good past cannot blunt: for each key, and for all keys together."""

    def __init__(self) -> None:
        self.suspects: dict[str, None] = {}
        """Ids of the keys to probe, the oldest suspicion first."""
        self.alarming = False
        self._against: dict[str | None, float] = {}
        self._in_favour = 0.0
        self._recent: deque[float] = deque(maxlen=64)

    def add(self, key_id: str, summary: Summary, *, skewed: bool) -> bool:
        """True each time that the traffic has proved the mark anew."""
        ratio = float(summary.log_ratio)
        if skewed or summary.fates[_UNKNOWN] >= _SUSPICIOUS_UNKNOWNS:
            # The ratio cannot be relied on, but a long reply that shows no mark is worth a probe.
            finding = summary.finding
            if finding == "missing" or (finding == "weak" and not ratio):
                self.suspects[key_id] = None
            return False
        for pool in (key_id, None):
            self._against[pool] = against = max(0.0, self._against.get(pool, 0.0) - ratio)
            if against > _SUSPICIOUS:
                self.suspects[key_id] = None
                self.alarming |= against > _ALARMING
        if ratio in self._recent:  # the same reply again, whose luck must not count twice
            return False
        self._recent.append(ratio)
        self._in_favour = max(0.0, self._in_favour + ratio)
        if proved := self._in_favour > _CONVINCING:
            self._in_favour = 0.0
        return proved

    def settle(self, key_id: str) -> None:
        """A probe has decided about this key."""
        self.suspects.pop(key_id, None)
        self._against.pop(key_id, None)
        self._against.pop(None, None)
        self.alarming = False
