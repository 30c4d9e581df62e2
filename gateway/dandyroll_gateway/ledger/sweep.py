"""Deletes what a checkpoint has made obsolete. Any replica may do that, any number of times."""

from collections import Counter, defaultdict

from dandyroll_gateway.ledger import store
from dandyroll_gateway.ledger.archive import checkpoint_of, day_folder, hour_prefix, index_name, seals_name
from dandyroll_gateway.ledger.book import Book
from dandyroll_gateway.ledger.checkpoint import Hour, delete_blobs
from dandyroll_gateway.ledger.record import minute_of
from dandyroll_gateway.ledger.scan import scan
from dandyroll_gateway.ledger.seals import NO_STAMP


def sweep(book: Book, now: float) -> None:
    client, tenant = book.client, book.tenant
    for number in book.checkpoint.spare_hours:
        if book.day(number // 24) is None:  # then it is not known which files count
            continue
        hour = book.hours(number // 24).get(number, Hour())
        if book.site.archive:
            _sweep_files(book, number, hour)
        # The archive has the only copy from here on, so it must still have it.
        if all(book.archive.sha256(file.name) == file.sha256 for file in hour.files[-1:] if file.records):
            _sweep_records(book, number, now)
    delete_blobs(client, tenant, book.checkpoint.spare_blobs)
    names = store.read_hash(client, store.seals_key(tenant))
    if counted := [name for name in names if len(name) == len(NO_STAMP) and book.is_counted(name)]:
        client.hdel(store.seals_key(tenant), *counted)


def _sweep_records(book: Book, hour: int, now: float) -> None:
    minutes, left = range(60 * hour, 60 * (hour + 1)), Counter[int]()
    for stored, _ in scan(book.client, book.tenant, minutes):
        spare = defaultdict(list)
        for field, value in zip(*stored, strict=True):
            if book.is_spare(field, value):
                spare[minute_of(field)].append(field)
            else:
                left[minute_of(field)] += 1
        pipeline = book.client.pipeline(transaction=False)
        for minute, fields in spare.items():
            pipeline.hdel(store.records_key(book.tenant, minute), *fields)
        pipeline.execute()
    emptied = {minute: 0 for minute in minutes if minute in book.arrivals and not left[minute]}
    store.Minutes(book.client, book.tenant).drop(emptied, now)


def _sweep_files(book: Book, number: int, hour: Hour) -> None:
    """Those of an expired hour, and those that a killed replica wrote in vain. A later checkpoint's are under way."""
    checkpoint, day = book.checkpoint, number // 24
    damage = (fault for fault in checkpoint.tampering if fault.kind == "index_damaged")
    if hour.files and any(fault.last >= 3600 * number for fault in damage):
        return  # a file that the index does not know may be the only copy
    kept = {name for file in hour.files for name in (file.name, seals_name(file))}
    for name in book.archive.names(day_folder(book.tenant, day)):
        ours = name.startswith(hour_prefix(book.tenant, number)) and 0 < checkpoint_of(name) <= checkpoint.number
        if ours and name not in kept:
            book.archive.delete(name)
    if day not in checkpoint.days:
        book.archive.delete(index_name(book.tenant, day))
