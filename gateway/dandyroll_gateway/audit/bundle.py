"""A report with its evidence in one zip file, and the check of such a file, which needs only the public key."""

import hashlib
import io
import math
import shutil
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from typing import IO, Any, ClassVar, NamedTuple
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from isal import isal_zlib

from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.audit.gather import period_for, report_of
from dandyroll_gateway.audit.listing import in_parts
from dandyroll_gateway.audit.render import render
from dandyroll_gateway.audit.report import Report, utc
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.reading.reader import Progress, Reader, ReadPass
from dandyroll_gateway.ledger.records.aggregate import OTHER, Aggregate
from dandyroll_gateway.ledger.records.record import FIELD, Page, Stored, page_of, request_id_of
from dandyroll_gateway.ledger.records.record_json import json_lines
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.seals import Checker, Seal, VerifiedSeals, verify_seals
from dandyroll_gateway.ledger.signing import PUBLIC_FILE, PublicKeys, SigningError
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.key_history import Commitment, read_commitments

MANIFEST, RECORDS, SEALS, REPORT = "manifest.jws", "records.jsonl", "seals.jws", "report.json"
COUNTERSIGNATURES, COMMITMENTS, REPEATS = "countersignatures.jws", "commitments.jws", "repeats.jsonl"

_MOST_UNCHECKED_BYTES = 2**20
_RECOMPUTED = (
    "first", "last", "headline", "total", "groups", "tenants", "models", "workloads", "backends", "periods", "keys",
    "rotations", "surface", "incidents", "latest_long_unmarked", "usage",
)  # fmt: skip


class BundleError(ValueError):
    """A bundle is not what its signer made, or its parts disagree."""


class BundledFile(msgspec.Struct):
    size: int
    sha256: str


class Bundle(msgspec.Struct):
    """The manifest."""

    TYP: ClassVar[str] = "dandyroll-bundle"

    time: int
    tenants: list[str]
    first_minute: int
    end_minute: int
    """The first minute that is outside."""
    files: dict[str, BundledFile]
    version: int = 1


class VerifiedBundle(NamedTuple):
    report: Report
    """Recomputed from the records. It says if the ledger had been tampered with."""
    time: int
    """When it was signed, as a Unix time."""
    commitments: list[Commitment]


class _Line(msgspec.Struct):
    tenant: str
    stored: bytes


