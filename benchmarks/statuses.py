"""Statuses and forecasts on real answers: python -m benchmarks.statuses

The first run generates 46,000 tokens, which takes about five minutes on one core.
"""

from collections import Counter

import numpy as np
from scipy import special

from benchmarks.statuses_corpus import answers
from dandyroll_engine.carrier import summarise
from dandyroll_engine.contexts import scored_positions
from dandyroll_engine.summary import LEVEL
from dandyroll_engine.watermark import PARAMETERS, Watermark
from dandyroll_harness.toy_model import redrawn

MARKS = {scheme: Watermark(key="bench", scheme=scheme) for scheme in PARAMETERS}
MARKS["greenlist, hard"] = Watermark(key="bench", scheme="greenlist", hard=True)
WRONG_KEYS, REDRAWS = 200, 2000


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    line(*cells)
    print("|---" * len(cells) + "|")


def rates(summaries):
    """`marked`, `missing`, then each test's observed rate with its forecast."""
    findings = Counter(summary.finding for summary in summaries)
    observed = np.mean([summary.p_values[0] <= LEVEL for summary in summaries], axis=0)
    forecast = np.mean([summary.forecasts[0, :, 0] for summary in summaries], axis=0)
    tests = [f"{seen:.0%} ({foreseen:.0%})" for seen, foreseen in zip(observed, forecast, strict=True)]
    return f"{findings['marked'] / len(summaries):.0%}", f"{findings['missing']} of {len(summaries):,}", *tests


def false_marks(texts, mark, rng):
    """Under a key that did not draw it, a text is unmarked."""
    keys = rng.integers(2**63, size=(len(texts), WRONG_KEYS)).tolist()
    found = [
        summarise(text, mark, key).finding == "marked" for text, row in zip(texts, keys, strict=True) for key in row
    ]
    return f"{np.mean(found):.2%} of {len(found):,}"


def redraw(answer, mark, top_p, length, rng):
    """The answer's own distributions at its first `length` scored positions, drawn again under a fresh key."""
    logprobs = answer.alternatives[scored_positions(answer.generation.tokens, 4, padded=True)][: 4 + length]
    p, key = np.exp(logprobs), int(rng.integers(2**63))
    kept = np.where((p.cumsum(axis=1) - p < top_p) | (top_p == 1), logprobs, -np.inf)
    return summarise(redrawn(rng, special.log_softmax(kept, axis=1), mark, key), mark, key)


def main():
    rng = np.random.default_rng(0)
    columns = "`marked`", "`missing`", "Text only (forecast)", "Informed (forecast)"
    heading("Scheme", "Python answers", "nats/token", *columns, "`marked` under wrong keys")
    for name, length in (("gumbel", 200), ("synthid", 104), ("greenlist", 104)):
        mark = MARKS[name]
        full = [each for each in answers(name, mark, "Python", 100, length) if len(each.alternatives) == length]
        summaries = [summarise(each.generation, mark, each.key) for each in full]
        nats = np.mean([summary.nats[0] for summary in summaries]) / length
        wrong = false_marks([each.generation for each in full], mark, rng)
        line(name, f"{len(full)} of {length} tokens", f"{nats:.2f}", *rates(summaries), wrong)

    heading("Scheme", "Redrawn from", "top-p", *columns)
    stories = answers("gumbel", MARKS["gumbel"], "story", 48, 104)
    code = answers("gumbel", MARKS["gumbel"], "Python", 100, 200)
    for name, mark in MARKS.items():
        for label, source, length, top_p in (("stories", stories, 15, 1), ("Python", code, 100, 0.95)):
            summaries = [redraw(source[run % len(source)], mark, top_p, length, rng) for run in range(REDRAWS)]
            line(name, f"{label}, {length} tokens", top_p, *rates(summaries))


if __name__ == "__main__":
    main()
