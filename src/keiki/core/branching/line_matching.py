"""Which lines of a text changed, at a cost that no text can make much more than linear.

difflib alone is cubic at worst, and a guest chooses the text. So it gets only the small gaps
between lines that each side has once, as in git's patience diff.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

_MAX_DEPTH = 4
_MAX_DIFFLIB_PAIRS = 2500
_DIFFLIB_PAIRS_PER_TEXT = 250_000


class Edit(NamedTuple):
    """These old lines give way to these new ones."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def edits(old: list[bytes], new: list[bytes]) -> Iterator[Edit]:
    """In order."""
    budget = _DIFFLIB_PAIRS_PER_TEXT
    waiting = [(0, len(old), 0, len(new), 0)]
    while waiting:
        a, a_end, b, b_end, depth = waiting.pop()
        while a < a_end and b < b_end and old[a] == new[b]:
            a, b = a + 1, b + 1
        while a < a_end and b < b_end and old[a_end - 1] == new[b_end - 1]:
            a_end, b_end = a_end - 1, b_end - 1
        ours, theirs = old[a:a_end], new[b:b_end]
        pairs = len(ours) * len(theirs)
        if pairs > 1 and depth < _MAX_DEPTH and (anchors := _anchors(ours, theirs)):
            for i, j in anchors:
                if (a + i + 1, b + j + 1) != (a_end, b_end):
                    waiting.append((a + i + 1, a_end, b + j + 1, b_end, depth + 1))
                a_end, b_end = a + i, b + j
            waiting.append((a, a_end, b, b_end, depth + 1))
        elif 1 < pairs <= min(_MAX_DIFFLIB_PAIRS, budget):
            budget -= pairs
            for tag, i, i_end, j, j_end in SequenceMatcher(None, ours, theirs).get_opcodes():
                if tag != "equal":
                    yield Edit(a + i, a + i_end, b + j, b + j_end)
        elif ours or theirs:
            yield Edit(a, a_end, b, b_end)


def _anchors(old: list[bytes], new: list[bytes]) -> list[tuple[int, int]]:
    """The longest sequence of unique lines that both have in one order, last first."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    ends: list[int] = []
    steps: dict[int, tuple[int, int | None]] = {}
    for i, line in enumerate(old):
        if (j := places.get(line)) is not None:
            length = bisect_left(ends, j)
            steps[j] = i, ends[length - 1] if length else None
            ends[length : length + 1] = [j]
    found, last = [], ends[-1] if ends else None
    while last is not None:
        found.append((steps[last][0], last))
        last = steps[last][1]
    return found
