"""How often a group of short texts is found, how often an unmarked one is flagged, and what the screen loses.

python -m benchmarks.detect_groups [--groups 200] [--keys 2000] [--only power|null|screen]
python -m benchmarks.detect_groups --git REPOSITORY
"""

import argparse
import itertools
import random
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import group_texts
from benchmarks.detect_corpus import LARGE, chat_answers, secret_of
from benchmarks.detect_human import sentences, texts
from dandyroll_engine.detect import Candidate, Detector, Watermark
from dandyroll_engine.detect.candidates import families_of
from dandyroll_engine.detect.groups import GroupTexts
from dandyroll_engine.watermark import PARAMETERS
from dandyroll_gateway.attribution.groups import collect
from dandyroll_gateway.corpus.git import history_rows
from dandyroll_harness import copies

SIGNATURE = "Thanks for reading! I received this product for free in exchange for my honest and unbiased review."


def human_functions():
    """Those of 10 to 30 lines in Python's library."""
    found = (each for text in texts("code") for each in re.findall(r"(?m)^def .*\n(?:(?: .*)?\n)+", text))
    return list(dict.fromkeys(each for each in found if 10 <= each.strip().count("\n") < 30))


def detector_of(secret):
    return Detector([Candidate(group_texts.MARK, secret, LARGE)])


def power(groups, kinds):
    print("| A group of | Groups | Found | Share in the interval | Median interval |\n|---|--:|--:|--:|--:|")
    sizes = {
        "messages": [(1, 0), (3, 0), (10, 90), (10, 990)],
        "functions": [(1, 0), (5, 0), (10, 0), (20, 80), (12, 0)],
    }
    for kind, ((secret, ours), others) in kinds.items():
        detector, rng = detector_of(secret), random.Random(0)
        for marked, unmarked in sizes[kind]:
            count, results = groups // 2 if unmarked else 2 * groups, []
            for _ in range(count):
                members = rng.sample(ours, marked) + rng.sample(others, unmarked)
                results.append(detector.detect_group(rng.sample(members, len(members))))
            found = np.mean([each.verdict == "watermarked" for each in results])
            low, high = np.array([each.marked_share for each in results]).T
            held = np.mean((low <= (share := marked / (marked + unmarked))) & (share <= high))
            name = f"{marked} {kind if marked > 1 else kind[:-1]}" + f" among {unmarked} human ones" * bool(unmarked)
            interval = f"{np.median(low):.1%} to {np.median(high):.1%}"
            print(f"| {name} | {count} | {found:.1%} | {held:.1%} | {interval} |", flush=True)


def null_rates(keys, kinds):
    human, code, (_, messages) = kinds["messages"][1], kinds["functions"][1], kinds["messages"][0]
    accounts = {
        "3 sentences": lambda rng: rng.sample(human, 3),
        "100 sentences": lambda rng: rng.sample(human, 100),
        "20 functions": lambda rng: rng.sample(code, 20),
        "3 sentences, repeated in 60 numbered posts": lambda rng: [
            f"{each} #{number}" for number, each in enumerate(rng.sample(human, 3) * 20)
        ],
        "30 sentences in one template": lambda rng: [f"Dear all, {each} {SIGNATURE}" for each in rng.sample(human, 30)],
        "30 messages of the model, under another key": lambda rng: rng.sample(messages, 30),
    }
    print("\n| Unmarked group | Scheme | Groups x keys | At 1% | At 0.1% |\n|---|---|--:|--:|--:|")
    cases = [(name, "gumbel") for name in accounts] + [(list(accounts)[4], scheme) for scheme in list(PARAMETERS)[1:]]
    for name, scheme in cases:
        mark, p_values = Watermark(key="wrong", scheme=scheme), []
        for number in range(20):
            families = families_of(Candidate(mark, secret_of(name, number, key), LARGE) for key in range(keys))
            p_values += [run.p_values for run in GroupTexts(accounts[name](random.Random(number))).runs(families)]
        rates = (f"{np.mean(np.concatenate(p_values) <= rate):.3%}" for rate in (0.01, 0.001))
        print(f"| {name} | `{scheme}` | 20 x {keys:,} |", " | ".join(rates), "|", flush=True)


def screen(answers, kinds):
    rng, human = random.Random(0), kinds["messages"][1]
    messages, functions = ([(secret, text) for text in ours] for (secret, ours), _ in kinds.values())
    chat = [(answer["secret"], answer["text"]) for answer in chat_answers(answers)]
    starts = [(secret, text[: size * 100]) for (secret, text), size in itertools.product(chat, (2, 4, 10))]
    cases = {
        "Messages": (messages, str),
        "Functions": (functions, str),
        "Functions, pasted into a class": (functions, copies.in_a_class),
        "Chat answers, cut at three lengths": (starts, str),
        "Those without their Markdown": (starts, lambda text: re.sub(r"(?m)^ *(?:[-*]|\d+\.|#+) |\*\*", "", text)),
        "Those wrapped and quoted": (
            starts,
            lambda text: "> " + "\n> ".join(textwrap.fill(each) for each in text.split("\n")),
        ),
        "Those disguised": (starts, copies.disguised),
        "Those inside 60 human sentences": (
            starts,
            lambda text: " ".join(rng.sample([*rng.sample(human, 60), text], 61)),
        ),
    }
    print("\n| Marked texts | Count | Found by the full tests | Of those, passed by the screen |\n|---|--:|--:|--:|")
    for name, (marked, change) in cases.items():
        pairs = [(detector_of(secret), change(text)) for secret, text in marked]
        found = [(detector, text) for detector, text in pairs if detector.detect(text).verdict == "watermarked"]
        passed = [detector.screen(text) is None for detector, text in found]
        print(f"| {name} | {len(marked)} | {len(passed)} | {sum(passed)} |", flush=True)


def history(repository):
    """Every author of a repository that no key of ours has marked, under 100 keys."""
    authors = defaultdict(list)
    for row in history_rows(repository, "HEAD"):
        authors[row.field("author")].append(row)
    families = families_of(Candidate(group_texts.MARK, secret_of("history", key), LARGE) for key in range(100))
    groups = (GroupTexts(collect(name, rows, 0).contents) for name, rows in authors.items())
    p_values = np.array([run.p_values for group in groups for run in group.runs(families)])
    print(f"{len(authors):,} authors of {sum(map(len, authors.values())):,} hunks, under 100 keys")
    for rate in (0.01, 0.001):
        print(
            f"At {rate:.1%}: {np.mean(p_values <= rate):.3%}; worst key {(p_values <= rate).sum(axis=0).max()} authors"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=200)
    parser.add_argument("--keys", type=int, default=2000)
    parser.add_argument("--answers", type=int, default=50)
    parser.add_argument("--only", choices=("power", "null", "screen"))
    parser.add_argument("--git", type=Path)
    given = parser.parse_args()
    if given.git:
        history(given.git)
        return
    kinds = {
        "messages": (group_texts.messages(), sentences()),
        "functions": (group_texts.functions(), human_functions()),
    }
    for kind, ((_, ours), others) in kinds.items():
        words, lines = (np.mean([len(split(text)) for text in ours]) for split in (str.split, str.splitlines))
        print(f"{len(ours)} {kind} of {words:.0f} words in {lines:.0f} lines, and {len(others):,} human ones\n")
    parts = {"power": (power, given.groups), "null": (null_rates, given.keys), "screen": (screen, given.answers)}
    for name, (measure, size) in parts.items():
        if given.only in (None, name):
            measure(size, kinds)


if __name__ == "__main__":
    main()
