"""The jobs' own logic, which every engine that runs Python shares."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

SESSION_GAP = 30 * 60
DAMPING = 0.85
ROUNDS = 10


def words(line: str) -> Iterator[tuple[str, int]]:
    for word in line.split():
        yield word, 1


def visit(line: str) -> tuple[str, int]:
    user, time, _ = line.split("\t")
    return user, int(time)


def count_sessions(times: Iterable[int]) -> int:
    sessions = 1
    for earlier, later in pairwise(sorted(times)):
        if later - earlier > SESSION_GAP:
            sessions += 1
    return sessions


def postings(documents: Iterable[int]) -> str:
    return " ".join(map(str, sorted(documents)))


def as_line(pair: tuple[object, object]) -> str:
    return f"{pair[0]}\t{pair[1]}"
