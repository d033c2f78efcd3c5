"""The data sets that suites share. Sizes are those at scale 1."""

import gzip
import string
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.random import Generator
from numpy.typing import NDArray

from benchmarks.harness.cache import Data, dataset

FILES = 8
VOCABULARY = 1_000_000
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")  # Debian's dict-gcide


@dataset
def words(data: Data, rng: Generator) -> None:
    """About 450 MB of text, twelve words a line, Zipf over a million words."""
    for path, rows in parts(data.folder, data.scaled(5_000_000)):
        write_lines(path, sentences(rng, len(rows), 12))


@dataset
def events(data: Data, rng: Generator) -> None:
    """10M page views by 1M users in one day, unordered: user, time, page."""
    for path, rows in parts(data.folder, data.scaled(10_000_000)):
        write_lines(
            path,
            labels("user", rng.integers(data.scaled(1_000_000), size=len(rows))),
            1_700_000_000 + rng.integers(86_400, size=len(rows)),
            labels("/page/", zipf(rng, 10_000, len(rows))),
        )


@dataset
def purchases(data: Data, rng: Generator) -> None:
    """About 430 MB of JSON lines: 2.5M purchases by 250,000 users, unordered."""
    users, encoder = data.scaled(250_000), msgspec.json.Encoder()
    for path, rows in parts(data.folder, data.scaled(2_500_000), ".jsonl"):
        count = len(rows)
        device = {
            "system": rng.choice(["android", "ios", "linux", "windows"], count),
            "version": rng.integers(8, 18, count),
        }
        columns = {
            "user": labels("user", rng.integers(users, size=count)),
            "time": 1_700_000_000 + rng.integers(86_400, size=count),
            "product": labels("product-", zipf(rng, 50_000, count)),
            "quantity": 1 + zipf(rng, 5, count),
            "cents": 99 + zipf(rng, 100_000, count),
            "device": pa.record_batch(device).to_struct_array(),
            "search": sentences(rng, count, 4),
        }
        path.write_bytes(encoder.encode_lines(pa.table(columns).to_pylist()))


@dataset
def records(data: Data, rng: Generator) -> None:
    """1 GB of 100-byte lines: a random key of 10 characters, a tab and a payload."""
    alphabet = np.frombuffer((string.digits + string.ascii_letters).encode(), np.uint8)
    for path, rows in parts(data.folder, data.scaled(10_000_000)):
        lines = alphabet[rng.integers(len(alphabet), size=(len(rows), 100), dtype=np.uint8)]
        lines[:, 10], lines[:, 99] = b"\t\n"
        lines.tofile(path)


@dataset
def readings(data: Data, rng: Generator) -> None:
    """40M rows of Parquet: one of 100,000 sensors' names, and a float."""
    sensors = labels("sensor-", np.arange(data.scaled(100_000)))
    for path, rows in parts(data.folder, data.scaled(40_000_000), ".parquet"):
        sensor = sensors.take(rng.integers(len(sensors), size=len(rows)))
        reading = rng.normal(20, 5, len(rows)).round(2)
        pq.write_table(pa.table({"sensor": sensor, "reading": reading}), path)


@dataset
def shop(data: Data, rng: Generator) -> None:
    """`customers/` has 500,000 lines of id, name; `orders/` 4M of order, customer id, cents."""
    customers = data.scaled(500_000)
    for path, rows in parts(data.folder / "customers", customers):
        write_lines(path, rows, sentences(rng, len(rows), 2))
    for path, rows in parts(data.folder / "orders", data.scaled(4_000_000)):
        buyers, cents = rng.integers(customers, size=len(rows)), zipf(rng, 100_000, len(rows))
        write_lines(path, labels("order-", rows), buyers, cents)


@dataset
def documents(data: Data, rng: Generator) -> None:
    """120,000 documents of 100 words, one a line: number, text."""
    for path, rows in parts(data.folder, data.scaled(120_000)):
        write_lines(path, rows, sentences(rng, len(rows), 100))


@dataset
def links(data: Data, rng: Generator) -> None:
    """A graph of 150,000 pages: a page, and the ten it links to, some far more popular."""
    pages = data.scaled(150_000)
    for path, rows in parts(data.folder, pages):
        targets = (pages * rng.random(10 * len(rows)) ** 3).astype(np.int64)
        write_lines(path, labels("page", rows), spaced(labels("page", targets), 10))


def dictionary_lines() -> list[str]:
    """Real text: the GNU Collaborative International Dictionary of English, 40 MB."""
    with gzip.open(GCIDE, "rt", encoding="latin-1") as file:
        return file.readlines()


def parts(
    folder: Path, rows: int, suffix: str = ".txt"
) -> Iterator[tuple[Path, NDArray[np.int64]]]:
    """Each file to write, with the numbers of its rows."""
    folder.mkdir(exist_ok=True)
    for index, numbers in enumerate(np.array_split(np.arange(rows), min(rows, FILES))):
        yield folder / f"part-{index}{suffix}", numbers


def write_lines(path: Path, *fields: pa.Array | NDArray[np.generic]) -> None:
    """Columns as lines of tab-separated text."""
    lines = pc.binary_join_element_wise(*(pc.cast(field, pa.string()) for field in fields), "\t")
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0]
    with path.open("wb") as file:
        file.writelines([text.as_buffer(), b"\n"])


def labels(prefix: str, numbers: NDArray[np.int64]) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pc.cast(numbers, pa.string()), "")


def zipf(rng: Generator, ranks: int, count: int) -> NDArray[np.int64]:
    """Numbers below `ranks`, each about as frequent as 1 / (number + 1)."""
    return np.expm1(rng.random(count) * np.log1p(ranks)).astype(np.int64)


def sentences(rng: Generator, count: int, length: int) -> pa.Array:
    return spaced(_vocabulary().take(zipf(rng, VOCABULARY, count * length)), length)


def spaced(items: pa.Array, length: int) -> pa.Array:
    """Every `length` items as one string, with spaces between."""
    starts = np.arange(0, len(items) + 1, length, dtype=np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(starts, items), " ")


@cache
def _vocabulary() -> pa.Array:
    """Distinct words of 3 to 10 letters."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 11, VOCABULARY * 5 // 4)  # spare ones, as short words repeat
    starts = np.append(0, lengths.cumsum()).astype(np.int32)
    letters = rng.integers(ord("a"), ord("z") + 1, starts[-1], dtype=np.uint8)
    drawn = pa.StringArray.from_buffers(len(lengths), pa.py_buffer(starts), pa.py_buffer(letters))
    return drawn.unique()[:VOCABULARY]
