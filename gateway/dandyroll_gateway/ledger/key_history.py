"""Which value each key id had when it marked text, so that a key file that was overwritten is noticed.

dandyroll:keys:first, :last     "ID FINGERPRINT", scored by the time of its first and last use; never expire
"""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from dandyroll_gateway.ledger.connection import Client

FIRST_USED, LAST_USED = "dandyroll:keys:first", "dandyroll:keys:last"


class ChangedKey(NamedTuple):
    """Between these Unix times the id marked text under a value that its file no longer has."""

    key: str
    first: float
    last: float


@lru_cache(maxsize=4096)
def key_fingerprint(key_id: str, value: int) -> str:
    """A key has only 64 bits, so a fast hash would be a short cut to it.

    A guess at this takes 256 kB and some 8,000 Salsa20/8 blocks; a guess against marked text, some dozen Philox blocks.
    The salt leaves nothing to gain from attacking several keys at once.
    """
    salt = f"dandyroll key {key_id}".encode()
    return f"{key_id} {hashlib.scrypt(value.to_bytes(8), salt=salt, n=256, r=8, p=1, dklen=4).hex()}"


def changed_keys(client: Client, keys: Mapping[str, int]) -> list[ChangedKey]:
    """Those of `keys`, values by id, that have marked text under another value. Oldest first."""
    last = dict(client.zrange(LAST_USED, 0, -1, withscores=True))
    changed = []
    for member, first in client.zrange(FIRST_USED, 0, -1, withscores=True):
        key_id = member.decode().partition(" ")[0]
        if key_id in keys and member.decode() != key_fingerprint(key_id, keys[key_id]):
            changed.append(ChangedKey(key_id, first, last.get(member, first)))
    return changed
