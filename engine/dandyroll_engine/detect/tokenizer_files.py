"""A model's tokenizer, from whichever file it ships: Hugging Face's, SentencePiece's, Mistral's or tiktoken's."""

import base64
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dandyroll_engine.detect.result import DetectionError

_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "spiece.model", "tiktoken.model", "qwen.tiktoken")
_USUAL_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""A tiktoken file does not say how text is split into words. Its models all use this, or nearly."""


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    """With no token added before or after."""
    decode: Callable[[Sequence[int]], str]
    size: int
    """Without the special tokens of a chat template."""
    full_size: int


@lru_cache(maxsize=16)
def load_tokenizer(name: str) -> Tokenizer:
    """`name` is on the Hugging Face hub, or is a tokenizer's file or its folder."""
    try:
        path = _file_of(name)
        if path.suffix == ".json":
            return _tekken(path) if path.name.startswith("tekken") else _hugging_face(path)
        data = path.read_bytes()
        return _tiktoken(data) if data[:100].isascii() and data[:1] != b"\n" else _sentencepiece(data)
    except Exception as error:  # these libraries raise no narrower type
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise DetectionError(f"the tokenizer {name} cannot be loaded: {cause}") from None


@lru_cache(maxsize=256)
def same_vocabulary(first: str, second: str) -> bool:
    """Added tokens may differ, as between a base model and its chat version."""
    one, other = load_tokenizer(first), load_tokenizer(second)
    sample = list(range(one.size // 2, one.size, 97))
    return one.size == other.size and one.decode(sample) == other.decode(sample)


@lru_cache(maxsize=1 << 17)
def piece_of(tokenizer: str, token: int) -> str:
    """A token's text. SentencePiece drops the space of a first token, so it is read after another."""
    decode = load_tokenizer(tokenizer).decode
    return decode([token, token])[len(decode([token])) :]


def _file_of(name: str) -> Path:
    if (path := Path(name)).is_file():
        return path
    if path.is_dir():
        found = [path / file for file in _FILES if (path / file).exists()]
    else:
        import huggingface_hub as hub

        found = [Path(cached) for file in _FILES if isinstance(cached := hub.try_to_load_from_cache(name, file), str)]
        if not found and (there := next((file for file in _FILES if hub.file_exists(name, file)), None)):
            found = [Path(hub.hf_hub_download(name, there))]
    if not found:
        raise FileNotFoundError(f"found none of {', '.join(_FILES)}")
    return found[0]


def _hugging_face(path: Path) -> Tokenizer:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(loaded, "compile"):  # from tokenizers 1.0
        loaded.truncation = loaded.padding = None
        loaded = loaded.compile()
        encode_batch = loaded.encode_batch
    else:
        loaded.no_truncation()
        loaded.no_padding()
        encode_batch = loaded.encode_batch_fast
    return Tokenizer(
        lambda text: list(encode_batch([text], add_special_tokens=False)[0].ids),
        lambda ids: loaded.decode(ids, skip_special_tokens=False),
        loaded.get_vocab_size(False),
        loaded.get_vocab_size(True),
    )


def _sentencepiece(data: bytes) -> Tokenizer:
    import sentencepiece

    loaded = sentencepiece.SentencePieceProcessor(model_proto=data)
    return Tokenizer(loaded.encode, loaded.decode, len(loaded), len(loaded))


def _tiktoken(data: bytes) -> Tokenizer:
    rows = map(bytes.split, filter(None, data.splitlines()))
    return _by_rank({base64.b64decode(piece): int(rank) for piece, rank in rows}, _USUAL_SPLIT)


def _tekken(path: Path) -> Tokenizer:
    """Its ids begin after those of the special tokens."""
    stored = json.loads(path.read_bytes())
    special, size = stored["config"]["default_num_special_tokens"], stored["config"]["default_vocab_size"]
    ranks = {base64.b64decode(row["token_bytes"]): row["rank"] + special for row in stored["vocab"][: size - special]}
    return _by_rank(ranks, stored["config"]["pattern"])


def _by_rank(ranks: dict[bytes, int], split: str) -> Tokenizer:
    import tiktoken

    loaded = tiktoken.Encoding("model", pat_str=split, mergeable_ranks=ranks, special_tokens={})
    known = range(min(ranks.values()), loaded.n_vocab)
    return Tokenizer(
        loaded.encode_ordinary,
        lambda ids: loaded.decode([token for token in ids if token in known]),
        loaded.n_vocab,
        loaded.n_vocab + 4096,  # its special tokens follow, and only the model's code lists them
    )
