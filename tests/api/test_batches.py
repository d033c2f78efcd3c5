"""The options of `rr.batch`, and results that are tables."""

from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import gather, write, write_lines

import rayreduce as rr


@pytest.fixture
def files(tmp_path):
    return [write_lines(tmp_path / str(n), range(10 * n, 10 * n + 7)) for n in range(3)]


@pytest.mark.parametrize("size", [1, 5, 7, 20, 100])
@pytest.mark.parametrize("format", ["arrow", "pandas"])
def test_every_batch_but_a_tasks_last_has_the_size(files, tmp_path, size, format):
    @rr.batch(size=size, format=format)
    def mapper(rows):
        assert isinstance(rows, pd.DataFrame if format == "pandas" else pa.RecordBatch)
        first = int(pa.table(rows)["value"][0].as_py())
        assert rr.context().input_file == str(files[first // 10])
        return pa.table({"key": [first], "value": [len(rows)]})

    result = rr.Job(mapper, reducers=0).run(files, tmp_path / "out")
    sizes = [int(count) for _, count in result.records()]
    assert sizes == [size] * (21 // size) + [21 % size] * bool(21 % size)


def test_a_bad_row_in_a_batch_of_several_files_is_placed(files, tmp_path):
    @rr.batch(size=100)
    def mapper(rows):
        if "11" in rows["value"].to_pylist():
            raise ValueError("eleven")
        return rows

    result = rr.Job(mapper, max_bad_records=1).run(files, tmp_path / "out")
    assert len(list(result.records())) == 20
    assert result.bad_records[0].startswith(f"{files[1]}, offset 3: ValueError: eleven")


def test_tables_of_different_schemas_are_widened_or_refused(tmp_path):
    for name, columns in {"a": {"n": [1]}, "b": {"n": [2.5], "m": [3]}, "c": {"n": ["x"]}}.items():
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    formats = {"input_format": rr.ParquetInput(), "output_format": rr.RecordOutput()}
    job = rr.Job(rr.batch(size=9)(lambda rows: rows), **formats)
    result = job.run(tmp_path / "[ab].parquet", tmp_path / "out")
    assert list(result.records()) == [(None, {"n": 1.0, "m": None}), (None, {"n": 2.5, "m": 3})]
    with pytest.raises(rr.JobFailed, match=r"a.parquet and .*c.parquet cannot be joined"):
        job.run(tmp_path / "*.parquet", tmp_path / "other")


@pytest.mark.parametrize("reducers", [0, None])
def test_a_table_goes_through_pandas_and_a_pipeline(tmp_path, reducers):
    ids = [2**60 + 1, None, 3]
    pq.write_table(pa.table({"id": ids, "n": pa.array([1, 2, 3], pa.int16())}), tmp_path / "in")

    @rr.batch(format="pandas", size=2)
    def first(frame):
        frame.loc[:, "n"] *= 2
        return frame.assign(half=0.5 if len(frame) == 2 else 1)  # so that the schemas differ

    @rr.batch
    def second(rows):
        return rows.select(["id", "n"])

    job = rr.Pipeline(
        rr.Job(first, input_format=rr.ParquetInput(), reducers=reducers),
        rr.Job(second, output_format=rr.ParquetOutput(), reducers=reducers),
    )
    table = job.run(tmp_path / "in", tmp_path / "out").to_arrow()
    assert table.to_pydict() == {"id": ids, "n": [2, 4, 6]}
    assert table["n"].type == pa.int16()


@pytest.mark.parametrize(
    ("result", "row"),
    [
        (pa.table({"value": [1]}), {"value": 1}),
        (pa.table({"key": [1], "value": [2], "day": [3]}), {"key": 1, "value": 2, "day": 3}),
        (pd.DataFrame([[1, 2]]), {"0": 1, "1": 2}),
        (pd.DataFrame({"a": [5, 6]}).iloc[[1]], {"a": 6}),
        (pd.DataFrame({"a": [5, 5], "b": [1, 2]}).groupby("a").sum(), {"a": 5, "b": 3}),
        ([pd.DataFrame(), pa.table({"a": [1]})], {"a": 1}),
    ],
)
def test_rows_are_none_and_a_dict(result, row):
    role = rr.batch(lambda _: result)
    assert rr.Job(role).apply([(0, 0)]) == rr.Job(None, role).apply([(0, 0)]) == [(None, row)]


@pytest.mark.parametrize("reducer", [gather, rr.Count()])
def test_rows_without_keys_are_refused_before_a_reducer(reducer):
    job = rr.Job(rr.batch(lambda _: pa.table({"word": ["a"], "n": [1]})), reducer)
    with pytest.raises(rr.JobFailed, match=r"key and value, not \['word', 'n'\]"):
        job.apply([(0, 0)])


def test_a_class_and_a_combiner_take_pandas(tmp_path):
    @rr.batch(format="pandas")
    class Total:
        def __call__(self, frame):
            return frame.groupby("key", as_index=False).sum()

    job = rr.Job(reducer=Total(), combiner=Total())
    assert job.apply([(n % 2, n) for n in range(9)]) == [(0, 20), (1, 16)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rr.batch(100), r"@rr.batch\(size=100\)"),
        (lambda: rr.batch(size=0), "size must be"),
        (lambda: rr.batch(size=1.5), "size must be"),
        (lambda: rr.batch(format="numpy"), '"arrow" or "pandas"'),
    ],
)
def test_mistaken_options_are_refused(make, words):
    with pytest.raises(rr.RayReduceError, match=words):
        make()


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (pa.table([[1], [2]], ["a", "a"]), "two columns named 'a'"),
        (pa.table({"pickled object": pa.array([b"."], pa.large_binary())}), "Rename them"),
        (pd.Series([1]), "pandas.DataFrame, not"),
    ],
)
def test_mistaken_results_are_refused(result, words):
    with pytest.raises(rr.JobFailed, match=words):
        rr.Job(rr.batch(lambda _: result)).apply([(0, 0)])


