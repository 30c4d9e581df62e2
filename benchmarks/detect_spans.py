"""A marked chat answer inside human prose, at the default rate: is it found, and how well is it outlined?

python -m benchmarks.detect_spans [--answers 50] [--scored-answers 30] [--tuning]
"""

import argparse
import random
import re
from typing import get_args

import numpy as np

from benchmarks.detect_corpus import LARGE, CachedScorer, chat_answers
from benchmarks.detect_human import passages
from dandyroll_engine.detect import Candidate, Detector, Watermark
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.watermark import SchemeName


def outline(answer, human, scheme, **options):
    """Whether it was found, denied and located; characters in the answer, the sure part, both, and within the edges."""
    place = random.Random(answer["text"]).randrange(len(human))
    before, after = (load_tokenizer(LARGE).decode(part.tolist()) for part in np.split(human, [place]))
    detector = Detector([Candidate(Watermark(key="any", scheme=scheme), answer["secret"], LARGE)], **options)
    result = detector.detect(f"{before}\n\n{answer['text']}\n\n{after}")
    truth = set(range(len(before) + 2, len(before) + 2 + len(answer["text"])))
    sure = {character for span in result.spans for character in range(span.start, span.end)}
    outer = {character for span in result.spans for character in range(span.outer_start, span.outer_end)}
    counts = len(truth) * bool(sure), len(sure), len(truth & sure), len(truth & outer)
    return result.verdict == "watermarked", result.verdict == "not_watermarked", bool(sure), *counts


def row(name, answers, tokens, scheme="gumbel", **options):
    humans = passages("prose", tokens // 100 * len(answers), 100, LARGE).reshape(len(answers), -1)
    outlines = [outline(*pair, scheme, **options) for pair in zip(answers, humans, strict=True)]
    *verdicts, truth, sure, both, outer = np.mean(outlines, axis=0)
    shares = [*verdicts, 1 - both / sure, both / truth, outer / truth] if sure else verdicts
    print(f"| `{scheme}`{name} | {tokens:,} | {len(answers)} |", *(f"{share:.0%} |" for share in shares), flush=True)


def slipped_in(answers):
    """How often a human sentence, put at a sentence's end in the middle of a marked answer, touches the sure part."""
    prose = " ".join(load_tokenizer(LARGE).decode(passages("prose", 400, 100, LARGE).ravel().tolist()).split())
    sentences, rng, touched = re.findall(r"(?<=\. )[A-Z][A-Za-z, ]{20,120}\.(?= )", prose), random.Random(0), []
    for answer in answers:
        text, detector = (
            answer["text"],
            Detector([Candidate(Watermark(key="any", scheme="gumbel"), answer["secret"], LARGE)]),
        )
        at = min(
            (end.end() for end in re.finditer(r"[a-z]\.(?=\s)", text)),
            key=lambda at: abs(at - len(text) / 2),
            default=0,
        )
        for sentence in rng.sample(sentences, 10) if at else ():
            spans = detector.detect(f"{text[:at]} {sentence}{text[at:]}").spans
            touched += [any(max(span.start, at) < min(span.end, at + len(sentence)) for span in spans)] * bool(spans)
    print(f"\nOf {len(touched)} sentences slipped into a located answer, {np.mean(touched):.1%} were called sure.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=50)
    parser.add_argument("--scored-answers", type=int, default=30)
    parser.add_argument("--tuning", action="store_true", help="use the answers on which the constants were chosen")
    options = parser.parse_args()
    print("| Scheme | Human tokens | Answers | Found | Denied | Located | Human in sure | Answer in sure | In edges |")
    print("|---|" + "--:|" * 8)
    answers = chat_answers(options.answers, tuning=options.tuning)
    row(", `--no-spans`", answers, 200, spans=False)
    for tokens in (200, 1300, 10_000):
        row("", answers, tokens)
    if options.scored_answers:
        row(", with a scorer", answers[: options.scored_answers], 1300, scorer=CachedScorer(LARGE))
    for scheme in () if options.tuning else get_args(SchemeName)[1:]:
        row("", chat_answers(options.answers, scheme), 1300, scheme)
    slipped_in(answers)


if __name__ == "__main__":
    main()
