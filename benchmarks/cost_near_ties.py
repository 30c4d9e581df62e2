"""What becomes of requests for Python at temperature 0 under each policy: found how often, and how often right.

python -m benchmarks.cost_near_ties HumanEval.jsonl.gz [--answers 200]

HumanEval is OpenAI's (MIT licence, github.com/openai/human-eval). Its tests run code that the model wrote, each in a
process with no network and limited time and memory, which takes `unshare`, `prlimit` and `timeout`.
The first run takes about 25 minutes on one core. It can be stopped and resumed.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from functools import cache
from statistics import fmean

import numpy as np

from benchmarks.cost_corpus import replies, setup
from benchmarks.cost_prompts import PYTHON
from benchmarks.cost_schemes import GREEDY
from benchmarks.detect_corpus import LARGE, TOKENS, CachedScorer, is_long
from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.detect import Candidate, Detector, Hints
from dandyroll_gateway.compare.statistics import change_of_share, share_of

ALPHA, ASKED = 0.01, GREEDY.asked
SETUPS = (
    setup("margin 0.7", ASKED, {}, unmarkable="near_ties", tie_margin=0.7),
    setup("margin 1.4", ASKED, {}, unmarkable="near_ties", tie_margin=1.4),
    setup("raise_temperature", ASKED, {}, unmarkable="raise_temperature"),
)
DEFAULT = SETUPS[1]
_END_OF_FUNCTION = ("\ndef ", "\nclass ", "\nif ", "\nprint", "\n#", "\n```", "\nassert", "\n\n\n")
_CONFINED = ("unshare", "-rnpf", "--kill-child", "prlimit", f"--as={2**30}", "--fsize=0", "timeout", "-sKILL", "20")


def long_answers(each, count):
    """The first that reach TOKENS tokens."""
    asked, answers = count, []
    while len(answers) < count and asked <= len(PYTHON):
        rows = replies("near-ties", LARGE, [(each, prompt) for prompt in PYTHON[:asked]], max_tokens=TOKENS)
        answers = list(filter(is_long, rows))
        asked += max(count - len(answers), 0)
    return answers[:count]


def is_marked(each, answer):
    """By the gateway's test."""
    tokens = np.array(answer["token_ids"])
    generation = Generation(tokens, np.array(answer["logprobs"]), 0, len(tokens), tokens[:0])
    return summarise(generation, each.policy.watermark, answer["secret"]).finding == "marked"


def is_found(each, answer, scorer=None, *, with_prompt=False):
    """The detector knows the tenant's policy, and is told at most what the caller sent."""
    margin = each.policy.tie_margin if each.policy.unmarkable == "near_ties" else None
    candidate = Candidate(each.policy.watermark, answer["secret"], LARGE, tie_margin=margin)
    hints = Hints(answer["prompt"], ASKED) if with_prompt else Hints()
    return Detector([candidate], scorer=scorer, alpha=ALPHA).detect(answer["text"], hints).verdict == "watermarked"


@cache
def passes(program):
    """It must reach its last line: code that exits early has not passed."""
    command = [*_CONFINED, "prlimit", "--cpu=2", sys.executable, "-I", "-S", "-"]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command, input=f"{program}\nraise SystemExit(42)".encode(), cwd=folder, env={"PATH": "/usr/bin:/bin"},
            stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        )  # fmt: skip
    return result.returncode == 42


def solved(problems, completions):
    return [
        passes(f"{problem['prompt'].rstrip()}{completion}\n\n{problem['test']}\n\ncheck({problem['entry_point']})")
        for problem, completion in zip(problems, completions, strict=True)
    ]


def completions(each, problems):
    """Without the prompt's last line end, which the model would have written in one token with the next indent."""
    jobs = [(each, problem["prompt"].rstrip()) for problem in problems]
    return [row["text"] for row in replies("humaneval", LARGE, jobs, chat=False, max_tokens=192, stop=_END_OF_FUNCTION)]


def print_accuracy(path):
    with gzip.open(path) as file:
        problems = list(map(json.loads, file))
    references = ["\n" + problem["canonical_solution"] for problem in problems[:10]]
    assert all(solved(problems[:10], references)), "the reference solutions fail, so programs cannot be run here"
    greedy_texts = completions(GREEDY, problems)
    greedy = solved(problems, greedy_texts)
    print("| Policy | pass@1 | Change from greedy, in points | Gained, lost | Same text as greedy |")
    print("|---|--:|--:|--:|--:|")
    print(f"| greedy | {fmean(greedy):.1%} ({sum(greedy)} of {len(greedy)}) | | | |")
    for each in SETUPS:
        own = solved(problems, texts := completions(each, problems))
        change = change_of_share(changes := [after - before for after, before in zip(own, greedy, strict=True)])
        print(
            f"| {each.name} | {fmean(own):.1%} | {100 * change.mean:+z.1f} ({100 * change.low:+.1f} to "
            f"{100 * change.high:+.1f}) | {changes.count(1)}, {changes.count(-1)} "
            f"| {fmean(map(str.__eq__, texts, greedy_texts)):.0%} |",
            flush=True,
        )


def print_detection(count):
    scorer = CachedScorer(LARGE)
    print("| Policy | Answers | Nats a token | Status `marked` | Text only | Re-scored, no prompt | With the prompt |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for each in SETUPS:
        answers = long_answers(each, count if each is DEFAULT else count // 4)
        columns = (
            [is_marked(each, answer) for answer in answers],
            [is_found(each, answer) for answer in answers],
            [is_found(each, answer, scorer) for answer in answers],
            [is_found(each, answer, scorer, with_prompt=True) for answer in answers],
        )
        nats = -np.mean([answer["logprobs"] for answer in answers])
        cells = (f"{it.mean:.1%} ({100 * it.low:.0f} to {100 * it.high:.0f}) |" for it in map(share_of, columns))
        print(f"| {each.name} | {len(answers)} | {nats:.2f} |", *cells, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("humaneval")
    parser.add_argument(
        "--answers", type=int, default=200, help="under the default margin; a quarter as many otherwise"
    )
    arguments = parser.parse_args()
    print_accuracy(arguments.humaneval)
    print()
    print_detection(arguments.answers)


if __name__ == "__main__":
    main()
