"""Keyed fingerprints of what a tenant was served, format version 1. They hold no text.

A choice is cut into blocks of BLOCK tokens, and each block is hashed under a secret.

dandyroll:f:TENANT:FIELD            one choice's Fingerprints
dandyroll:i:TENANT:DIGEST SLOT      the FIELD of a choice that holds this block; every other block is listed
dandyroll:fingerprinted:TENANT      the key ids and tokenizers in use, each scored by when it expires

Many requests can hold the same block. A few slots keep several of them, while every entry expires
with its own request and a look-up reads a fixed number of entries.
"""

import hashlib
import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from dandyroll_engine.arrays import Ints
from dandyroll_gateway.ledger.connection import Client
from dandyroll_policies.config import Config

if TYPE_CHECKING:
    from dandyroll_engine.carrier import Generation

VERSION = 1
BLOCK, SLOTS = 12, 4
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


decode = msgspec.msgpack.Decoder(Fingerprints).decode


def choice_key(tenant: str, field: bytes) -> bytes:
    return f"dandyroll:f:{tenant}:".encode() + field


def index_prefix(tenant: str) -> bytes:
    return f"dandyroll:i:{tenant}:".encode()


def _in_use_key(tenant: str) -> str:
    return f"dandyroll:fingerprinted:{tenant}"


def block_digests(key: int, tenant: str, tokens: Ints, starts: Iterable[int]) -> list[bytes]:
    secret = hashlib.blake2s(key.to_bytes(8) + tenant.encode(), person=b"served-1").digest()
    keyed, packed = hashlib.blake2s(key=secret, digest_size=8), tokens.astype("<u4").tobytes()

    def digest(start: int) -> bytes:
        block = keyed.copy()
        block.update(packed[4 * start : 4 * (start + BLOCK)])
        return block.digest()

    return list(map(digest, starts))


def fingerprints(config: Config, tenant_name: str, generation: "Generation", tokenizer: str) -> bytes:
    """Empty for a choice that is too short to match. A tenant without a key borrows the folder's first."""
    blocks = len(generation.tokens) // BLOCK
    if blocks < LEAST_BLOCKS:
        return b""
    marks = (mark for policy in config.tenants[tenant_name].policies for mark in policy.marks)
    key = next((mark.key for mark in marks), None) or min(config.keys)
    digests = block_digests(config.keys[key], tenant_name, generation.tokens, range(0, blocks * BLOCK, BLOCK))
    surprisal = np.fmin(np.fmax(-generation.logprobs[: blocks * BLOCK], 0), 50)  # NaN counts as 0
    centinats = (100 * surprisal.reshape(blocks, BLOCK).sum(axis=1)).astype(int).tolist()
    return msgspec.msgpack.encode(Fingerprints(VERSION, key, tokenizer, digests, centinats))


def queue_writes(pipeline: Client, tenant_name: str, field: bytes, packed: bytes, expires: float) -> None:
    if not packed or expires <= time.time():
        return
    stored, until, prefix = decode(packed), math.ceil(expires), index_prefix(tenant_name)
    pipeline.zadd(_in_use_key(tenant_name), {msgspec.json.encode([stored.key, stored.tokenizer]): until}, gt=True)
    pipeline.execute_command("SET", choice_key(tenant_name, field), packed, "EXAT", until)
    for digest in stored.digests[::2]:
        slot = hashlib.blake2s(digest + field).digest()[0] % SLOTS
        pipeline.execute_command("SET", b"%b%b%d" % (prefix, digest, slot), field, "EXAT", until)


def in_use(client: Client, tenant: str) -> list[tuple[str, str]]:
    """The key id and tokenizer of each kind of fingerprint that the tenant still has."""
    members = client.zrange(_in_use_key(tenant), time.time(), "+inf", byscore=True)
    return [msgspec.json.decode(member, type=tuple[str, str]) for member in members]
