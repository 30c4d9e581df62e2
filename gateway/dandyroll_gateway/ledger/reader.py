"""A selection of records, from Redis and the archive as one, checked against their seals on the way."""

from collections.abc import Callable, Iterator

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.book import REDIS_ALONE, Book, Site
from dandyroll_gateway.ledger.checkpoint import Hour, minutes_in
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.page import Page
from dandyroll_gateway.ledger.reading import Findings, Reading, TakeTotals
from dandyroll_gateway.ledger.selection import EVERYTHING
from dandyroll_gateway.ledger.selection import Selection as Selection

Progress = Callable[[float], None]
"""Is told the share that has been read."""


class Reader:
    def __init__(self, client: Client, selection: Selection = EVERYTHING, site: Site = REDIS_ALONE) -> None:
        self.client, self.selection, self.site = client, selection, site
        tenants = sorted(set(selection.tenants)) or site.all_tenants(client)
        self.books = {tenant: Book(client, tenant, site) for tenant in tenants}

    def days(self, tenant: str) -> list[int]:
        book = self.books[tenant]
        known = book.checkpoint.days.keys() | book.open_minutes.keys()
        return sorted(day for day in known if self.selection.overlaps(86_400 * day, 86_400))

    def hours(self, tenant: str, day: int) -> dict[int, Hour]:
        hours = self.books[tenant].hours(day).items()
        return {number: hour for number, hour in hours if self.selection.overlaps(3600 * number, 3600)}

    def minutes(self, tenant: str, day: int) -> set[int]:
        """Those that may have selected records."""
        minutes = set(self.books[tenant].open_minutes.get(day, ()))
        for number, hour in self.hours(tenant, day).items():
            if not self.selection.statuses or hour.statuses.keys() & self.selection.statuses:
                minutes.update(minutes_in(number, hour.minutes))
        return {minute for minute in minutes if self.selection.overlaps(60 * minute, 60)}

    @property
    def seconds(self) -> float:
        """No two of the records are further apart."""
        ends = [
            end(next(filter(None, (self.minutes(tenant, day) for day in order(self.days(tenant)))), {0}))
            for tenant in self.books
            for end, order in ((min, iter), (max, reversed))
        ]
        return 60 * (max(ends, default=0) - min(filter(None, ends), default=0) + 1)

    @property
    def counted(self) -> int:
        """About how many records of the range the totals cover."""
        records = 0
        for tenant, book in self.books.items():
            book.load_days(days := self.days(tenant))
            records += sum(sum(hour.statuses.values()) for day in days for hour in self.hours(tenant, day).values())
        return records

    def pages(
        self,
        progress: Progress = lambda share: None,
        findings: Findings | None = None,
        take_totals: TakeTotals | None = None,
        selection: Selection | None = None,
    ) -> Iterator[Page]:
        """Tenant by tenant, roughly oldest first. With `findings` it checks the seals. `selection` narrows its own."""
        selection = selection or self.selection
        days = {
            tenant: [day for day in self.days(tenant) if selection.overlaps(86_400 * day, 86_400)]
            for tenant in self.books
        }
        done, total = 0, sum(map(len, days.values()))
        for tenant in self.books:
            reading = Reading(self.books[tenant], selection, findings)
            for day in days[tenant]:
                self.books[tenant] = reading.refresh()
                for page, share in reading.day(day, take_totals):
                    if len(page.rows):
                        yield page
                    progress((done + share) / total)
                done += 1
            reading.finish()

    def lost(self) -> Iterator[tuple[str, float, int]]:
        """The tenant, time and number of records that were lost."""
        for tenant in (*self.books, store.UNKNOWN_TENANT):
            for time, count in store.read_losses(self.client, tenant):
                if self.selection.since <= time < self.selection.until:
                    yield tenant, time, count
