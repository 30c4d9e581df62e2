"""A text's token ids with their places, and a model's tokenizer from whichever file it ships."""

import base64
import itertools
import json
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dandyroll_engine import DetectionError
from dandyroll_engine.arrays import Floats, Ints, Mask
from dandyroll_engine.contexts import NEVER, repeat_distances
from dandyroll_engine.normalization.characters import places_in, tidied
from dandyroll_engine.normalization.versions import Version

Content = str | Sequence[int] | Ints
"""A text, or token ids."""

MAX_CHARACTERS = MAX_TOKENS = 5_000_000

_FILES = (
    "tokenizer.json", "tekken.json", "tokenizer.model", *(f"tokenizer.model.v{version}" for version in (7, 3, 2, 1)),
    "spiece.model", "tiktoken.model", "qwen.tiktoken",
)  # fmt: skip

# A tiktoken file does not say how text is split into words. Kimi's is known by its size.
_ENDING, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_NOT_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_USUAL_SPLIT = rf"{_ENDING}|{_LEAD}\p{{L}}+|{_NOT_WORDS}"
_KIMI_SPLIT = rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?|{_NOT_WORDS}"
_KIMI_SIZE = 163_584

_PROBE = "It's 12345 o'clock,  Zo\u00eb\u2019s \u201cCAF\u00c9\u201d.\n\n- x = f(y)\n\tend \u4e2d\u6587"
"""A text on which two implementations of a tokenizer must agree."""

_SENTENCE_END = r"""[.!?]["')\]*\u201d\u2019]*(?=\s)|[\u3002\uff01\uff1f\u0964]|\n(?![ \t]*[a-z])|\Z"""
_SENTENCE = re.compile(rf"(?:[^\W\d_]|\d{{3}}).*?(?:{_SENTENCE_END})", re.DOTALL)
"""A sentence needs a letter or a long number, so a blank line or a list's number belongs to the next one."""

FREE_WORD, _FREE_OTHER, _FREE_ID = 0.6, 0.2, 0.3
"""The chance that a token was a free choice: if it starts a word, if it does not, and if only its id is known."""

_SEEN_BEFORE = 0.5
"""The factor on that chance where the same two tokens stood earlier."""


class Tokens:
    """A text under one tokenizer: its token ids, and where they stand in the text as given."""

    def __init__(self, content: Content, tokenizer: str | None, versions: Sequence[Version] = ()) -> None:
        """`versions` are encoded in place of the text, if there are any. Token ids are taken as they are."""
        self.tokenizer, self._given = tokenizer, content if isinstance(content, str) else None
        if isinstance(content, str):
            check_length(content)
            versions = versions or [Version(tidied(content).strip(), 1)]
        self.versions, self.chances = versions, [version.chance for version in versions] or [1.0]
        self.ids_by_version = [self.encode(version.text) for version in versions] or [token_array(content)]
        self.ids = self.ids_by_version[0]
        """The ids of the likeliest version."""

    @property
    def _name(self) -> str:
        if self.tokenizer is None:
            raise DetectionError("no tokenizer is known: give that of the model that may have written the text")
        return self.tokenizer

    def encode(self, text: str) -> Ints:
        check_length(text)
        return token_array(load_tokenizer(self._name).encode(text))

    def shares_vocabulary(self, tokenizer: str) -> bool:
        """Return whether the ids mean the same under that tokenizer. Ids of no known tokenizer are taken to."""
        return not self.tokenizer or _same_vocabulary(self.tokenizer, tokenizer)

    def characters(self, bounds: Sequence[tuple[int, int]]) -> list[tuple[int, int]] | list[tuple[None, None]]:
        """Return where each stretch of tokens starts and ends in the text as given."""
        if self._given is None or not bounds:
            return [(None, None)] * len(bounds)
        cuts, decode = sorted({0, len(self.ids), *itertools.chain(*bounds)}), load_tokenizer(self._name).decode
        pieces = [decode(self.ids[start:end].tolist()) for start, end in itertools.pairwise(cuts)]
        offsets = np.cumsum([0, *map(len, pieces)])[np.searchsorted(cuts, bounds)]
        return places_in(self._given, "".join(pieces), offsets)

    def ends(self) -> Floats:
        """Return roughly where each token ends, as a share of the text's length, with a 0 in front."""
        distinct, which = np.unique(self.ids, return_inverse=True)
        decode = load_tokenizer(self._name).decode
        lengths = np.array([len(decode([token]).strip()) + 1e-3 for token in distinct.tolist()])[which]
        return np.append(0, lengths.cumsum() / lengths.sum())

    @cached_property
    def sentence_edges(self) -> Ints:
        """The token at which each sentence starts, then the number of tokens. Ids without a text are one sentence."""
        if self._given is None:
            return np.array([0, len(self.ids)])
        pieces = [piece_of(self._name, token) for token in self.ids.tolist()]
        ends = [sentence.end() for sentence in _SENTENCE.finditer("".join(pieces))]
        inner = np.searchsorted(np.cumsum(list(map(len, pieces))), ends) + 1
        return np.unique(np.concatenate(([0], inner, [len(pieces)])))

    @cached_property
    def free_shares(self) -> Floats:
        """For the tokens of all versions in a row, the chance that each was a free choice, with no model to ask."""
        if self._given is None:
            return np.full(len(self.ids), _FREE_ID)
        return np.concatenate([_free_shares(ids, self._name) for ids in self.ids_by_version])


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise DetectionError(f"the text has more than {MAX_CHARACTERS:,} characters; split it")


