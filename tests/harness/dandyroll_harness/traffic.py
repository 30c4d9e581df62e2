"""Records in bulk: the toy model's texts through the real scorer, encoder and store."""

import itertools
import os
import time
from functools import cache
from itertools import islice

import numpy as np

from dandyroll_engine.carrier import summarise
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.maintenance.maintainer import Maintainer
from dandyroll_gateway.ledger.records import record
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.archive import Archive
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.writing.shipper import Shipper
from dandyroll_gateway.ledger.writing.spool import Spool
from dandyroll_harness import toy_model
from dandyroll_harness.gateway import write_config
from dandyroll_policies.config import load_config
from dandyroll_policies.decision import NO_WARNINGS, Warnings
from dandyroll_policies.settings import SealSettings

KEY = 0x5EED5EED5EED
MARK = Watermark(key="acme-1", scheme="gumbel")
DAY = 86_400
RETENTION = 400 * DAY
HOSTILE = [
    "<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "`<b>`{{ 7*7 }}", r"$\frac{$", "[red]x[/]:smile:",
    "=1+1", " @SUM(A1)", "-2", "a;=1+1", "\t=1", "a,b\r\n=1", "\x1b[2J\x00", "\u202eesrever", "W" * 32, "物語",
]  # fmt: skip
FREEDOMS = {"prose": toy_model.STORY, "code": toy_model.CODE, "json": 0.05, "chat": 0.3}


def row(
    generation, status=None, warnings=NO_WARNINGS, temperature=0.7, entropy="exact", complete=True, fingerprinted=False
):
    """A record without its labels. The status is the scorer's finding unless given."""
    summary = summarise(generation, MARK, KEY)
    status = status or summary.finding
    facts = record.Facts(
        status, "stop", "chat", entropy, "warn", complete, warnings, 1, 20,
        len(generation.tokens), Sampling(temperature, 1.0, 0, 0.0), None, fingerprinted,
        max(-summary.log_ratio, 0) * (status == "missing"),
    )  # fmt: skip
    return record.encode(facts, summary, b"")


def marked(rng, length, freedom):
    return toy_model.marked(rng, length, freedom, MARK, KEY)


@cache
def mixed_rows(count=300, seed=0):
    """Pairs of a workload and a row, of every kind that a gateway writes."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        workload, length = str(rng.choice(list(FREEDOMS))), int(rng.choice([8, 40, 70, 130, 201, 260, 420]))
        freedom, kind = FREEDOMS[workload], rng.random()
        if kind < 0.2:
            status, warnings = [
                ("bypassed", Warnings.TEMPERATURE_ZERO),
                ("bypassed", Warnings.TOP_K_ONE),
                ("off", NO_WARNINGS),
                ("off", Warnings.OPTED_OUT),
                ("off", Warnings.TEMPERATURE_ZERO),
                ("unchecked", NO_WARNINGS),
                (None, NO_WARNINGS),
            ][rng.integers(7)]
            rows.append((workload, row(toy_model.unmarked(rng, length, freedom), status, warnings)))
            continue
        generation = marked(rng, length, freedom)
        if kind < 0.3:
            generation = generation._replace(answer_start=length // 2)
        elif kind < 0.35:
            generation = generation._replace(answer_end=0)
        elif kind < 0.45:
            tokens, logprobs = np.tile(generation.tokens, 2), np.tile(generation.logprobs, 2)
            logprobs[5] = np.nan
            generation = toy_model.as_generation(tokens, logprobs)
        entropy, complete = record.ENTROPIES[np.digitize(rng.random(), [0.8, 0.9])], rng.random() > 0.05
        rows.append(
            (workload, row(generation, None, NO_WARNINGS, rng.choice([0.3, 1.0]), entropy, complete, length < 99))
        )
    return rows


def name_at(seconds, rng, choice=0):
    return int(seconds * 1000).to_bytes(8) + rng.bit_generator.random_raw().to_bytes(8) + choice.to_bytes(2)


@cache
def _mark(key):
    return key and MARK.model_copy(update={"key": key})


def entry(
    row, seconds, rng, tenant="acme", model="smol", workload="prose", backend="gpu-1:8000", key="acme-1", caller=""
):
    labels = record.encode_labels(model, workload, backend, _mark(key), caller)
    return store.Entry(tenant, name_at(seconds, rng), row + labels, RETENTION)


def mixed_entries(count, seconds, seed=0, until=None):
    """Two tenants, models and backends over the last `seconds`; acme's key changes halfway."""
    rng, rows, now = np.random.default_rng(seed), mixed_rows(), until or time.time()
    for index, (pick, tenant, model, backend) in enumerate(
        rng.integers([len(rows), 2, 2, 2], size=(count, 4)).tolist()
    ):
        workload, row = rows[pick]
        key = "globex-1" if tenant else f"acme-{1 + 2 * index // count}"
        yield entry(
            row, now - seconds * (1 - index / count), rng, ("acme", "globex")[tenant], ("smol", "org/large")[model],
            workload, f"gpu-{backend}:8000", None if record.STATUSES[row[1]] == "off" else key, ("", "web")[model],
        )  # fmt: skip


def config_folder(folder, redis_url):
    folder.mkdir(exist_ok=True)
    (folder / "dandyroll.yaml").write_text(f"redis: {redis_url}\n")
    return folder


def sealing_folder(folder, redis_url, retention="400d", **settings):
    """With a signing key, and maintenance that is quick to repeat."""
    tenants = {name: {"watermark": {"key": f"{name}-1"}, "retention": retention} for name in ("acme", "globex")}
    write_config(folder, [], tenants, redis=redis_url, **{"seals": {"every": "0.1s"}} | settings)
    create_signing_key(folder / "keys")
    return folder


def deliver(folder, entries, state="state", stop=True, per_seal=500):
    """Through a real spool, as if each seal's records had arrived at their own time. `stop` closes the chains."""
    settings, now = load_config(folder, need="settings").settings, 0
    sealing = settings.model_copy(update={"seals": SealSettings(every="0.000001s")})
    spool, entries = Spool(folder / state), iter(entries)
    with connect(settings.redis) as client:
        while batch := list(islice(entries, per_seal)):
            spool.append(batch)
            now = max(record.time_of(one.field) for one in batch)
            while Shipper(spool, folder, sealing).step(client, now):
                pass
            spool.remove([one for page in spool.sent_batches() for one in page], spool.sent_seals())
        shipper = Shipper(spool, folder, settings)
        while stop and shipper.step(client, now or time.time(), stopping=True):
            pass
        spool.remove([], spool.sent_seals())
    spool.close()


def keep_up(folder):
    """What a running gateway does in the background, until nothing is left to do."""
    config = load_config(folder)
    maintainer = Maintainer(config, config.settings.redis)
    while maintainer.round(leased=False):
        pass
    return maintainer


def keep_up_until_killed(folder, step):
    """For a process of its own, which dies at the `step`th of the steps that change anything."""
    steps = itertools.count()

    def dying(function):
        def call(*arguments):
            result = function(*arguments)
            if next(steps) == step:
                os._exit(9)
            return result

        return call

    Archive.write, Archive.delete = dying(Archive.write), dying(Archive.delete)
    store.execute_writes = dying(store.execute_writes)
    keep_up(folder)
