"""The example that removes near-duplicates, beside datatrove's four stages of MinHash."""

import json
from pathlib import Path

import numpy as np

from benchmarks.harness import Data, Goal, Row, dataset, datasets
from benchmarks.jobs import job

ARTICLES = 200_000
WORDS = 400


@dataset
def articles(data: Data, rng: np.random.Generator) -> None:
    """A fifth are copies of the others, each with one word changed, in any file.

    A copy shares 97% of its 5-grams with its original, so MinHash misses under one in a billion.
    """
    count = data.scaled(ARTICLES)
    texts = datasets.sentences(rng, count - count // 5, WORDS)
    originals = np.append(np.arange(len(texts)), rng.integers(len(texts), size=count // 5))
    order = rng.permutation(count)
    for path, rows in datasets.parts(data.folder, count, ".jsonl"):
        with path.open("w") as file:
            for number in order[rows].tolist():
                words = texts[originals[number]].as_py().split()
                if number >= len(texts):
                    words[rng.integers(WORDS)] = "changed"
                article = {"id": f"{originals[number]}-{number}", "text": " ".join(words)}
                print(json.dumps(article), file=file)


def one_of_each(output: Path) -> tuple[int]:
    """Engines differ in which of a cluster they keep. An id starts with its original's number."""
    kept = []
    for path in output.glob("[!._]*"):
        with path.open() as file:
            kept += (int(json.loads(line)["id"].partition("-")[0]) for line in file)
    if sorted(kept) != list(range(len(kept))):
        raise ValueError("A planted duplicate was kept, or a whole cluster was removed.")
    return (len(kept),)


ROWS = [
    Row(
        "near-duplicates",
        f"Remove near-duplicates from {ARTICLES:,} documents",
        articles,
        {"rayreduce": job("deduplication.ours"), "datatrove": job("deduplication.datatrove")},
        [Goal(2, "datatrove")],
        one_of_each,
    )
]
