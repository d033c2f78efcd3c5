"""Small digests of a job's text output, by which engines' answers are compared."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_intdigest

Answer = Sequence[int | float | str]


def lines_in_any_order(output: Path) -> Answer:
    count = total = 0
    for lines in _chunks(output):
        count += len(lines)
        total += sum(map(xxh3_64_intdigest, lines))
    return count, total


def lines_in_order(output: Path) -> Answer:
    count, digest = 0, xxh3_64()
    for lines in _chunks(output):
        count += len(lines)
        digest.update(b"".join(lines))
    return count, digest.hexdigest()


def lines_grouped(output: Path) -> Answer:
    """For lines in any order, except that those with the same first word must be together."""
    seen = set()
    words = (line.partition(b" ")[0] for lines in _chunks(output) for line in lines)
    for word, _ in groupby(words):
        if word in seen:
            raise ValueError(f"The lines that start with {word!r} are not together.")
        seen.add(word)
    return lines_in_any_order(output)


def numbers_by_key(output: Path) -> Answer:
    """For lines of a key, a tab and a float whose last digits depend on the order of a sum."""
    pairs = [line.split(b"\t") for lines in _chunks(output) for line in lines]
    weights = [xxh3_64_intdigest(key) for key, _ in pairs]
    weighted = (weight * float(number) for weight, (_, number) in zip(weights, pairs, strict=True))
    return len(pairs), sum(weights), math.fsum(weighted)


def agree(ours: Answer, theirs: Answer) -> bool:
    return len(ours) == len(theirs) and all(
        math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _chunks(output: Path) -> Iterator[list[bytes]]:
    """The lines of a file, or of the visible files under a folder in order of name."""
    for path in [output] if output.is_file() else sorted(output.rglob("[!._]*")):
        if path.is_file():
            with path.open("rb") as file:
                while lines := file.readlines(1 << 20):
                    yield lines
