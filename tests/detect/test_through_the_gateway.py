"""A real model behind a real gateway: replies are copied out as text, and traced back."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.backends.scorer import scorers_at
from dandyroll_harness.gateway import auditor_token, gateway, write_config
from dandyroll_harness.local_engine import MODEL, local_engine
from dandyroll_harness.processes import dandyroll, redis_server, wait_until

pytestmark = pytest.mark.model

PROMPT = "Write a story about a lighthouse keeper."


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "keys").mkdir()
    tenants = {
        "acme": {"watermark": {"key": "acme-1"}},
        "brief": {"watermark": {"key": "brief-1"}},
        "beta": {"watermark": {"key": "beta-1", "scheme": "synthid"}, "served_match": True},
    }
    with redis_server(folder / "redis") as redis, local_engine(folder / "keys") as backend:
        write_config(folder, [{"url": backend, "watermark": "plugin"}], tenants, redis=redis.url)
        with gateway(folder) as running:
            running.backend = backend
            yield running


def ask(running, tenant, *, temperature=1.0, tokens=90):
    """The text, and the receipt."""
    response = running.client(tenant).chat.completions.with_raw_response.create(
        model=MODEL,
        messages=[{"role": "user", "content": PROMPT}],
        temperature=temperature,
        max_tokens=tokens,
        seed=1,
        extra_body={"min_tokens": tokens},
    )
    return response.parse().choices[0].message.content, running.receipt(tenant, response.headers["x-request-id"])


def over_http(running, tenant, **body):
    with running.http(auditor_token(tenant)) as http:
        return http.post("/v1/watermark/detect", json=body).raise_for_status().json()


def from_the_command(running, texts, *options):
    rows = "\n".join(json.dumps({"text": text}) for text in texts)
    result = dandyroll("detect", "--config", running.folder, "--jsonl", "--format", "json", *options, input=rows)
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.fixture(scope="module")
def replies(running):
    """One under each of acme's three keys, then beta's, then a greedy one for each tenant."""

    def rotated_to(key):
        return ask(running, "acme", tokens=1)[1]["key"] == key

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(ask, running, "beta")]
        others += [pool.submit(ask, running, tenant, temperature=0) for tenant in ("beta", "acme")]
        found = [ask(running, "acme")]
    for key in ("acme-2", "acme-3"):
        dandyroll("keys", "rotate", "acme", "--config", running.folder)
        running.process.send_signal(signal.SIGHUP)
        wait_until(lambda key=key: rotated_to(key))
        found.append(ask(running, "acme"))
    return found + [other.result() for other in others]


def test_copied_replies_are_attributed_after_two_rotations(running, replies):
    texts = ["\ufeff" + text.replace("\n", "\r\n") + "\r\n" for text, _ in replies[:4]]
    expected = [("acme-1", ["acme"]), ("acme-2", ["acme"]), ("acme-3", ["acme"]), ("beta-1", ["beta"])]
    assert [(row["key"], row["tenants"]) for row in from_the_command(running, texts)] == expected
    answers = [over_http(running, tenant, text=text) for text, (_, (tenant,)) in zip(texts, expected, strict=True)]
    assert [(answer["key"], answer["tenants"]) for answer in answers] == expected
    assert [answer["candidates"] for answer in answers] == [3, 3, 3, 1]
    assert over_http(running, "beta", text=texts[0], alpha=1e-6)["verdict"] != "watermarked"


def test_a_greedy_reply_is_matched_only_for_the_tenant_that_opted_in(running, replies):
    text, receipt = replies[4]
    (row,) = from_the_command(running, [text[40:]], "--alpha", 1e-6, "--no-scorer")
    assert row["verdict"] == "uncertain"
    assert row["served"][0]["request"] == receipt["id"] and row["served"][0]["words"] >= 32
    assert {match["tenant"] for match in row["served"]} == {"beta"}
    assert over_http(running, "beta", text=text[40:])["served"] == row["served"]
    assert over_http(running, "acme", text=replies[5][0])["served"] == []


def test_a_backend_as_scorer_finds_more_than_the_text_alone(running, replies):
    text, hints = replies[0][0], {"prompt": PROMPT, "temperature": 1.0}
    plain, informed = (over_http(running, "acme", text=text, **extra) for extra in ({}, hints | {"scorer": MODEL}))
    assert (informed["key"], informed["test"]) == ("acme-1", "informed") and informed["p_value"] < plain["p_value"]
    (row,) = from_the_command(running, [text], "--scorer", running.backend)
    assert (row["key"], row["test"]) == ("acme-1", "rescored")


def test_the_local_scorer_reads_as_the_backend_does(running, replies, monkeypatch):
    from dandyroll_engine.detect import local_scorer

    monkeypatch.setattr(local_scorer, "_STEP", 25)
    ids, scorers = (
        Tokens(replies[0][0], MODEL).ids,
        (local_scorer.LocalScorer(MODEL), scorers_at(running.backend)[MODEL]),
    )
    local, remote = (scorer.read(scorer.context(PROMPT), ids) for scorer in scorers)
    assert local.logprobs == pytest.approx(remote.logprobs, abs=0.25)  # bfloat16
    assert (
        np.mean([len({*one} & {*other}) for one, other in zip(local.rivals, remote.rivals[:, :7], strict=True)]) > 6.8
    )


@pytest.fixture(scope="module")
def brief_replies(running):
    """Short ones, in which the end token weighs much, of which many are close to the threshold."""
    asks = [
        "Name a colour for {}.",
        "Say one sentence about {}.",
        "Give a JSON object for {}.",
        "List two facts on {}.",
    ]
    topics = ["the sea", "Paris", "a cat", "winter", "music", "tea", "the moon", "trains", "bread", "a forest"]

    def reply(prompt):
        options = {"model": MODEL, "temperature": 0.8, "max_tokens": 32, "seed": 1}
        completion = client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **options)
        return completion.choices[0].message.content

    with running.client("brief") as client, ThreadPoolExecutor(40) as pool:
        return list(pool.map(reply, [ask.format(topic) for ask in asks for topic in topics]))


def test_the_report_counts_as_detectable_what_detect_finds_in_the_text(running, brief_replies):
    def headline():
        audit = dandyroll("audit", "--config", running.folder, "--tenant", "brief", "--format", "json")
        report = json.loads(audit.stdout)
        return report["total"]["responses"] == len(brief_replies) and report["headline"]

    rows = from_the_command(running, brief_replies, "--key", "brief-1", "--no-scorer")
    found = np.mean([row["verdict"] == "watermarked" for row in rows])
    assert 0.1 < found < 0.9
    assert wait_until(headline, 120)["detectable_responses"] == pytest.approx(found, abs=0.03)


def test_a_backend_re_scores_by_default_and_finds_more(running, brief_replies):
    plain, best = (
        from_the_command(running, brief_replies[10:26], "--key", "brief-1", *flag) for flag in (["--no-scorer"], [])
    )
    assert {row["scorer"] for row in plain} == {None} and {row["scorer"] for row in best} == {None, MODEL}
    assert sum(bool(row["key"]) for row in best) > sum(bool(row["key"]) for row in plain)
    text = next(text for text, row in zip(brief_replies[10:], best, strict=False) if row["scorer"])
    assert [over_http(running, "brief", text=text, **extra)["scorer"] for extra in ({}, {"scorer": False})] == [
        MODEL,
        None,
    ]
