"""rayreduce, as an ordinary user would write it: every size is left at its default."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import rayreduce as rr
from benchmarks.jobs.logic import (
    DAMPING,
    PAGE,
    REQUEST,
    ROUNDS,
    count_sessions,
    postings,
    purchase,
    spending,
)
from rayreduce.jobs import text


def words(offset, line):
    for word in line.split():
        yield word, 1


def total(word, counts):
    yield word, sum(counts)


def wordcount(source: Path, output: Path) -> None:
    rr.Job(mapper=words, combiner=total, reducer=total).run(source, output, runner="ray")


def visits(offset, line):
    user, time, _ = line.split("\t")
    yield user, int(time)


def user_sessions(user, times):
    yield user, count_sessions(times)


def sessions(source: Path, output: Path) -> None:
    rr.Job(mapper=visits, reducer=user_sessions).run(source, output, runner="ray")


def sessions_batch(source: Path, output: Path) -> None:
    @rr.batch
    def by_user(events):
        return pa.record_batch({"key": events["user"], "value": events["time"]})

    columns = rr.CsvInput({"user": str, "time": int, "page": str}, "\t", header=False)
    rr.Job(by_user, user_sessions, input_format=columns).run(source, output, runner="ray")


def user_spending(user, purchases):
    yield user, spending(purchases)


def json_lines(source: Path, output: Path) -> None:
    def by_user(_, event):
        yield purchase(event)

    job = rr.Job(by_user, user_spending, input_format=rr.JsonLinesInput())
    job.run(source, output, runner="ray")


def json_lines_batch(source: Path, output: Path) -> None:
    @rr.batch
    def by_user(events):
        bought = events.select(["product", "quantity", "cents"]).to_struct_array()
        return pa.record_batch({"key": events["user"], "value": bought})

    columns = rr.JsonLinesInput({"user": str, "product": str, "quantity": int, "cents": int})
    rr.Job(by_user, user_spending, input_format=columns).run(source, output, runner="ray")


def gzip_logs(source: Path, output: Path) -> None:
    def pages(offset, line):
        if request := REQUEST.match(line):
            yield request[PAGE], 1

    rr.Job(mapper=pages, combiner=total, reducer=total).run(source, output, runner="ray")


def gzip_logs_batch(source: Path, output: Path) -> None:
    @rr.batch
    def pages(lines):
        requests = map(REQUEST.match, lines["value"].to_pylist())
        found = pa.array([request[PAGE] for request in requests if request], pa.string())
        return pa.record_batch({"key": found, "value": pa.nulls(len(found))})

    rr.Job(mapper=pages, reducer=rr.Count()).run(source, output, runner="ray")


def wordcount_batch(source: Path, output: Path) -> None:
    @rr.batch
    def split(lines):
        words = pc.ascii_split_whitespace(lines["value"]).flatten()
        return pa.record_batch({"key": words, "value": pa.repeat(1, len(words))})

    rr.Job(mapper=split, reducer=rr.Sum()).run(source, output, runner="ray")


def mean(source: Path, output: Path) -> None:
    @rr.batch
    def by_sensor(rows):
        return pa.record_batch({"key": rows["sensor"], "value": rows["reading"]})

    job = rr.Job(input_format=rr.ParquetInput(), mapper=by_sensor, reducer=rr.Mean())
    job.run(source, output, runner="ray")


def sort(source: Path, output: Path) -> None:
    text.sort().run(source, output, runner="ray")  # what `rayreduce run sort` runs


def by_client(source: Path, output: Path) -> None:
    @rr.batch
    def cut(lines):
        halves = pc.split_pattern(lines["value"], " ", max_splits=1)
        client, rest = pc.list_element(halves, 0), pc.list_element(halves, 1)
        return pa.record_batch({"key": client, "value": rest})

    rr.Job(mapper=cut, output_format=rr.TextOutput(" ")).run(source, output, runner="ray")


def join(source: Path, output: Path) -> None:
    def customers(offset, line):
        customer, name = line.split("\t")
        yield customer, name

    def orders(offset, line):
        order, customer, cents = line.split("\t")
        yield customer, (order, int(cents))

    def name_orders(customer, values):
        name = next(values)  # values arrive in the order of the inputs
        for order, cents in values:
            yield order, f"{name}\t{cents}"

    inputs = [
        rr.Input(source / "customers", mapper=customers),
        rr.Input(source / "orders", mapper=orders),
    ]
    rr.Job(reducer=name_orders).run(inputs, output, runner="ray")


def index(source: Path, output: Path) -> None:
    def occurrences(offset, line):
        number, body = line.split("\t")
        document = int(number)
        for word in set(body.split()):
            yield word, document

    def gather(word, documents):
        yield word, postings(documents)

    rr.Job(mapper=occurrences, reducer=gather).run(source, output, runner="ray")


def pagerank(source: Path, output: Path) -> None:
    def begin(offset, line):
        page, *links = line.split()
        return spread(page, (1.0, links))

    def spread(page, node):
        rank, links = node
        yield page, links
        share = rank / len(links)
        for link in links:
            yield link, share

    def gather(page, values):
        received = 0.0
        for value in values:
            if isinstance(value, list):
                links = value
            else:
                received += value
        yield page, (1 - DAMPING + DAMPING * received, links)

    def finish(page, values):
        for _, (rank, _) in gather(page, values):
            yield page, rank

    rounds = rr.Pipeline(
        rr.Job(mapper=begin, reducer=gather),
        *[rr.Job(mapper=spread, reducer=gather)] * (ROUNDS - 2),
        rr.Job(mapper=spread, reducer=finish),
    )
    rounds.run(source, output, runner="ray")
