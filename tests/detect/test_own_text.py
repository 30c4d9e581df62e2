"""Our own text is never denied, and never credited to the wrong tenant. Through the command and HTTP."""

import base64
import json
import shutil
import time

import numpy as np
import pytest
import sentencepiece

from dandyroll_engine.detect import Watermark
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.keys import read_key
from dandyroll_gateway.ledger import key_history
from dandyroll_gateway.ledger.connection import connect
from dandyroll_gateway.vllm.scorer import scorers_at
from dandyroll_harness.bigram import Bigram
from dandyroll_harness.gateway import auditor_token, ensure_key, gateway, write_config
from dandyroll_harness.processes import dandyroll, redis_server
from dandyroll_harness.scripted_backend import scripted_backend

GUMBEL = Watermark(key="k", scheme="gumbel")
KEYS = {"acme": "acme-2", "beta": "beta-1", "left": "both", "right": "both", "twin": "twin-1", "copy": "copy-1"}


@pytest.fixture(scope="module")
def running(tmp_path_factory, record_served):
    """Redis has lost all but one request each of beta and left. acme-1 and old are retired keys."""
    folder = tmp_path_factory.mktemp("config")
    tenants = {name: {"watermark": {"key": key, "scheme": "gumbel"}} for name, key in KEYS.items()}
    with redis_server(folder / "redis") as server, connect(server.url) as client:
        write_config(folder, [], tenants, redis=server.url)
        ensure_key(folder, "acme-1")
        ensure_key(folder, "old")
        shutil.copy(folder / "keys" / "twin-1.key", folder / "keys" / "copy-1.key")
        record_served(client, "beta", "beta-1")
        record_served(client, "left", "both")
        with gateway(folder) as running:
            running.ledger = client
            yield running


@pytest.fixture(scope="module")
def marked(running, model):
    return lambda key: model.text(2500, GUMBEL, read_key(running.folder / "keys", key))


def detect(texts, *options):
    rows = "\n".join(json.dumps({"text": text}) for text in texts)
    return list(
        map(json.loads, dandyroll("detect", "--jsonl", "--format", "json", *options, input=rows).stdout.splitlines())
    )


def as_auditor(running, tenant, text):
    with running.http(auditor_token(tenant)) as http:
        return http.post("/v1/watermark/detect", json={"text": text}).raise_for_status().json()


def test_current_and_retired_keys_are_found_whatever_redis_has_lost(running, marked):
    rows = detect(map(marked, ("acme-2", "acme-1", "old")), "--config", running.folder)
    assert [(row["key"], row["tenants"]) for row in rows] == [("acme-2", ["acme"]), ("acme-1", ["acme"]), ("old", [])]
    assert as_auditor(running, "acme", marked("acme-1"))["key"] == "acme-1"


def test_an_auditor_is_neither_denied_nor_told_a_key_of_no_known_tenant(running, marked, human):
    assert as_auditor(running, "beta", human[:60_000])["verdict"] == "not_watermarked"
    answer = as_auditor(running, "beta", human[:60_000] + marked("old"))
    assert (answer["verdict"], answer["key"], answer["searched"]["keys"]) == ("uncertain", None, ["beta-1"])


def test_a_key_that_tenants_share_is_credited_to_none_of_them(running, marked):
    rows = detect(map(marked, ("both", "twin-1")), "--config", running.folder)
    answers = [as_auditor(running, "right", marked("both")), as_auditor(running, "copy", marked("twin-1"))]
    assert [(row["verdict"], row["tenants"]) for row in rows + answers] == [("watermarked", [])] * 4
    assert all(row["shared_key"] for row in rows + answers)
    assert "left" not in json.dumps(answers) and "twin" not in json.dumps(answers)


def test_a_result_says_what_was_searched(running, marked, human):
    (row,) = detect([human[:60_000] + marked("acme-2")], "--config", running.folder, "--tenant", "beta")
    assert row["verdict"] == "not_watermarked" and "narrowed by tenant" in row["reason"]
    assert (row["searched"]["tenants"], row["searched"]["keys"]) == (["beta"], ["beta-1", "old"])


def test_a_key_whose_value_has_changed_rules_out_not_watermarked(running, human):
    for name in (key_history.FIRST_USED, key_history.LAST_USED):
        running.ledger.zadd(name, {key_history.key_fingerprint("acme-2", 12345): time.time()})
    answer = as_auditor(running, "acme", human[:60_000])
    assert answer["verdict"] == "uncertain" and "acme-2.key has changed" in answer["untested"][0]


def test_a_scorer_that_is_an_adapter_has_its_parents_tokenizer(tmp_path, model):

    models = {"base": model.tokenizer, "adapter": {"root": str(tmp_path), "parent": "base"}}
    with scripted_backend(tmp_path / "keys", "plugin", "--models", json.dumps(models)) as backend:
        assert scorers_at(backend.url)["adapter"].tokenizer == model.tokenizer


def _sentencepiece(folder, human):
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 1500, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(human.splitlines()), model_writer=file, **options
        )


def _pieces(human):
    words = {f" {word}"[:end] for word in human[:40_000].split() if word.isalpha() for end in range(2, len(word) + 2)}
    pieces = [bytes([byte]) for byte in range(256)] + sorted(map(str.encode, words), key=lambda word: (len(word), word))
    return [base64.b64encode(piece).decode() for piece in pieces]


def _tiktoken(folder, human):
    (folder / "tiktoken.model").write_text("".join(f"{piece} {rank}\n" for rank, piece in enumerate(_pieces(human))))


def _tekken(folder, human):
    vocab = [{"rank": rank, "token_bytes": piece} for rank, piece in enumerate(_pieces(human))]
    config = {"pattern": r" ?\p{L}+|[^\p{L}]", "default_num_special_tokens": 100, "default_vocab_size": len(vocab)}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))


@pytest.mark.parametrize("write", [_sentencepiece, _tiktoken, _tekken])
def test_a_model_without_a_tokenizer_json_is_examined(write, tmp_path, human):

    write(tmp_path, human)
    prose = " ".join(filter(str.isalpha, human[:40_000].split()))
    (tmp_path / "k.key").write_text("5")
    text = Bigram(tmp_path, np.array(load_tokenizer(str(tmp_path)).encode(prose))).text(300, GUMBEL, 5)
    (row,) = detect([text], "--spans", "--keys", tmp_path, "--scheme", "gumbel", "--tokenizer", tmp_path)
    assert row["key"] == "k" and row["spans"][0]["end"] > len(text) / 2


def test_a_folder_with_no_tokenizer_is_told_which_files_would_do(tmp_path):
    (tmp_path / "k.key").write_text("5")
    result = dandyroll(
        "detect", "--keys", tmp_path, "--scheme", "gumbel", "--tokenizer", tmp_path, input="a", check=False
    )
    assert "tokenizer.json, tekken.json, tokenizer.model" in result.stderr
