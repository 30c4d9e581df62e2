"""Keyed fingerprints of what a tenant was served. They hold no text.

A choice is cut into blocks, and each block is hashed under a secret. In format version 2 a block is a run of words,
which copying leaves alone. In version 1, which is only read, it is a run of tokens.

dandyroll:p:TENANT:HOUR         a hash of that hour's choices, each packed under its handle
dandyroll:blocks:TENANT         a hash from a block's digest and a slot to the handle of a choice that holds the block
dandyroll:kinds:TENANT          the versions, key ids and tokenizers in use, each scored by its latest hour

Many requests can hold the same block. A few slots keep several of them, and a look-up reads a fixed number of entries.
Maintenance deletes an hour's fingerprints with its records.

Versions 0.1 and 0.2 of Dandyroll kept each choice and each slot in a key of its own, under `dandyroll:f:` and
`dandyroll:i:`, and the kinds in `dandyroll:fingerprinted:` and `dandyroll:fingerprinted2:`. `upgrade` rewrites those.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
from redis.exceptions import ResponseError

from dandyroll_engine.arrays import Floats, Ints
from dandyroll_engine.normalization.characters import words_of
from dandyroll_gateway.ledger.records.record import minute_of, time_of
from dandyroll_gateway.ledger.storage.connection import Client
from dandyroll_policies.config import Config

VERSION = 2
BLOCK_TOKENS, BLOCK_WORDS, SLOTS = 12, 8, 4
LEAST_BLOCKS = 2
"""A match needs this many, since a single block is a phrase that anyone might write."""

_DIGEST = 5
"""The bytes of a digest that Redis keeps. A match takes two blocks, and so 80 bits."""

_LISTED = (0, 2)
"""Which of every five blocks are listed, so that a look-up can start from them. Any 50 words hold two."""

_AT_ONCE = 500
"""The choices that one command handles, since Redis serves nobody else while it runs."""


class Fingerprints(msgspec.Struct, array_like=True, frozen=True):
    """The blocks of one choice, as the spool holds them."""

    version: int
    key: str
    """The id of the watermark key from which the secret derives. Rotation keeps the file."""
    tokenizer: str
    digests: list[bytes]
    centinats: list[int]
    """The surprisal of each block."""
    tokens_a_word: float = 1


decode = msgspec.msgpack.Decoder(Fingerprints).decode


class _Packed(msgspec.Struct, array_like=True):
    """A choice's Fingerprints as Redis has them."""

    field: bytes
    version: int
    blocks: bytes
    tokens_a_word: float


_BLOCK = np.dtype([("digest", f"V{_DIGEST}"), ("centinats", "<u2")])
_decode_packed = msgspec.msgpack.Decoder(_Packed).decode


def word_digests(secret: int, tenant: str, words: Sequence[str], starts: Iterable[int]) -> list[bytes]:
    return _digests(secret, tenant, 2, (" ".join(words[start : start + BLOCK_WORDS]).encode() for start in starts))


def token_digests(secret: int, tenant: str, tokens: Ints, starts: Iterable[int]) -> list[bytes]:
    packed = tokens.astype("<u4").tobytes()
    return _digests(secret, tenant, 1, (packed[4 * start : 4 * (start + BLOCK_TOKENS)] for start in starts))


def _digests(secret: int, tenant: str, version: int, blocks: Iterable[bytes]) -> list[bytes]:
    derived = hashlib.blake2s(secret.to_bytes(8) + tenant.encode(), person=b"served-%d" % version).digest()
    return [hashlib.blake2s(block, key=derived, digest_size=8).digest() for block in blocks]


def fingerprint_words(config: Config, tenant_name: str, text: str, logprobs: Floats, tokenizer: str) -> bytes:
    """Return a choice's packed Fingerprints, or nothing if it is too short. A keyless tenant uses the first key."""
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


def _choices_key(tenant: str, hour: int) -> str:
    return f"dandyroll:p:{tenant}:{hour}"


def _blocks_key(tenant: str) -> str:
    return f"dandyroll:blocks:{tenant}"


def _kinds_key(tenant: str) -> str:
    return f"dandyroll:kinds:{tenant}"


def _earlier_kinds_key(tenant: str, version: int) -> str:
    return f"dandyroll:fingerprinted{version if version > 1 else ''}:{tenant}"


def _handle(field: bytes) -> bytes:
    """Return a choice's field less four bytes, which halves its space in Redis. It begins with the time."""
    return field[2:8] + field[10:]


def _hour_of(handle: bytes) -> int:
    return int.from_bytes(handle[:6]) // 3_600_000


def _slots(field: bytes, version: int, digests: Sequence[bytes]) -> list[bytes]:
    """Return where a choice is listed: each listed block's digest, with the one of SLOTS slots that its field picks."""
    listed = digests[::2] if version == 1 else [one for index, one in enumerate(digests) if index % 5 in _LISTED]
    return [digest + bytes([hashlib.blake2s(digest + field).digest()[0] % SLOTS]) for digest in listed]


