"""The marks to look for, and their keyed values in a text."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dandyroll_engine.arrays import Ints, Keys, Words
from dandyroll_engine.detect.calibration import Calibration
from dandyroll_engine.jit import compiled
from dandyroll_engine.prf import text_words
from dandyroll_engine.schemes import Scheme, scheme_of
from dandyroll_engine.watermark import Watermark


@dataclass(frozen=True)
class Candidate:
    """A mark to look for: a key with its scheme, and the tokenizer of the model that it marked."""

    mark: Watermark
    secret: int = field(repr=False)
    tokenizer: str | None = None
    """A name on the Hugging Face hub, a folder or a file. Token ids need none."""
    tenants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    calibrations: tuple[Calibration, ...] = ()
    """The key's calibrations. Any that were made for another scheme, width or tokenizer are ignored."""
    tie_margin: float | None = None
    """Set where the policy marks near-greedy requests among near ties."""

    def calibration(self, *, rescored: bool) -> Calibration | None:
        """Return the calibration that fits. The text-only one stands in where none was made with a scorer."""
        fitting = {
            calibration.rescored: calibration
            for calibration in self.calibrations
            if calibration.fits(self.mark, self.tokenizer)
        }
        return fitting.get(rescored) or fitting.get(False)


class Family(NamedTuple):
    """Candidates that differ only in their key, and so are tested together."""

    tokenizer: str | None
    scheme: Scheme
    width: int
    tie_margin: float | None
    candidates: list[Candidate]
    subkeys: Keys
    """(candidates, subkeys)"""

    def words(self, subkeys: Keys, tokens: Ints, positions: Ints) -> Words:
        """Return the 32-bit keyed hash of each token at these positions, shaped (rows, subkeys, positions)."""
        return _words_at(subkeys, tokens, self.width, positions)


def families_of(candidates: Iterable[Candidate]) -> list[Family]:
    """Sort candidates into families. Candidates that no test can tell apart become one, and are paid for once."""
    merged: dict[tuple[str | None, Scheme, int, int], Candidate] = {}
    for candidate in candidates:
        identity = candidate.tokenizer, scheme_of(candidate.mark), candidate.mark.context_width, candidate.secret
        first = merged.get(identity, candidate)
        tenants, models = sorted({*first.tenants, *candidate.tenants}), sorted({*first.models, *candidate.models})
        margin = first.tie_margin or candidate.tie_margin
        merged[identity] = replace(first, tenants=tuple(tenants), models=tuple(models), tie_margin=margin)
    families: dict[tuple[str | None, Scheme, int, float | None], list[Candidate]] = defaultdict(list)
    for (tokenizer, scheme, width, _), candidate in merged.items():
        families[tokenizer, scheme, width, candidate.tie_margin].append(candidate)
    return [
        Family(tokenizer, scheme, width, margin, members, np.stack([scheme.subkeys(each.secret) for each in members]))
        for (tokenizer, scheme, width, margin), members in families.items()
    ]


@compiled
def _words_at(subkeys: Keys, tokens: Ints, width: int, positions: Ints) -> Words:
    words = text_words(subkeys.ravel(), tokens, width)
    chosen = np.empty((len(words), len(positions)), np.uint32)
    for row in range(len(words)):
        for column, position in enumerate(positions):
            chosen[row, column] = words[row, np.uint64(position)]
    return chosen.reshape((subkeys.shape[0], subkeys.shape[1], len(positions)))
