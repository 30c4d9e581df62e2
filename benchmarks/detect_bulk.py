"""A corpus through `dandyroll detect`: its CPU beside vLLM's detector, or a million rows here and on Ray.

python -m benchmarks.detect_bulk [--essays 50000]
python -m benchmarks.detect_bulk --rows 1000000 [--ray]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from pyarrow import parquet
from tokenizers import Tokenizer

from benchmarks import detect_peer, group_texts
from benchmarks.detect_corpus import LARGE
from benchmarks.detect_human import sentences
from dandyroll_harness.clusters import ray_cluster
from dandyroll_harness.processes import DANDYROLL

PEER_ESSAYS = 500


def detect(folder, name, output, *options, env=None, one_core=False):
    """Run the command. Returns its CPU seconds, wall seconds, and the most megabytes that one process took."""
    keys = "--keys", "keys", "--scheme", "gumbel", "--tokenizer", hf_hub_download(LARGE, "tokenizer.json")
    pin = ["taskset", "-c", str(max(os.sched_getaffinity(0)))] if one_core else []
    # Started by a small process, since Linux counts the parent's memory in a child's peak.
    command = ["/usr/bin/time", "-f", "%U %S %e %M", "-o", "usage", *pin, *DANDYROLL, "detect", name, *keys]
    subprocess.run([*command, "-o", output, *options], cwd=folder, env=os.environ | (env or {}), check=True)
    user, system, wall, kilobytes = map(float, (folder / "usage").read_text().split())
    return user + system, wall, kilobytes / 1000


def write_rows(path, rows):
    with path.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def speed(folder, count, secret, ours):
    """Essays of five paragraphs of human sentences. Half have curly quotes, and one in 100 is marked."""
    rng, human = random.Random(0), sentences()

    def essay(number):
        text = "\n\n".join(" ".join(rng.sample(human if number % 100 else ours, 5)) for _ in range(5))
        return text.replace("'", "\u2019") if number % 2 else text

    essays = list(map(essay, range(count)))
    write_rows(folder / "essays.jsonl", ({"text": text} for text in essays))
    tokenizer, start = Tokenizer.from_file(hf_hub_download(LARGE, "tokenizer.json")), time.process_time()
    ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in essays[:PEER_ESSAYS]]
    tokenizing = time.process_time() - start
    (reply,) = detect_peer.ask([{"scheme": "gumbel", "secrets": [secret], "texts": ids[:1] + ids}])
    peer = (tokenizing + sum(reply["seconds"][1:])) / PEER_ESSAYS
    seconds, _, megabytes = detect(folder, "essays.jsonl", "essays.parquet", one_core=True)
    verdicts = parquet.read_table(folder / "essays.parquet")["verdict"].to_pylist()
    print(f"{count:,} essays of {sum(map(len, ids)) / len(ids):.0f} tokens, {sum(map(len, essays)) / 1e6:.0f} MB")
    print(f"vLLM's detector and tokenizer: {peer * 1000:.2f} ms each, without its start")
    print(f"dandyroll detect: {seconds / count * 1000:.3f} ms each, with its start; {megabytes:.0f} MB")
    print(f"Ratio {peer * count / seconds:.1f}; found {verdicts[::100].count('watermarked')} of {len(verdicts[::100])}")


def scale(folder, count, ours, on_ray):
    """Rows of one sentence and a number. One in 100 is marked. One account has a third of them, and 1,000 the rest."""
    rng, human = random.Random(0), sentences()
    for size in (count // 10, count):
        rows = ((at, rng.choice(human if at % 100 else ours), at % 1000 if at % 3 else "large") for at in range(size))
        write_rows(folder / f"{size}.jsonl", ({"id": at, "text": f"{text} ({at})", "by": by} for at, text, by in rows))
    runs = [(count // 10, ()), (count, ()), (count // 10, ("--group-by", "by"))]
    print("| Rows | Options | Wall seconds | CPU seconds | Largest process |\n|--:|---|--:|--:|--:|")
    for number, (size, options) in enumerate(runs):
        cpu, wall, megabytes = detect(folder, f"{size}.jsonl", f"{number}.parquet", *options)
        print(f"| {size:,} | {' '.join(options)} | {wall:.0f} | {cpu:.0f} | {megabytes:.0f} MB |", flush=True)
    assert parquet.read_table(folder / "1.parquet")["id"].to_pylist() == list(map(str, range(count)))
    if not on_ray:
        return
    with ray_cluster() as cluster:
        for number, (size, options) in list(enumerate(runs))[1:]:
            _, wall, _ = detect(
                folder, f"{size}.jsonl", "ray.parquet", *options, "--ray", cluster.address, env=cluster.env
            )
            assert parquet.read_table(folder / "ray.parquet").equals(parquet.read_table(folder / f"{number}.parquet"))
            print(f"| {size:,} | {' '.join(options)} --ray, with equal results | {wall:.0f} | | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--essays", type=int, default=50_000)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--ray", action="store_true")
    given, (secret, ours) = parser.parse_args(), group_texts.messages()
    with tempfile.TemporaryDirectory() as name:
        Path(name, "keys").mkdir()
        Path(name, "keys", "right.key").write_text(str(secret))
        if given.rows:
            scale(Path(name), given.rows, ours, given.ray)
        else:
            speed(Path(name), given.essays, secret, ours)


if __name__ == "__main__":
    main()
