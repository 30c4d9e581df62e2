"""A text's token ids, and where each stands in the text."""

import itertools
import struct
from collections.abc import Sequence

import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.copies.characters import tidied
from dandyroll_engine.copies.places import places_in
from dandyroll_engine.detect.result import DetectionError
from dandyroll_engine.detect.tokenizer_files import load_tokenizer

MAX_CHARACTERS = MAX_TOKENS = 5_000_000

Content = str | Sequence[int] | Ints
"""A text, or token ids."""


class Tokens:
    def __init__(self, content: Content, tokenizer: str | None, given: str | None = None) -> None:
        """`given` is the text from which `content` was restored, if it was."""
        self._given = None
        if isinstance(content, str):
            if tokenizer is None:
                raise DetectionError("no tokenizer is known: give that of the model that may have written the text")
            check_length(content)
            self._given, self._tokenizer = given or content, load_tokenizer(tokenizer)
            content = self._tokenizer.encode(content if given else tidied(content).strip())
        self.ids = token_array(content)

    def characters(self, bounds: Sequence[tuple[int, int]]) -> list[tuple[int, int]] | list[tuple[None, None]]:
        """Where each stretch of tokens starts and ends in the text as given."""
        if self._given is None or not bounds:
            return [(None, None)] * len(bounds)
        cuts = sorted({0, len(self.ids), *itertools.chain(*bounds)})
        pieces = [self._tokenizer.decode(self.ids[start:end].tolist()) for start, end in itertools.pairwise(cuts)]
        offsets = np.cumsum([0, *map(len, pieces)])[np.searchsorted(cuts, bounds)]
        return places_in(self._given, "".join(pieces), offsets)

    def edges(self) -> Floats:
        """0, then about the share of the text that lies before the end of each token. For a text only."""
        distinct, which = np.unique(self.ids, return_inverse=True)
        lengths = np.array([len(self._tokenizer.decode([token]).strip()) + 1e-3 for token in distinct.tolist()])
        return np.append(0, lengths[which].cumsum() / lengths[which].sum())


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise DetectionError(f"the text has more than {MAX_CHARACTERS:,} characters; split it")


def token_array(ids: Sequence[int] | Ints) -> Ints:
    if len(ids) > MAX_TOKENS:
        raise DetectionError(f"there are more than {MAX_TOKENS:,} token ids; split them")
    try:
        packed = struct.pack(f"{len(ids)}I", *(ids.tolist() if isinstance(ids, np.ndarray) else ids))
    except struct.error:
        raise DetectionError("a token id is an integer from 0 to 2**32 - 1") from None
    return np.frombuffer(packed, np.uint32).astype(np.int64)
