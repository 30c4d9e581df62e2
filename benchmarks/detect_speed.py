"""The speed of detection through each interface, beside vLLM's detector where it does the same work.

python -m benchmarks.detect_speed
"""

import itertools
import json
import statistics
import tempfile
import textwrap
import time
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import detect_peer
from benchmarks.detect_corpus import SMALL
from benchmarks.detect_human import passages
from dandyroll_engine.detect import Candidate, Detector, Watermark
from dandyroll_engine.detect.local_scorer import LocalScorer
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness import copies
from dandyroll_harness.bigram import Bigram
from dandyroll_harness.browser import chromium
from dandyroll_harness.gateway import auditor_token, gateway, write_config
from dandyroll_harness.processes import dandyroll, redis_server

SIZES = ((400, 1, 100), (400, 100, 5), (100_000, 1, 3))
"""Tokens, keys, and different texts to time."""


def median_seconds(work, inputs, *, clock=time.process_time, rounds=1):
    work(inputs[0])
    seconds = []
    for content in inputs * rounds:
        start = clock()
        work(content)
        seconds.append(clock() - start)
    return statistics.median(seconds)


def row(name, ours, peer=None):
    def shown(seconds):
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9 else f"{seconds:.1f} s"

    print(f"| {name} | {shown(ours)} |", f"{shown(peer)} | {peer / ours:.1f}x |" if peer else "| |", flush=True)


def keys_named(count):
    return f"{count} keys" if count > 1 else "1 key"


def detector(keys, scheme="gumbel", **options):
    return Detector([Candidate(Watermark(key="any", scheme=scheme), key, SMALL) for key in range(keys)], **options)


def main():
    ids = passages("prose", 1500, 200, SMALL).ravel()
    plain = Tokenizer.from_file(hf_hub_download(SMALL, "tokenizer.json"))

    def pieces(tokens, count):
        return ids[: tokens * count].reshape(count, tokens).tolist()

    cases = list(itertools.product(("gumbel", "dual_key_gumbel"), SIZES))
    jobs = [
        {"scheme": scheme, "secrets": list(range(keys)), "texts": pieces(tokens, count)}
        for scheme, (tokens, keys, count) in cases
    ]
    started = time.perf_counter()
    replies = detect_peer.ask(jobs)
    peer_start = time.perf_counter() - started - sum(sum(reply["seconds"]) for reply in replies)

    print("| Work | Dandyroll | vLLM's detector | Ratio |\n|---|--:|--:|--:|")
    peer = {}
    for (scheme, (tokens, keys, _)), job, reply in zip(cases, jobs, replies, strict=True):
        peer[scheme, tokens, keys] = theirs = statistics.median(reply["seconds"])
        ours = median_seconds(detector(keys, scheme).detect, job["texts"], rounds=5)
        row(f"{tokens:,} token ids, {keys_named(keys)}, `{scheme}`", ours, theirs)
    for scheme in ("synthid", "greenlist"):
        row(f"400 token ids, 1 key, `{scheme}`", median_seconds(detector(1, scheme).detect, pieces(400, 100)))

    wrapped = {tokens: plain.decode_batch(pieces(tokens, count)) for tokens, count in ((400, 100), (100_000, 3))}
    texts = {size: [" ".join(text.split()) for text in wrapped[size]] for size in wrapped}
    from_text = {size: peer["gumbel", size, 1] + median_seconds(plain.encode, texts[size]) for size in texts}
    for size in texts:
        row(
            f"Text of {size:,} tokens, tokenizing included",
            median_seconds(detector(1).detect, texts[size]),
            from_text[size],
        )

    for size in wrapped:
        row(f"The same {size:,} tokens in wrapped lines, restored", median_seconds(detector(1).detect, wrapped[size]))

    bigram = Bigram(SMALL, ids)
    story = bigram.write(200, Watermark(key="any", scheme="gumbel"), 0)
    for tokens, keys in ((10_000, 1), (10_000, 100), (100_000, 1)):
        mixed = [piece[:5000] + story + piece[5000:] for piece in pieces(tokens, 3)]
        row(f"Outline a span in {tokens:,} token ids, {keys_named(keys)}", median_seconds(detector(keys).detect, mixed))
    for tokens, keys in ((400, 1), (400, 100), (10_000, 1)):
        seconds = median_seconds(detector(keys, scorer=bigram).detect, pieces(tokens, 5))
        row(f"Re-score {tokens:,} token ids, {keys_named(keys)}, without the model's time", seconds)
    rescore = detector(1, scorer=LocalScorer(SMALL)).detect
    row("Re-score 400 tokens with the 135M model", median_seconds(rescore, texts[400][:3], clock=time.perf_counter))

    with tempfile.TemporaryDirectory() as name, redis_server(Path(name, "redis")) as redis:
        mark = {"key": "acme-1", "scheme": "gumbel"}
        folder = write_config(Path(name), [], {"acme": {"watermark": mark}}, redis=redis.url)
        commands(folder, texts, from_text, peer_start, plain.decode_batch(pieces(400, 750)))
        documents(folder, texts)
        over_http(folder, redis, texts)


