"""A job for each feature. `rayreduce run features.py --param name=NAME` runs one."""

import asyncio
from functools import partial

import pyarrow as pa

import rayreduce as rr

PLAIN, PARTITIONS = "Record functions", "Writing 30 partitions"
on_parquet = partial(rr.Job, input_format=rr.ParquetInput())


def by_user(_, row):
    yield row["user"], row["cents"]


def total(user, cents):
    yield user, sum(cents)


def same(key, value):
    yield key, value


async def by_user_async(_, row):
    await asyncio.sleep(0)
    yield row["user"], row["cents"]


def with_named_output(_, row):
    rr.output("copy").write(None, row)
    yield row["user"], row["cents"]


def with_rejects(_, row):
    yield row["user"], 100 // (row["cents"] % 100)


@rr.batch
def batch_with_rejects(rows):
    if (rows["cents"].to_numpy() % 10_000 == 0).any():
        raise ValueError("A price is wrong.")
    return pa.record_batch({"key": rows["user"], "value": rows["cents"]})


@rr.batch(format="pandas")
def by_frame(rows):
    return rows.rename(columns={"user": "key", "cents": "value"})[["key", "value"]]


@rr.cogroup
def difference(user, left, right):
    yield user, sum(left) - sum(right)


def jobs() -> dict[str, rr.Job | rr.Pipeline]:
    """Those that read one Parquet file of purchases."""
    plain, rates = on_parquet(by_user, total), rr.broadcast(dict.fromkeys(range(30), 2))
    copy, by_day = {"copy": rr.ParquetOutput()}, rr.ParquetOutput(partition_by=["day"])
    return {
        PLAIN: plain,
        "A pipeline of two such": rr.Pipeline(plain, rr.Job(same, total)),
        "An async mapper": on_parquet(by_user_async, total, concurrency=100),
        "A mapper on threads": on_parquet(by_user, total, concurrency=10),
        "pandas batches": on_parquet(by_frame, rr.Sum()),
        "A broadcast": on_parquet(lambda _, row: [(row["user"], rates.value[row["day"]])], total),
        "A named output": on_parquet(with_named_output, total, outputs=copy),
        "1% bad records": on_parquet(with_rejects, total, max_bad_records=0.5),
        "0.01% in batches": on_parquet(batch_with_rejects, rr.Sum(), max_bad_records=0.5),
        PARTITIONS: on_parquet(same, reducers=0, output_format=by_day),
    }


def job(name: str) -> rr.Job | rr.Pipeline:
    return jobs()[name]
