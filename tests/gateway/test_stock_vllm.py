"""The main job, end to end: OpenAI's client, the gateway, real vLLM 0.36 with its own watermark, a real Redis."""

import shlex
import shutil

import pytest

from dandyroll_engine.keys import read_key
from dandyroll_engine.vllm.command import serve_line
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.client import ProbeClient
from dandyroll_gateway.backends.marks import applied_dedup
from dandyroll_gateway.backends.protocol import Access
from dandyroll_harness import copies
from dandyroll_harness.browser import chromium
from dandyroll_harness.gateway import ensure_key, gateway, write_config
from dandyroll_harness.installs import Install
from dandyroll_harness.near_ties import AS_JSON, assert_marked_and_repeatable
from dandyroll_harness.processes import dandyroll, redis_server
from dandyroll_harness.vllm import MODEL, vllm_server
from dandyroll_policies.settings import Timeouts

pytestmark = pytest.mark.vllm

MARK = {"key": "acme-1", "scheme": "dual_key_gumbel"}
STORY = [{"role": "user", "content": "Write a story about a lighthouse keeper."}]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """Started with the very line that `init` and `check` print."""
    folder = tmp_path_factory.mktemp("stock")
    ensure_key(folder, "acme-1")
    flags = shlex.split(serve_line(MODEL, folder / "keys", Watermark(**MARK), plugin=False))[3:]
    with vllm_server("0.36", *flags, log=folder / "vllm.log") as server:
        server.folder = folder
        yield server


def configure(vllm, mark, **settings):
    return write_config(vllm.folder, [{"url": vllm.url, "watermark": mark}], {"acme": {"watermark": mark}}, **settings)


@pytest.fixture(scope="class")
def running(vllm):
    with redis_server(vllm.folder / "redis") as redis, gateway(configure(vllm, MARK, redis=redis.url)) as running:
        yield running


class TestThroughOneGateway:
    """Its probe takes this engine half a minute. It is stopped before the others, whose logits a probe could change."""

    def test_a_story_is_marked_temperature_zero_is_bypassed_and_the_audit_shows_both(self, running):
        create = running.client("acme").chat.completions.with_raw_response.create
        story = create(
            model=MODEL,
            messages=STORY,
            stream=True,
            temperature=1,
            max_tokens=36,
            seed=1,
            extra_body={"min_tokens": 36},
        )
        chunks = list(story.parse())
        assert story.headers["x-dandyroll-watermark"] == "on"
        assert len("".join(chunk.choices[0].delta.content or "" for chunk in chunks).split()) > 10
        record = running.receipt("acme", story.headers["x-request-id"])
        assert (record["status"], record["tokens"], record["entropy"], record["complete"]) == (
            "marked",
            36,
            "exact",
            True,
        )

        greedy = create(model=MODEL, messages=STORY, stream=True, temperature=0, max_tokens=5)
        list(greedy.parse())
        assert (greedy.headers["x-dandyroll-watermark"], greedy.headers["x-dandyroll-warning"]) == (
            "bypassed",
            "temperature-zero",
        )
        record = running.receipt("acme", greedy.headers["x-request-id"])
        assert (record["status"], record["warnings"]) == ("bypassed", ["temperature-zero"])

        reply = running.client("acme").responses.with_raw_response.create(
            model=MODEL, input=STORY, temperature=1.9, max_output_tokens=20, extra_body={"min_tokens": 20, "seed": 1}
        )
        assert running.receipt("acme", reply.headers["x-request-id"])["status"] == "marked"

        table = dandyroll("audit", "--config", running.folder).stdout.splitlines()
        header, *rows = (line.split() for line in table if line.startswith(("tenant", "acme")))
        counts = {
            name: sum(int(row[header.index(name)]) for row in rows) for name in ("responses", "marked", "bypassed")
        }
        assert counts == {"responses": 3, "marked": 2, "bypassed": 1}

    def test_a_reply_copied_out_of_a_browser_and_saved_is_attributed_with_only_the_config(self, running, tmp_path):
        question = [{"role": "user", "content": "Give me five tips for sleeping better, as a numbered list."}]
        reply = running.client("acme").chat.completions.create(
            model=MODEL, messages=question, temperature=0.9, max_tokens=80, seed=1, extra_body={"min_tokens": 80}
        )
        running.stop()
        html = copies.rendered(reply.choices[0].message.content, curly=True)
        assert "<li>" in html
        with chromium() as browser:
            pasted = copies.copied(page := browser.new_page(), html)
            files = {"a.txt": pasted.encode(), "b.docx": copies.word(html), "c.pdf": copies.pdf(page, html)}
        (folder := tmp_path / "copies").mkdir()
        for name, data in (files | {"d.eml": copies.mail(pasted)}).items():
            (folder / name).write_bytes(data)
        shown = dandyroll("detect", folder, "--config", running.folder).stdout
        assert shown.count(": watermarked") == shown.count("; tenant acme") == 4, shown


def test_check_catches_a_backend_that_was_started_with_another_key(vllm):
    result = dandyroll("check", "--config", configure(vllm, MARK | {"key": "acme-2"}), check=False)
    assert result.returncode == 1
    assert "it does not mark with acme-2" in result.stdout
    assert "it marks with acme-1 (dual_key_gumbel, context width 4)" in result.stdout
    assert f"vllm serve {MODEL}" in result.stdout
    assert "keys/acme-2.key" in result.stdout


async def test_the_probe_tells_the_engines_dedup_scope_from_the_one_declared(vllm):
    client, key = ProbeClient(Access.of(vllm.url, None), Timeouts()), read_key(vllm.folder / "keys", "acme-1")
    await client.models()
    assert await applied_dedup(client, Watermark(**MARK, dedup="all"), key, raw=False) == "single_turn"
    await client.aclose()


def test_the_readmes_production_steps_work_from_its_own_install(vllm, tmp_path):
    install = Install(tmp_path, extras=["embedded"])
    install.init("--backend", vllm.url)
    shutil.copy(vllm.folder / "keys/acme-1.key", install.config / "keys")  # the engine is already running with it
    request = {"temperature": 1, "max_tokens": 48, "seed": 1, "extra_body": {"min_tokens": 48}}
    install.follow_the_readme(model=MODEL, messages=STORY, **request)


def test_near_ties_marks_temperature_zero_repeatably_also_under_a_grammar(vllm, tmp_path, redis_url):
    backend = {"url": vllm.url, "watermark": MARK}
    _, shaped = assert_marked_and_repeatable(tmp_path, backend, MARK, redis_url, MODEL, AS_JSON)
    assert "".join(shaped.message.content.split()).startswith('{"story":"')
