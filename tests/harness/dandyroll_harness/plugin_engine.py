"""A real vLLM with the plugin, and a check of every token that it draws.

DANDYROLL_TEST_VLLM=0.32 picks that version, and DANDYROLL_TEST_TRITON=1 the GPU kernels, interpreted.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

from dandyroll_engine.contexts import is_keyed
from dandyroll_engine.kernels import cpu
from dandyroll_engine.watermark import XARG, Watermark
from dandyroll_harness.processes import dandyroll
from dandyroll_harness.vllm import MODEL, vllm_python, vllm_server

MODE = os.environ.get("DANDYROLL_TEST_VLLM", "0.36")
VOCABULARY, TOP_K = 50_257, 12  # room for the ids of both test models
NGRAM_DRAFTS = (
    '--speculative-config={"method":"ngram_gpu","num_speculative_tokens":3,"prompt_lookup_min":2,"prompt_lookup_max":3}'
)
KEYS = {"acme-1": 11400714819323198485, "bolt-1": 2870177450012600261, "cask-1": 9650029242287828579}
MARKS = [
    Watermark(key="acme-1", scheme="gumbel"),
    Watermark(key="bolt-1", scheme="dual_key_gumbel", alpha=0.3, context_width=2, dedup="all"),
    Watermark(key="cask-1", scheme="synthid", context_width=5, dedup="none"),
    Watermark(key="acme-1", scheme="greenlist", context_width=1, delta=4),
    Watermark(key="bolt-1", scheme="greenlist", context_width=3, hard=True),
]


def plugin_flags(folder):
    """Split as a shell would split them. The folder's name needs quoting, which a shell does not undo."""
    keys = folder / "tenants' [keys]"
    keys.mkdir()
    for key_id, key in KEYS.items():
        (keys / f"{key_id}.key").write_text(f"{key}\n")
    flags = dandyroll("vllm-args", "--keys", keys).stdout.split()
    return keys, flags + ["--additional-config.dandyroll_triton=true"] * ("DANDYROLL_TEST_TRITON" in os.environ)


@contextmanager
def plugin_engine(folder, *flags, without=None, **options):
    keys, ours = plugin_flags(folder)
    ours = [flag for flag in ours if flag.partition("=")[0] != without]
    with vllm_server(MODE, *ours, *flags, log=folder / "vllm.log", **options) as server:
        server.keys = keys
        yield server


def body(mark=None, **changes):
    """With top-k, the log-probabilities returned are the whole distribution, even with a few ties."""
    return {
        "model": MODEL,
        "prompt": "Once upon a time",
        "max_tokens": 28,
        "ignore_eos": True,
        "temperature": 1.5,
        "top_k": TOP_K,
        "seed": 1,
        "logprobs": 20,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "vllm_xargs": mark and {XARG: mark.to_json()},
    } | changes


def post(engine, request):
    return httpx.post(f"{engine.url}/v1/completions", json=request, timeout=800, trust_env=False)


def complete(engine, *requests):
    """All at once, so that they share batches."""
    with ThreadPoolExecutor(len(requests)) as pool:
        return [
            reply.raise_for_status().json()["choices"][0] for reply in pool.map(lambda r: post(engine, r), requests)
        ]


def distributions(choice):
    logprobs = np.full((len(choice["token_ids"]), VOCABULARY), -np.inf, np.float32)
    for row, alternatives in zip(logprobs, choice["logprobs"]["top_logprobs"], strict=True):
        for token, logprob in alternatives.items():
            row[int(token.removeprefix("token_id:"))] = logprob if logprob > -9999 else -np.inf
    return logprobs


def redrawn(choice, mark, key, seed=1):
    """The token that this mark and key pick from each returned distribution, and whether its position is keyed."""
    prompt, tokens, width = np.array(choice["prompt_token_ids"]), np.array(choice["token_ids"]), mark.context_width
    keyed = [is_keyed(prompt, tokens[:index], width, mark.dedup) for index in range(len(tokens))]
    rows = [
        cpu.Draw(seed, len(prompt) + index - 1, mark, key, tokens[index - width : index] if keyed[index] else None)
        for index in range(len(tokens))
    ]
    return cpu.draw(distributions(choice), rows).tolist(), keyed


def assert_drawn_under(choice, mark, key=None):
    assert redrawn(choice, mark, key or KEYS[mark.key])[0] == choice["token_ids"], mark


def drafts_so_far(engine):
    """Proposed and accepted."""
    lines = httpx.get(f"{engine.url}/metrics", trust_env=False).text.splitlines()
    names = "vllm:spec_decode_num_draft_tokens_total", "vllm:spec_decode_num_accepted_tokens_total"
    return np.array([sum(float(line.split()[-1]) for line in lines if line.startswith(name)) for name in names])


def run_inside_vllm(test_file, **variables):
    """Run a file of tests in vLLM's Python, which borrows our pytest."""
    python, env = vllm_python(MODE)
    borrowed = [str(Path(pytest.__file__).parents[1]), str(Path(__file__).parents[1])]
    script = f"import sys; sys.path += {borrowed!r}; import pytest; sys.exit(pytest.main())"
    arguments = [
        "-q",
        "--tb=short",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        test_file,
    ]
    env = os.environ | env | variables | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run([*python, "-c", script, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
