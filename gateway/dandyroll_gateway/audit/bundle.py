"""A report with its evidence in one zip file, and the check of such a file, which needs only the public key."""

import hashlib
import io
import math
import shutil
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import IO, Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.audit.build import build_report
from dandyroll_gateway.audit.render import render
from dandyroll_gateway.audit.report import LedgerState, Report, utc
from dandyroll_gateway.audit.survey import state_of
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.aggregate import Aggregate, aggregate, period_for
from dandyroll_gateway.ledger.checker import Checker
from dandyroll_gateway.ledger.page import Stored, page_of
from dandyroll_gateway.ledger.reader import Progress, Reader
from dandyroll_gateway.ledger.reading import Findings
from dandyroll_gateway.ledger.record import FIELD, request_id_of
from dandyroll_gateway.ledger.record_json import as_json
from dandyroll_gateway.ledger.scan import PAGE
from dandyroll_gateway.ledger.seals import Seal, Stamp, sha256
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError

MANIFEST, RECORDS, SEALS, POLICIES, REPORT = (
    "manifest.jws",
    "records.jsonl",
    "seals.jws",
    "policies.json",
    "report.json",
)

_MOST_IN_A_MANIFEST = 2**20
_RECOMPUTED = (
    "first", "last", "headline", "total", "groups", "tenants", "models", "workloads", "backends", "periods", "keys",
    "rotations", "surface", "incidents", "latest_long_unmarked", "usage",
)  # fmt: skip


class BundleError(ValueError):
    """It is not what its signer made, or its parts disagree."""


class Member(msgspec.Struct):
    size: int
    sha256: str


class Bundle(msgspec.Struct):
    """The manifest."""

    time: int
    tenants: list[str]
    first_minute: int
    end_minute: int
    """The first that is outside."""
    files: dict[str, Member]
    version: int = 1


class _Line(msgspec.Struct):
    tenant: str
    stored: bytes


