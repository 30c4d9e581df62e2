"""`check` says ok only of what it has done, against a real Redis, Sentinel and S3 server."""

import json
import re
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.clusters import S3_ENV, s3_server
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import write_config
from dandyroll_harness.processes import free_port, redis_server, running, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_harness.tools import tool
from dandyroll_harness.word_tokenizer import write_tokenizer

OFF = {"acme": {"watermark": "off"}}


def lines(folder, topic, backends=(), tenants=OFF, **settings):
    """The lines of `check` that mention `topic`."""
    output = invoke("check", "--config", write_config(folder, list(backends), tenants, **settings), check=False).stdout
    return [line for line in output.splitlines() if topic in line]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--maxmemory", 1], "maxmemory"),
        (["--rename-command", "PEXPIRETIME", ""], "unknown command"),
        (["--rename-command", "HSET", ""], "unknown command"),
        (["--min-replicas-to-write", 1], "replicas"),
    ],
)
def test_a_redis_that_answers_and_can_take_no_record_fails(tmp_path, options, cause):
    with redis_server(tmp_path / "redis", *options) as server:
        (line,) = lines(tmp_path, " redis:", redis=server.url)
    assert line.startswith("FAIL") and cause in line


def test_eviction_is_seen_where_config_is_closed_and_the_check_leaves_no_record(tmp_path):
    options = "--rename-command", "CONFIG", "", "--maxmemory-policy", "allkeys-lru", "--appendonly", "yes"
    with redis_server(tmp_path / "redis", *options) as server:
        written, evicts = lines(tmp_path, " redis:", redis=server.url)
        client = connect(server.url)
        assert not [name for name in client.scan_iter() if client.ttl(name) < 0]
        client.acl_setuser("default", enabled=True, commands=["-info"])
        assert "were not checked" in lines(tmp_path, " redis:", redis=server.url)[1]
    assert written.startswith("ok") and "it would evict records" in evicts


def test_the_embedded_redis_is_tried_and_no_state_is_left(tmp_path):
    (line,) = lines(tmp_path, " redis:")
    assert line.startswith("ok") and "embedded" in line
    assert {path.name for path in tmp_path.iterdir()} == {"dandyroll.yaml", "tenants"}


@pytest.mark.parametrize("own", ["", "requirepass sesame"])
def test_a_sentinel_may_have_the_masters_password_or_none(tmp_path, own):
    port, settings = free_port(), tmp_path / "sentinel.conf"
    with ExitStack() as stack:
        master = stack.enter_context(redis_server(tmp_path / "redis"))
        connect(master.url).config_set("requirepass", "sesame")
        monitor = f"sentinel monitor audit 127.0.0.1 {master.port} 1\nsentinel auth-pass audit sesame"
        settings.write_text(f"port {port}\nbind 127.0.0.1\n{monitor}\n{own}\n")
        stack.enter_context(running([master.args[0], settings, "--sentinel"], log := tmp_path / "sentinel.log"))
        wait_until(lambda: "+monitor" in log.read_text())
        url = f"redis+sentinel://:sesame@127.0.0.1:{port}/audit"
        assert lines(tmp_path, " redis:", redis=url)[0].startswith("ok")
        for wrong in (url.replace("sesame", "barley"), url.replace("/audit", "/other")):
            (line,) = lines(tmp_path, " redis:", redis=wrong)
            assert line.startswith("FAIL") and len(line) < 260, line
            assert not re.search("sesame|barley|<redis", line)


def test_the_archive_is_written_to_and_left_empty(tmp_path, redis_url):
    assert lines(tmp_path, " archive:", redis=redis_url, archive="old")[0].startswith("ok")
    assert not [path for path in (tmp_path / "old").rglob("*") if path.is_file()]
    assert lines(tmp_path, " archive:", redis=redis_url, archive="dandyroll.yaml/old")[0].startswith("FAIL")


@pytest.mark.slow
def test_a_policy_scoped_to_the_prefix_passes_and_one_that_cannot_write_fails(tmp_path, redis_url, monkeypatch):
    for name, value in S3_ENV.items():
        monkeypatch.setenv(name, value)

    def signed(service, *arguments):
        login = (
            "--aws-sigv4",
            f"aws:amz:us-east-1:{service}",
            "--user",
            "{AWS_ACCESS_KEY_ID}:{AWS_SECRET_ACCESS_KEY}".format(**S3_ENV),
        )
        return subprocess.run([tool("curl"), "-sSf", *login, *arguments], capture_output=True, text=True).stdout

    def archive_line(*actions):
        scope = {"StringLike": {"s3:prefix": "ledger/*"}}
        statements = [
            {"Effect": "Allow", "Action": actions, "Resource": "arn:aws:s3:::audit/ledger/*"},
            {"Effect": "Allow", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::audit", "Condition": scope},
        ]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        form = httpx.QueryParams(Action="AssumeRole", Version="2011-06-15", Policy=policy)
        reply = signed("sts", "--data", str(form), f"http://{host}/")
        names = {
            "AccessKeyId": "ACCESS_KEY_ID",
            "SecretAccessKey": "SECRET_ACCESS_KEY",
            "SessionToken": "SESSION_TOKEN",
        }
        for field, variable in names.items():
            monkeypatch.setenv(f"AWS_{variable}", re.search(f"<{field}>(.*?)<", reply)[1])
        return lines(tmp_path, " archive:", redis=redis_url, archive=url)[0]

    with s3_server(tmp_path / "s3", "audit") as url_of:
        url = url_of("ledger")
        host = httpx.URL(url).params["endpoint_override"]
        line = archive_line("s3:GetObject", "s3:PutObject", "s3:DeleteObject")
        assert line.startswith("ok"), line
        assert archive_line("s3:GetObject").startswith("FAIL")
        assert archive_line("s3:GetObject", "s3:PutObject").startswith("FAIL")


def test_each_tokenizer_is_loaded_and_matters_once_there_is_a_key(tmp_path, redis_url):
    models = json.dumps({"llama": str(tmp_path / "elsewhere/llama"), "small": str(write_tokenizer(tmp_path))})
    with scripted_backend(tmp_path / "keys", "plugin", "--models", models) as backend:
        backends = [{"url": backend.url, "watermark": "plugin"}]
        observing = (
            lines(tmp_path, "  tokenizer ", backends, redis=redis_url),
            lines(tmp_path, "Detection needs", backends, redis=redis_url),
        )
        (marking,) = lines(
            tmp_path, "Detection needs", backends, {"acme": {"watermark": {"key": "a"}}}, redis=redis_url
        )
    assert observing[0] == [f"ok    tokenizer {tmp_path}/scripted: loaded, with 2,000 tokens"]
    assert observing[1][0].startswith("note")
    assert marking.startswith("FAIL") and "give that backend a `tokenizer:`" in marking


def test_the_files_alone_show_a_shared_key_and_a_mark_that_no_backend_has(tmp_path):
    mark = {"key": "acme-1"}
    tenants = {
        "acme": {"watermark": mark, "models": {"coder": {"watermark": {"scheme": "gumbel"}}}},
        "bolt": {"watermark": {"key": "bolt-1"}},
        "cora": {"watermark": {"key": "cora-2"}, "previous_keys": ["acme-1"]},
    }
    write_config(tmp_path, [{"url": "http://engine.invalid", "watermark": mark}], tenants)
    result = invoke("check", "--offline", "--config", tmp_path, check=False)
    assert result.exit_code == 1
    assert "tenants acme, cora share the key acme-1" in result.stdout
    assert re.findall(r"(\w+)  tenant (\w+): no backend", result.stdout) == [("note", "acme"), ("FAIL", "bolt")]
