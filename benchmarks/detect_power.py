"""How often marked Python answers are found as served, at 1% false positives, beside vLLM's detector.

python -m benchmarks.detect_power [--answers 200]

It shares its cache with `detect_copies`.
"""

import argparse

import numpy as np

from benchmarks import detect_peer
from benchmarks.detect_corpus import LARGE, SAMPLING, CachedScorer, chat_answers, python_answers, secret_of
from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.detect import Candidate, Detector, Hints, Watermark
from dandyroll_engine.detect.tokens import Tokens
from dandyroll_engine.summary import PARTS

MARK = Watermark(key="any", scheme="gumbel")


def secrets_for(answer, keys):
    return [answer["secret"], *(secret_of("wrong", index) for index in range(1, keys))]


def verdicts(answers, keys, scorer=None, prompt=False, alpha=0.01):
    for answer in answers:
        marks = (MARK.model_copy(update={"key": f"key-{index}"}) for index in range(keys))
        candidates = [Candidate(*pair, LARGE) for pair in zip(marks, secrets_for(answer, keys), strict=True)]
        hints = Hints(answer["prompt"], SAMPLING) if prompt else Hints()
        result = Detector(candidates, scorer=scorer, alpha=alpha).detect(answer["text"], hints)
        yield "wrong key" if result.key not in (None, "key-0") else result.verdict


def is_detectable_by_record(answer):
    ids = np.array(answer["token_ids"])
    generation = Generation(ids, np.array(answer["logprobs"], float), 0, len(ids), ids[:0])
    return summarise(generation, MARK, answer["secret"]).p_values[PARTS.index("answer"), 0] <= 0.001


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=200)
    parser.add_argument("--prompt", action="store_true", help="add a column for re-scoring with the prompt")
    options = parser.parse_args()
    answers, scorer = python_answers(options.answers), CachedScorer(LARGE)
    predictable = sorted(answers, key=lambda answer: -sum(answer["logprobs"]))[: len(answers) // 2]
    rows = [("All", answers, 1), ("Among 100 keys", answers, 100), ("The more predictable half", predictable, 1)]
    jobs = [
        {
            "scheme": "gumbel",
            "secrets": secrets_for(answer, keys),
            "texts": [Tokens(answer["text"], LARGE).ids.tolist()],
        }
        for _, chosen, keys in rows
        for answer in chosen
    ]
    peer, everything = iter(detect_peer.ask(jobs)), []
    modes = {"Text only": (), "Re-scored": (scorer,)} | ({"With the prompt": (scorer, True)} if options.prompt else {})
    print(f"| Answers | Nats a token | vLLM's detector | {' | '.join(modes)} |\n|---|" + "--:|" * (2 + len(modes)))
    for name, chosen, keys in rows:
        found = [np.mean([next(peer)["p_values"][0] * keys <= 0.01 for _ in chosen])]
        for mode in modes.values():
            everything += (results := list(verdicts(chosen, keys, *mode)))
            found.append(results.count("watermarked") / len(results))
        nats = -np.mean([answer["logprobs"] for answer in chosen])
        print(f"| {name} | {nats:.2f} |", *(f"{share:.1%} |" for share in found), flush=True)
    wrong = (f"{everything.count(kind)} {kind}" for kind in ("not_watermarked", "wrong key"))
    print(f"\nOf {len(everything):,} verdicts on marked text: {', '.join(wrong)}.")

    for name, chosen in (("Python", answers), ("chat", chat_answers(options.answers))):
        recorded = np.mean(list(map(is_detectable_by_record, chosen)))
        found = list(verdicts(chosen, 1, alpha=0.001)).count("watermarked") / len(chosen)
        print(f"At 1 in 1,000, {name} answers: {recorded:.1%} detectable by record, {found:.1%} found in the text.")


if __name__ == "__main__":
    main()
