"""Answers each line of standard input with a line of JSON."""

import json
import sys


def answer(function):
    for line in sys.stdin:
        print(json.dumps(function(*line.split())), flush=True)


def answer_calls(functions):
    """A line is a function's name and its arguments."""
    answer(lambda name, *arguments: functions[name](*arguments))
