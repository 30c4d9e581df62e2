"""Keyed fingerprints of what a tenant was served. They hold no text.

A choice is cut into blocks, and each block is hashed under a secret. In format version 2 a block is a run of words,
which copying leaves alone. In version 1, which is only read, it is a run of tokens.

dandyroll:f:TENANT:FIELD            one choice's Fingerprints
dandyroll:i:TENANT:DIGEST SLOT      the FIELD of a choice that holds this block; every other block is listed
dandyroll:fingerprinted:TENANT      the key ids and tokenizers in use in version 1, each scored by when it expires
dandyroll:fingerprinted2:TENANT     the same for version 2

Many requests can hold the same block. A few slots keep several of them, while every entry expires
with its own request and a look-up reads a fixed number of entries.
"""

import hashlib
import math
import time
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec
import numpy as np

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.normalization.characters import words_of
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.record import time_of
from dandyroll_policies.config import Config

VERSION = 2
BLOCK_TOKENS, BLOCK_WORDS, SLOTS = 12, 8, 4
LEAST_BLOCKS = 2
"""A single block is a phrase that anyone might write."""


class Fingerprints(msgspec.Struct, array_like=True, frozen=True):
    version: int
    key: str
    """The id of the watermark key from which the secret derives. Rotation keeps the file."""
    tokenizer: str
    digests: list[bytes]
    centinats: list[int]
    """The surprisal of each block."""
    tokens_a_word: float = 1


decode = msgspec.msgpack.Decoder(Fingerprints).decode


def choice_key(tenant: str, field: bytes) -> bytes:
    return f"dandyroll:f:{tenant}:".encode() + field


def index_prefix(tenant: str) -> bytes:
    return f"dandyroll:i:{tenant}:".encode()


def _in_use_key(tenant: str, version: int) -> str:
    return f"dandyroll:fingerprinted{version if version > 1 else ''}:{tenant}"


def word_digests(secret: int, tenant: str, words: Sequence[str], starts: Iterable[int]) -> list[bytes]:
    return _digests(secret, tenant, 2, (" ".join(words[start : start + BLOCK_WORDS]).encode() for start in starts))


def token_digests(secret: int, tenant: str, tokens: Ints, starts: Iterable[int]) -> list[bytes]:
    packed = tokens.astype("<u4").tobytes()
    return _digests(secret, tenant, 1, (packed[4 * start : 4 * (start + BLOCK_TOKENS)] for start in starts))


def _digests(secret: int, tenant: str, version: int, blocks: Iterable[bytes]) -> list[bytes]:
    derived = hashlib.blake2s(secret.to_bytes(8) + tenant.encode(), person=b"served-%d" % version).digest()
    return [hashlib.blake2s(block, key=derived, digest_size=8).digest() for block in blocks]


def fingerprint_words(config: Config, tenant_name: str, text: str, logprobs: Floats, tokenizer: str) -> bytes:
    """Empty for a choice that is too short to match. A tenant without a key borrows the folder's first."""
    words = words_of(text)
    if (blocks := len(words) // BLOCK_WORDS) < LEAST_BLOCKS:
        return b""
    marks = (mark for policy in config.tenants[tenant_name].policies for mark in policy.marks)
    key_id = next((mark.key for mark in marks), None) or min(config.keys)
    digests = word_digests(config.keys[key_id], tenant_name, words, range(0, blocks * BLOCK_WORDS, BLOCK_WORDS))
    # Without a tokenizer, the tokens are taken to be spread evenly over the words.
    tokens_a_word = len(logprobs) / len(words)
    surprisal = np.append(0, np.fmin(np.fmax(-logprobs, 0), 50).cumsum())  # NaN counts as 0
    edges = (np.arange(blocks + 1) * BLOCK_WORDS * tokens_a_word).astype(int)
    centinats = (100 * np.diff(surprisal[edges])).astype(int).tolist()
    return msgspec.msgpack.encode(Fingerprints(VERSION, key_id, tokenizer, digests, centinats, tokens_a_word))


def queue_writes(pipeline: Client, tenant_name: str, field: bytes, packed: bytes, expires: float) -> None:
    if packed and expires > time.time():
        _queue_writes(pipeline, tenant_name, field, packed, expires)


def _queue_writes(pipeline: Client, tenant_name: str, field: bytes, packed: bytes, expires: float) -> None:
    stored, until, prefix = decode(packed), max(1, math.ceil(expires)), index_prefix(tenant_name)
    kind = msgspec.json.encode([stored.key, stored.tokenizer])
    pipeline.zadd(_in_use_key(tenant_name, stored.version), {kind: until}, gt=True)
    pipeline.execute_command("SET", choice_key(tenant_name, field), packed, "EXAT", until)
    for digest in stored.digests[::2]:
        slot = hashlib.blake2s(digest + field).digest()[0] % SLOTS
        pipeline.execute_command("SET", b"%b%b%d" % (prefix, digest, slot), field, "EXAT", until)


def change_retention(client: Client, tenant: str, retention: float) -> None:
    """Of the fingerprints that are stored already."""
    prefix = choice_key(tenant, b"")
    names = client.scan_iter(match=prefix + b"*", count=5000)
    while part := list(islice(names, 500)):
        pipeline = client.pipeline(transaction=False)
        for name in part:
            pipeline.get(name)
        for name, packed in zip(part, pipeline.execute(), strict=True):
            field = name.removeprefix(prefix)
            if packed:
                _queue_writes(pipeline, tenant, field, packed, time_of(field) + retention)
        pipeline.execute()


def in_use(client: Client, tenant: str, version: int) -> list[tuple[str, str]]:
    """The key id and tokenizer of each kind of fingerprint that the tenant still has."""
    members = client.zrange(_in_use_key(tenant, version), time.time(), "+inf", byscore=True)
    return [msgspec.json.decode(member, type=tuple[str, str]) for member in members]
