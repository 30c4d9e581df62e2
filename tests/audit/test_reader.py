import time
import tracemalloc
from contextlib import ExitStack

import pytest
import redis

from dandyroll_gateway.audit.gather import read_report
from dandyroll_gateway.ledger.reading.reader import Reader, ReadPass
from dandyroll_gateway.ledger.records import record
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.storage.embedded import server_binary
from dandyroll_harness.processes import free_port, redis_server, running, wait_until
from dandyroll_harness.traffic import DAY, RETENTION, entry, mixed_entries, mixed_rows, name_at


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(store, "PAGE", 200)
    monkeypatch.setattr(store, "ROUND", 64)
    monkeypatch.setattr(store, "_MAX_MINUTES_AT_ONCE", 16)


def read_back(client, selection=EVERYTHING):
    read_pass = ReadPass(Reader(client, selection))
    records = sorted((page.tenant, *one) for page in read_pass.pages() for one in page.stored())
    assert not read_pass.findings()
    return records


def stored(entries):
    return sorted((entry.tenant, entry.field, entry.value) for entry in entries)


def bursty_entries():
    return [*mixed_entries(600, 90 * DAY, seed=1), *mixed_entries(1500, 100, seed=2), *mixed_entries(900, 1800, seed=3)]


def test_every_record_comes_back_once_from_busy_and_quiet_minutes(client, small_pages):
    store.write(client, entries := bursty_entries())
    assert read_back(client) == stored(entries)


def test_progress_rises_to_one_even_within_a_minute(client, small_pages, rng):
    store.write(client, [entry(mixed_rows()[0][1], time.time() // 60 * 60, rng) for _ in range(1000)])
    shares = []
    list(ReadPass(Reader(client)).pages(shares.append))
    assert shares == sorted(set(shares)) and len(shares) > 3 and shares[-1] == 1


def test_a_hash_that_grows_and_shrinks_during_the_walk_gives_no_record_twice(client, small_pages, rng):
    """Redis repeats fields when a table shrinks under a cursor."""
    now = time.time()
    entries = [entry(mixed_rows()[0][1], now, rng) for _ in range(300)]
    extra = [entry(mixed_rows()[0][1], now, rng) for _ in range(20_000)]
    store.write(client, entries + extra)
    rounds = store._rounds(client, "acme", [record.minute_of(entries[0].field)])
    names = [name for _ in range(3) for name in next(rounds)[0][0]]
    early = set(names)
    client.hdel(extra[0].key, *(one.field for one in extra if one.field not in early))
    names += [name for replies, _ in rounds for name in replies[0]]
    assert len(names) == len(set(names)) and set(names) >= {one.field for one in entries}


def test_a_repeated_field_is_dropped_but_a_sibling_choice_is_not(rng):
    first, other = name_at(1e9, rng), name_at(1e9, rng)
    sibling = first[:-1] + b"\1"
    walk = store._Walk("key")
    assert walk.advance(5, {first: b"a"}) == {first: b"a"}
    assert walk.advance(3, {sibling: b"b", first: b"a"}) == {sibling: b"b"}
    assert walk.advance(0, {sibling: b"b", other: b"c"}) == {other: b"c"}


def test_a_range_is_exact_to_the_millisecond(client, rng):
    start = time.time() // 60 * 60 - 600.5
    entries = [entry(mixed_rows()[0][1], start + offset, rng) for offset in (-0.001, 0, 61, 119.999, 120)]
    store.write(client, entries)
    assert read_back(client, Selection(since=start, until=start + 120)) == stored(entries[1:4])


def test_filters_combine_and_find_names_that_were_cut(client, rng):
    row, now, long_name = mixed_rows()[0][1], time.time(), "org/" + "x" * 100
    wanted = [entry(row, now, rng, model=long_name, workload=workload) for workload in ("code", "json")]
    others = [
        entry(row, now, rng, **{"model": long_name, "workload": "code"} | change)
        for change in ({"tenant": "globex"}, {"model": "smol"}, {"workload": "prose"}, {"key": "b"}, {"key": None})
    ]
    store.write(client, wanted + others)
    selection = Selection(("acme", "acme", "nobody"), (long_name,), ("acme-1",), ("code", "json"))
    assert read_back(client, selection) == stored(wanted)


def test_an_unknown_version_is_refused_only_where_it_is_selected(client, rng):
    now = time.time() // 60 * 60
    known = entry(mixed_rows()[0][1], now, rng)
    store.write(client, [known, store.Entry("acme", name_at(now + 30, rng), b"\x09later", RETENTION)])
    with pytest.raises(record.UnknownVersionError, match="version 9"):
        read_back(client, Selection(models=("smol",)))
    assert read_back(client, Selection(models=("smol",), until=now + 10)) == stored([known])


def test_memory_does_not_grow_with_the_records(client, monkeypatch):
    monkeypatch.setattr(store, "PAGE", 1000)
    monkeypatch.setattr(store, "ROUND", 500)
    peaks = []
    for count in (5000, 50_000):
        client.flushall()
        store.write(client, list(mixed_entries(count, 3000)))
        tracemalloc.start()
        assert read_report(Reader(client)).total.responses == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def check_topology(url, rng):
    with connect(url) as client:
        lost = store.Entry("acme", name_at(when := time.time() // 1 - DAY, rng), b"7", RETENTION, lost=True)
        store.write(client, [*(entries := bursty_entries()), lost])
        assert read_back(client) == stored(entries)
        assert list(Reader(client).lost()) == [("acme", when, 7)]


def test_cluster(tmp_path, small_pages, rng):
    with ExitStack() as stack:
        buses = [free_port(), free_port()]
        servers = [
            stack.enter_context(redis_server(tmp_path / str(bus), "--cluster-enabled", "yes", "--cluster-port", bus))
            for bus in buses
        ]
        nodes = [stack.enter_context(redis.Redis(port=server.port)) for server in servers]
        for half, node in enumerate(nodes):
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192 * half, 8192 * half + 8191)
        nodes[0].execute_command("CLUSTER", "MEET", "127.0.0.1", servers[1].port, buses[1])
        wait_until(lambda: all(b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO") for node in nodes))
        check_topology(f"redis+cluster://127.0.0.1:{servers[0].port}", rng)
        assert all(node.dbsize() > 100 for node in nodes)


def test_sentinel(tmp_path, small_pages, rng):
    port, settings = free_port(), tmp_path / "sentinel.conf"
    with redis_server(tmp_path / "main") as main:
        settings.write_text(f"port {port}\nbind 127.0.0.1\nsentinel monitor ledger 127.0.0.1 {main.port} 1\n")
        with running([server_binary(), settings, "--sentinel"], tmp_path / "sentinel.log"):
            wait_until(lambda: "+monitor" in (tmp_path / "sentinel.log").read_text())
            check_topology(f"redis+sentinel://127.0.0.1:{port}/ledger", rng)
