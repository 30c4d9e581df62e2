"""False positives of every mode of detection on unmarked prose, code and templated text.

python -m benchmarks.false_positives [--keys 10] [--key-sets 10] [--passages 10000] [--texts 1000] [--model-passages 40]

The modes with a scorer use a bigram model on all passages, and a real model on fewer, with more keys.
"""

import argparse

import numpy as np
from scipy import stats

from benchmarks.detect_corpus import SAMPLING, SMALL, CachedScorer, secret_of
from benchmarks.detect_human import KINDS, passages
from dandyroll_engine.detect import Candidate, Detector, Hints, Watermark
from dandyroll_engine.detect.calibration import interval, measure
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_gateway.documents.files import read_document
from dandyroll_harness import copies
from dandyroll_harness.bigram import Bigram

LEVELS = (0.01, 0.001)
SCHEMES = ("gumbel", "dual_key_gumbel", "synthid", "greenlist")
PROMPTED = Hints("Write some documentation.", SAMPLING)


def p_values(texts, scheme, keys, hints=None, **options):
    """(passages, keys)"""
    mark = Watermark(key="any", scheme=scheme)
    detector = Detector([Candidate(mark, secret_of("unmarked", index), SMALL) for index in range(keys)], **options)
    return np.array([detector.p_values(text, hints or Hints()) for text in texts])


def report(mode, table):
    """Passages share phrases, so trials under one key are not independent: the interval is taken over keys."""
    cells = []
    for level in LEVELS:
        rates = (table <= level).mean(axis=0)
        margin = stats.t.ppf(0.975, len(rates) - 1) * stats.sem(rates)
        flag = " **above**" if rates.mean() - margin > level else ""
        cells += [f"{rates.mean():.3%} ± {margin:.3%}{flag}", f"{rates.max():.2%}"]
    print(f"| {mode} | {table.shape[1]} x {len(table):,} |", *(f"{cell} |" for cell in cells), flush=True)


def calibrated(table):
    """Each half of the passages is judged by the thresholds of the other."""
    mark, halves = Watermark(key="any"), np.array_split(table, 2)
    judged = [
        [
            list(map(measure(sample, mark, None, rescored=False).adjusted, held))
            for sample, held in zip(one.T, other.T, strict=True)
        ]
        for one, other in (halves, halves[::-1])
    ]
    return np.hstack(judged).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10)
    parser.add_argument("--key-sets", type=int, default=10, help="of 100 keys each")
    parser.add_argument("--passages", type=int, default=10_000)
    parser.add_argument("--model-passages", type=int, default=40)
    parser.add_argument("--texts", type=int, default=1000, help="passages that are also tested as text, and copied")
    options = parser.parse_args()
    keys, each = options.keys, -(-options.passages // len(KINDS))
    texts = np.concatenate([passages(kind, each, 200, SMALL) for kind in KINDS])
    bigram, order = Bigram(SMALL, texts.ravel()), np.random.default_rng(0).permutation(len(texts))[: options.passages]
    texts, kinds = texts[order], np.repeat(KINDS, each)[order]

    print("| Mode | Keys x passages | At 1% | Worst key | At 0.1% | Worst key |\n|---|--:|--:|--:|--:|--:|")
    for scheme in SCHEMES:
        report(f"`{scheme}`, text only", table := p_values(texts, scheme, keys))
        if scheme == "gumbel":
            for kind in KINDS:
                report(f"`{scheme}`, text only, {kind}", table[kinds == kind])
            report(f"`{scheme}`, text only, calibrated", calibrated(table))
        report(f"`{scheme}`, spans", p_values(texts, scheme, keys, spans=True))
        report(f"`{scheme}`, re-scored", p_values(texts, scheme, keys, scorer=bigram))
        report(f"`{scheme}`, with a prompt", p_values(texts, scheme, keys, PROMPTED, scorer=bigram))
    given = [load_tokenizer(SMALL).decode(ids.tolist()) for ids in texts[: options.texts]]
    mailed = [read_document("a.eml", copies.mail(text)).text for text in given]
    for scheme in SCHEMES:
        report(f"`{scheme}`, from text", p_values(given, scheme, 10 * keys))
        report(f"`{scheme}`, quoted in a mail", p_values(mailed, scheme, 10 * keys))
    report("`gumbel`, disguised", p_values(map(copies.disguised, given), "gumbel", 10 * keys))
    report("`gumbel`, quoted in a mail, re-scored", p_values(mailed, "gumbel", 10 * keys, scorer=bigram))
    few, model = texts[: options.model_passages], CachedScorer(SMALL)
    for scheme in SCHEMES[:2]:
        among = p_values(texts, scheme, 100 * options.key_sets).reshape(len(texts), -1, 100).min(axis=2) * 100
        report(f"`{scheme}`, among 100 keys", among)
        documents = texts[: len(texts) // 50 * 50].reshape(-1, 10_000)
        report(f"`{scheme}`, spans in 10,000 tokens", p_values(documents, scheme, 50 * keys))
        if len(few):
            report(f"`{scheme}`, re-scored by the 135M model", p_values(few, scheme, 40 * keys, scorer=model))
            report(f"`{scheme}`, the same with a prompt", p_values(few, scheme, 40 * keys, PROMPTED, scorer=model))
    trials = keys * len(texts)
    bounds = ("{:.3%} to {:.3%}".format(*interval(round(level * trials), trials)) for level in LEVELS)
    print(f"\nFor {trials:,} independent trials, the 95% intervals of the nominal rates are {' and '.join(bounds)}.")


if __name__ == "__main__":
    main()
