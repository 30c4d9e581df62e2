"""A verdict is checked by someone who has only a month-old bundle, the result, the text and the key."""

import json
import re
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import httpx
import jsonschema
import msgspec
import pytest

import dandyroll
from dandyroll_engine.keys import commitment_of, read_key
from dandyroll_gateway.attribution.evidence import signature
from dandyroll_gateway.attribution.result import as_json
from dandyroll_gateway.ledger.signing import create_signing_key, read_signing_key
from dandyroll_gateway.ledger.storage.key_history import commit_keys
from dandyroll_harness.calls import CHAT, body
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config, write_tenant
from dandyroll_harness.processes import redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_harness.word_tokenizer import write_tokenizer
from dandyroll_policies.config import load_config

pytestmark = pytest.mark.slow

A_MONTH_AGO = time.time() - 31 * 86_400
THAT_DAY = f"{datetime.fromtimestamp(A_MONTH_AGO, UTC):%Y-%m-%d}"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """acme's key was committed to a month ago, when old.zip was made. The tenant late is newer than that."""
    folder = tmp_path_factory.mktemp("config")
    models = json.dumps({"scripted": str(write_tokenizer(folder))})
    acme = {"watermark": {"key": "acme-1", "context_width": 3, "alpha": 0.3}, "public_detections_per_minute": 100}
    with (
        redis_server(folder / "redis") as redis,
        scripted_backend(folder / "keys", "plugin", "--models", models) as backend,
    ):
        write_config(folder, [{"url": backend.url, "watermark": "plugin"}], {"acme": acme}, redis=redis.url)
        create_signing_key(folder / "keys")
        with mock.patch("time.time", lambda: A_MONTH_AGO):
            commit_keys(load_config(folder), redis.url)
            invoke("audit", "--config", folder, "--bundle", folder / "old.zip")
        write_tenant(folder, "late", watermark={"key": "late-1"})
        with gateway(folder) as running:
            yield running


@pytest.fixture(scope="module")
def texts(running):
    def reply(tenant):
        with running.http(api_token(tenant)) as http:
            return http.post(CHAT, json=body(max_tokens=200)).raise_for_status().json()

    replies = {tenant: reply(tenant) for tenant in ("acme", "late")}
    with dandyroll.open_records(running.folder) as records:
        wait_until(lambda: len(list(records)) == 2)
    return {tenant: reply["choices"][0]["message"]["content"] for tenant, reply in replies.items()}


@pytest.fixture
def hand_over(running, texts, tmp_path, monkeypatch):
    """Put the four files about a tenant's reply in an empty working folder."""

    def write(tenant):
        with running.http(auditor_token(tenant)) as http:
            result = http.post("/v1/watermark/detect", json={"text": texts[tenant], "sign": True, "scorer": False})
        Path("result.json").write_bytes(result.raise_for_status().content)
        Path("reply.txt").write_text(texts[tenant])
        shutil.copy(running.folder / "keys" / f"{tenant}-1.key", "secret.txt")
        shutil.copy(running.folder / "old.zip", "old.zip")
        return result.json()

    monkeypatch.chdir(tmp_path)
    return write


def verify(*options, bundle="old.zip"):
    return invoke("verify", "result.json", "--text", "reply.txt", "--bundle", bundle, *options, check=False)


def test_an_expert_confirms_a_find_with_an_old_bundle_the_text_and_the_key(hand_over):
    history = hand_over("acme")["key_history"]
    assert (history["committed"][:10], history["committed_after_use"], history["retired"]) == (THAT_DAY, False, False)
    checked = verify("--key", "secret.txt")
    assert checked.exit_code == 0 and checked.stdout.count("\nConfirmed: ") == 3, checked.output
    assert f"sealed on {THAT_DAY}, before the key's first use" in checked.stdout
    assert "The verdict follows from the text" in checked.stdout


@pytest.mark.parametrize("name", ["book.ipynb", "table.csv"])
def test_a_find_in_a_cell_is_confirmed_from_the_text_of_that_cell(hand_over, running, texts, name):
    hand_over("acme")
    Path("reply.txt").write_text(cell := f"<html><script>{texts['acme'].strip()}")  # as a file, it would be empty
    Path("book.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": cell}], "nbformat": 4}))
    Path("table.csv").write_text(f'text\n"{cell}"\n')
    signed = invoke("detect", name, "--config", running.folder, "--sign", "--no-scorer", check=False)
    Path("result.json").write_text(signed.stdout)
    checked = verify("--key", "secret.txt")
    assert checked.exit_code == 0 and "The verdict follows from the text" in checked.stdout, checked.output


