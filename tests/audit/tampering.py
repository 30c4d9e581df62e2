"""What someone who can write to Redis, but has no signing key, might do to acme's ledger."""

import json

import msgspec

from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import STATUS_BYTE, STATUSES, field_at, time_of
from dandyroll_gateway.ledger.seals import NO_STAMP, Seal, Stamp, stamped
from dandyroll_gateway.ledger.storage import store
from dandyroll_harness.commands import invoke


def audited(folder, *options):
    """The exit status and the report."""
    result = invoke("audit", "--config", folder, "--format", "json", *options, check=False)
    assert result.exit_code in (0, 4), result.stderr
    return result.exit_code, json.loads(result.stdout)


def with_status(value, status):
    return value[:STATUS_BYTE] + bytes([STATUSES.index(status)]) + value[STATUS_BYTE + 1 :]


def _add(client, field, value):
    store.write(client, [store.Entry("acme", field, value, 0)])


def _sibling(field, minutes_earlier=0):
    return field_at(time_of(field) - 60 * minutes_earlier)


ON_RECORDS = {
    "a status changed": (
        "changed",
        lambda client, key, field, value: client.hset(key, field, with_status(value, "unchecked")),
    ),
    "a label changed": ("changed", lambda client, key, field, value: client.hset(key, field, value[:-1] + b"\xa1x")),
    "a record overwritten": ("removed", lambda client, key, field, value: client.hset(key, field, b"\x09junk")),
    "a record removed": ("removed", lambda client, key, field, value: client.hdel(key, field)),
    "a minute removed": ("removed", lambda client, key, field, value: client.delete(key)),
    "a minute of another type": ("removed", lambda client, key, field, value: client.set(key, "")),
    "a copy added": ("added", lambda client, key, field, value: client.hset(key, _sibling(field), value)),
    "one added with no stamp": (
        "added",
        lambda client, key, field, value: _add(client, _sibling(field), stamped(value, NO_STAMP)),
    ),
    "one added by an unknown writer": (
        "added",
        lambda client, key, field, value: _add(client, _sibling(field), stamped(value, Stamp("f" * 16, 1).packed())),
    ),
}
"""The kind of finding that each must give, and the deed, given a record."""


def stored_seals(client, tenant="acme"):
    """Those in Redis, oldest first within a writer."""
    tokens = {
        token
        for key in client.keys(f"dandyroll:s:{tenant}:*")
        for name, token in client.hgetall(key).items()
        if len(name) == len(NO_STAMP)
    }
    seals = [signing.read_unverified(token, Seal) for token in tokens]
    return sorted(seals, key=lambda seal: seal.stamp)


def remove_with_records(client, seals):
    for seal in seals:
        for hour in seal.hours:
            client.hdel(store.seals_key(seal.tenant, hour), seal.stamp.packed())
        for part in seal.parts:
            key = store.records_key(seal.tenant, part.minute)
            for field, value in client.hgetall(key).items():
                if stamped(value, seal.stamp.packed()) == value:
                    client.hdel(key, field)


def forge(client, seal, key, **changes):
    token = signing.sign(msgspec.structs.replace(seal, **changes), key)
    for hour in seal.hours:
        client.hset(store.seals_key(seal.tenant, hour), seal.stamp.packed(), token)
