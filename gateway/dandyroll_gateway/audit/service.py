"""What the command, the routes and the console ask of the ledger. Arguments, results and errors can be pickled."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Self, TypeVar

from dandyroll_engine import ExplainedError
from dandyroll_gateway.audit import listing
from dandyroll_gateway.audit.bundle import write_bundle
from dandyroll_gateway.audit.gather import published, read_report
from dandyroll_gateway.audit.query import Paging, QueryError
from dandyroll_gateway.audit.render import render
from dandyroll_gateway.audit.report import Report, Tampering
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.reading.reader import MovedError, Progress, Reader, ReadPass, no_progress
from dandyroll_gateway.ledger.reading.snapshot import Site
from dandyroll_gateway.ledger.records.record import UnknownVersionError, field_of, time_of
from dandyroll_gateway.ledger.records.record_json import Record, records_of
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage.archive import ArchiveError
from dandyroll_gateway.ledger.storage.connection import REDIS_FAILURES, Client, connect, describe
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config
from dandyroll_policies.settings import Settings

Result = TypeVar("Result")


class Source(NamedTuple):
    """Where a ledger is, without the secrets of a Config."""

    redis_url: str
    config_folder: Path
    settings: Settings

    @classmethod
    def of(cls, config: Config, redis_url: str) -> Self:
        return cls(redis_url, config.folder, config.settings)


class LedgerError(ExplainedError):
    """The ledger cannot be read. The message is for whoever runs the gateway, and `refusal` is for its clients."""

    def __init__(self, cause: str, refusal: ApiError | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal or ApiError(503, "ledger_unavailable", "The records cannot be read at the moment.")


@contextmanager
def opened(source: Source) -> Iterator[tuple[Client, Site]]:
    """Connect to the ledger, and turn its failures within the block into a LedgerError."""
    try:
        with connect(source.redis_url) as client:
            yield client, Site.of(source.config_folder, source.settings)
    except UnknownVersionError as error:
        raise LedgerError(str(error), ApiError(500, "unknown_record_version", f"The audit stopped: {error}.")) from None
    except signing.SigningError as error:
        refusal = ApiError(501, "no_signing_key", "This gateway has no usable signing key.")
        raise LedgerError(str(error), refusal) from None
    except REDIS_FAILURES as error:
        raise LedgerError(f"Redis: {describe(error)}") from None
    except (ArchiveError, MovedError) as error:
        raise LedgerError(str(error)) from None


def _read(source: Source, selection: Selection, read: Callable[[Reader], Result], *, scan: bool = False) -> Result:
    """Call `read` with a reader of the selection, and again if maintenance moves what is being read."""
    with opened(source) as (client, site):
        for _ in range(3):
            with suppress(MovedError):
                return read(_settled_reader(client, selection, site, scan))
        return read(Reader(client, selection, site, scan=scan))


def _settled_reader(client: Client, selection: Selection, site: Site, scan: bool) -> Reader:
    """Just after a failover, what Redis forgot is on its way back, so the newest seals get a moment to arrive."""
    reader = Reader(client, selection, site, scan=scan)
    if any(not one.acknowledgement and one.finding.last > time.time() - 900 for one in ReadPass(reader).findings()):
        time.sleep(1.5)
        return Reader(client, selection, site, scan=scan)
    return reader


def report(source: Source, selection: Selection, full: bool = False, progress: Progress = no_progress) -> Report:
    """Make the report. With `full` it checks every record."""
    return _read(source, selection, lambda reader: read_report(reader, progress, full=full), scan=full)


def rendered_report(source: Source, selection: Selection, full: bool, shape: str) -> bytes:
    return render(report(source, selection, full), shape)


def records(source: Source, selection: Selection, paging: Paging, most_read: float | None = None) -> listing.Listing:
    return _read(source, selection, lambda reader: listing.list_records(reader, paging, most_read))


def contents(source: Source, tenants: Sequence[str]) -> listing.Contents:
    return _read(source, Selection(tuple(tenants)), listing.contents_of)


def receipt(source: Source, tenants: Sequence[str], request_id: str, scores: bool) -> list[listing.Record]:
    """Return the records of one request, if there are any. With no `tenants` it looks among all."""
    start = time_of(field_of(request_id, 0))
    moment = Selection(tuple(tenants), since=start, until=math.nextafter(start, math.inf))
    found = _read(source, moment, lambda reader: reader.request(request_id))
    return listing.as_receipt(*found, scores) if found else []


def export(
    source: Source, selection: Selection, shape: str, stream: IO[bytes], progress: Progress = no_progress
) -> tuple[Counter[str], list[Tampering]]:
    """Write every selected record, checked against its seal. Return their causes, and what the check found."""
    with opened(source) as (client, site):
        read_pass = ReadPass(_settled_reader(client, selection, site, scan=True))
        causes = listing.write_records(read_pass.pages(progress), shape, stream, selection.alpha)
        return causes, published(read_pass.findings())


class Records(Iterable[Record]):
    """The selected records, which are read and checked as they are iterated."""

    def __init__(self, source: Source, selection: Selection) -> None:
        self._source, self._selection = source, selection
        self._tampering: list[Tampering] | None = None

    def __iter__(self) -> Iterator[Record]:
        with opened(self._source) as (client, site):
            read_pass = ReadPass(_settled_reader(client, self._selection, site, scan=True))
            for page in read_pass.pages():
                yield from records_of(page.in_order(), self._selection.alpha)
            self._tampering = published(read_pass.findings())

    @property
    def tampering(self) -> list[Tampering]:
        """Where the records differ from their seals. This reads them all, unless that has been done."""
        if self._tampering is None:
            for _ in self:
                pass
        return self._tampering or []


def bundle(source: Source, selection: Selection, stream: IO[bytes], progress: Progress = no_progress) -> Report:
    """Write a bundle, and return its report. `bundle.verify_bundle` checks one."""
    if selection.filters - {"tenants", "since", "until", "alpha"}:
        problem = "it holds all of a tenant's records, so it takes no filter but tenant, since and until"
        raise QueryError("bundle", problem)
    # A seal vouches for a minute's records together, so the range is widened to whole minutes.
    until = selection.until if selection.until == math.inf else 60 * math.ceil(selection.until / 60)
    selection, keys = selection._replace(since=selection.since // 60 * 60, until=until), source.config_folder / "keys"

    def write(reader: Reader) -> Report:
        return write_bundle(reader, signing.read_signing_key(keys), stream, progress)

    return _read(source, selection, write, scan=True)
