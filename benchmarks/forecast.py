"""The audit's forecast against the detection rate observed, on real generations sent through the gateway.

python -m benchmarks.forecast DIR

The first run generates about 100,000 tokens into the config folder DIR, which takes up to 40 minutes on two
cores. Later runs only read it. The tenant acme has answers of natural length, some at temperature 0, a key rotation
and a backend that stops marking; the other two add many short answers, for the statistics.
"""

import argparse
import json
import random
from pathlib import Path

from dandyroll_harness.mixed_run import Ask, mixed_run, prompts
from dandyroll_harness.processes import dandyroll

WORKLOADS = ("story", "code", "json", "answers")
ENOUGH = 384
"""Responses, for a 95% interval of at most 5 points either way."""


def generate(folder):
    rng, fresh = random.Random(0), {workload: prompts(workload) for workload in WORKLOADS}
    natural = [
        Ask("acme", workload, next(fresh[workload]), 240, temperature=0 if rng.random() < 0.12 else 0.7)
        for workload in WORKLOADS * 44
    ]
    short = [
        Ask(tenant, workload, next(fresh[workload]), 34)
        for tenant in ("globex", "initech") * 260
        for workload in WORKLOADS
    ]
    mixed_run(folder, natural[:88], natural[88:] + short)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    folder = parser.parse_args().folder
    if not (folder / "dandyroll.yaml").exists():
        generate(folder)
    report = json.loads(dandyroll("audit", "--config", folder, "--format", "json").stdout)

    print("Observed / forecast, in percent.\n")
    print("| Workload | Scored tokens | Responses | Text, 1 key | 10 | 100 | Informed, 1 key | 10 | 100 |")
    print("|---|---|---|---|---|---|---|---|---|")
    gaps, covered = [], []
    for workload, curves in sorted(report["surface"].items()):
        for points in zip(*(curve["points"] for curve in curves), strict=True):
            covered += [point["low"] <= point["forecast"] <= point["high"] for point in points]
            if points[0]["responses"] >= ENOUGH:
                gaps += [100 * abs(point["observed"] - point["forecast"]) for point in points]
            cells = " | ".join(f"{100 * point['observed']:.1f} / {100 * point['forecast']:.1f}" for point in points)
            print(f"| {workload} | {points[0]['scored_tokens']} | {points[0]['responses']} | {cells} |")
    print(f"\n{report['total']['responses']:,} responses, {report['total']['tokens']:,} tokens.")
    print(f"The forecast is inside the 95% interval in {sum(covered)} of {len(covered)} cells.")
    if gaps:
        mean = sum(gaps) / len(gaps)
        print(
            f"In the {len(gaps)} with {ENOUGH} responses or more, it is {mean:.1f} points off, at most {max(gaps):.1f}."
        )


if __name__ == "__main__":
    main()