def write_bundle(reader: Reader, key: Ed25519PrivateKey, stream: IO[bytes], progress: Progress) -> Report:
    """Write the bundle of a reader that selects whole minutes of whole tenants, and return its report."""
    selection, read_pass = reader.selection, ReadPass(reader)
    counted = Aggregate(selection, period_for(reader.seconds))
    seals: dict[bytes, Seal] = {}
    countersignatures: set[bytes] = set()
    repeats: list[bytes] = []

    def note_seals(verified: VerifiedSeals) -> None:
        seals.update(verified.seals)
        countersignatures.update(verified.countersignatures)

    def lines() -> Iterator[bytes]:
        for page in read_pass.pages(progress):
            counted.add_page(page)
            yield from map(_lines, in_parts(page))

    read_pass.on_seals = note_seals
    read_pass.on_repeats = lambda tenant, stored: repeats.append(_lines(page_of(tenant, *stored)[0]))
    with tempfile.TemporaryFile() as draft:
        with ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=3) as bundle:
            files = {RECORDS: _write_member(bundle, RECORDS, lines())}
            if any(group.workload == OTHER for group in counted.groups):  # which get a name depends on the order
                counted = _recount(bundle, counted)
            report = report_of(counted, read_pass)
            in_order = sorted(seals, key=lambda token: (seals[token].tenant, seals[token].stamp))
            contents = {
                SEALS: _token_lines(in_order),
                COUNTERSIGNATURES: _token_lines(sorted(countersignatures)),
                COMMITMENTS: _token_lines(_trusted_commitments(reader)),
                REPEATS: b"".join(repeats),
                PUBLIC_FILE: signing.public_pem(reader.site.keys),
                "policies.json": msgspec.json.format(msgspec.json.encode(list(_policies(reader)))),
                REPORT: render(report, "json"),
                "report.html": render(report, "html"),
            }
            for name, content in contents.items():
                if content or name == SEALS:
                    files[name] = _write_member(bundle, name, [content])
            minutes = int(selection.since // 60), int(min(selection.until / 60, 10**8))
            manifest = Bundle(int(time.time()), list(reader.snapshots), *minutes, files)
            bundle.writestr(MANIFEST, signing.sign(manifest, key))
        draft.seek(0)
        shutil.copyfileobj(draft, stream)
    return report


def _lines(page: Page) -> bytes:
    return json_lines(page, stored=True)


def _token_lines(tokens: Iterable[bytes]) -> bytes:
    return b"".join(token + b"\n" for token in tokens)


def _write_member(bundle: ZipFile, name: str, parts: Iterable[bytes]) -> BundledFile:
    """Write one file of the bundle. Each part is compressed and hashed in a thread, while the next is made."""
    digest = hashlib.sha256()
    with bundle.open(name, "w", force_zip64=True) as member, ThreadPoolExecutor(1) as thread:
        # ISA-L deflates several times as fast as zlib, and zipfile has no option to choose it.
        member._compressor = isal_zlib.compressobj(1, zlib.DEFLATED, -15)  # type: ignore[attr-defined]

        def write(part: bytes) -> None:
            digest.update(part)
            member.write(part)

        writing = thread.submit(write, b"")
        for part in parts:
            writing.result()
            writing = thread.submit(write, part)
        writing.result()
    return BundledFile(bundle.getinfo(name).file_size, digest.hexdigest())


def _trusted_commitments(reader: Reader) -> Iterator[bytes]:
    for token in read_commitments(reader.client).values():
        with suppress(SigningError):  # maintenance replaces it
            signing.read_verified(token, Commitment, reader.site.keys)
            yield token


def _policies(reader: Reader) -> Iterator[dict[str, Any]]:
    for tenant, snapshot in reader.snapshots.items():
        history = snapshot.checkpoint.policies
        for (since, policy), until in zip(history, [*(since for since, _ in history[1:]), None], strict=False):
            if reader.selection.overlaps(since, (until or math.inf) - since):
                times = {"since": utc(since), "until": until and utc(until)}
                yield {"tenant": tenant, **times, "policy": msgspec.Raw(policy)}


def _read_records(bundle: ZipFile, name: str) -> Iterator[tuple[str, Stored, list[bytes]]]:
    """Yield the records in a file of the bundle, a page at a time: their tenant, stored form and lines."""
    decode = msgspec.json.Decoder(_Line).decode
    with io.BufferedReader(bundle.open(name), 2**18) as file:  # type: ignore[type-var]  # zipfile's is 512 bytes
        for tenant, own in groupby(((decode(text), text) for text in file), key=lambda line: line[0].tenant):
            while part := list(islice(own, store.PAGE // 4)):
                fields = [line.stored[: FIELD.itemsize] for line, _ in part]
                values = [line.stored[FIELD.itemsize :] for line, _ in part]
                if not all(values):
                    raise BundleError(f"{name}: a record is cut short")
                yield tenant, (fields, values), [text for _, text in part]


def _recount(bundle: ZipFile, like: Aggregate, workloads: Sequence[str] = ()) -> Aggregate:
    """Add up the bundle's records in their order there, and once more if a common workload got no name."""
    counted = Aggregate(like.selection, like.period, workloads)
    for tenant, stored, _ in _read_records(bundle, RECORDS):
        counted.add_page(page_of(tenant, *stored)[0])
    if not workloads and (common := counted.crowded_out()):
        return _recount(bundle, like, common)
    return counted


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[ZipFile]:
    try:
        with ZipFile(file) as bundle:
            yield bundle
    except (BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, msgspec.DecodeError) as error:
        raise BundleError(f"the bundle is damaged: {error}") from None


def _read_unchecked(bundle: ZipFile, name: str) -> bytes:
    """Read a small file, before any signature has vouched for its size."""
    if name not in bundle.namelist() or bundle.getinfo(name).file_size > _MOST_UNCHECKED_BYTES:
        raise BundleError(f"it has no {name}")
    return bundle.read(name)


def public_keys(file: IO[bytes]) -> PublicKeys:
    """Return the keys that a bundle names as its signer's. That shows nothing, unless the bundle was in safe hands."""
    with _opened(file) as bundle:
        return signing.read_public_keys(_read_unchecked(bundle, PUBLIC_FILE))


def verify_bundle(file: IO[bytes], keys: PublicKeys) -> VerifiedBundle:
    """Check every signature and digest, and recompute the report. Raises BundleError if anything differs."""
    with _opened(file) as bundle:
        manifest = _check_files(bundle, keys)
        report = msgspec.json.decode(published := bundle.read(REPORT), type=Report)
        recount = build_report(_check_records(bundle, manifest, report, keys))
        try:
            commitments = [signing.read_verified(token, Commitment, keys) for token in _tokens(bundle, COMMITMENTS)]
        except SigningError as error:
            raise BundleError(f"{COMMITMENTS}: {error}") from None
    claimed, found = msgspec.json.decode(published), msgspec.json.decode(render(recount, "json"))
    for name in _RECOMPUTED:
        if not agrees(claimed[name], found[name]):
            raise BundleError(f"{REPORT}: `{name}` is not what the records add up to")
    return VerifiedBundle(report, manifest.time, commitments)


def _tokens(bundle: ZipFile, name: str) -> list[bytes]:
    return bundle.read(name).split() if name in bundle.namelist() else []


def _check_files(bundle: ZipFile, keys: PublicKeys) -> Bundle:
    """Check the files against the manifest. Nothing is unpacked beyond the size that the signer gave."""
    try:
        manifest = signing.read_verified(_read_unchecked(bundle, MANIFEST), Bundle, keys)
    except SigningError as error:
        raise BundleError(f"{MANIFEST}: {error}") from None
    if manifest.version > 1:
        raise BundleError(f"it has format version {manifest.version}; this Dandyroll reads up to 1")
    present, listed = Counter(bundle.namelist()), Counter([MANIFEST, *manifest.files])
    for what, names in (("added", present - listed), ("removed", listed - present)):
        for name in names:
            raise BundleError(f"{name!r} was {what} after the bundle was signed")
    for name, member in manifest.files.items():
        with bundle.open(name) as content:
            is_whole = bundle.getinfo(name).file_size == member.size
            if not is_whole or hashlib.file_digest(content, "sha256").hexdigest() != member.sha256:  # type: ignore[call-overload]
                raise BundleError(f"{name} was changed after the bundle was signed")
    return manifest


def _check_seals(bundle: ZipFile, manifest: Bundle, keys: PublicKeys) -> dict[str, Checker]:
    """Check the seals, and return a checker for each tenant, which expects the records of its seals."""
    lines, by_tenant = _tokens(bundle, SEALS), defaultdict(list)
    for number, token in enumerate(lines, 1):
        try:
            by_tenant[signing.read_unverified(token, Seal).tenant].append(token)
        except SigningError as error:
            raise BundleError(f"{SEALS}, line {number}: {error}") from None
    checkers = {tenant: Checker(lambda stamp, minute: True) for tenant in manifest.tenants}
    countersignatures = _tokens(bundle, COUNTERSIGNATURES)
    for tenant, tokens in by_tenant.items():
        verified = verify_seals([*tokens, *countersignatures], lambda seal: seal.tenant in checkers, keys)
        if forged := set(verified.forged).intersection(tokens):
            problem = "it was changed, another key signed it, or it does not follow the seal before"
            raise BundleError(f"{SEALS}, line {min(map(lines.index, forged)) + 1}: {problem}")
        for seal in verified.seals.values():
            checkers[tenant].expect(seal, range(manifest.first_minute, manifest.end_minute).__contains__)
    return checkers


def _check_records(bundle: ZipFile, manifest: Bundle, report: Report, keys: PublicKeys) -> Aggregate:
    """Check that each line says what was stored and sealed, and add the records up."""
    checkers = _check_seals(bundle, manifest, keys)
    counted = Aggregate(Selection(alpha=report.alpha), report.period_seconds)
    for name in (RECORDS, REPEATS) if REPEATS in manifest.files else (RECORDS,):
        for tenant, stored, lines in _read_records(bundle, name):
            page, unreadable = page_of(tenant, *stored)
            if unreadable or tenant not in checkers:
                raise _misstated(unreadable[0][0] if unreadable else stored[0][0])
            for field, line, sealed in zip(stored[0], lines, _lines(page).splitlines(keepends=True), strict=True):
                if line != sealed and not agrees(msgspec.json.decode(line), msgspec.json.decode(sealed)):
                    raise _misstated(field)
            checkers[tenant].see(*stored)
            if name == RECORDS:
                counted.add_page(page)
    _check_findings(checkers, report)
    common = counted.crowded_out()
    return _recount(bundle, counted, common) if common else counted


def _misstated(field: bytes) -> BundleError:
    return BundleError(f"{RECORDS}: {request_id_of(field)} does not say what was stored")


def _check_findings(checkers: dict[str, Checker], report: Report) -> None:
    """The records may differ from their seals only where the report says so."""
    alarmed = {found.tenant for found in report.tampering if not found.acknowledged}
    admitted = [(found.tenant, found.first.timestamp(), found.last.timestamp()) for found in report.tampering]
    expired = {gone.tenant: gone.before.timestamp() for gone in report.expired}
    for tenant in checkers.keys() - alarmed:
        for found in checkers[tenant].findings():
            is_admitted = any(name == tenant and first <= found.first <= last for name, first, last in admitted)
            if not is_admitted and not (found.kind == "removed" and found.first < expired.get(tenant, 0)):
                when = f"{utc(found.first):%Y-%m-%d %H:%M} UTC"
                raise BundleError(f"{RECORDS}: records of {tenant} at {when} were {found.kind} since they were sealed")
    unsealed = sum(checker.waiting.total() for checker in checkers.values())
    if not alarmed and unsealed > (report.seals.unsealed if report.seals else 0):
        raise BundleError(f"{RECORDS}: {unsealed:,} records have no seal, which the report does not say")


def agrees(claimed: Any, found: Any) -> bool:
    """Return whether two JSON values are equal, but for rounding, filters, and fields that a later version added."""
    if isinstance(claimed, dict) and isinstance(found, dict):
        return all(name == "filter" or (name in found and agrees(claimed[name], found[name])) for name in claimed)
    if isinstance(claimed, list) and isinstance(found, list):
        return len(claimed) == len(found) and all(map(agrees, claimed, found))
    if isinstance(claimed, float) and isinstance(found, float):
        return math.isclose(claimed, found, rel_tol=1e-6, abs_tol=1e-12)
    return bool(claimed == found)
