"""A tenant's checkpoint: what its records and seals cannot tell, because it is about what is no longer there.

It says how many seals each hour has had and how far the recent chains have come, so that their removal shows, and what
has expired or was acknowledged, so that this is no alarm. Any two checkpoints merge, in any order, so replicas need no
leader and a rollback of Redis makes no fork. No record depends on one.

dandyroll:checkpoint:TENANT     a hash of signed checkpoints, usually one
STATE/witness-2/TENANT.json     this replica's own copy, the witness, which Redis's writers cannot reach
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import ClassVar, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct
from msgspec.structs import replace

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.seals import Finding, Head, newest_heads, sha256
from dandyroll_gateway.ledger.signing import PublicKeys
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import Client

_WITNESS = "witness-2"


class Expired(Struct, frozen=True):
    """The records of one day that have expired."""

    statuses: dict[str, int]
    first: float
    last: float


class Expiry(Struct, frozen=True):
    horizon: float = 0
    """An hour whose last record and seal arrived before this time may have been deleted."""
    before: float = 0
    """The end of the latest hour that was deleted, or the horizon if that is earlier."""
    days: dict[int, Expired] = {}
    kept_since: float = 0
    """The start of the earliest hour that was kept, or the horizon if that is earlier. A late record keeps its hour."""


class Acknowledgement(Struct, frozen=True):
    by: str
    reason: str
    time: float
    findings: tuple[Finding, ...]


class Checkpoint(Struct, frozen=True):
    """What a tenant's ledger once held, and what has expired. Days and hours are counted from 1970, in UTC."""

    TYP: ClassVar[str] = "dandyroll-checkpoint-2"

    tenant: str
    time: float = 0
    verified: bool = False
    """Whether all that it says was checked against a public key."""
    seals: dict[int, list[int]] = {}
    """For each day, the number of seals that each of its 24 hours has had."""
    heads: dict[str, Head] = {}
    """The newest seal of each writer that was lately at work, or that has records waiting for a seal."""
    sealed_since: float | None = None
    """A record from before this time may lack a seal. None until a replica with the signing key has looked."""
    retention: float = 0
    policies: list[tuple[float, str]] = []
    """Each policy as JSON, with the time at which it came into force."""
    expiry: Expiry = Expiry()
    acknowledgements: list[Acknowledgement] = []
    archive: tuple[float, str] = (0, "")
    """The end of the latest hour that was archived, and the archive's id."""
    inherited: dict[str, Head] = {}
    """The chains up to these heads may have gaps where version 0.2 let records expire, since it kept no horizon."""

    def merge(self, other: "Checkpoint") -> "Checkpoint":
        """Return all that either checkpoint knows, less what has expired."""
        older, newer = sorted((other, self), key=lambda one: one.time)
        expiry = max(self.expiry, other.expiry, key=lambda one: (one.horizon, one.before, one.kept_since))
        seals = self.seals | other.seals
        for day in self.seals.keys() & other.seals.keys():
            if self.seals[day] != other.seals[day]:
                seals[day] = list(map(max, self.seals[day], other.seals[day]))
        inherited = newest_heads((*self.inherited.items(), *other.inherited.items()))
        policies = [next(same) for _, same in groupby(sorted({*self.policies, *other.policies}), lambda one: one[1])]
        superseded = sum(since <= expiry.before for since, _ in policies[1:])
        acknowledgements = {
            (one.time, one.by): one
            for one in (*self.acknowledgements, *other.acknowledgements)
            if any(max(finding.last, one.time) >= expiry.kept_since for finding in one.findings)
        }
        return Checkpoint(
            self.tenant,
            newer.time,
            verified=self.verified or other.verified,
            seals={day: counts for day, counts in seals.items() if 86_400 * (day + 1) > expiry.horizon},
            heads=newest_heads((*self.heads.items(), *other.heads.items())),
            sealed_since=min((one.sealed_since for one in (self, other) if one.sealed_since is not None), default=None),
            retention=newer.retention or older.retention,
            policies=policies[superseded:],
            expiry=expiry,
            acknowledgements=[one for _, one in sorted(acknowledgements.items())],
            archive=max(self.archive, other.archive),
            inherited={writer: head for writer, head in inherited.items() if head.time >= expiry.horizon},
        )

    def harmless_part(self) -> "Checkpoint":
        """Return the part that can hide nothing, even if someone without the signing key made it up."""
        return Checkpoint(self.tenant, expiry=replace(self.expiry, horizon=0))


