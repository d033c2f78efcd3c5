"""PySpark's RDDs, with about two partitions a core after each shuffle."""

from collections import Counter
from operator import add
from pathlib import Path

import msgspec
from pyspark import RDD, SparkContext

from benchmarks.jobs.logic import (
    DAMPING,
    PAGE,
    REQUEST,
    ROUNDS,
    as_line,
    count_sessions,
    postings,
    purchase,
    spending,
    visit,
    words,
)


def lines(source: Path) -> RDD:
    return SparkContext.getOrCreate().textFile(str(source))


def partitions() -> int:
    return 2 * SparkContext.getOrCreate().defaultParallelism


def save(pairs: RDD, output: Path) -> None:
    pairs.map(as_line).saveAsTextFile(str(output))


def wordcount(source: Path, output: Path) -> None:
    save(lines(source).flatMap(words).reduceByKey(add, partitions()), output)


def sessions(source: Path, output: Path) -> None:
    save(lines(source).map(visit).groupByKey(partitions()).mapValues(count_sessions), output)


def json_lines(source: Path, output: Path) -> None:
    """With the parser that rayreduce uses, which takes bytes."""
    raw = SparkContext.getOrCreate().textFile(str(source), use_unicode=False)
    purchases = raw.map(msgspec.json.decode).map(purchase)
    save(purchases.groupByKey(partitions()).mapValues(spending), output)


def gzip_logs(source: Path, output: Path) -> None:
    """The file is one partition. The JVM inflates it on one core while Python matches on another,
    which is faster than to `repartition` the lines first."""

    def count_pages(texts):
        requests = map(REQUEST.match, texts)
        return Counter(request[PAGE] for request in requests if request).items()

    save(lines(source).mapPartitions(count_pages).reduceByKey(add, partitions()), output)


def join(source: Path, output: Path) -> None:
    def order(line):
        order, customer, cents = line.split("\t")
        return customer, (order, int(cents))

    def named(joined):
        _, ((order, cents), name) = joined
        return f"{order}\t{name}\t{cents}"

    customers = lines(source / "customers").map(lambda line: tuple(line.split("\t")))
    orders = lines(source / "orders").map(order)
    orders.join(customers, partitions()).map(named).saveAsTextFile(str(output))


def index(source: Path, output: Path) -> None:
    def occurrences(line):
        number, text = line.split("\t")
        document = int(number)
        for word in set(text.split()):
            yield word, document

    save(lines(source).flatMap(occurrences).groupByKey(partitions()).mapValues(postings), output)


def pagerank(source: Path, output: Path) -> None:
    def parse(line):
        page, *links = line.split()
        return page, links

    def spread(joined):
        page, (links, rank) = joined
        yield page, 0.0  # keeps a page that nothing links to
        share = rank / len(links)
        for link in links:
            yield link, share

    # The links are partitioned once and cached, so each round shuffles only the shares.
    count = partitions()
    graph = lines(source).map(parse).partitionBy(count).cache()
    ranks = graph.mapValues(lambda _: 1.0)
    for _ in range(ROUNDS):
        received = graph.join(ranks, count).flatMap(spread).reduceByKey(add, count)
        ranks = received.mapValues(lambda total: 1 - DAMPING + DAMPING * total)
    save(ranks, output)
    graph.unpersist()