def test_without_the_key_verify_says_in_words_what_is_not_shown(hand_over):
    hand_over("acme")
    checked = verify()
    assert checked.exit_code == 0 and "{" not in checked.stdout and "carries acme's watermark" in checked.stdout
    assert "not that the verdict follows from the text" in checked.stdout and "Confirmed: The key's" in checked.stdout


def test_a_key_that_is_newer_than_the_bundle_is_not_confirmed(hand_over):
    hand_over("late")
    for checked in (verify("--key", "secret.txt"), verify()):
        assert checked.exit_code == 1 and "NOT CONFIRMED: The key's commitment is not among" in checked.stdout


def test_another_key_or_a_bad_file_is_refused_with_the_cause(hand_over):
    hand_over("acme")
    Path("secret.txt").write_text("12345")
    checked = verify("--key", "secret.txt")
    assert checked.exit_code == 1 and checked.stdout.count("NOT CONFIRMED") == 3
    assert "expected one decimal integer" in verify("--key", "reply.txt").stderr
    assert "--public-key" in verify(bundle="reply.txt").stderr
    Path("cut.zip").write_bytes(Path("old.zip").read_bytes()[:300])
    assert "Bad bundle" in verify(bundle="cut.zip").stderr


def test_a_false_verdict_is_caught_though_its_signature_and_commitment_are_good(hand_over, running, texts):
    false = msgspec.convert(hand_over("acme") | {"signed": None}, dandyroll.Result)
    false.signed = signature(false, texts["late"], read_signing_key(running.folder / "keys"))
    Path("result.json").write_bytes(as_json(false))
    Path("reply.txt").write_text(texts["late"])
    assert verify().exit_code == 0
    checked = verify("--key", "secret.txt")
    assert checked.exit_code == 1 and "NOT CONFIRMED: The verdict does not follow" in checked.stdout


def test_an_outsider_needs_only_the_well_known_address(running, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with httpx.Client(base_url=running.url, timeout=600) as http:
        known = http.get("/.well-known/dandyroll").json()
        description, commitments = http.get(known["openapi"]).json(), http.get(known["commitments"]).content
        replies = [http.post(known["checks"]["acme"], json=sent) for sent in ({"text": texts["acme"]}, {})]
    assert list(known["checks"]) == ["acme"] and len(commitments.split()) == 2
    responses = description["paths"]["/v1/watermark/check/{tenant}"]["post"]["responses"]
    for reply, name in zip(replies, ("200", "default"), strict=True):
        schema = responses[name]["content"]["application/json"]["schema"]
        jsonschema.validate(reply.json(), schema | {"components": description["components"]})

    Path("result.json").write_bytes(replies[0].content)
    Path("reply.txt").write_text(texts["acme"])
    Path("kept.jws").write_bytes(commitments)
    Path("signing.pub").write_text(known["public_keys"][0]["pem"])
    checked = verify("--public-key", "signing.pub", bundle="kept.jws")
    assert checked.exit_code == 0 and f"It was sealed on {THAT_DAY}" in checked.stdout
    Path("kept.jws").write_bytes(commitments.replace(b".ey", b".ex", 1))
    assert "not a commitment" in verify("--public-key", "signing.pub", bundle="kept.jws").stderr


def test_the_examples_of_the_python_page_run(hand_over, running, capsys):
    """All but the one that loads a model."""
    hand_over("acme")
    Path("cfg").symlink_to(running.folder)
    Path("december.zip").symlink_to("old.zip")
    shutil.copy(running.folder / "keys/signing.pub", ".")
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    names = {"secret": read_key(running.folder / "keys", "acme-1")}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "LocalScorer" not in example:
            exec(example.replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(running.folder / "scripted")), names)
    printed = capsys.readouterr().out
    assert "watermarked ('acme',)" in printed and "acme marked" in printed and printed.count("True The ") == 3
    assert [each.value for each in names["bundle"].commitments] == [commitment_of("acme-1", names["secret"])]
    with dandyroll.open_detector("cfg") as detector, pytest.raises(dandyroll.DetectionError, match="no hint tenat"):
        detector.detect("A text.", tenat="acme")


def test_every_result_under_a_compromised_key_says_that_others_could_have_made_the_text(running, texts, hand_over):
    def reasons():
        public = httpx.post(f"{running.url}/v1/watermark/check/acme", json={"text": texts["acme"]}, timeout=600)
        return [answer["reason"] for answer in (hand_over("acme"), public.json())]

    assert not any("compromised" in reason for reason in reasons())
    invoke("keys", "compromise", "acme-1", "--since", "2026-12-24", "--config", running.folder)
    warning = "compromised since 2026-12-24 00:00 UTC, so others could have made this text"
    wait_until(lambda: all(warning in reason for reason in reasons()))
    checked = verify("--key", "secret.txt")
    assert warning in checked.stdout and "The key is retired. It served from" in checked.stdout
