"""A key's own false-positive rate, measured on unmarked text, and the thresholds that follow from it.

A p-value is right on average over keys. Phrases that many texts share score the same in all of them,
so one key can be somewhat worse than the average and another better.
"""

import math
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np
from scipy import special

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats
from dandyroll_engine.files import atomic_write
from dandyroll_engine.watermark import Watermark

VERSION = 1
LEVELS = (0.001, 0.01)
LEAST_PASSAGES = 100


class Level(msgspec.Struct, frozen=True):
    """What was measured at one nominal false-positive rate."""

    nominal: float
    false_positives: int
    interval: tuple[float, float]
    """The 95% interval of the measured rate."""
    threshold: float | None
    """The p-value that keeps the rate at `nominal`, never above it. None where the passages were too few."""


class Calibration(msgspec.Struct, frozen=True):
    """One key's thresholds for one kind of test. Its fields are those of the stored file."""

    scheme: str
    context_width: int
    tokenizer: str | None
    rescored: bool
    passages: int
    levels: tuple[Level, ...]
    time: datetime

    def fits(self, mark: Watermark, tokenizer: str | None) -> bool:
        same_test = (self.scheme, self.context_width) == (mark.scheme, mark.context_width)
        return same_test and (tokenizer is None or self.tokenizer in (None, tokenizer))

    def adjusted(self, p_value: float) -> float:
        """Scale a p-value so that each threshold becomes its nominal level. Beyond them the nearest factor holds."""
        thresholds, nominals = self._curve()
        return p_value * math.exp(np.interp(math.log(max(p_value, 1e-300)), thresholds, nominals - thresholds))

    def threshold(self, nominal: float) -> float:
        """Return the inverse of `adjusted`."""
        thresholds, nominals = self._curve()
        return nominal * math.exp(np.interp(math.log(nominal), nominals, thresholds - nominals))

    def _curve(self) -> Floats:
        return np.asarray(np.log([(level.threshold, level.nominal) for level in self.levels if level.threshold]).T)


def interval(count: int, trials: int) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of a rate, at 95%."""
    low = special.betaincinv(count, trials - count + 1, 0.025) if count else 0
    high = special.betaincinv(count + 1, trials - count, 0.975) if count < trials else 1
    return float(low), float(high)


def measure(p_values: Floats, mark: Watermark, tokenizer: str | None, *, rescored: bool) -> Calibration:
    """Calibrate on unmarked passages. A new one falls below the k-th of n p-values with a chance of k / (n + 1)."""
    passages, ordered = len(p_values), np.sort(p_values)
    if passages < LEAST_PASSAGES:
        raise DetectionError(f"calibration needs at least {LEAST_PASSAGES} different passages, and got {passages}")

    def level(nominal: float) -> Level:
        count, rank = int((p_values <= nominal).sum()), int(nominal * (passages + 1))
        threshold = float(np.clip(ordered[rank - 1], 1e-300, nominal)) if rank else None
        return Level(nominal, count, interval(count, passages), threshold)

    now = datetime.now(UTC).replace(microsecond=0)
    return Calibration(mark.scheme, mark.context_width, tokenizer, rescored, passages, tuple(map(level, LEVELS)), now)


class _File(msgspec.Struct):
    version: int
    calibrations: tuple[Calibration, ...]


def _path_of(keys_folder: Path, key_id: str) -> Path:
    return keys_folder / f"{key_id}.calibration.json"


def read_calibrations(keys_folder: Path, key_id: str) -> tuple[Calibration, ...]:
    """Return a key's stored calibrations. A key that was never calibrated has none."""
    path = _path_of(keys_folder, key_id)
    try:
        stored = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_File)
    except FileNotFoundError:
        return ()
    except (OSError, ValueError) as error:
        raise DetectionError(f"{path}: {error}; delete it or calibrate again") from None
    if stored.version != VERSION:
        raise DetectionError(f"{path}: format version {stored.version}; this Dandyroll reads up to {VERSION}")
    return stored.calibrations


def store_calibration(keys_folder: Path, key_id: str, new: Calibration) -> None:
    """Add a calibration to the key's file, in place of an earlier one of the same kind."""

    def kind(calibration: Calibration) -> object:
        return calibration.scheme, calibration.context_width, calibration.tokenizer, calibration.rescored

    kept = [old for old in read_calibrations(keys_folder, key_id) if kind(old) != kind(new)]
    with atomic_write(_path_of(keys_folder, key_id)) as file:
        file.write(msgspec.json.format(msgspec.json.encode(_File(VERSION, (*kept, new)))) + b"\n")
