"""Requests for Python that no other benchmark uses, so no constant of the detector was chosen on their answers."""

import itertools
import random

_JOBS = """split a bill among friends with a tip; convert a number to English words; find the largest files in a folder;
rotate a square matrix by ninety degrees; schedule meetings without overlaps; count the islands in a grid;
compute the distance between two GPS points; wrap text to a given width; compare two version strings;
keep a leaderboard of high scores; translate text into Morse code; validate a credit card number;
back up a folder into a zip archive; build a histogram of exam grades; simulate a queue at a bank;
sort tasks by their dependencies; convert an integer to any base; merge two nested dictionaries;
find the k most frequent items in a list; play tic-tac-toe against the computer; run Conway's game of life;
fit a straight line to points; parse a duration such as 1h30m; manage the loans of a library;
watch a file for changes; turn a title into a URL slug; keep a priority queue with a binary heap;
make change with the fewest coins; check whether an IP address is in a subnet; print a calendar for a month;
book seats in a cinema; send an email with an attachment; add and multiply polynomials;
find the longest increasing subsequence; split a large file into chunks; keep an undo and redo history;
compute an employee's pay with overtime; find a way out of a maze; convert XML to a dictionary;
publish events to subscribers"""
_REQUESTS = (
    "Write a Python function to {}, and explain it.",
    "Write a Python class to {}.",
    "Write a complete Python program to {}.",
    "How can I {} in Python? Show the code and an example.",
    "Write Python code to {}, with error handling.",
    "Write a documented Python script to {}.",
    "Write Python code to {}, and unit tests for it.",
    "I have to {} in Python. Please write the code.",
)

PYTHON = [request.format(job.strip()) for request, job in itertools.product(_REQUESTS, _JOBS.split(";"))]
random.Random(0).shuffle(PYTHON)