def token_array(ids: Content) -> Ints:
    """Check token ids, and return them as an array."""
    if len(ids) > MAX_TOKENS:
        raise DetectionError(f"there are more than {MAX_TOKENS:,} token ids; split them")
    if isinstance(ids, np.ndarray) and ids.dtype == np.uint32:
        return ids.astype(np.int64)
    try:
        packed = struct.pack(f"{len(ids)}I", *(ids.tolist() if isinstance(ids, np.ndarray) else ids))
    except struct.error:
        raise DetectionError("a token id is an integer from 0 to 2**32 - 1") from None
    return np.frombuffer(packed, np.uint32).astype(np.int64)


def _free_shares(ids: Ints, tokenizer: str) -> Floats:
    shapes = _known_shapes(tokenizer)
    for token in set(ids[~shapes[0, ids]].tolist()):
        piece = piece_of(tokenizer, token)
        shapes[:, token] = True, piece[:1] == " ", piece.lstrip(" ")[:1].isalpha(), piece[-1:].isalpha()
    _, after_space, starts_with_letter, ends_with_letter = shapes[:, ids]
    starts_a_word = starts_with_letter & (after_space | ~np.roll(ends_with_letter, 1))
    seen = repeat_distances(np.append(ids, 0), 2)[1:] != NEVER
    return np.where(starts_a_word, FREE_WORD, _FREE_OTHER) * np.where(seen, _SEEN_BEFORE, 1)


@lru_cache(maxsize=16)
def _known_shapes(tokenizer: str) -> Mask:
    """Return a table of each token's shape. It is filled as tokens are met, since decoding them all takes a second."""
    return np.zeros((4, load_tokenizer(tokenizer).full_size), bool)


class Tokenizer(NamedTuple):
    """What detection needs of a tokenizer, whichever library reads its file."""

    encode: Callable[[str], list[int]]
    """Adds no special token before or after."""
    decode: Callable[[Sequence[int]], str]
    size: int
    """The size of the vocabulary without the special tokens of a chat template."""
    full_size: int


@lru_cache(maxsize=16)
def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer by its name on the Hugging Face hub, or from its file or folder."""
    try:
        path = _file_of(name)
        if path.suffix == ".json":
            return _tekken(path) if path.name.startswith("tekken") else _hugging_face(path)
        data = path.read_bytes()
        return _tiktoken(data) if data[:100].isascii() and data[:1] != b"\n" else _sentencepiece(data)
    except Exception as error:  # these libraries raise no narrower type
        cause = str(error).partition("\n")[0] or type(error).__name__
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            cause = "the hub refused it. If the model is gated or private, accept its licence there and set HF_TOKEN"
        raise DetectionError(f"the tokenizer {name} cannot be loaded: {cause}") from None


@lru_cache(maxsize=256)
def _same_vocabulary(first: str, second: str) -> bool:
    """Return whether two tokenizers give the same ids. Added tokens may differ, as in a model's chat version."""
    one, other = load_tokenizer(first), load_tokenizer(second)
    sample = list(range(one.size // 2, one.size, 97))
    return one.size == other.size and one.decode(sample) == other.decode(sample)


@lru_cache(maxsize=1 << 17)
def piece_of(tokenizer: str, token: int) -> str:
    """Return a token's text. SentencePiece drops the space of a first token, so it is read after another."""
    decode = load_tokenizer(tokenizer).decode
    return decode([token, token])[len(decode([token])) :]


@lru_cache(maxsize=16)
def quick_encoder(name: str) -> Callable[[str], Sequence[int] | Ints]:
    """Return an encoder for a corpus. fastokens is five times as fast, but loads slowly and knows only BPE."""
    import fastokens

    encode = load_tokenizer(name).encode
    with suppress(ValueError):
        quick = fastokens.Tokenizer.from_file(str(_file_of(name)))
        quick.no_truncation()
        if quick.encode_batch_flat([_PROBE])[0] == np.array(encode(_PROBE), np.uint32).tobytes():
            return lambda text: np.frombuffer(quick.encode_batch_flat([text])[0], np.uint32)
    return encode


def _file_of(name: str) -> Path:
    if (path := Path(name)).is_file():
        return path
    if path.is_dir():
        found = [path / file for file in _FILES if (path / file).exists()]
    elif not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(
            "there is no such path on this machine. If it is a backend's own path, give that backend a `tokenizer:` "
            "in dandyroll.yaml, with the model's hub name or a copy of its tokenizer"
        )
    else:
        import huggingface_hub as hub
        from huggingface_hub.errors import RemoteEntryNotFoundError

        found = [Path(cached) for file in _FILES if isinstance(cached := hub.try_to_load_from_cache(name, file), str)]
        for file in _FILES if not found else ():
            with suppress(RemoteEntryNotFoundError):
                return Path(hub.hf_hub_download(name, file))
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
    ranks = {base64.b64decode(piece): int(rank) for piece, rank in rows}
    return _by_rank(ranks, _KIMI_SPLIT if len(ranks) == _KIMI_SIZE else _USUAL_SPLIT)


def _tekken(path: Path) -> Tokenizer:
    """Mistral's format, whose ids begin after those of the special tokens."""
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
