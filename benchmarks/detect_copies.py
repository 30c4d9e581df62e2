"""How often marked answers are found in copies made with real tools, at 1% false positives.

python -m benchmarks.detect_copies [--answers 200] [--tuning] [--no-scorer] [--only WORD]

The first run generates, copies and reads every answer, which takes about 45 minutes on one core with bfloat16.
It can be stopped and resumed, and later runs take a few.
"""

import argparse

import numpy as np

from benchmarks.detect_copying import CHAT_COPIES, CODE_COPIES
from benchmarks.detect_corpus import LARGE, CachedScorer, answers_in, chat_answers, python_answers, secret_of
from benchmarks.detect_prompts import ABROAD
from dandyroll_engine.detect import Candidate, Detector, Watermark
from dandyroll_engine.detect.tokens import Tokens

_WRONG_KEYS = 50


def row(name, answers, copy, scorer, scheme="gumbel"):
    """Each answer's wrong keys show the false-positive rate on copies of model text."""
    mark, found, false, denied = Watermark(key="any", scheme=scheme), [], [], 0
    for answer in answers:
        text, own = copy(answer["text"]), [Candidate(mark, answer["secret"], LARGE)]
        wrong = [Candidate(mark, secret_of(answer["prompt"], index), LARGE) for index in range(_WRONG_KEYS)]
        results = [Detector(own, alpha=0.01).detect(content) for content in (Tokens(text, LARGE).ids, text)]
        results += [Detector(own, alpha=0.01, scorer=scorer).detect(text)] if scorer else []
        found.append([result.verdict == "watermarked" for result in results])
        false.append([(Detector(wrong, scorer=each).p_values(text) <= 0.01).mean() for each in (None, scorer)])
        denied += sum(result.verdict == "not_watermarked" for result in results[1:])
    rates = [f"{share:.1%}" for share in np.mean(found, axis=0)] + [""] * (not scorer)
    errors = " / ".join(f"{share:.2%}" for share in np.mean(false, axis=0)[: 2 if scorer else 1])
    print("|", " | ".join([name, str(len(answers)), *rates, errors, str(denied)]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=200, help="of each kind; a quarter as many for other schemes")
    parser.add_argument("--tuning", action="store_true", help="use the answers on which the constants were chosen")
    parser.add_argument("--no-scorer", action="store_true")
    parser.add_argument("--only", default="", help="the rows whose name has this")
    options = parser.parse_args()
    count, scorer = options.answers, None if options.no_scorer else CachedScorer(LARGE)
    chat, python = chat_answers(count, tuning=options.tuning), python_answers(count, tuning=options.tuning)
    rows = [(f"Chat: {name}", chat, copy, scorer) for name, copy in CHAT_COPIES.items()]
    rows += [(f"Python: {name}", python, copy, scorer) for name, copy in CODE_COPIES.items()]
    if not options.tuning:
        for scheme in ("dual_key_gumbel", "synthid", "greenlist"):
            answers = chat_answers(count // 4, scheme)
            rows += [
                (f"`{scheme}`: {name}", answers, CHAT_COPIES[name], scorer, scheme) for name in list(CHAT_COPIES)[:3:2]
            ]
        rows += [(f"Asked in {language.title()}", answers_in(language), str, None) for language in ABROAD]
    print("| Copy | Answers | Not restored | Restored | With a scorer | Wrong keys | Denied |\n|---|" + "--:|" * 6)
    for arguments in rows:
        if options.only in arguments[0]:
            row(*arguments)


if __name__ == "__main__":
    main()
