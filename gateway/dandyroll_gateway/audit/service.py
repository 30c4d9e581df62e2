"""What the command, the routes and the console ask of the ledger. Arguments, results and errors can be pickled."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Self, TypeVar

from dandyroll_gateway.audit import listing
from dandyroll_gateway.audit.bundle import whole_minutes, write_bundle
from dandyroll_gateway.audit.listing import Record
from dandyroll_gateway.audit.query import Paging, QueryError
from dandyroll_gateway.audit.report import Report, Tampering
from dandyroll_gateway.audit.survey import may_be_in_transit, state_of, survey
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.archive import ArchiveError
from dandyroll_gateway.ledger.book import MovedError, Site
from dandyroll_gateway.ledger.connection import REDIS_FAILURES, Client, connect, describe
from dandyroll_gateway.ledger.reader import Progress, Reader
from dandyroll_gateway.ledger.reading import Findings
from dandyroll_gateway.ledger.record import UnknownVersionError
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_policies.config import Config
from dandyroll_policies.settings import Settings

Result = TypeVar("Result")


class Source(NamedTuple):
    redis_url: str
    config_folder: Path
    settings: Settings

    @classmethod
    def of(cls, config: Config, redis_url: str) -> Self:
        return cls(redis_url, config.folder, config.settings)


class LedgerError(Exception):
    """An HTTP status, a code, a message for any auditor, and the cause for whoever runs the gateway."""

    args: tuple[int, str, str, str]


@contextmanager
def opened(source: Source) -> Iterator[tuple[Client, Site]]:
    try:
        with connect(source.redis_url) as client:
            yield client, Site.of(source.config_folder, source.settings)
    except UnknownVersionError as error:
        raise LedgerError(500, "unknown_record_version", f"The audit stopped: {error}.", str(error)) from None
    except signing.SigningError as error:
        raise LedgerError(501, "no_signing_key", "This gateway has no usable signing key.", str(error)) from None
    except (*REDIS_FAILURES, ArchiveError, MovedError) as error:
        cause = f"Redis: {describe(error)}" if isinstance(error, REDIS_FAILURES) else str(error)
        raise LedgerError(503, "ledger_unavailable", "The records cannot be read at the moment.", cause) from None


def _steadily(source: Source, read: Callable[[Client, Site], Result]) -> Result:
    """Once more, if upkeep moved what it was reading."""
    with opened(source) as ledger:
        for _ in range(3):
            try:
                return read(*ledger)
            except MovedError:
                continue
        return read(*ledger)


def _no_progress(share: float) -> None:
    pass


def report(source: Source, selection: Selection, full: bool = False, progress: Progress = _no_progress) -> Report:
    def read(client: Client, site: Site) -> Report:
        return survey(Reader(client, selection, site), progress, full=full)

    if may_be_in_transit(found := _steadily(source, read)):
        time.sleep(1.5)
        found = _steadily(source, read)
    return found


def records(source: Source, selection: Selection, paging: Paging) -> tuple[list[Record], bool]:
    """A page of the list, and whether there is more."""
    return _steadily(source, lambda client, site: listing.list_records(Reader(client, selection, site), *paging))


def export(
    source: Source, selection: Selection, shape: str, stream: IO[bytes], progress: Progress = _no_progress
) -> tuple[Counter[str], list[Tampering]]:
    """Writes every selected record, checked against its seal. Returns their causes, and what the check found."""
    statuses, findings = Counter[str](), Findings()

    def counted(reader: Reader) -> Iterator[Record]:
        for page in reader.pages(progress, findings):
            for record in listing.records_in(page.in_order(), selection.alpha):
                statuses[record["cause"]] += 1
                yield record

    with opened(source) as (client, site):
        reader = Reader(client, selection, site)
        for line in listing.SHAPES[shape](counted(reader)):
            stream.write(line)
        return statuses, state_of(reader, findings).tampering


def receipt(source: Source, tenants: Sequence[str], request_id: str, scores: bool) -> list[Record]:
    """The records of one request, or none."""
    return _steadily(
        source, lambda client, site: listing.receipt_anywhere(client, site, tenants, request_id, scores=scores)
    )


def bundle(source: Source, selection: Selection, stream: IO[bytes], progress: Progress = _no_progress) -> Report:
    """Writes it, and returns its report. `bundle.verify_bundle` checks one."""
    if selection._replace(tenants=(), since=0, until=0) != Selection(until=0, alpha=selection.alpha):
        raise QueryError(
            "bundle", "it holds all of a tenant's records, so it takes no filter but tenant, since and until"
        )

    def write(client: Client, site: Site) -> Report:
        key = signing.read_signing_key(source.config_folder / "keys")
        return write_bundle(Reader(client, whole_minutes(selection), site), key, stream, progress)

    return _steadily(source, write)
