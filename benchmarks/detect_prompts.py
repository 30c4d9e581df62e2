"""Prompts for the detection benchmarks. None is used twice: under one key, a prompt always gives the same text."""

import itertools
import random

_JOBS = """merge two sorted lists; check whether a string is a palindrome; count the words in a text file;
find the longest common prefix of several strings; flatten a nested list; convert Roman numerals to integers;
validate an email address; compute a moving average; parse a CSV file into dictionaries;
find duplicate files in a folder;
sort a list with quicksort; search a sorted list with binary search; reverse a linked list; walk a binary tree in order;
find the shortest path in a graph; multiply two matrices; list the primes below a limit; compute Fibonacci numbers;
encrypt a message with a Caesar cipher; check that brackets are balanced; group words that are anagrams;
keep a least recently used cache; retry a failing call with backoff; download a web page and list its links;
read settings from a JSON file; rename all files in a directory; count the days between two dates;
manage a bank account with deposits and withdrawals; keep a to-do list; simulate rolling two dice;
generate a random password; convert between temperature units; compute the edit distance of two strings;
solve the knapsack problem; list all permutations of a string; compress a string with run-length encoding;
find the median and mode of a list; store contacts in an SQLite database; limit the rate of requests;
play a number guessing game; shuffle and deal a deck of cards; evaluate an arithmetic expression;
store words in a trie; run tasks in a thread pool; parse a web server log; compute loan repayments;
merge overlapping intervals; detect a cycle in a directed graph; track the stock of a small shop;
check a Sudoku board"""
_REQUESTS = (
    "Write a Python function to {}.",
    "Write a Python program to {}, with comments.",
    "Write a Python class to {}, and show how to use it.",
    "How do I {} in Python? Give complete code.",
    "Write Python code to {}. Handle invalid input.",
    "Write a Python script to {}, with a few tests.",
    "I need Python code to {}. Include a docstring and an example.",
    "Show two ways to {} in Python.",
    "Write a Python module to {}, with type hints.",
    "Write a command-line tool in Python to {}.",
    "Please give me well-structured Python code to {}.",
    "Using only the standard library, write Python code to {}.",
)
_HEROES = """a lighthouse keeper; an old robot; two sisters; a retired detective; a young baker; a stray cat;
a ship's cook; a mapmaker; a shy dragon; a night nurse; a street musician; an astronaut;
a beekeeper; a taxi driver; a librarian"""
_PLOTS = """finding a hidden letter; getting lost in a storm; meeting a stranger; a broken promise;
the last day of summer; a journey across the desert; a strange inheritance; a town that forgets;
an unexpected friendship; coming home"""


def _items(listing):
    return [item.strip() for item in listing.split(";")]


def _shuffled(prompts):
    return random.Random(0).sample(prompts, len(prompts))


PYTHON = _shuffled([request.format(job) for request, job in itertools.product(_REQUESTS, _items(_JOBS))])
STORIES = _shuffled(
    [
        f"Write a long story about {hero} and {plot}."
        for hero, plot in itertools.product(_items(_HEROES), _items(_PLOTS))
    ]
)