def write_commands(tenant: str, field: bytes, packed: bytes) -> list[tuple[Any, ...]]:
    """Return the commands that store a choice's packed Fingerprints."""
    stored, handle, hour = decode(packed), _handle(field), minute_of(field) // 60
    digests = [digest[:_DIGEST] for digest in stored.digests]
    blocks = np.array([(one, min(n, 2**16 - 1)) for one, n in zip(digests, stored.centinats, strict=True)], _BLOCK)
    choice = msgspec.msgpack.encode(_Packed(field, stored.version, blocks.tobytes(), stored.tokens_a_word))
    slots = chain.from_iterable((slot, handle) for slot in _slots(field, stored.version, digests))
    return [
        ("ZADD", _kinds_key(tenant), "GT", hour, msgspec.json.encode([stored.version, stored.key, stored.tokenizer])),
        ("HSET", _choices_key(tenant, hour), handle, choice),
        ("HSET", _blocks_key(tenant), *slots),
    ]


def in_use(client: Client, tenant: str, version: int) -> list[tuple[str, str]]:
    """Return the key id and tokenizer of each kind of fingerprint that the tenant still has."""
    kinds = map(msgspec.json.decode, client.zrange(_kinds_key(tenant), 0, -1))
    earlier = client.zrange(_earlier_kinds_key(tenant, version), time.time(), "+inf", byscore=True)
    found = [*(kind[1:] for kind in kinds if kind[0] == version), *map(msgspec.json.decode, earlier)]
    return sorted({(key, tokenizer) for key, tokenizer in found})


def find(
    client: Client, tenant: str, digests: Collection[bytes], since: float, until: float, most: int
) -> Iterator[tuple[bytes, Fingerprints]]:
    """Yield the choices of that time that hold most of these blocks, each with its field and the shared blocks."""
    whole = {digest[:_DIGEST]: digest for digest in digests}
    slots = _in_parts(digest + bytes([slot]) for digest in whole for slot in range(SLOTS))
    handles = filter(None, chain.from_iterable(client.hmget(_blocks_key(tenant), part) for part in slots))
    hits = Counter(handle for handle in handles if since <= int.from_bytes(handle[:6]) / 1000 < until)
    pipeline = client.pipeline(transaction=False)
    for handle, _ in hits.most_common(most):
        pipeline.hget(_choices_key(tenant, _hour_of(handle)), handle)
    found = set()
    for choice in map(_decode_packed, filter(None, pipeline.execute())):
        shared = [(whole[one], n) for one, n in np.frombuffer(choice.blocks, _BLOCK).tolist() if one in whole]
        columns = [digest for digest, _ in shared], [centinats for _, centinats in shared]
        found.add(choice.field)
        yield choice.field, Fingerprints(choice.version, "", "", *columns, choice.tokens_a_word)

    if any(client.exists(_earlier_kinds_key(tenant, version)) for version in (1, 2)):  # not yet upgraded
        get = getattr(client, "mget_nonatomic", client.mget)  # a cluster spreads the keys over its nodes
        prefix = f"dandyroll:i:{tenant}:".encode()
        names = _in_parts(b"%b%b%d" % (prefix, digest, slot) for digest in digests for slot in range(SLOTS))
        fields = filter(None, chain.from_iterable(map(get, names)))
        for field, _ in Counter(field for field in fields if since <= time_of(field) < until).most_common(most):
            if field not in found and (packed := client.get(f"dandyroll:f:{tenant}:".encode() + field)):
                yield field, decode(packed)


def _in_parts(names: Iterable[bytes]) -> Iterator[list[bytes]]:
    remaining = iter(names)
    return iter(lambda: list(islice(remaining, 4 * _AT_ONCE)), [])


def delete_hour(client: Client, tenant: str, hour: int) -> None:
    """Delete the fingerprints of an hour's choices. No command here needs free memory."""
    key = _choices_key(tenant, hour)
    with suppress(ResponseError):  # a key of another type holds none
        choices = client.hscan_iter(key, count=_AT_ONCE)
        while part := list(islice(choices, _AT_ONCE)):
            slots: list[bytes] = []
            for _, packed in part:
                with suppress(ValueError, msgspec.DecodeError):
                    choice = _decode_packed(packed)
                    digests = np.frombuffer(choice.blocks, _BLOCK)["digest"].tolist()
                    slots += _slots(choice.field, choice.version, digests)
            holders = zip(slots, client.hmget(_blocks_key(tenant), slots), strict=True) if slots else ()
            if unused := [slot for slot, handle in holders if handle and _hour_of(handle) == hour]:
                client.hdel(_blocks_key(tenant), *unused)
    if client.unlink(key):
        with suppress(ResponseError):
            client.zremrangebyscore(_kinds_key(tenant), hour, hour)


def upgrade(client: Client, tenant: str) -> None:
    """Rewrite the fingerprints that an earlier version stored, so that they expire with their records."""
    kinds = [_earlier_kinds_key(tenant, version) for version in (1, 2)]
    if not any(map(client.exists, kinds)):
        return
    prefix = f"dandyroll:f:{tenant}:".encode()
    for names in _in_parts(client.scan_iter(prefix + b"*", count=5000)):
        pipeline = client.pipeline(transaction=False)
        for name in names:
            pipeline.get(name)
        for name, packed in zip(names, pipeline.execute(), strict=True):
            for command in write_commands(tenant, name.removeprefix(prefix), packed) if packed else ():
                pipeline.execute_command(*command)
        pipeline.execute()
        client.unlink(*names)
    for names in _in_parts(chain(client.scan_iter(f"dandyroll:i:{tenant}:*", count=5000), map(str.encode, kinds))):
        client.unlink(*names)
