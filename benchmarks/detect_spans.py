"""A marked story of 200 tokens inside 10,000 tokens of human prose: is it found, and how well is it outlined?

python -m benchmarks.detect_spans [--stories 100] [--schemes gumbel ...]
"""

import argparse
import random
from typing import get_args

import numpy as np

from benchmarks.detect_corpus import SMALL, marked_texts
from benchmarks.detect_human import passages
from benchmarks.detect_power import secrets_for
from benchmarks.detect_prompts import STORIES
from dandyroll_engine.detect import Candidate, Detector, Watermark
from dandyroll_engine.detect.tokenizer_files import load_tokenizer
from dandyroll_engine.watermark import SchemeName


def overlap(story, human, scheme, keys):
    """Intersection over union, in characters; 0 where the story is not found."""
    place = random.Random(story["text"]).randrange(len(human))
    before, after = (load_tokenizer(SMALL).decode(part.tolist()) for part in np.split(human, [place]))
    mark = Watermark(key="any", scheme=scheme)
    detector = Detector([Candidate(mark, secret, SMALL) for secret in secrets_for(story, keys)])
    spans = detector.detect(f"{before}\n\n{story['text']}\n\n{after}").spans
    truth = set(range(len(before) + 2, len(before) + 2 + len(story["text"])))
    found = {character for span in spans for character in range(span.start, span.end)}
    return len(truth & found) / len(truth | found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stories", type=int, default=100)
    parser.add_argument("--schemes", nargs="+", default=get_args(SchemeName))
    options = parser.parse_args()
    count = options.stories
    humans = passages("prose", 50 * count, 200, SMALL).reshape(count, -1)
    print("| Scheme | Keys | Stories | Nats a token | Found | Mean IoU, misses as 0 |\n|---|--:|--:|--:|--:|--:|")
    for scheme in options.schemes:
        stories = marked_texts("stories", SMALL, scheme, STORIES, count)
        nats = -np.mean([story["logprobs"] for story in stories])
        for keys in (1, 100):
            overlaps = np.array([overlap(*pair, scheme, keys) for pair in zip(stories, humans, strict=True)])
            print(
                f"| `{scheme}` | {keys} | {count} | {nats:.2f} | {(overlaps > 0).mean():.0%} | {overlaps.mean():.2f} |"
            )


if __name__ == "__main__":
    main()
