"""Look a text up among a tenant's fingerprints. A match is a fact about the ledger, not a watermark."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.ledger import fingerprints
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.fingerprints import BLOCK, LEAST_BLOCKS, SLOTS
from dandyroll_gateway.ledger.record import time_of

MOST_MATCHES = 100
_DIGESTS_AT_ONCE = 500
"""Redis serves nobody else during one command."""


class Match(msgspec.Struct):
    request: str
    choice: int
    tenant: str
    time: datetime
    tokens: int
    """At least this many tokens of the text were served in that request."""
    nats: float
    """Their surprisal to the model. With little, anyone who asked the same might have got them."""
    start: int | None
    end: int | None
    """The characters between which they lie."""


def find_matches(client: Client, tenant: str, key: int, tokens: Tokens, since: float, until: float) -> Iterator[Match]:
    starts = range(len(tokens.ids) - BLOCK, -1, -1)  # backwards, so that a repeated block keeps its first place
    places = dict(zip(fingerprints.block_digests(key, tenant, tokens.ids, starts), starts, strict=True))
    hits = Counter(field for field in _holders(client, tenant, list(places)) if since <= time_of(field) < until)
    fields = [field for field, _ in hits.most_common(MOST_MATCHES)]
    values = _get(client, [fingerprints.choice_key(tenant, field) for field in fields])
    for field, value in zip(fields, values, strict=True):
        if value is None:
            continue
        stored = fingerprints.decode(value)
        blocks = zip(stored.digests, stored.centinats, strict=True)
        matched = {places[digest]: centinats for digest, centinats in blocks if digest in places}
        covered = {position for start in matched for position in range(start, start + BLOCK)}
        if len(covered) >= LEAST_BLOCKS * BLOCK:
            nats = sum(matched.values()) / 100 * len(covered) / (BLOCK * len(matched))  # in a loop, blocks overlap
            yield Match(
                f"req_{field[:16].hex()}", int.from_bytes(field[16:]), tenant,
                datetime.fromtimestamp(time_of(field), UTC), len(covered), round(nats, 2),
                *tokens.characters(min(covered), max(covered) + 1),
            )  # fmt: skip


def _holders(client: Client, tenant: str, digests: list[bytes]) -> Iterator[bytes]:
    prefix, slots = fingerprints.index_prefix(tenant), [b"%d" % slot for slot in range(SLOTS)]
    for start in range(0, len(digests), _DIGESTS_AT_ONCE):
        names = [prefix + digest + slot for digest in digests[start : start + _DIGESTS_AT_ONCE] for slot in slots]
        yield from filter(None, _get(client, names))


def _get(client: Client, names: list[bytes]) -> list[bytes | None]:
    get_many = getattr(client, "mget_nonatomic", client.mget)  # a cluster spreads the names over its nodes
    return list(get_many(names)) if names else []
