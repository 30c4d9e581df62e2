"""A tenant's checkpoint: what its records and seals cannot tell, because it is about what is no longer there.

It says how many seals each hour has had and how far the recent chains have come, so that their removal shows, and what
has expired or was acknowledged, so that this is no alarm. Any two checkpoints merge, in any order, so replicas need no
leader and a rollback of Redis makes no fork. No record depends on one.

dandyroll:checkpoint:TENANT     a hash of signed checkpoints, usually one
STATE/witness-2/TENANT.json     this replica's own copy, the witness, which Redis's writers cannot reach
"""

from collections.abc import Iterable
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
from dandyroll_gateway.ledger import signing, store
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.seals import Finding, Head, newest_heads, sha256
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError


class Expired(Struct, frozen=True):
    """The records of one day that have expired."""

    statuses: dict[str, int]
    first: float
    last: float


class Expiry(Struct, frozen=True):
    horizon: float = 0
    """An hour whose last record and seal arrived before this time may have been deleted."""
    before: float = 0
    """The end of the latest hour that was deleted."""
    days: dict[int, Expired] = {}


class Acknowledgement(Struct, frozen=True):
    by: str
    reason: str
    time: float
    findings: tuple[Finding, ...]


class Checkpoint(Struct, frozen=True):
    """Days and hours are counted from 1970, in UTC."""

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
        """All that either knows, less what has expired."""
        older, newer = sorted((other, self), key=lambda one: one.time)
        expiry = max(self.expiry, other.expiry, key=lambda one: (one.horizon, one.before))
        seals = self.seals | other.seals
        for day in self.seals.keys() & other.seals.keys():
            if self.seals[day] != other.seals[day]:
                seals[day] = list(map(max, self.seals[day], other.seals[day]))
        heads = newest_heads((*self.heads.items(), *other.heads.items()))
        inherited = newest_heads((*self.inherited.items(), *other.inherited.items()))
        policies = [next(same) for _, same in groupby(sorted({*self.policies, *other.policies}), lambda one: one[1])]
        superseded = sum(since <= expiry.before for since, _ in policies[1:])
        acknowledgements = {(one.time, one.by): one for one in (*self.acknowledgements, *other.acknowledgements)}
        return Checkpoint(
            self.tenant,
            newer.time,
            self.verified or other.verified,
            {day: counts for day, counts in seals.items() if 86_400 * (day + 1) > expiry.horizon},
            heads,
            min((one.sealed_since for one in (self, other) if one.sealed_since is not None), default=None),
            newer.retention or older.retention,
            policies[superseded:],
            expiry,
            [
                one
                for _, one in sorted(acknowledgements.items())
                if any(max(finding.last, one.time) >= expiry.horizon for finding in one.findings)
            ],
            max(self.archive, other.archive),
            {writer: head for writer, head in inherited.items() if head.time >= expiry.horizon},
        )

    def unverified(self) -> "Checkpoint":
        """The part that is harmless if someone without the signing key made it up."""
        return Checkpoint(self.tenant, expiry=replace(self.expiry, horizon=0))


class Acknowledged:
    """Looks up the acknowledgement that covers a finding."""

    def __init__(self, acknowledgements: Iterable[Acknowledgement]) -> None:
        self._by_subject: dict[str, list[tuple[Finding, Acknowledgement]]] = {}
        self.hours: set[int] = set()
        """The hours in which an acknowledged finding begins."""
        for one in acknowledgements:
            for finding in one.findings:
                self.hours.add(int(finding.first // 3600))
                self._by_subject.setdefault(finding.subject, []).append((finding, one))

    def __call__(self, finding: Finding) -> Acknowledgement | None:
        first, last = finding.numbers
        known = self._by_subject.get(finding.subject, ())
        return next((one for was, one in known if was.numbers[0] <= first and last <= was.numbers[1]), None)


def count_seals(counts: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    """Pairs of an hour and its number of seals, laid out as in a checkpoint."""
    days: dict[int, list[int]] = {}
    for hour, count in counts:
        if count:
            days.setdefault(hour // 24, [0] * 24)[hour % 24] = count
    return days


class Witness(NamedTuple):
    state_folder: Path

    def _path(self, tenant: str) -> Path:
        return self.state_folder / "witness-2" / f"{tenant}.json"

    def tenants(self) -> set[str]:
        return {path.stem for path in self.state_folder.glob("witness*/[!.]*.json")}

    def read(self, tenant: str) -> Checkpoint | None:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError, msgspec.DecodeError):
            return msgspec.json.decode(self._path(tenant).read_bytes(), type=Checkpoint)
        return None  # the report says that there was none

    def write(self, checkpoint: Checkpoint) -> None:
        if checkpoint != self.read(checkpoint.tenant):
            (path := self._path(checkpoint.tenant)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(msgspec.json.encode(checkpoint))


class Signer(NamedTuple):
    """What a replica can sign."""

    key: Ed25519PrivateKey | None
    is_newest: bool
    """Whether no key has replaced this one."""
    may_write: bool
    """False for a replica without a key on a sealed ledger, which must not replace what another has signed."""

    @property
    def key_id(self) -> str:
        return signing.key_id(self.key.public_key()) if self.key else ""

    def supersedes(self, signers: set[str]) -> bool:
        """Whether only earlier keys signed something, so that it must be signed again before they can be distrusted."""
        return self.is_newest and self.key_id not in signers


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
        with suppress(SigningError):
            checkpoint = signing.read_unverified(token, Checkpoint)
            if signing.is_signed(token):
                found.signers.add(signer := signing.signer(token))
                if signer not in keys and keys:
                    continue
            if checkpoint.tenant == tenant and all(len(counts) == 24 for counts in checkpoint.seals.values()):
                if keys and signing.is_signed(token):
                    found.checkpoints.append(signing.read_verified(token, Checkpoint, keys))
                else:
                    found.checkpoints.append(replace(checkpoint, verified=False))
        found.replaceable.append(name)
    return found


def merge_known(
    tenant: str, keys: PublicKeys, witnessed: Checkpoint | None, others: Iterable[Checkpoint]
) -> Checkpoint:
    """One checkpoint from all that are known. With `keys`, it takes little from one that they did not verify."""
    merged = Checkpoint(tenant, verified=bool(keys))
    if witnessed and keys and not witnessed.verified:  # from before this replica had a key
        witnessed = replace(witnessed.unverified(), retention=witnessed.retention, time=witnessed.time)
    others = list(others)
    if keys:
        trusted = [one for one in others if one.verified]
        others = trusted if trusted or witnessed else [one.unverified() for one in others]
    return reduce(Checkpoint.merge, filter(None, (witnessed, *others)), merged)


def publish(client: Client, checkpoint: Checkpoint, key: Ed25519PrivateKey | None, replaced: Iterable[bytes]) -> bytes:
    """Sign and store a checkpoint, in place of those under the `replaced` fields. Returns its own field."""
    token, redis_key = signing.sign(checkpoint, key), checkpoint_key(checkpoint.tenant)
    name = sha256(token)[:16].encode()
    store.execute_writes(client, [store.hset(redis_key, {name: token})])
    if stale := set(replaced) - {name}:
        client.hdel(redis_key, *stale)
    return name
