"""Speculative decoding: acceptance with and without the plugin's mark, and the records of a stock backend.

    python -m benchmarks.speculation            both tables, from two real models' distributions
    python -m benchmarks.speculation --live     acceptance of n-gram drafts in a real vLLM with the plugin

The target is SmolLM2-360M-Instruct and the drafter SmolLM2-135M-Instruct, at temperature 0.7 with
top-p 0.95 on the target. Their distributions along 12 answers are computed once and kept in the
temporary folder.
"""

import argparse
import tempfile
from itertools import repeat
from pathlib import Path

import numpy as np

from dandyroll_engine.carrier import summarise
from dandyroll_engine.kernels import cpu
from dandyroll_engine.summary import LEVEL
from dandyroll_engine.watermark import PARAMETERS as SCHEMES
from dandyroll_engine.watermark import Watermark
from dandyroll_harness.stock_speculation import response, worsened

TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE, TOP_P, CHOICES = 0.7, 0.95, 64
PROMPTS = [
    *(f"Write a story about {topic}." for topic in ("a lighthouse", "two rival bakers", "a lost dog", "a train")),
    *(f"Explain {topic}." for topic in ("inflation", "how vaccines work", "why the sky is blue", "the Roman Senate")),
    *(
        f"Write a Python function that {job}."
        for job in ("merges sorted lists", "parses a date", "counts words", "finds primes")
    ),
]


def distributions():
    """For each answer, the target's and the drafter's chances of the likeliest tokens: (2, tokens, CHOICES)."""
    cache = Path(tempfile.gettempdir()) / "dandyroll-speculation.npz"
    if not cache.exists():
        np.savez(cache, *_compute_distributions())
    return list(np.load(cache).values())


def _compute_distributions():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, TopPLogitsWarper

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(TARGET, padding_side="left")
    target, drafter = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (TARGET, DRAFTER))
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    texts = target.generate(
        **prompts, do_sample=True, temperature=TEMPERATURE, top_p=TOP_P, top_k=0, max_new_tokens=128
    )
    for text, mask in zip(texts, prompts["attention_mask"], strict=True):
        answer = text[len(mask) :]
        answer = answer[: int((answer != tokenizer.eos_token_id).cumprod(0).sum()) + 1]
        tokens = torch.cat((text[: len(mask)][mask.bool()], answer))[None, :-1]
        p, q = (model(tokens, logits_to_keep=len(answer)).logits[0] / TEMPERATURE for model in (target, drafter))
        both = torch.stack((TopPLogitsWarper(TOP_P)(None, p), q)).double().softmax(-1)
        kept = both.gather(2, both.sum(0).topk(CHOICES).indices.expand(2, -1, -1))
        yield (kept / kept.sum(-1, keepdim=True)).numpy()


def drafters(rng):
    return {
        "135M": lambda p, q: q,
        "135M, overconfident": lambda p, q: worsened(rng, q, 0, sharpness=4),
        "135M, noisy": lambda p, q: worsened(rng, q, 3),
        "the target itself": lambda p, q: p,
    }


def acceptance(rng, answers, rounds):
    """The chance that a draft stands. The plugin keeps one only if it is the token that the mark picks."""
    print("| Drafts | " + " | ".join(["Unmarked", *SCHEMES]) + " |\n|---" + "|---" * (1 + len(SCHEMES)) + "|")
    p, q = np.concatenate(answers, axis=1)
    with np.errstate(divide="ignore"):
        logits, draft_logits = np.log(np.tile(p, (rounds, 1))), np.log(np.tile(q, (rounds, 1)))
    picks = []
    for scheme in SCHEMES:
        mark = Watermark(key="key", scheme=scheme)
        rows = [cpu.Draw(seed, 0, mark, 1, rng.integers(50_000, size=4)) for seed in range(len(logits))]
        picks.append(cpu.draw(logits, rows))
    for name, drafts, unmarked in (
        ("greedy (vLLM's default)", draft_logits.argmax(1), p[np.arange(len(p)), q.argmax(1)].mean()),
        ("probabilistic", (draft_logits + rng.gumbel(size=logits.shape)).argmax(1), np.minimum(p, q).sum(1).mean()),
    ):
        print(
            f"| {name} | " + " | ".join(f"{x:.1%}" for x in [unmarked, *(np.mean(drafts == t) for t in picks)]) + " |"
        )


