"""Records in bulk: the toy model's texts through the real scorer, encoder and store."""

import time
from functools import cache

import numpy as np

from dandyroll_engine.carrier import summarise
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger import record, store
from dandyroll_harness import toy_model
from dandyroll_policies.reasons import NO_REASON, Reason

KEY = 0x5EED5EED5EED
MARK = Watermark(key="acme-1", scheme="gumbel")
DAY = 86_400
RETENTION = 400 * DAY
HOSTILE = [
    "<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', "`<b>`{{ 7*7 }}", r"$\frac{$", "[red]x[/]:smile:",
    "=1+1", " @SUM(A1)", "-2", "a;=1+1", "\t=1", "a,b\r\n=1", "\x1b[2J\x00", "\u202eesrever", "W" * 32, "物語",
]  # fmt: skip
FREEDOMS = {"prose": toy_model.STORY, "code": toy_model.CODE, "json": 0.05, "chat": 0.3}


def row(generation, status=None, reasons=NO_REASON, temperature=0.7, entropy="exact", complete=True):
    """A record without its labels. The status is the scorer's finding unless given."""
    summary = summarise(generation, MARK, KEY)
    facts = record.Facts(
        status or summary.finding, "stop", "chat", entropy, "warn", complete, reasons, 1, 20,
        len(generation.tokens), Sampling(temperature, 1.0, 0, 0.0),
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
            status, reasons = [
                ("bypassed", Reason.TEMPERATURE_ZERO),
                ("bypassed", Reason.TOP_K_ONE),
                ("off", NO_REASON),
                ("off", Reason.OPTED_OUT),
                ("off", Reason.TEMPERATURE_ZERO),
                ("unchecked", NO_REASON),
                (None, NO_REASON),
            ][rng.integers(7)]
            rows.append((workload, row(toy_model.unmarked(rng, length, freedom), status, reasons)))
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
        rows.append((workload, row(generation, None, NO_REASON, rng.choice([0.3, 1.0]), entropy, complete)))
    return rows


def name_at(seconds, rng, choice=0):
    return int(seconds * 1000).to_bytes(8) + rng.bit_generator.random_raw().to_bytes(8) + choice.to_bytes(2)


@cache
def _mark(key):
    return key and MARK.model_copy(update={"key": key})


def entry(row, seconds, rng, tenant="acme", model="smol", workload="prose", backend="gpu-1:8000", key="acme-1"):
    labels = record.encode_labels(model, workload, backend, _mark(key))
    return store.Entry(tenant, name_at(seconds, rng), row + labels, RETENTION)


def mixed_entries(count, seconds, seed=0):
    """Two tenants, models and backends over the last `seconds`; acme's key changes halfway."""
    rng, rows, now = np.random.default_rng(seed), mixed_rows(), time.time()
    for index, (pick, tenant, model, backend) in enumerate(
        rng.integers([len(rows), 2, 2, 2], size=(count, 4)).tolist()
    ):
        workload, row = rows[pick]
        key = "globex-1" if tenant else f"acme-{1 + 2 * index // count}"
        yield entry(
            row, now - seconds * (1 - index / count), rng, ("acme", "globex")[tenant], ("smol", "org/large")[model],
            workload, f"gpu-{backend}:8000", None if record.STATUSES[row[1]] == "off" else key,
        )  # fmt: skip


def config_folder(folder, redis_url):
    folder.mkdir(exist_ok=True)
    (folder / "dandyroll.yaml").write_text(f"redis: {redis_url}\n")
    return folder
