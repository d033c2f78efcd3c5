"""Tables, Datasets and pairs as input, results with no output, and previews."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from clusters import Cluster, wait_until
from helpers import gather, words, write, write_lines

import rayreduce as rr
from rayreduce import session
from rayreduce.api.memory import tables
from rayreduce.api.memory.pieces import fetch
from rayreduce.cli import run

ROWS = [
    {"n": n, "text": f"a text too long to be inline {n}", "tags": [str(n)], "day": date(2020, 1, 1)}
    for n in range(300)
]
COPY = rr.Job(reducers=0)
COUNT = rr.Job(words, rr.Sum())


@dataclass
class Point:
    x: int


def as_polars(table):
    import polars

    return polars.from_arrow(table)


def as_duckdb(table):
    import duckdb

    return duckdb.from_arrow(table)


@pytest.mark.parametrize(
    "convert",
    [
        pa.table,
        lambda table: table.to_batches()[0],
        lambda table: table.to_reader(7),
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in (pa.Table.to_pandas, as_polars, as_duckdb)
        ),
    ],
)
def test_a_tables_rows_are_its_records_however_often_it_is_used(convert):
    data, expected = convert(pa.Table.from_pylist(ROWS)), [(None, row) for row in ROWS]
    job = rr.Job(lambda key, row: [(key, row)], reducers=0, split_size="4KiB")
    assert job.preview(data, records=9) == expected[:9]
    for _ in range(2):
        result = job.run(data, runner="inline")
        assert list(result.records()) == expected and result.stages[0].maps.total > 2
    assert result.to_arrow().to_pylist() == ROWS


@pytest.mark.long
@pytest.mark.parametrize("convert", [pa.table, pa.Table.to_reader])
def test_a_large_table_reaches_a_batch_mapper_whole_and_in_order(convert, runner):
    table = pa.table({"n": np.arange(2_500_000)})
    result = rr.Job(rr.batch(lambda rows: rows), reducers=0).run(convert(table), runner=runner)
    assert result.to_arrow() == table and result.stages[0].maps.total > 5


def test_a_map_fetches_only_its_own_pieces_and_views_take_no_other_text_along(monkeypatch):
    fetched = []
    monkeypatch.setattr(tables, "fetch", lambda name: fetched.append(len(d := fetch(name))) or d)
    table = pa.table({"text": pa.array(["x" * 1000] * 24_000, pa.string_view())})
    job = rr.Job(rr.batch(lambda rows: None), reducers=0, split_size="8MiB")
    job.run(table, runner="inline")
    assert 24e6 < sum(fetched) < 25e6 and max(fetched) < 5e6


def test_odd_tables(tmp_path):
    for row in ({"0": 1, "1": 2}, {"pickled object": b"no pickle"}):
        table = pa.Table.from_pylist([row])
        table = (
            table.cast(pa.schema({"pickled object": pa.large_binary()})) if len(row) == 1 else table
        )
        assert COPY.preview(table) == [(None, row)]
    assert list(COPY.run(pa.table({"a": []})).records()) == []
    narrow = pa.table({"a": pa.array([1], pa.int8())})
    job = rr.Job(lambda _, row: [(None, row)], output_format=rr.ParquetOutput(), reducers=0)
    assert job.run(narrow, tmp_path / "out").to_arrow() == narrow


@pytest.mark.long
def test_a_dataframe_is_read_as_it_was_and_comes_back_with_its_integers():
    import pandas

    frame = pandas.DataFrame({"n": [1, 2]}, pandas.Index(["a", "b"], name="id"))
    handle = COPY.submit(frame)
    frame.iloc[0, 0] = 9
    assert handle.result().to_pandas().to_dict("list") == {"id": ["a", "b"], "n": [1, 2]}
    back = COPY.run(rr.Pairs([("a", 2**62 + 1), ("b", None)])).to_pandas()
    assert back["value"][0] == 2**62 + 1


def test_pairs_keep_their_types_and_are_as_they_were_yielded(runner):
    def reusing():
        seen = []
        for n in range(40):
            seen[:] = [n]
            yield (n % 2, "k"), (Point(n), seen)

    pairs = rr.Pairs(reusing())
    job = rr.Job(lambda key, v: [(key, (Point(v[0].x + 1), *v[1]))], gather, split_size=500)
    expected = [((k, "k"), [(Point(n + 1), n) for n in range(k, 40, 2)]) for k in (0, 1)]
    for _ in range(2):
        assert sorted(job.run(pairs, runner=runner).records()) == expected


def test_a_mapper_may_change_the_arrays_among_its_pairs():
    job = rr.Job(lambda key, array: [(key, np.negative(array, out=array).tolist())])
    assert job.apply([(0, np.ones(2))]) == [(0, [-1, -1])]


def test_memory_and_files_join(tmp_path):
    names = rr.Input(pa.table({"id": ["7"]}), mapper=lambda _, row: [(row["id"], "Ada")])
    join = rr.cogroup(lambda key, a, b, c: [(key, (a, b, list(c)))])
    job = rr.Job(reducer=join, input_format=rr.KeyValueInput())
    inputs = [names, write(tmp_path / "in", "7\tx\n"), COPY.run(rr.Pairs([("7", 1.5)]))]
    assert list(job.run(inputs).records()) == [("7", (["Ada"], ["x"], [1.5]))]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rr.Pairs(["ab"]), "takes .key, value. pairs, not 'ab'"),
        (lambda: rr.Pairs(7), "takes .key, value. pairs, not 7"),
        (lambda: rr.Pairs([(1, threading.Lock())]), "cannot be copied"),
        (lambda: COPY.run([(1, 2)]), "rr.Pairs"),
        (lambda: COPY.run(pa.chunked_array([[1]])), "cannot be read as an Arrow table"),
        (lambda: COPY.run(pa.table([[1], [2]], ["a", "a"])), "two columns named 'a'"),
        (lambda: COPY.run(rr.Input(rr.Pairs([]), rr.CsvInput())), "has no format"),
        (lambda: COPY.submit(rr.Pairs([]), detach=True), "Give an output"),
        (lambda: COPY.submit(COPY.run(rr.Pairs([])), "out", detach=True), "Give an output"),
        (lambda: COPY.preview(rr.Pairs([]), records=0), "records must be"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(rr.RayReduceError, match=message):
        mistake()


def test_a_result_lasts_while_anything_needs_it(tmp_path, runner):
    first = COUNT.run(rr.Pairs([(0, "a b a")]), runner=runner)
    folder, gate = Path(first.output), tmp_path / "gate"
    pickle.loads(pickle.dumps(first))  # a copy does not own the output

    class Waiting:
        def setup(self):
            wait_until(gate.exists)

        def __call__(self, key, value):
            yield key, value

    handle = rr.Job(Waiting()).submit(first, runner=runner)
    del first
    gc.collect()
    gate.touch()
    records, second = handle.result().records(), Path(handle.result().output)
    del handle
    gc.collect()
    assert list(records) == [("a", 2), ("b", 1)]
    wait_until(lambda: not folder.exists() and not second.exists(), 10)


LEAVING = """
import os, sys, rayreduce as rr
result = rr.Job().run(rr.Pairs([(1, 2)]))
print(result.output, flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), 9)
"""


def leave(how, env):
    done = subprocess.run([sys.executable, "-c", LEAVING, how], env=env, stdout=subprocess.PIPE)
    return done.stdout.decode().strip()


@pytest.mark.long
def test_nothing_outlasts_a_process_and_a_killed_ones_results_go_with_the_next(tmp_path):
    living = COPY.run(rr.Pairs([(1, 2)]))
    killed = Path(leave("killed", os.environ))
    assert (killed / "_SUCCESS").exists()
    ended = Path(leave("ended", os.environ))
    assert not killed.parent.exists() and not ended.parent.exists()
    assert list(living.records()) == [(1, 2)]


INLINE_FIRST = """
import rayreduce as rr
first = rr.Job().run(rr.Pairs([(1, 2)]), runner="inline")
second = rr.Job(lambda key, value: [(value, rr.context().input_file[:7])]).run(first)
assert list(second.records()) == [(2, "rrfs://")]
"""


@pytest.mark.long
def test_on_a_cluster(tmp_path):
    def exists(location):
        return rr.fs.get_file_info(location.removeprefix("rrfs://")).type != pa.fs.FileType.NotFound

    def where(key, value):
        yield key, (value, rr.context().input_file)

    session.disconnect()
    local = COPY.run(rr.Pairs([(1, 2)]), runner="inline")
    with Cluster(tmp_path, nodes=2) as cluster:
        ((_, (value, file)),) = rr.Job(where).run(local).records()
        assert value == 2 and file.startswith("rrfs://")  # other nodes lack this TMPDIR
        assert list(rr.Job(where).run(local).records()) == [(1, (2, file))]
        del local
        wait_until(lambda: gc.collect() >= 0 and not exists(file), 20)
        subprocess.run([sys.executable, "-c", INLINE_FIRST], env=cluster.environ, check=True)

        killed = leave("killed", cluster.environ)
        assert exists(killed)
        table = pa.table({"n": np.arange(1_000_000)})
        copy = rr.Job(rr.batch(lambda rows: rows), reducers=0)
        result = copy.run(copy.run(table))
        ended = leave("ended", cluster.environ)
        assert ended.startswith("rrfs://") and not exists(ended) and not exists(killed)
        assert result.to_arrow() == table
        folder = result.output.rpartition("/")[0].removeprefix("rrfs://")
        del result
        wait_until(lambda: not rr.fs.get_file_info(pa.fs.FileSelector(folder, True)), 20)
        detached = copy.submit(table[:5], "rrfs:///kept", detach=True)
        assert detached.result().counters["task"]["map_input_records"] == 5


@pytest.mark.long
def test_to_a_ray_dataset_and_back(runner):
    dataset = COPY.run(pa.Table.from_pylist(ROWS), runner=runner).to_ray()
    assert dataset.count() == len(ROWS)
    doubled = dataset.map_batches(lambda frame: frame[["n"]] * 2, batch_format="pandas")
    job = rr.Job(lambda _, row: [("sum", row["n"])], rr.Sum())
    assert list(job.run(doubled, runner=runner).records()) == [("sum", 299 * 300)]
    assert job.preview(dataset, 3) == [("sum", 3)]


@pytest.mark.long
def test_the_object_store_lets_go_of_an_input_when_its_job_ends():
    from ray._private import internal_api

    def stored():
        state = internal_api.get_state_from_address(session.connect().address)
        return internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used

    before, table = stored(), pa.table({"n": np.arange(2_000_000)})
    job = rr.Job(rr.batch(lambda rows: None), reducers=0)
    job.run(table, runner="ray")
    wait_until(lambda: stored() < before + 1e6, 15)
    job.run(rr.Job(rr.batch(lambda rows: rows), reducers=0).run(table).to_ray(), runner="ray")
    wait_until(lambda: gc.collect() >= 0 and stored() < before + 1e6, 15)


def test_a_preview_reads_only_the_first_records_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    write_lines(tmp_path / "in/1", ["a b", "a"])
    write_lines(tmp_path / "in/2", ["c", "d"])
    write(tmp_path / "in/3.gz", b"\x1f\x8b damaged")
    ranked = rr.Job(lambda w, n: [(-n, w)], partitioner=rr.RangePartitioner(), reducers=50)
    assert rr.Pipeline(COUNT, ranked).preview("in", 3) == [(-2, "a"), (-1, "b"), (-1, "c")]
    assert os.listdir() == ["in"]
    shown = CliRunner().invoke(run.command, ["wordcount", "in", "out", "--preview", "1"])
    assert shown.stdout == "'a'\t1\n'b'\t1\n" and os.listdir() == ["in"]


def test_a_preview_takes_as_many_from_each_side_of_a_join(tmp_path):
    pq.write_table(pa.table({"key": range(9), "value": range(9)}), tmp_path / "in")
    left = rr.Input(tmp_path / "in", rr.ParquetInput(), rr.batch(lambda rows: rows))
    job = rr.Job(reducer=rr.cogroup(lambda key, a, b: [(key, [*a, *b])]))
    assert job.preview([left, rr.Pairs(enumerate("abc"))], 2) == [(0, [0, "a"]), (1, [1, "b"])]


def counting_reader(read, fail_at=None):
    def batches():
        for n in range(5):
            if n == fail_at:
                raise OSError("the connection dropped")
            read.append(n)
            yield pa.record_batch({"n": [2 * n, 2 * n + 1]})

    return pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches())


class BatchIterator:
    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        return self

    def __next__(self):
        return self.reader.read_next_batch()

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("wrap", [lambda reader: reader, BatchIterator])
def test_a_preview_reads_only_the_start_of_a_stream_and_takes_no_rows_from_a_run(wrap):
    read, expected = [], [(None, {"n": n}) for n in range(10)]
    stream = wrap(counting_reader(read))
    for count in (3, 1, 4):
        assert COPY.preview(stream, count) == expected[:count] and read == [0, 1]
    for _ in range(2):
        assert list(COPY.run(stream).records()) == expected


class Exporter:
    """Only the protocol, so nothing says whether it gives its rows again."""

    __slots__ = ("source",)

    def __init__(self, source):
        self.source = source

    def __arrow_c_stream__(self, requested_schema=None):
        return self.source.__arrow_c_stream__(requested_schema)


class PlainExporter(Exporter):
    """Unlike its base, it allows a weak reference."""


class UnhashableExporter(Exporter):
    def __eq__(self, other):
        return True


EXPORTERS = [Exporter, PlainExporter, UnhashableExporter]


@pytest.mark.parametrize("wrap", EXPORTERS)
@pytest.mark.parametrize("previews", [(), (3, 1), (99, 99)])
def test_a_spent_stream_is_not_taken_for_an_empty_or_a_shorter_one(wrap, previews):
    read, expected = [], [(None, {"n": n}) for n in range(10)]
    stream = wrap(counting_reader(read))
    for count in previews:
        assert COPY.preview(stream, count) == expected[:count]
        assert len(read) == min(previews[0] // 2 + 1, 5)
    assert list(COPY.run(stream).records()) == expected
    for use in (COPY.run, COPY.preview, COPY.run):
        with pytest.raises(rr.RayReduceError, match="gives its rows only once"):
            use(stream)


def test_a_stream_that_starts_again_is_read_as_it_is_now():
    stream = PlainExporter(pa.table({"n": []}))
    for _ in range(2):
        assert list(COPY.run(stream).records()) == []
    stream.source = pa.concat_tables([pa.table({"n": [0]})] * 3)
    assert COPY.preview(stream, 1) == [(None, {"n": 0})]
    for n in (1, 2):
        stream.source = pa.table({"n": [n]})
        assert list(COPY.run(stream).records()) == [(None, {"n": n})]


@pytest.mark.long
def test_a_query_may_come_to_have_no_rows():
    import duckdb

    database = duckdb.connect()
    query = database.execute("create table t as select 1 as n").table("t")
    assert list(COPY.run(query).records()) == [(None, {"n": 1})]
    database.execute("delete from t")
    assert list(COPY.run(query).records()) == []


@pytest.mark.parametrize("wrap", EXPORTERS)
def test_a_stream_that_the_program_has_dropped_is_let_go(wrap):
    stream = wrap(counting_reader([]))
    source = weakref.ref(stream.source)
    COPY.run(stream)
    del stream
    COPY.run(wrap(counting_reader([])))
    assert source() is None


@pytest.mark.parametrize("wrap", [lambda reader: reader, PlainExporter])
def test_a_stream_that_broke_is_not_taken_for_a_shorter_one(wrap):
    stream = wrap(counting_reader([], fail_at=2))
    with pytest.raises(OSError, match="dropped"):
        COPY.run(stream)
    with pytest.raises(rr.RayReduceError, match="Open it again"):
        COPY.run(stream)


@pytest.mark.parametrize("with_null", [False, True])
def test_chunks_whose_dictionaries_cannot_be_joined(with_null):
    texts = [[f"{chunk}-{n}" for n in range(100)] + [None] * with_null for chunk in range(3)]
    kind = pa.dictionary(pa.int32() if with_null else pa.int8(), pa.string())
    chunks = [pa.array(each).dictionary_encode("encode").cast(kind) for each in texts]
    job = rr.Job(lambda _, row: [(0, row["a"])])
    result = job.run(pa.table({"a": pa.chunked_array(chunks)}))
    assert [text for _, text in result.records()] == [text for each in texts for text in each]


@pytest.mark.long
def test_a_dataframes_periods_and_intervals_are_text():
    import pandas

    months = pandas.PeriodIndex(["2020-01", None], freq="M", name="month")
    bins = pandas.cut([1, 7], [0, 5])
    frame = pandas.DataFrame({"bin": bins, "span": bins.astype("interval")}, months)
    assert [row for _, row in COPY.run(frame).records()] == [
        {"month": "2020-01", "bin": "(0, 5]", "span": "(0.0, 5.0]"},
        {"month": None, "bin": None, "span": None},
    ]


@pytest.mark.long
def test_a_dataframe_that_arrow_would_change_or_cannot_hold_is_refused():
    import pandas

    noon = datetime(2020, 1, 1, 12)
    for values in (
        [noon.date(), noon],
        [noon, noon.replace(tzinfo=UTC)],
        [noon, 5],
        ["a", b"b"],
        [2**70],
        ["\udc80"],
    ):
        with pytest.raises(rr.RayReduceError, match=r"DataFrame.*rr\.Pairs"):
            COPY.run(pandas.DataFrame({"c": pandas.Series(values, dtype=object)}))
    with pytest.raises(rr.RayReduceError, match="Duplicate column"):
        COPY.run(pandas.DataFrame([[1, 2]], columns=["a", "a"]))
    gapped = pandas.DataFrame({"c": [noon.date(), None, np.nan]})
    assert [row["c"] for _, row in COPY.preview(gapped)] == [noon.date(), None, None]


def test_a_dicts_keys_are_not_taken_for_its_pairs():
    for take in (rr.Pairs, COPY.apply):
        with pytest.raises(rr.RayReduceError, match="items"):
            take({("Oslo", 2020): 3})


@pytest.mark.parametrize("order", [1, -1])
def test_rows_among_other_pairs_are_pairs_however_the_output_is_cut(order):
    pairs = [(None, {"a": 1}), (2, {"a": 3})][::order]
    table = COPY.run([rr.Pairs([pair]) for pair in pairs]).to_arrow()
    assert table.to_pylist() == [{"key": key, "value": value} for key, value in pairs]


def test_an_index_that_differs_from_the_column_of_its_name_is_refused():
    counts = pd.DataFrame({"a": ["x", "x", "y"]}).groupby("a").agg({"a": "count"})
    with pytest.raises(rr.RayReduceError, match="both named 'a'"):
        rr.Job().run(counts, runner="inline")


def test_rows_whose_categories_cannot_be_joined_pass_through_the_shuffle():
    names = [[f"{frame}{n}" for n in range(100)] for frame in "ab"]
    frames = [pd.DataFrame({"name": pd.Categorical(each)}) for each in names]
    rows = rr.Job(reducers=1).run(frames, runner="inline").records()
    assert [row["name"] for _, row in rows] == [*names[0], *names[1]]
