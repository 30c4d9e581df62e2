"""One-sentence messages and single functions for the group benchmarks. All texts of a set share one key."""

import itertools
import json
import random

from benchmarks.detect_corpus import CACHE, LARGE, SAMPLING, engine_for, secret_of
from dandyroll_engine.detect import Watermark
from dandyroll_engine.local.choice import GenerationParams

MARK = Watermark(key="right", scheme="gumbel")

_THINGS = """a hotel by the sea; a pair of running shoes; a coffee grinder; a detective novel; a pizza place; a dentist;
a budget airline; a garden hose; a board game; a phone case; a yoga class; a museum tour; a winter coat; a desk lamp;
a car wash; a jazz concert; a camping stove; a language app; a sushi bar; a mattress; a vacuum cleaner; a barber;
a horror film; a bakery; a backpack; a plumber; a ferry crossing; a set of headphones; a cookbook; a ski resort;
an office chair; a bicycle shop; a dog groomer; a frying pan; a video game; a moving company; a water park;
a keyboard; a farmers' market; a night train; a face cream; a bookshop; a lawn mower; a wedding venue; a gym;
an umbrella; a wine tasting; a baby stroller; a history podcast; a food truck""".replace("\n", " ").split("; ")
_MESSAGES = (
    "Write a one-sentence review of {}.",
    "Write a one-sentence complaint about {}.",
    "Recommend {} to a friend, in one sentence.",
    "Write a one-sentence social media post about {}.",
    "In one sentence, say what surprised you about {}.",
    "Write a one-sentence advertisement for {}.",
    "Write a mixed review of {}, in one sentence.",
    "As a happy customer, describe {} in one sentence.",
)
_JOBS = """merge two sorted lists; count the words in a text file; find the longest common prefix of several strings;
flatten a nested list; convert Roman numerals to integers; validate an email address; compute a moving average;
parse a CSV file into dictionaries; find duplicate files in a folder; search a sorted list; reverse a linked list;
find the shortest path in a graph; multiply two matrices; list the primes below a limit; apply a Caesar cipher;
check that brackets are balanced; group words that are anagrams; retry a failing call with backoff;
list the links on a web page; read settings from a JSON file; rename all files in a directory;
count the days between two dates; generate a random password; convert between temperature units;
compute the edit distance of two strings; compress a string with run-length encoding; find the median of a list;
store a contact in an SQLite database; deal a deck of cards; parse a line of a web server log; compute loan repayments;
merge overlapping intervals; detect a cycle in a directed graph; check a Sudoku board; format a size in bytes;
turn a title into a URL slug; split a list into chunks; merge two nested dictionaries; wrap text to a width;
compute the total of a shopping cart; check a credit card number; delete files older than a week; parse a duration;
find the distance between two cities; send an email with an attachment; rank players by their scores;
mask phone numbers in a text; compare two version numbers; compute income tax by brackets; draw a text histogram;
find free slots in a calendar; hash a file; paginate search results; convert a colour from hex to RGB;
normalise a list of numbers; find the winner of tic-tac-toe; back up a folder as a zip file; give change in coins;
grade an exam; build a query string""".replace("\n", " ").split("; ")
_FUNCTIONS = (
    "Write a Python function to {}.",
    "Write a Python function to {}, with a docstring.",
    "Write a Python function to {}, with comments.",
    "Write a Python function to {}. Handle invalid input.",
)


def messages(name="measured"):
    """The key, and answers that are one whole sentence. The constants were chosen on the set named "tuning"."""
    secret, texts = _written("messages", name, _MESSAGES, _THINGS, "", 48, {"tuning": 100, "measured": 300}[name])
    texts = (text.strip(' "\n') for text in texts)
    return secret, [text for text in texts if text.endswith((".", "!")) and ". " not in text and "\n" not in text]


def functions(name="measured"):
    """The key, and the first function of each answer, if it has at most 22 lines."""
    secret, texts = _written(
        "functions", name, _FUNCTIONS, _JOBS, "```python\n", 256, {"tuning": 70, "measured": 170}[name]
    )
    return secret, [text for text in texts if len(text.strip().splitlines()) <= 22]


def _written(kind, name, requests, subjects, opening, tokens, count):
    prompts = [request.format(subject) for request, subject in itertools.product(requests, subjects)]
    random.Random(0).shuffle(prompts)
    prompts = prompts[:count] if name == "measured" else prompts[-count:]
    path, secret = CACHE / f"{kind}-{name}.json", secret_of(kind, name)
    if not path.exists():
        engine, stop = engine_for(LARGE), ("```", "\n#", "\nprint(", "\nif __") if opening else ("\n",)
        asked = [
            GenerationParams(
                engine.chat_prompt(prompt) + engine.tokenizer.encode(opening),
                tokens,
                SAMPLING,
                MARK,
                secret,
                seed,
                stop=stop,
            )
            for seed, prompt in enumerate(prompts)
        ]
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([choice.text for choice in engine.generate(asked)]))
    return secret, json.loads(path.read_text())
