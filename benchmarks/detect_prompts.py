"""Prompts for the detection benchmarks. None is used twice: under one key, a prompt always gives the same text."""

# ruff: noqa: RUF001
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

_TOPICS = """learning a language; sleeping better; saving for a house; growing tomatoes; training a puppy;
preparing for a job interview; running a first marathon; baking bread; moving to a new city; working from home;
buying a used car; planning a wedding; writing a cover letter; keeping passwords safe; studying for exams;
starting a small business; travelling on a budget; cutting food waste; speaking in public; painting a room;
leading a team meeting; taking better photos; learning the guitar; hiking in the mountains; paying off debt;
caring for house plants; brewing coffee; choosing a laptop; dealing with stress; teaching a child to read;
cycling to work; hosting a dinner party; backing up a phone; negotiating a salary; cleaning a kitchen;
writing a short story; camping in the rain; saving energy at home; making friends as an adult; playing chess;
organising a garage; starting a podcast; cooking for one; visiting Japan; adopting a cat;
giving feedback to a colleague; repairing a bicycle; keeping a journal; volunteering; learning to swim"""
_QUESTIONS = (
    "Give me some tips for {}.",
    "What are the main steps in {}?",
    "List the most common mistakes in {}, and how to avoid them.",
    "Write a short guide to {}, in Markdown with headings and bullet points.",
    "What are the pros and cons of {}?",
    "Make a checklist for {}.",
    "I am new to {}. What should I know? Use a list with bold titles.",
    "Give me five pieces of advice on {}.",
    "Make a weekly plan for {}.",
    "Summarise the key points of {} as bullet points.",
    "What do I need for {}? Format the answer in Markdown.",
    "What are the best strategies for {}?",
)
_ABROAD = {
    "russian": ("Расскажи подробно о теме: {}.", "Москва; зима; музыка; море; школа; книги; спорт; космос"),
    "greek": ("Γράψε ένα κείμενο με θέμα: {}.", "Αθήνα; θάλασσα; μουσική; σχολείο; βιβλία; χειμώνας; φαγητό; ταξίδια"),
    "chinese": ("请详细介绍一下{}。", "北京; 春节; 音乐; 大海; 学校; 茶; 长城; 熊猫"),
}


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
CHAT = _shuffled([question.format(topic) for question, topic in itertools.product(_QUESTIONS, _items(_TOPICS))])
ABROAD = {language: [request.format(it) for it in _items(topics)] for language, (request, topics) in _ABROAD.items()}