@pytest.mark.long
def test_on_ray(tmp_path):
    @rr.batch(size=2, format="pandas")
    def mapper(frame):
        return frame.assign(rows=len(frame))

    job = rr.Job(mapper, input_format=rr.CsvInput(), output_format=rr.CsvOutput(), reducers=0)
    result = job.run(write(tmp_path / "in.csv", "a\nx\ny\nz\n"), tmp_path / "out", runner="ray")
    assert [row["rows"] for _, row in result.records()] == ["2", "2", "1"]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1], [None, 2**60 + 1]]),
        pa.array([{"x": None}, {"x": 2**60 + 1}]),
        pa.array([None, {"x": [2**60 + 1, None]}]),
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64())),
    ],
)
def test_nested_columns_come_back_from_pandas_as_they_were(tmp_path, column):
    pq.write_table(pa.table({"c": column}), tmp_path / "in")
    formats = {"input_format": rr.ParquetInput(), "output_format": rr.ParquetOutput()}
    job = rr.Job(rr.batch(format="pandas")(lambda frame: frame), reducers=0, **formats)
    table = job.run(tmp_path / "in", tmp_path / "out").to_arrow()
    assert table["c"].to_pylist() == column.to_pylist()


def test_the_bins_of_cut_are_their_labels():
    role = rr.batch(format="pandas")(lambda frame: frame.assign(bin=pd.cut(frame.value, [0, 2])))
    assert [row["bin"] for _, row in rr.Job(role).apply([(0, 1), (0, 5)])] == ["(0, 2]", None]


@pytest.mark.parametrize("as_index", [False, True])
def test_tuples_go_through_pandas(as_index):
    @rr.batch(format="pandas")
    def total(frame):
        return frame.groupby("key", as_index=as_index).sum()

    pairs = [(("a", 1), 1), (("a", 1), 2), (("b", 2), 4)]
    assert rr.Job(None, total).apply(pairs) == [(("a", 1), 3), (("b", 2), 4)]


def through_pandas(function, table):
    job = rr.Job(rr.batch(format="pandas")(function), reducers=0)
    return job.run(table, runner="inline").to_arrow()


def test_a_null_in_one_column_leaves_the_dtypes_of_the_others_alone():
    table = pa.table({"user": [1, 1, 2], "other": [1, 1, None]})
    firsts = through_pandas(lambda rows: rows[rows["user"] != rows["user"].shift()], table)
    assert firsts.to_pydict() == {"user": [1, 2], "other": [1, None]}


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64()])
def test_integers_with_nulls_have_all_of_arithmetic_and_stay_exact(kind):
    table = pa.table({"n": pa.array([2**60 + 1, None, 4], kind)})
    result = through_pandas(lambda rows: rows.assign(odd=rows["n"] % 2), table)
    assert result.to_pydict() == {"n": [2**60 + 1, None, 4], "odd": [1, None, 0]}


def test_an_unnamed_index_of_labels_becomes_a_column():
    table = pa.table({"a": [1, 2], "b": [3, 4]})
    totals = through_pandas(lambda rows: rows.sum().to_frame("total"), table)
    assert totals.to_pydict() == {"index": ["a", "b"], "total": [3, 7]}

    days = pd.date_range("2020-01-01", periods=2)
    result = rr.Job(reducers=0).run(pd.DataFrame({"n": [1, 2]}, days), runner="inline")
    assert result.to_arrow().to_pydict() == {"index": list(days), "n": [1, 2]}


def test_pairs_need_no_such_column():
    def totals(rows):
        return pd.DataFrame({"key": (sums := rows.sum()).index, "value": sums})

    result = through_pandas(totals, pa.table({"a": [1, 2]}))
    assert result.to_pydict() == {"key": ["a"], "value": [3]}


@pytest.mark.parametrize(
    ("frame", "columns"),
    [
        (pd.DataFrame({"n": [1, 1]}, [0, "total"]), {"index": ["0", "total"], "n": [1, 1]}),
        (
            pd.DataFrame({"n": [1]}, pd.period_range("2020-01", periods=1, freq="M")),
            {"index": ["2020-01"], "n": [1]},
        ),
        (pd.DataFrame({"bin": pd.interval_range(0, 1)}), {"bin": ["(0, 1]"]}),
        (
            pd.concat({"x": pd.DataFrame([["a", 1]]).groupby(0).sum()}),
            {"level_0": ["x"], "0": ["a"], "1": [1]},
        ),
    ],
    ids=["totals", "periods", "intervals", "numbered levels"],
)
def test_labels_that_only_pandas_has_come_out_as_they_print(frame, columns):
    assert through_pandas(lambda _: frame, pa.table({"a": [1]})).to_pydict() == columns


@pytest.mark.parametrize("labels", [[True, None], [date(2020, 1, 1), None], [1, 2.5]])
def test_labels_of_one_kind_keep_it_and_their_nulls(labels):
    frame = pd.DataFrame({"n": [1, 2]}, pd.Index(labels, object))
    assert through_pandas(lambda _: frame, pa.table({"a": [1]}))["index"].to_pylist() == labels
