"""A list skips the hours that their totals rule out, and loses no record by it."""

import time

import numpy as np
import pytest

from dandyroll_gateway.audit.listing import list_records
from dandyroll_gateway.audit.query import Paging
from dandyroll_gateway.ledger.reading import reader as reading
from dandyroll_gateway.ledger.reading.reader import Reader
from dandyroll_gateway.ledger.reading.snapshot import Site
from dandyroll_gateway.ledger.records.record_json import as_json
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.processes import redis_server
from dandyroll_harness.traffic import DAY, deliver, entry, keep_up, marked, row, sealing_folder
from dandyroll_policies.config import load_config
from dandyroll_policies.decision import Warnings

HOURS = 40
RARE = {
    "warning": ({"warnings": ("near-ties", "previous-key")}, 40, {"warnings": Warnings.PREVIOUS_KEY}),
    "incomplete": ({"complete": False}, 40, {"complete": False}),
    "estimated": ({"entropies": ("estimated",)}, 40, {"entropy": "estimated"}),
    "skewed": ({"entropies": ("skewed",), "statuses": ("marked", "weak")}, 40, {"entropy": "skewed"}),
    "skewed and off": ({"entropies": ("skewed",), "statuses": ("off",)}, 40, {"status": "off", "entropy": "skewed"}),
    "long": ({"min_tokens": 201}, 201, {}),
}


@pytest.fixture(scope="module")
def reader_of(tmp_path_factory):
    """A plain record in each hour, and one of each rare kind in an hour of its own."""
    scratch, rng, start = tmp_path_factory.mktemp("rare"), np.random.default_rng(0), time.time() - 3 * DAY
    entries = [entry(row(marked(rng, 200, 0.5)), start + 3600 * hour, rng) for hour in range(HOURS)]
    for hour, (_, length, facts) in enumerate(RARE.values()):
        entries.append(entry(row(marked(rng, length, 0.5), **facts), start + 5 * 3600 * hour, rng))
    with redis_server(scratch) as server, connect(server.url) as client:
        deliver(folder := sealing_folder(scratch / "config", server.url), entries)
        keep_up(folder)
        yield lambda selection: Reader(
            client, selection, Site.of(folder, load_config(folder, need="settings").settings)
        )


@pytest.mark.parametrize("kind", RARE)
def test_a_rare_record_is_found_without_reading_the_others(reader_of, kind, monkeypatch):
    selection, read, page_of = Selection(**RARE[kind][0]), [], reading.page_of
    expected = [
        record for page in reading.ReadPass(reader_of(selection)).pages() for record in as_json(page, selection.alpha)
    ]
    monkeypatch.setattr(
        reading, "page_of", lambda tenant, fields, values: read.extend(fields) or page_of(tenant, fields, values)
    )
    assert list_records(reader_of(selection), Paging(50))[:2] == (expected, False)
    assert len(expected) == 1 and 0 < len(read) < HOURS / 4