def whole_minutes(selection: Selection) -> Selection:
    """A seal vouches for a minute's records together."""
    until = selection.until if selection.until == math.inf else 60 * math.ceil(selection.until / 60)
    return selection._replace(since=selection.since // 60 * 60, until=until)


def write_bundle(reader: Reader, key: Ed25519PrivateKey, stream: IO[bytes], progress: Progress) -> Report:
    """The reader selects whole minutes of whole tenants."""
    selection, seals, period = reader.selection, set[bytes](), period_for(reader.seconds)
    findings = Findings(on_seal=seals.add)
    with tempfile.TemporaryFile() as draft:
        with ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=3) as bundle:
            with bundle.open(RECORDS, "w", force_zip64=True) as records:
                for page in reader.pages(progress, findings):
                    records.writelines(_line(page.tenant, *record) for record in page.in_order().stored())
            # From the records as written, by the very steps that check them.
            report = _recount(bundle, selection, period, state_of(reader, findings))
            in_order = sorted(seals, key=lambda token: _place(signing.read_unverified(token, Seal)))
            bundle.writestr(SEALS, b"".join(token + b"\n" for token in in_order))
            bundle.writestr(POLICIES, msgspec.json.format(msgspec.json.encode(list(_policies(reader)))))
            bundle.writestr(REPORT, render(report, "json"))
            bundle.writestr("report.html", render(report, "html"))
            files = {name: _measured(bundle, name) for name in bundle.namelist()}
            minutes = int(selection.since // 60), int(min(selection.until / 60, 10**8))
            bundle.writestr(MANIFEST, signing.sign(Bundle(int(time.time()), list(reader.books), *minutes, files), key))
        draft.seek(0)
        shutil.copyfileobj(draft, stream)
    return report


def _place(seal: Seal) -> tuple[str, str, int]:
    return seal.tenant, seal.writer, seal.number


def _line(tenant: str, field: bytes, value: bytes) -> bytes:
    return msgspec.json.encode(as_json(tenant, field, value, scores=True) | {"stored": field + value}) + b"\n"


def _policies(reader: Reader) -> Iterator[dict[str, Any]]:
    for tenant, book in reader.books.items():
        history = book.checkpoint.policies if book.signed else []
        ends = [since for since, _ in history[1:]] + [None]
        for (since, digest), until in zip(history, ends, strict=False):
            if reader.selection.overlaps(since, (until or math.inf) - since):
                [policy] = book.blobs([digest])
                yield {
                    "tenant": tenant,
                    "since": utc(since),
                    "until": until and utc(until),
                    "policy": policy and msgspec.Raw(policy),
                }


def _measured(bundle: ZipFile, name: str) -> Member:
    with bundle.open(name) as file:
        return Member(bundle.getinfo(name).file_size, hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]


def _stored(
    bundle: ZipFile, look: Callable[[bytes, _Line], None] = lambda text, line: None
) -> Iterator[tuple[str, Stored]]:
    decode = msgspec.json.Decoder(_Line).decode

    def lines(file: Iterable[bytes]) -> Iterator[_Line]:
        for text in file:
            look(text, line := decode(text))
            yield line

    with io.BufferedReader(bundle.open(RECORDS), 2**18) as file:  # type: ignore[type-var]  # zipfile's is 512 bytes
        for tenant, own in groupby(lines(file), key=lambda line: line.tenant):
            while part := [line.stored for line in islice(own, PAGE)]:
                yield tenant, ([one[: FIELD.itemsize] for one in part], [one[FIELD.itemsize :] for one in part])


def _recount(bundle: ZipFile, selection: Selection, period: int, state: LedgerState) -> Report:
    def read(counted: Aggregate) -> None:
        for tenant, stored in _stored(bundle):
            counted.add_page(page_of(tenant, *stored)[0])

    return build_report(aggregate(selection, period, read), state)


def verify_bundle(file: IO[bytes], keys: PublicKeys) -> Report:
    """Returns its report, once that has been recomputed. The report says if the ledger had been tampered with."""
    try:
        with ZipFile(file) as bundle:
            manifest = _check_files(bundle, keys)
            report = msgspec.json.decode(published := bundle.read(REPORT), type=Report)
            _check_records(bundle, manifest, report, keys)
            selection = Selection(alpha=report.alpha)
            recount = _recount(bundle, selection, report.period_seconds, LedgerState([], [], None, []))
    except (BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, msgspec.DecodeError) as error:
        raise BundleError(f"the bundle is damaged: {error}") from None
    claimed, found = msgspec.json.decode(published), msgspec.json.decode(render(recount, "json"))
    for name in _RECOMPUTED:
        if not agrees(claimed[name], found[name]):
            raise BundleError(f"{REPORT}: `{name}` is not what the records add up to")
    return report


def _check_files(bundle: ZipFile, keys: PublicKeys) -> Bundle:
    """Nothing is unpacked beyond the size that the signer gave."""
    if MANIFEST not in bundle.namelist() or bundle.getinfo(MANIFEST).file_size > _MOST_IN_A_MANIFEST:
        raise BundleError(f"it has no {MANIFEST}")
    try:
        manifest = signing.read_verified(bundle.read(MANIFEST), Bundle, keys)
    except SigningError as error:
        raise BundleError(f"{MANIFEST}: {error}") from None
    if manifest.version > 1:
        raise BundleError(f"it has format version {manifest.version}; this Dandyroll reads up to 1")
    present, listed = Counter(bundle.namelist()), Counter([MANIFEST, *manifest.files])
    for what, names in (("added", present - listed), ("removed", listed - present)):
        for name in names:
            raise BundleError(f"{name!r} was {what} after the bundle was signed")
    for name, member in manifest.files.items():
        if bundle.getinfo(name).file_size != member.size or _measured(bundle, name) != member:
            raise BundleError(f"{name} was changed after the bundle was signed")
    return manifest


def _check_records(bundle: ZipFile, manifest: Bundle, report: Report, keys: PublicKeys) -> None:
    checkers = {tenant: Checker() for tenant in manifest.tenants}
    links: dict[tuple[str, Stamp], str] = {}
    with bundle.open(SEALS) as file:
        for number, token in enumerate(map(bytes.strip, file), 1):
            try:
                seal = signing.read_verified(token, Seal, keys)
            except SigningError as error:
                raise BundleError(f"{SEALS}, line {number}: {error}") from None
            links[seal.tenant, seal.stamp] = sha256(token)
            before = links.get((seal.tenant, Stamp(seal.writer, seal.number - 1)), seal.previous)
            if seal.tenant not in checkers or (before != seal.previous and not report.tampering):
                raise BundleError(f"{SEALS}, line {number}: it does not follow the seal before")
            checkers[seal.tenant].expect(seal, range(manifest.first_minute, manifest.end_minute).__contains__)

    def look(text: bytes, line: _Line) -> None:
        sealed = _line(line.tenant, line.stored[: FIELD.itemsize], line.stored[FIELD.itemsize :])
        if line.tenant not in checkers or not (text == sealed or agrees(*map(msgspec.json.decode, (text, sealed)))):
            raise BundleError(f"{RECORDS}: {request_id_of(line.stored)} does not say what was stored")

    for tenant, stored in _stored(bundle, look):
        checkers[tenant].see(*stored)
    admitted = {found.tenant for found in report.tampering}
    expired = {gone.tenant: gone.before.timestamp() for gone in report.expired}
    for tenant, checker in checkers.items():
        for fault in checker.faults() if tenant not in admitted else ():
            if not (fault.kind == "removed" and fault.first < expired.get(tenant, 0)):
                when = f"{utc(fault.first):%Y-%m-%d %H:%M} UTC"
                raise BundleError(f"{RECORDS}: records of {tenant} at {when} were {fault.kind} since they were sealed")
    unsealed = sum(checker.strays.total() for checker in checkers.values())
    if not admitted and unsealed > (report.seals.unsealed if report.seals else 0):
        raise BundleError(f"{RECORDS}: {unsealed:,} records have no seal, which the report does not say")


def agrees(claimed: Any, found: Any) -> bool:
    """But for rounding, for filters, and for fields that a later version has added."""
    if isinstance(claimed, dict) and isinstance(found, dict):
        return all(name == "filter" or (name in found and agrees(claimed[name], found[name])) for name in claimed)
    if isinstance(claimed, list) and isinstance(found, list):
        return len(claimed) == len(found) and all(map(agrees, claimed, found))
    if isinstance(claimed, float) and isinstance(found, float):
        return math.isclose(claimed, found, rel_tol=1e-6, abs_tol=1e-12)
    return bool(claimed == found)
