"""Finished trials on disk, so that a run can be stopped, resumed, or given another variant. It holds no text."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from dandyroll_gateway.compare.measures import Values
from dandyroll_gateway.compare.prompts import CompareError

_FIRST_LINE = b'{"dandyroll_compare":1}\n'


class Trial(msgspec.Struct):
    name: str
    values: Values
    refusal: str | None = None


def name_of(*whatever_decides_the_result: object) -> str:
    return hashlib.sha256(repr(whatever_decides_the_result).encode(errors="replace")).hexdigest()[:32]


class Journal:
    def __init__(self, path: Path, *, fresh: bool) -> None:
        stored = path.read_bytes() if path.exists() else b""
        if stored and not stored.startswith(_FIRST_LINE):
            raise CompareError(f"{path} is not a journal of `compare`; name another with --journal")
        if fresh or not stored:
            path.write_bytes(stored := _FIRST_LINE)
        self._path = path
        self.trials: dict[str, Trial] = {}
        for line in stored.splitlines():
            with suppress(msgspec.DecodeError):  # a run that was killed may have left half a line
                trial = msgspec.json.decode(line, type=Trial)
                self.trials[trial.name] = trial

    def add(self, trial: Trial) -> None:
        """A refusal is not kept on disk: it is quick to get again, and its cause may be mended."""
        self.trials[trial.name] = trial
        if trial.refusal is None:
            with self._path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(trial))
