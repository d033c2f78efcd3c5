"""Rank pages by their links, repeating a job until the ranks settle.

python examples/pagerank.py examples/data/links.txt ranks

Each line of the input is a page and a page that it links to.
"""

import sys
from functools import partial
from itertools import count

import rayreduce as rr

DAMPING = 0.85
TOLERANCE = 1e-6  # of a page's rank, on average; ranks average 1


def read_link(offset, line):
    page, target = line.split()
    yield page, target
    yield target, None  # a page may have no links of its own


def make_node(page, targets):
    yield node(page, 1.0, sorted(set(targets) - {None}))


def node(page, rank, links):
    rr.counter("rank", "pages").add()
    rr.counter("rank", "stranded").add(0 if links else rank)
    return page, (rank, links)


def spread(page, state):
    rank, links = state
    yield page, state
    for link in links:
        yield link, rank / len(links)


def gather(page, values, windfall):
    received = windfall
    for value in values:
        if isinstance(value, tuple):
            old_rank, links = value
        else:
            received += value
    rank = 1 - DAMPING + DAMPING * received
    rr.counter("rank", "change").add(abs(rank - old_rank))
    yield node(page, rank, links)


def pagerank(links, output):
    # RecordOutput keeps Python's types, and a result is the next job's input.
    step = partial(rr.Job, output_format=rr.RecordOutput())
    graph = step(mapper=read_link, reducer=make_node).run(links, f"{output}/round-0")
    for number in count(1):
        totals = graph.counters["rank"]
        if number > 1 and totals["change"] / totals["pages"] < TOLERANCE:
            break
        windfall = totals["stranded"] / totals["pages"]  # pages without links share with all
        job = step(mapper=spread, reducer=partial(gather, windfall=windfall))
        graph = job.run(graph, f"{output}/round-{number % 2}", overwrite=True)
    ranks = rr.Job(mapper=lambda page, state: [(page, state[0])], reducers=0)
    return ranks.run(graph, f"{output}/final")


if __name__ == "__main__":
    pagerank(*sys.argv[1:])
