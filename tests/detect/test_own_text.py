"""Our own text is never denied, and never credited to the wrong tenant. Through the command and HTTP."""

import base64
import json
import re
import shutil
import time

import httpx
import huggingface_hub
import numpy as np
import pytest
import sentencepiece
from click.testing import CliRunner
from huggingface_hub.errors import GatedRepoError

from dandyroll_engine.detect import DetectionError, Watermark
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.keys import read_key
from dandyroll_gateway.backends.scorer import scorers_at
from dandyroll_gateway.cli import main
from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_gateway.ledger.storage import key_history, store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.bigram import Bigram
from dandyroll_harness.gateway import auditor_token, ensure_key, gateway, write_config
from dandyroll_harness.processes import redis_server
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_policies.config import token_digest

GUMBEL = Watermark(key="k", scheme="gumbel")
KEYS = {"acme": "acme-2", "beta": "beta-1", "left": "both", "right": "both", "twin": "twin-1", "copy": "copy-1"}


@pytest.fixture(scope="module")
def running(tmp_path_factory, record_served):
    """Redis has kept only one request each of beta, left and gone. acme-1 is retired, and gone was a tenant."""
    folder = tmp_path_factory.mktemp("config")
    tenants = {name: {"watermark": {"key": key, "scheme": "gumbel"}} for name, key in KEYS.items()}
    with redis_server(folder / "redis") as server, connect(server.url) as client:
        everyone = {"name": "eve", "digest": token_digest(auditor_token("all")), "tenants": "all"}
        write_config(folder, [], tenants, redis=server.url, auditors=[everyone])
        create_signing_key(folder / "keys")
        (folder / "keys.yaml").write_text("acme-1: {tenants: [acme], created: 2025-01-02, retired: 2025-03-04}")
        for key in ("acme-1", "old", "beta-7", "gone-1"):
            ensure_key(folder, key)
        record_served(client, "gone", "gone-1")
        shutil.copy(folder / "keys" / "twin-1.key", folder / "keys" / "copy-1.key")
        record_served(client, "beta", "beta-1")
        record_served(client, "left", "both")
        with gateway(folder) as running:
            running.ledger = client
            yield running


@pytest.fixture(scope="module")
def marked(running, model):
    return lambda key: model.text(2500, GUMBEL, read_key(running.folder / "keys", key))


def dandyroll(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def detect(texts, *options):
    rows = "\n".join(json.dumps({"text": text}) for text in texts)
    result = dandyroll("detect", "--jsonl", "--format", "json", *options, input=rows)
    assert result.exit_code == 0, result.output
    return list(map(json.loads, result.stdout.splitlines()))


def as_auditor(running, tenant, text, /, **more):
    with running.http(auditor_token(tenant)) as http:
        return http.post("/v1/watermark/detect", json={"text": text, **more}).raise_for_status().json()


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


def test_a_narrowed_search_says_so_and_never_denies_text_under_a_key_that_it_left_out(running, marked, human):
    texts = human[:60_000], human[:60_000] + marked("acme-2")
    plain, ours = detect(texts, "--config", running.folder, "--tenant", "beta")
    assert plain["verdict"] == "not_watermarked" and "narrowed by tenant" in plain["reason"]
    assert (plain["searched"]["tenants"], plain["searched"]["keys"]) == (["beta"], ["beta-1", "beta-7", "old"])
    assert ours["verdict"] == "uncertain" and "outside this search" in ours["untested"][0]


def test_a_removed_tenants_text_is_found_by_an_auditor_of_all(running, marked):
    for hints in ({}, {"tenant": "gone"}):
        answer = as_auditor(running, "all", marked("gone-1"), **hints)
        assert (answer["key"], answer["tenants"], answer["key_history"]["retired"]) == ("gone-1", ["gone"], True)
    assert as_auditor(running, "all", marked("old"))["key"] == "old"
    assert "gone" not in json.dumps(as_auditor(running, "beta", marked("gone-1")))


def test_a_forgotten_key_is_not_denied_under_a_scheme_that_nobody_uses_any_more(running, model, human):
    text = model.text(2500, Watermark(key="k", scheme="dual_key_gumbel"), read_key(running.folder / "keys", "old"))
    assert as_auditor(running, "all", human[:60_000] + text)["doubt"] == "untried"


def test_a_keys_name_says_nothing_of_its_owner(running, marked):
    (row,) = detect([marked("beta-7")], "--config", running.folder)
    assert (row["key"], row["tenants"]) == ("beta-7", [])
    assert as_auditor(running, "beta", marked("beta-7"))["verdict"] == "uncertain"


def test_a_result_under_a_retired_key_gives_its_dates(running, marked):
    shown = dandyroll("detect", "--config", running.folder, input=marked("acme-1")).stdout
    assert "The key is retired. It served from 2025-01-02 until 2025-03-04." in shown


def test_a_signed_result_names_no_tenant_but_the_one_that_was_found(running, marked, human):
    found, cleared = (as_auditor(running, "all", text, sign=True) for text in (marked("beta-1"), human[:60_000]))
    (by_command,) = detect([marked("beta-1")], "--config", running.folder, "--sign")
    assert (found["searched"]["tenants"], found["searched"]["keys"]) == (["beta"], ["beta-1"])
    assert by_command["searched"] == found["searched"] and found["searched"]["keys_not_named"] > 5
    for answer in (found, cleared, by_command):
        signed = base64.urlsafe_b64decode(answer.pop("signed").split(".")[1] + "==").decode()
        assert not re.search("acme|left|right|twin|copy-|gone|both", signed + json.dumps(answer))
    assert "beta" not in json.dumps(cleared)


def test_a_key_whose_value_has_changed_rules_out_not_watermarked(running, human):
    for name in (store.FIRST_USED, store.LAST_USED):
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
    result = dandyroll("detect", "--keys", tmp_path, "--scheme", "gumbel", "--tokenizer", tmp_path, input="a")
    assert "tokenizer.json, tekken.json, tokenizer.model" in result.stderr


def test_a_backends_own_path_is_told_to_name_a_tokenizer():
    with pytest.raises(DetectionError, match=r"no such path on this machine.*`tokenizer:`"):
        load_tokenizer("/models/llama")


def test_a_gated_model_is_told_to_set_a_token(monkeypatch):
    def refuse(name, file):
        response = httpx.Response(401, request=httpx.Request("GET", "http://hub.test"))
        raise GatedRepoError("401 Client Error", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(DetectionError, match="accept its licence there and set HF_TOKEN"):
        load_tokenizer("someone/gated")


def test_mistrals_versioned_file_is_found(tmp_path, human):
    _sentencepiece(tmp_path, human[:100_000])
    (tmp_path / "tokenizer.model").rename(tmp_path / "tokenizer.model.v3")
    assert load_tokenizer(str(tmp_path)).size == 1500


def test_kimis_vocabulary_splits_words_as_kimi_does(tmp_path):
    """It keeps an ending with its word and splits at a capital, where other tiktoken models do the opposite."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"it", b"'s", b"it's", b"aB"]
    for name, size, expected in (("kimi", 163_584, [258, 32, 97, 66]), ("other", 300, [256, 257, 32, 259])):
        filled = pieces + [b"#%d" % number for number in range(size - len(pieces))]
        lines = (b"%b %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(filled))
        (tmp_path / name).write_bytes(b"".join(lines))
        assert load_tokenizer(str(tmp_path / name)).encode("it's aB") == expected
