"""The jobs' own logic, which every engine that runs Python shares."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

SESSION_GAP = 30 * 60
DAMPING = 0.85
ROUNDS = 10

# The start of a line of an access log. The groups are the client, time, method, page and status.
REQUEST = re.compile(r'^(\S+) \S+ \S+ \[([^\]]+)\] "(\S+) (\S+) [^"]*" (\d{3}) ')
PAGE = 4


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


def purchase(event: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    bought = {"product": event["product"], "quantity": event["quantity"], "cents": event["cents"]}
    return event["user"], bought


def spending(purchases: Iterable[dict[str, Any]]) -> str:
    """How many different products a user bought, and for how much in all."""
    products, cents = set(), 0
    for bought in purchases:
        products.add(bought["product"])
        cents += bought["quantity"] * bought["cents"]
    return f"{len(products)} {cents}"


def postings(documents: Iterable[int]) -> str:
    return " ".join(map(str, sorted(documents)))


def as_line(pair: tuple[object, object]) -> str:
    return f"{pair[0]}\t{pair[1]}"