def commands(folder, texts, from_text, peer_start, many):
    """Wall time, start-up included on both sides."""

    def seconds(command, content, *options):
        keys = "--keys", folder / "keys", "--scheme", "gumbel", "--tokenizer", SMALL, "--format", "json"
        return median_seconds(
            lambda text: dandyroll(command, *keys, *options, input=text), [content], clock=time.perf_counter
        )

    for size in texts:
        row(f"`dandyroll detect`, {size:,} tokens", seconds("detect", texts[size][0]), peer_start + from_text[size])
    rows = "\n".join(json.dumps({"text": text}) for text in many)
    row(
        f"`dandyroll detect`, {len(many)} rows of 400 tokens",
        seconds("detect", rows, "--jsonl"),
        peer_start + len(many) * from_text[400],
    )
    (many_files := folder / "documents").mkdir()
    for number, text in zip(range(10_000), itertools.cycle(many)):
        (many_files / f"{number}.txt").write_text(text)
    started = time.perf_counter()
    detect_files(folder, many_files)
    row("`dandyroll detect`, a folder of 10,000 wrapped texts", time.perf_counter() - started)
    row("`dandyroll calibrate`, 200 passages", seconds("calibrate", "\n".join(texts[400]), "--dry-run"))
    row(f"`dandyroll calibrate`, {2 * len(many):,} passages", seconds("calibrate", rows, "--jsonl", "--dry-run"))


def documents(folder, texts):
    """Through the command, beside the same words in a plain file."""
    with chromium() as browser:
        for size, (text, *_) in texts.items():
            paragraphs = "\n\n".join(textwrap.wrap(text, 600))
            html = copies.rendered(paragraphs)
            files = {"txt": paragraphs.encode(), "html": html.encode(), "eml": copies.mail(paragraphs)}
            files |= {"docx": copies.word(html), "pdf": copies.pdf(browser.new_page(), html)}
            for ending, content in files.items():
                (path := folder / f"suspect.{ending}").write_bytes(content)
                seconds = median_seconds(partial(detect_files, folder), [path], clock=time.perf_counter)
                row(f"`dandyroll detect`, {size:,} tokens in a .{ending} file", seconds)


def detect_files(folder, path):
    dandyroll("detect", path, "--keys", folder / "keys", "--scheme", "gumbel", "--tokenizer", SMALL)


def over_http(folder, redis, texts):
    with connect(redis.url) as client:
        member = store.served_member("acme", SMALL, SMALL, Watermark(key="acme-1", scheme="gumbel"))
        client.zadd(store.FIRST_SERVED, {member: time.time()})
    with gateway(folder) as running, running.http(auditor_token("acme")) as http:

        def post(text):
            http.post("/v1/watermark/detect", json={"text": text}).raise_for_status()

        for size in texts:
            row(f"HTTP, text of {size:,} tokens", median_seconds(post, texts[size], clock=time.perf_counter))


if __name__ == "__main__":
    main()