def count_seals(counts: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    """Lay out pairs of an hour and its number of seals as `Checkpoint.seals` has them."""
    days: dict[int, list[int]] = {}
    for hour, count in counts:
        if count:
            days.setdefault(hour // 24, [0] * 24)[hour % 24] = count
    return days


def merge_known(tenant: str, keys: PublicKeys, witness: Checkpoint | None, others: Sequence[Checkpoint]) -> Checkpoint:
    """Merge the witness with other checkpoints. Where there are keys, an unverified one gives only what is harmless."""
    if keys:
        if witness and not witness.verified:  # from before this replica had a key
            witness = replace(witness.harmless_part(), retention=witness.retention, time=witness.time)
        verified = [one for one in others if one.verified]
        others = verified if verified or witness else [one.harmless_part() for one in others]
    return reduce(Checkpoint.merge, filter(None, (witness, *others)), Checkpoint(tenant, verified=bool(keys)))


def read_witness(state_folder: Path | None, tenant: str) -> Checkpoint | None:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, msgspec.DecodeError):
        if state_folder:
            return msgspec.json.decode((state_folder / _WITNESS / f"{tenant}.json").read_bytes(), type=Checkpoint)
    return None  # the report says that there was none


def write_witness(state_folder: Path, checkpoint: Checkpoint) -> None:
    (state_folder / _WITNESS).mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(state_folder / _WITNESS / f"{checkpoint.tenant}.json") as file:
        file.write(msgspec.json.encode(checkpoint))


def witnessed_tenants(state_folder: Path | None) -> set[str]:
    return {path.stem for path in state_folder.glob("witness*/[!.]*.json")} if state_folder else set()


def checkpoint_key(tenant: str) -> str:
    return f"dandyroll:checkpoint:{tenant}"


class Published(NamedTuple):
    """What Redis holds of a tenant's checkpoint."""

    checkpoints: list[Checkpoint]
    signers: set[str]
    """The ids of the keys that its tokens name, trusted or not."""
    replaceable: list[bytes]
    """The fields that a merged checkpoint replaces: all but those under a key that this replica does not know."""


def read_published(client: Client, tenant: str, keys: PublicKeys) -> Published:
    found = Published([], set(), [])
    for name, token in store.read_hash(client, checkpoint_key(tenant)).items():
        if checkpoint := signing.parse(token, Checkpoint):
            signers = {signing.signer(token)} if signing.is_signed(token) else set()
            found.signers.update(signers)
            if not (keys and signers):
                checkpoint = replace(checkpoint, verified=False)
            elif signers <= keys.keys():
                checkpoint = signing.parse_trusted(token, Checkpoint, keys)
            else:
                continue
        if checkpoint and checkpoint.tenant == tenant and all(len(day) == 24 for day in checkpoint.seals.values()):
            found.checkpoints.append(checkpoint)
        found.replaceable.append(name)
    return found


def read_horizon(client: Client, tenant: str, keys: PublicKeys, state_folder: Path | None) -> float:
    """Return the tenant's `Expiry.horizon` at this moment, by the witness and by Redis."""
    published = read_published(client, tenant, keys).checkpoints
    return merge_known(tenant, keys, read_witness(state_folder, tenant), published).expiry.horizon


def publish(client: Client, checkpoint: Checkpoint, key: Ed25519PrivateKey | None, replaced: Iterable[bytes]) -> bytes:
    """Sign and store a checkpoint, in place of those under the `replaced` fields. Returns its own field."""
    token, redis_key = signing.sign(checkpoint, key), checkpoint_key(checkpoint.tenant)
    name = sha256(token)[:16].encode()
    store.execute_writes(client, [store.hset(redis_key, {name: token})])
    if stale := set(replaced) - {name}:
        client.hdel(redis_key, *stale)
    return name