def stock_records(rng, answers, count):
    print(
        "\n| Scheme | Drafter | Drafts | `marked` | `missing` | Informed: forecast, found | Text: forecast, found |",
        end="",
    )
    print(" `missing` if not declared | if declared `false` |\n|---" + "|---" * 8 + "|")
    for scheme, names in ("dual_key_gumbel", drafters(rng)), ("gumbel", ["135M", "the target itself"]):
        mark = Watermark(key="key", scheme=scheme)
        for name, drafts in [("135M", 1), *zip(names, repeat(4))]:
            declared, unknown, denied = [], [], []
            for index in range(count):
                (p, q), key = answers[index % len(answers)], int(rng.integers(2**63))
                generation = response(rng, p, drafters(rng)[name](p, q), drafts, mark, key)
                for summaries, speculative in (declared, True), (unknown, None), (denied, False):
                    summaries.append(summarise(generation, mark, key, speculative=speculative))
            forecast = np.mean([summary.forecasts[0, :, 0] for summary in declared], axis=0)
            found = np.mean([summary.p_values[0] <= LEVEL for summary in declared], axis=0)
            print(
                f"| {scheme} | {name} | {drafts} | {share(declared, 'marked'):.0%} | {share(declared, 'missing'):.2%}"
                f" | {forecast[1]:.0%}, {found[1]:.0%} | {forecast[0]:.0%}, {found[0]:.0%}"
                f" | {share(unknown, 'missing'):.2%} | {share(denied, 'missing'):.2%} |"
            )

    print("\n| Unmarked text, `speculative` | `marked` | `missing` |\n|---|---|---|")
    mark = Watermark(key="key")
    texts = [response(rng, *answers[index % len(answers)], 4, mark, index + 1) for index in range(count)]
    for speculative in True, None, False:
        summaries = [summarise(text, mark, 0, speculative=speculative) for text in texts]
        print(f"| {speculative} | {share(summaries, 'marked'):.2%} | {share(summaries, 'missing'):.0%} |")


def share(summaries, finding):
    return np.mean([summary.finding == finding for summary in summaries])


def live(requests, tokens):
    """Rewriting suits n-gram drafts. Each row has the same seeds, and a fresh key for each request."""
    from dandyroll_harness.plugin_engine import NGRAM_DRAFTS, body, complete, drafts_so_far, plugin_engine

    prompt = (
        "Text: The old keeper lit the lamp, wrote in his log and watched the sea.\nThe same text, four times:\nThe old"
    )
    with tempfile.TemporaryDirectory() as folder, plugin_engine(Path(folder), NGRAM_DRAFTS) as engine:
        for seed in range(requests):
            (engine.keys / f"key-{seed}.key").write_text(str(seed))
        print("| Mark | Tokens | Drafts | Accepted | Share of tokens that were drafts |\n|---|---|---|---|---|")
        for scheme in None, "gumbel", "dual_key_gumbel", "synthid":
            marks = [scheme and Watermark(key=f"key-{seed}", scheme=scheme) for seed in range(requests)]
            settings = {
                "prompt": prompt,
                "max_tokens": tokens,
                "temperature": TEMPERATURE,
                "top_k": 0,
                "logprobs": None,
            }
            before = drafts_so_far(engine)
            complete(engine, *(body(mark, seed=seed, **settings) for seed, mark in enumerate(marks)))
            (drafts, accepted), total = drafts_so_far(engine) - before, requests * tokens
            print(f"| {scheme or 'none'} | {total} | {drafts:.0f} | {accepted / drafts:.0%} | {accepted / total:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--responses", type=int, help="for each row (default: 4000, or 16 if live)")
    options = parser.parse_args()
    if options.live:
        live(options.responses or 16, tokens=40)
    else:
        rng, answers = np.random.default_rng(0), distributions()
        acceptance(rng, answers, rounds=20)
        stock_records(rng, answers, options.responses or 4000)
