"""From text as people bring it to the token ids that a model wrote."""

import struct
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from dandyroll_engine.arrays import Ints
from dandyroll_engine.detect.result import DetectionError

MAX_CHARACTERS = MAX_TOKENS = 5_000_000


class Tokens:
    """A text's token ids, and on demand where each stands in the text."""

    def __init__(self, content: str | Sequence[int] | Ints, tokenizer: str | None) -> None:
        self._text = content if isinstance(content, str) else None
        if isinstance(content, str):
            if tokenizer is None:
                raise DetectionError("no tokenizer is known: give that of the model that may have written the text")
            if len(content) > MAX_CHARACTERS:
                raise DetectionError(f"the text has more than {MAX_CHARACTERS:,} characters; split it")
            self._tokenizer = load_tokenizer(tokenizer)
            content = self._tokenizer.encode_batch_fast([content], add_special_tokens=False)[0].ids
        self.ids = token_array(content)

    @cached_property
    def _offsets(self) -> list[tuple[int, int]]:
        """Tracking them slows the tokenizer by half, and most texts never need them."""
        return list(self._tokenizer.encode(self._text, add_special_tokens=False).offsets)

    def characters(self, start: int, end: int) -> tuple[int, int] | tuple[None, None]:
        return (None, None) if self._text is None else (self._offsets[start][0], self._offsets[end - 1][1])

    def edges(self) -> Ints:
        """0, then the character at which each token ends. For a text only."""
        return np.array([0, *(end for _, end in self._offsets)])


def token_array(ids: Sequence[int] | Ints) -> Ints:
    if len(ids) > MAX_TOKENS:
        raise DetectionError(f"there are more than {MAX_TOKENS:,} token ids; split them")
    try:
        packed = struct.pack(f"{len(ids)}I", *(ids.tolist() if isinstance(ids, np.ndarray) else ids))
    except struct.error:
        raise DetectionError("a token id is an integer from 0 to 2**32 - 1") from None
    return np.frombuffer(packed, np.uint32).astype(np.int64)


@lru_cache(maxsize=16)
def load_tokenizer(name: str) -> Tokenizer:
    """`name` is on the Hugging Face hub, or is a tokenizer.json or its folder.

    It first undoes what saving and pasting do to a text. Offsets still refer to the text as given.
    """
    try:
        tokenizer = Tokenizer.from_file(str(_tokenizer_file(name)))
    except Exception as error:  # tokenizers raises no narrower type
        raise DetectionError(f"the tokenizer {name} cannot be loaded: {str(error).splitlines()[0]}") from None
    steps = [
        normalizers.Replace(Regex("[\ufeff\u00ad]"), ""),  # a BOM or a soft hyphen
        normalizers.Replace("\u00a0", " "),
        normalizers.Replace(Regex("\r\n?"), "\n"),
        normalizers.NFC(),
        normalizers.Strip(),
    ]
    tokenizer.normalizer = normalizers.Sequence([*steps, tokenizer.normalizer] if tokenizer.normalizer else steps)
    tokenizer.post_processor = None  # some trim the offsets
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _tokenizer_file(name: str) -> Path:
    if (path := Path(name)).exists():
        return path / "tokenizer.json" if path.is_dir() else path
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, "tokenizer.json"))


@lru_cache(maxsize=256)
def same_vocabulary(first: str, second: str) -> bool:
    """Added tokens may differ, as between a base model and its chat version."""
    return first == second or load_tokenizer(first).get_vocab(False) == load_tokenizer(second).get_vocab(False)
