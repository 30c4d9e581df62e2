"""The history of the watermark keys, which never expires: the value that each marked text with, and its age.

dandyroll:keys:first, :last     "ID FINGERPRINT", scored by its first and last use, to notice an overwritten key file
dandyroll:commitments           each key's signed commitment; STATE/commitments.json is this replica's copy
"""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import ClassVar, NamedTuple

import msgspec

from dandyroll_engine.files import atomic_write
from dandyroll_engine.keys import commitment_of
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.signing import SigningError
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import FAILURES, Client, connect
from dandyroll_policies.config import Config

COMMITMENTS = "dandyroll:commitments"

_commitment_of = lru_cache(maxsize=4096)(commitment_of)


class ChangedKey(NamedTuple):
    """A key whose file no longer has the value under which it marked text between these Unix times."""

    key: str
    first: float
    last: float


@lru_cache(maxsize=4096)
def key_fingerprint(key_id: str, value: int) -> str:
    """Return a short digest of a key's value. It is slow on purpose, since a key has only 64 bits.

    A guess at this takes 256 kB and some 8,000 Salsa20/8 blocks; a guess against marked text, some dozen Philox blocks.
    The salt leaves nothing to gain from attacking several keys at once.
    """
    salt = f"dandyroll key {key_id}".encode()
    return f"{key_id} {hashlib.scrypt(value.to_bytes(8), salt=salt, n=256, r=8, p=1, dklen=4).hex()}"


def changed_keys(client: Client, keys: Mapping[str, int]) -> list[ChangedKey]:
    """Return the keys that have marked text under another value than they have in `keys`, oldest first."""
    changed = []
    for member, first, last in store.read_uses(client, store.FIRST_USED, store.LAST_USED):
        key_id = member.partition(" ")[0]
        if key_id in keys and member != key_fingerprint(key_id, keys[key_id]):
            changed.append(ChangedKey(key_id, first, last))
    return changed


class Commitment(msgspec.Struct, frozen=True):
    """A signed statement that a key existed at a time. It names no key and no tenant, so anyone may have it."""

    TYP: ClassVar[str] = "dandyroll-commitment"

    value: str
    """From `dandyroll_engine.keys.commitment_of`."""
    time: int
    after_first_use: bool
    """Whether the key may have marked text before that time, as one from before an upgrade has."""


def read_commitments(client: Client) -> dict[str, bytes]:
    """Return each commitment as it was signed, under its value. The signatures are not checked."""
    return {value.decode("latin-1"): token for value, token in sorted(store.read_hash(client, COMMITMENTS).items())}


def commit_keys(config: Config, redis_url: str) -> None:
    """Sign a commitment for each key that has none, and make Redis and the state folder hold the earliest of each.

    Call it before a config serves. While Redis is away, the commitments wait in the state folder.
    """
    with suppress(SigningError, *FAILURES), connect(redis_url, timeout=2) as client:  # `check` tells of a bad key file
        _commit_keys(client, config)


def _commit_keys(client: Client, config: Config) -> None:
    keys_folder, path = config.folder / "keys", config.state_folder / "commitments.json"
    if not (own := signing.OwnKey.read(keys_folder)).key:
        return
    kept: list[Commitment] = []
    with suppress(FileNotFoundError, msgspec.DecodeError):
        kept = msgspec.json.decode(path.read_bytes(), type=list[Commitment])
    tokens, unused, trusted = {}, set(), signing.trusted_keys(keys_folder)
    with suppress(*FAILURES):  # without Redis, no key is known to be unused
        tokens = read_commitments(client)
        unused = config.keys.keys() - {use.watermark.key for use in store.read_served(client)}
    published = {value: signing.parse_trusted(token, Commitment, trusted) for value, token in tokens.items()}
    known = [*kept, *(one for value, one in published.items() if one and one.value == value)]
    earliest = {one.value: one for one in sorted(known, key=lambda one: (one.time, one.after_first_use), reverse=True)}
    for key_id, secret in config.keys.items():
        value = _commitment_of(key_id, secret)
        earliest.setdefault(value, Commitment(value, int(time.time()), key_id not in unused))

    if set(earliest.values()) != set(kept):
        with suppress(OSError):  # Redis may still take them
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(msgspec.json.encode(list(earliest.values())))
    for value, one in earliest.items():
        if one != published.get(value) or own.supersedes({signing.signer(tokens[value])}):
            client.hset(COMMITMENTS, value, signing.sign(one, own.key))
