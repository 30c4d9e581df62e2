"""How often marked Python answers are found, from text, at 1% false positives, beside vLLM's detector.

python -m benchmarks.detect_power [--answers 200]

The first run generates and reads every answer, which takes about 90 minutes on one core. It can be
stopped and resumed, and later runs take a few minutes.
"""

import argparse
import random
import re

import numpy as np

from benchmarks import detect_peer
from benchmarks.detect_corpus import LARGE, SAMPLING, SMALL, CachedScorer, marked_texts, secret_of
from benchmarks.detect_prompts import PYTHON
from dandyroll_engine.detect import Candidate, Detector, Hints, Watermark
from dandyroll_engine.detect.tokens import Tokens

REPORTED = PYTHON[:-100]
"""The weights in `rescoring` were chosen on answers to the other hundred prompts."""


def edited(text, share=0.1):
    """That share of the words is replaced, each by another word of the same text."""
    rng, pieces = random.Random(text), re.split(r"(\w+)", text)
    places, words = range(1, len(pieces), 2), sorted(set(pieces[1::2]))
    for place in rng.sample(places, round(share * len(places))):
        pieces[place] = rng.choice([word for word in words if word != pieces[place]])
    return "".join(pieces)


def secrets_for(answer, keys):
    return [answer["secret"], *(secret_of("wrong", index) for index in range(1, keys))]


def verdicts(answers, scheme, keys, scorer=None, prompt=False):
    for answer in answers:
        marks = (Watermark(key=f"key-{index}", scheme=scheme) for index in range(keys))
        candidates = [Candidate(*pair, LARGE) for pair in zip(marks, secrets_for(answer, keys), strict=True)]
        hints = Hints(answer["prompt"], SAMPLING) if prompt else Hints()
        result = Detector(candidates, scorer=scorer).detect(answer["text"], hints)
        yield "wrong key" if result.key not in (None, "key-0") else result.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=200, help="for each scheme")
    count = parser.parse_args().answers
    single = marked_texts("python", LARGE, "gumbel", REPORTED, count)
    dual = marked_texts("python", LARGE, "dual_key_gumbel", REPORTED, count)
    changed = [answer | {"text": edited(answer["text"])} for answer in single]
    predictable = sorted(single, key=lambda answer: -sum(answer["logprobs"]))[: count // 2]
    large, small = CachedScorer(LARGE), CachedScorer(SMALL)
    rows = [
        ("`gumbel`", single, "gumbel", 1, large),
        ("`gumbel`, among 100 keys", single, "gumbel", 100, large),
        ("`gumbel`, the more predictable half", predictable, "gumbel", 1, large),
        ("`gumbel`, 10% of words replaced", changed, "gumbel", 1, large),
        ("`gumbel`, the 135M model as scorer", single, "gumbel", 1, small),
        ("`dual_key_gumbel`", dual, "dual_key_gumbel", 1, large),
        ("`dual_key_gumbel`, among 100 keys", dual, "dual_key_gumbel", 100, large),
    ]
    jobs = [
        {"scheme": scheme, "secrets": secrets_for(answer, keys), "texts": [Tokens(answer["text"], LARGE).ids.tolist()]}
        for _, answers, scheme, keys, _ in rows
        for answer in answers
    ]
    peer = iter(detect_peer.ask(jobs))

    print("| Answers | Count | Nats a token | vLLM's detector | Text only | Re-scored, no prompt | With the prompt |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    everything = []
    for name, answers, scheme, keys, scorer in rows:
        found = [np.mean([next(peer)["p_values"][0] * keys <= 0.01 for _ in answers])]
        for mode in ((), (scorer,), (scorer, True)):
            everything += (results := list(verdicts(answers, scheme, keys, *mode)))
            found.append(results.count("watermarked") / len(results))
        nats = -np.mean([answer["logprobs"] for answer in answers])
        print(f"| {name} | {len(answers)} | {nats:.2f} |", *(f"{share:.1%} |" for share in found), flush=True)
    wrong = (f"{everything.count(kind)} {kind}" for kind in ("not_watermarked", "wrong key"))
    print(f"\nOf {len(everything):,} verdicts on marked text: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
