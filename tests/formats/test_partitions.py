"""`partition_by=`, and folders as columns."""

import io
import os
import re
import tracemalloc
import zipfile
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote
from uuid import UUID

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayreduce as rr
from rayreduce.formats import spool

from .helpers import columnar, items, objects, table, values, write

NULL = "__HIVE_DEFAULT_PARTITION__"
TYPED = [rr.ParquetOutput, rr.OrcOutput, rr.AvroOutput]
INPUTS = {
    rr.ParquetOutput: rr.ParquetInput,
    rr.OrcOutput: rr.OrcInput,
    rr.AvroOutput: rr.AvroInput,
    rr.CsvOutput: rr.CsvInput,
    rr.JsonLinesOutput: rr.JsonLinesInput,
}
ODD = [
    "null",
    "NULL",
    "a/b",
    "a=b",
    "%41",
    "..",
    "_x",
    "é 日本+",
    " a ",
    "a\n\0*?[b]{c,d}\\",
    "007",
]

every_output = pytest.mark.parametrize("output", INPUTS)
typed_outputs = pytest.mark.parametrize("output", TYPED)
both_readers = pytest.mark.parametrize("batches", [False, True])


def rows(*dicts):
    return objects([(None, row) for row in dicts])


def parts(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("part-*"))


def folders(folder):
    return sorted({os.path.dirname(path) for path in parts(folder)})


def commit(format, folder, *batches):
    """A task for each batch."""
    for number, batch in enumerate(batches):
        write(format, folder, batch, name=f"part-{number:05}")
    files = [str(folder / name) for name in parts(folder)]
    format.check_parts(files)
    format.reconcile(files)


def by_number(format, source, **options):
    return sorted(values(format, source, **options), key=lambda row: int(row["n"]))


def foreign(root, *paths, output=rr.ParquetOutput):
    """A file with one row in each of some folders."""
    for number, path in enumerate(paths):
        write(output(), root / path, table(n=[number]), name="data")
    return root


@every_output
@pytest.mark.parametrize("form", ["objects", "pickled", "table", "tuples"])
def test_layout(tmp_path, output, form):
    names, found = ["day", "n", "hour"], [("a", "1", 5), ("b", "2", 5), ("a", "3", 5)]
    found.append((None, "4", 6))
    dicts = [dict(zip(names, each, strict=True)) for each in found]
    batch = {
        "objects": rows(*dicts),
        "pickled": columnar([(None, each) for each in dicts]),
        "table": rr.Batch.of_table(pa.RecordBatch.from_pylist(dicts)),
        "tuples": columnar([(each[0], each[1:]) for each in found]),
    }[form]
    format = output(names if form == "tuples" else None, partition_by=["day", "hour"])
    write(format, tmp_path, batch)
    assert format.partition_by == ("day", "hour") and output().partition_by == ()
    paths = [f"day={NULL}/hour=6", "day=a/hour=5", "day=b/hour=5"]
    assert parts(tmp_path) == [f"{each}/part-00000{format._extension}" for each in paths]
    stored = values(INPUTS[output](partitioning=False), tmp_path)
    assert stored == [{"n": n} for n in "4132"]
    hour = str if output is rr.CsvOutput else int
    for batches in False, True:
        found = by_number(format.input_format(), tmp_path, batches=batches)
        assert found == [row | {"hour": hour(row["hour"])} for row in dicts]


@every_output
@both_readers
def test_odd_texts_survive(tmp_path, output, batches):
    dicts = [{"n": str(n), "k": k} for n, k in enumerate([*ODD, "", None])]
    write(output(partition_by=["k"]), tmp_path, rows(*dicts))
    assert {"k=a%2Fb", "k=a%3Db", "k=%2541", "k=é 日本+", "k="} < set(folders(tmp_path))
    assert by_number(INPUTS[output](), tmp_path, batches=batches) == dicts


COLUMNS = [
    pa.array(["7", "8"]),
    pa.array(["2024-01-01"]),
    pa.array([-1, 7], pa.int16()),
    pa.array([2**64 - 1], pa.uint64()),
    pa.array([1.0, 2.0]),
    pa.array([0.1, 1e-7, 1e23, 1e300, 5e-324, float("-inf")]),
    pa.array([0.1], pa.float32()),
    pa.array([0.5], pa.float16()),
    pa.array([True, False]),
    pa.array([Decimal("1.50"), Decimal("-100"), Decimal(0)], pa.decimal32(9, 2)),
    pa.array([Decimal("0." + "1" * 38)]),
    pa.array([date(1, 1, 1), date(9999, 12, 31)]),
    pa.array([datetime(2024, 1, 1), datetime(1, 1, 1, 0, 0, 10, 500)]),
    pa.array([0, 1, 10**10], pa.timestamp("ns", "Europe/Paris")),
    pa.array([time(10), time(1, 2, 3, 400)]),
    pa.array([UUID(int=5).bytes], pa.uuid()),
]


@typed_outputs
def test_our_own_columns_come_back_in_their_own_types(folder, output):
    for column in COLUMNS:
        column = pa.concat_arrays([column, pa.nulls(1, column.type)])
        written = pa.table({"n": range(len(column)), "k": column})
        write(output(partition_by=["k"]), out := folder(), rr.Batch.of_table(*written.to_batches()))
        found = [batch.values for batch in items(INPUTS[output](), out, batches=True)]
        assert pa.Table.from_struct_array(pa.concat_arrays(found)).sort_by("n").equals(written)


@pytest.mark.parametrize(
    "keys", [["7", "8"], ["true"], ["1.5"], [1.0, 2.0], [7], [2**63], [True], ["2024-01-01"]]
)
def test_json_lines_keep_their_types(tmp_path, keys):
    dicts = [{"n": n, "k": k, "hour": 1} for n, k in enumerate([*keys, None])]
    write(
        rr.JsonLinesOutput(partition_by=["k", "hour"], compression="gzip"), tmp_path, rows(*dicts)
    )
    assert repr(by_number(rr.JsonLinesInput(), tmp_path)) == repr(dicts)


@pytest.mark.parametrize(
    "name, alike",
    [
        ("1", [1, 1.0, Decimal("1.00"), np.int8(1), np.float32(1), "1"]),
        ("0", [0, 0.0, -0.0, Decimal("0.00")]),
        ("100", [100, 1e2, Decimal("1E+2")]),
        ("0.00001", [1e-5, Decimal("0.000010")]),
        ("100000000000000000000", [10**20, 1e20]),
        ("NaN", [float("nan"), -float("nan")]),
        ("2024-03-01", [date(2024, 3, 1), "2024-03-01"]),
        (
            "2024-03-01 10%3A00%3A00",
            [datetime(2024, 3, 1, 10), np.datetime64("2024-03-01T10", "ns")],
        ),
        (
            "2024-03-01 10%3A00%3A00Z",
            [datetime(2024, 3, 1, 10 + h, tzinfo=timezone(timedelta(hours=h))) for h in (0, 2)],
        ),
    ],
)
def test_one_value_has_one_folder(tmp_path, name, alike):
    for number, k in enumerate(alike):
        format = rr.ParquetOutput(partition_by=["k"])
        write(format, tmp_path, rows({"n": 1, "k": k}), name=f"part-{number}")
    assert folders(tmp_path) == [f"k={name}"]


@pytest.mark.parametrize("output", [*TYPED, rr.JsonLinesOutput])
def test_tasks_agree_on_types_across_folders(tmp_path, output):
    first, second, third = {"n": 1, "k": 1}, {"n": 2, "x": "a", "k": 2.0}, {"n": 3, "k": None}
    commit(output(partition_by=["k"]), tmp_path, rows(first), rows(second), rows(third))
    found = by_number(INPUTS[output](), tmp_path)
    assert repr([row["k"] for row in found]) == "[1.0, 2.0, None]"
    if output in TYPED:
        assert [row["x"] for row in found] == [None, "a", None]


@pytest.mark.parametrize("output", [*TYPED, rr.JsonLinesOutput])
def test_text_and_numbers_in_one_column_are_refused_in_one_task_or_two(folder, output):
    one, other = {"n": 1, "k": 1}, {"n": 2, "k": "1"}
    for batches in [rows(one, other)], [rows(one), rows(other)]:
        with pytest.raises(rr.RayReduceError, match="'k' do not fit one type"):
            commit(output(partition_by=["k"]), folder(), *batches)


@typed_outputs
def test_a_file_that_widens_keeps_its_partition_types(tmp_path, output):
    format = output(partition_by=["k"])
    format.buffer_size = 0
    write(format, tmp_path, rows({"n": 1, "k": "7"}), rows({"n": 2, "x": 1, "k": "7"}))
    expected = [{"n": 1, "x": None, "k": "7"}, {"n": 2, "x": 1, "k": "7"}]
    assert values(INPUTS[output](), tmp_path) == expected


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_a_schema_may_name_any_layout_of_text(tmp_path, kind):
    dicts = [{"n": n, "k": k} for n, k in zip("123", "787", strict=True)]
    format = rr.ParquetOutput(schema={"n": kind, "k": kind}, partition_by=["k"])
    write(format, tmp_path, rows(*dicts))
    assert by_number(rr.ParquetInput(), tmp_path) == dicts


def test_a_later_run_of_another_type_loses_nothing(tmp_path):
    for k in 7, "8a", "007":
        write(rr.ParquetOutput(partition_by=["k"]), tmp_path, rows({"n": 1, "k": k}))
    assert [row["k"] for row in values(rr.ParquetInput(), tmp_path / "k={7,8a}")] == ["7", "8a"]
    assert [row["k"] for row in values(rr.ParquetInput(), tmp_path)] == ["007", "7", "8a"]


@every_output
@pytest.mark.parametrize(
    "batch, told",
    [
        (rows({"n": 1, "k": 1}, {"n": 2, "K": 1}), "no column 'k'"),
        (table(n=[1]), "no column 'k'"),
        (rows({"n": 1, "k": 1}, {"k": 1}), "nothing for the files"),
        (table(k=[1]), "nothing for the files"),
        (rows({"n": 1, "k": [1]}), "'k': .* cannot hold list"),
        (table(n=[1], k=[{"a": 1}]), "'k': .* cannot hold struct"),
        (rows({"n": 1, "k": b"a"}), "'k': .* cannot hold binary"),
        (rows({"n": 1, "k": "\ud800"}), "column 'k'"),
        (rows({"n": 1, "k": "/" * 85}), "too long"),
        (rows({"n": 1, "k": NULL}), "read back as null"),
        (table(n=[1], k=pa.array([10**7], pa.date32())), "'k': a year"),
    ],
)
def test_rows_that_cannot_be_partitioned(tmp_path, output, batch, told):
    with pytest.raises(rr.RayReduceError, match=told):
        write(output(partition_by=["k"]), tmp_path, batch)


@every_output
@pytest.mark.parametrize(
    "options, told",
    [
        ({"columns": ["a", "b"]}, "no column 'k'"),
        ({"columns": ["k"]}, "nothing for the files"),
        ({"directory": max}, "Give one"),
        ({"partition_by": ["k", "k"]}, "twice"),
        ({"partition_by": [1]}, "list of columns"),
        ({"partition_by": ["k" * 255]}, "too long"),
        *(({"partition_by": [name]}, "misread") for name in ("_k", ".k", "a/b", "a=b", "")),
    ],
)
def test_arguments_that_cannot_work(output, options, told):
    with pytest.raises(rr.RayReduceError, match=told):
        output(**{"partition_by": ["k"]} | options)


def test_names_that_differ_in_case_are_refused_only_where_the_disk_confuses_them(folder):
    format = rr.CsvOutput(partition_by=["k", "hour"])
    batches = rows({"n": 1, "k": "a", "hour": 1}), rows({"n": 2, "k": "A", "hour": 2})
    (confused := folder()).mkdir()
    (confused / "k=a").mkdir()
    if not (confused / "k=A").exists():
        commit(format, out := folder(), *batches)
        assert folders(out) == ["k=A/hour=2", "k=a/hour=1"]
        (confused / "k=A").symlink_to("k=a")
    with pytest.raises(rr.RayReduceError, match="takes for the same"):
        write(format, confused, *batches)


@pytest.mark.long
def test_many_partitions_keep_their_order_with_few_files_open(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BUFFER", 4000)
    process, open_files = psutil.Process(), []

    class Watched(rr.CsvOutput):
        def create(self, location, schema):
            open_files.append(process.num_fds())
            return super().create(location, schema)

    before, numbers = process.num_fds(), np.arange(900).reshape(3, 300)
    write(Watched(partition_by=["k"]), tmp_path, *(table(n=n, k=n % 300) for n in numbers))
    assert max(open_files) <= before + 2
    for k in range(300):
        assert (tmp_path / f"k={k}/part-00000.csv").read_text() == f"n\n{k}\n{k + 300}\n{k + 600}\n"


@pytest.mark.long
def test_the_spool_does_not_grow_in_memory_with_its_spills(monkeypatch):
    monkeypatch.setattr(spool, "_BUFFER", 1)
    batch, numbers = pa.record_batch({"n": range(50)}), np.arange(50)
    with closing(spool.Spool()) as waiting:
        waiting.add(batch, numbers)
        tracemalloc.start()
        try:
            for _ in range(40):
                waiting.add(batch, numbers)
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert [some["n"].to_pylist() for some in waiting.rows_for(7)] == [[7]] * 41
    assert held < 16 * 50 * 40


@pytest.mark.parametrize(
    "texts, expected",
    [
        (["-1", "0", "12"], [-1, 0, 12]),
        (["1", "1.5", "2.0", "1.0E10", "1e-07"], [1.0, 1.5, 2.0, 1e10, 1e-7]),
        (["true", "false"], [True, False]),
        (["2024-02-29"], [date(2024, 2, 29)]),
        (["2024-01-02 03:04:05.5"], [datetime(2024, 1, 2, 3, 4, 5, 500_000)]),
        (["2024-01-02 03:04:05+00"], [datetime(2024, 1, 2, 3, 4, 5, tzinfo=UTC)]),
        *(
            (texts, texts)
            for texts in (
                *(["7", "007"], ["01", "12"], ["+1"], ["1", "1.0"], ["1.10"], ["1e5"]),
                *(["nan"], ["1" * 30], ["0." + "1" * 30], ["٣"], ["2023-02-29"], ["1", "a"]),
                *(["1", ""], ["NULL"], ["1.0e999"]),
            )
        ),
    ],
)
def test_a_foreign_table_gets_a_type_that_loses_nothing(tmp_path, texts, expected):
    foreign(tmp_path, *(f"k={quote(text)}" for text in [*texts, NULL]))
    found = [row["k"] for row in by_number(rr.ParquetInput(), tmp_path)]
    assert found == [*expected, None] and type(found[0]) is type(expected[0])
    assert len({each.values.type for each in items(rr.ParquetInput(), tmp_path, batches=True)}) == 1


@pytest.mark.parametrize(
    "source, options, columns",
    [
        ("t", {}, {"a": 1, "b": 2}),
        ("t/", {}, {"a": 1, "b": 2}),
        ("t/*/b=2/x/*.parquet", {}, {"a": 1, "b": 2}),
        ("t/a={1,1}", {}, {"a": 1, "b": 2}),
        ("t/a=1", {}, {"b": 2}),
        ("t/a=1/b=2/x/data.parquet", {}, {}),
        ("t/a=1", {"columns": ["a", "n"]}, {"a": 1}),
        ("t/a=1", {"partitioning": {"a": str}}, {"a": "1", "b": 2}),
        ("t", {"partitioning": False}, {}),
    ],
)
def test_which_folders_count(tmp_path, source, options, columns):
    foreign(tmp_path, "a=9/env=test/t/a=1/b=2/x")
    found = values(rr.ParquetInput(**options), f"{tmp_path}/a=9/env=test/{source}")
    assert found == [{"n": 0} | columns]


@both_readers
def test_depths_may_differ(tmp_path, batches):
    foreign(tmp_path, ".", "a=1", "_b=x/a=2", "c==")
    found = by_number(rr.ParquetInput(), tmp_path, batches=batches)
    assert [(row.pop("a"), row.pop("_b"), *row) for row in found] == [
        (a, b, "n") for a, b in [(None, None), (1, None), (2, "x"), (None, None)]
    ]


@every_output
@both_readers
def test_a_column_in_the_file_stands(tmp_path, output, batches):
    write(output(), tmp_path / "k=1", table(n=["1"], k=["01"]))
    assert values(INPUTS[output](), tmp_path, batches=batches) == [{"n": "1", "k": "01"}]
    first = {"columns": ["k"]} if output in TYPED else {"schema": {"k": str}}
    assert values(INPUTS[output](**first), tmp_path, batches=batches)[0]["k"] == "01"


@typed_outputs
@both_readers
@pytest.mark.parametrize("columns", [["a"], ["b", "a"], ["b", "text", "a"], ["text"]])
def test_columns_are_chosen_from_files_and_folders(tmp_path, output, batches, columns):
    row = {"text": "t", "n": 1, "a": 1, "b": "x"}
    write(output(partition_by=["a", "b"]), tmp_path, rows(row, row))
    found = values(INPUTS[output](columns), tmp_path, batches=batches)
    assert repr(found) == repr([{name: row[name] for name in columns}] * 2)
    with pytest.raises(rr.RayReduceError, match="no column 'c'"):
        values(INPUTS[output]([*columns, "c"]), tmp_path, batches=batches)


@pytest.mark.parametrize("output", [rr.CsvOutput, rr.JsonLinesOutput])
@both_readers
def test_a_schema_types_the_folders_too(tmp_path, output, batches):
    foreign(tmp_path, "day=2024-03-01/hour=05", output=output)
    format = INPUTS[output]({"day": date, "hour": int, "n": int})
    assert values(format, tmp_path, batches=batches) == [
        {"n": 0, "day": date(2024, 3, 1), "hour": 5}
    ]
    with pytest.raises(
        rr.RayReduceError, match=r"'day' the value '2024-03-01', which is not int64"
    ):
        values(INPUTS[output]({"day": int}), tmp_path, batches=batches)


def test_json_lines_give_only_the_fields_of_a_schema(tmp_path):
    foreign(tmp_path, "a=1/b=2", output=rr.JsonLinesOutput)
    assert values(rr.JsonLinesInput({"b": int}), tmp_path) == [{"b": 2}]


def test_every_split_and_every_member_of_an_archive_has_the_columns(tmp_path):
    (tmp_path / "k=1").mkdir()
    (tmp_path / "k=1/a.csv").write_text("n\n1\n2\n3\n")
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("b.csv", "n\n4\n")
    (tmp_path / "k=1/b.zip").write_bytes(data.getvalue())
    assert values(rr.CsvInput(), tmp_path, 2) == [{"n": n, "k": "1"} for n in "1234"]


@pytest.mark.long
def test_folders_that_cannot_be_columns(folder):
    for paths in ["a=1/a=2"], [f"{n}=" for n in range(101)]:
        root = foreign(folder(), *paths, output=rr.CsvOutput)
        with pytest.raises(rr.RayReduceError, match="partitioning=False"):
            values(rr.CsvInput(), root)
        assert len(values(rr.CsvInput(partitioning=False), root)) == len(paths)
    with pytest.raises(rr.RayReduceError, match="partitioning names 'dya'"):
        values(rr.ParquetInput(partitioning={"dya": str}), foreign(folder(), "day=1"))
    with pytest.raises(rr.RayReduceError, match="partitioning must be"):
        rr.ParquetInput(partitioning="hive")


def unchanged(key, row):
    yield key, row


def run(source, output, input_format=None, output_format=None, **options):
    formats = {"input_format": input_format, "output_format": output_format}
    given = {name: format for name, format in formats.items() if format}
    job = rr.Job(mapper=unchanged, reducers=0, **given, **options)
    return job.run(source, output, runner="inline")


def test_a_table_in_a_hidden_folder_is_read_only_by_its_name(tmp_path):
    write(rr.ParquetOutput(partition_by=["a"]), tmp_path, rows({"n": 1, "a": 1}))
    inner = tmp_path / "_outputs/more"
    write(rr.JsonLinesOutput(partition_by=["b"]), inner, rows({"n": 2, "b": "7"}))
    assert values(rr.ParquetInput(), tmp_path) == [{"n": 1, "a": 1}]
    assert values(rr.JsonLinesInput(), inner) == [{"n": 2, "b": "7"}]


def test_several_inputs_are_typed_together(tmp_path):
    sources = [foreign(tmp_path / "a", "k=7"), foreign(tmp_path / "b", "k=007")]
    sources.append(foreign(tmp_path / "c", "."))
    result = run(sources, tmp_path / "out", rr.ParquetInput(), rr.JsonLinesOutput())
    assert [row["k"] for _, row in result.records()] == ["7", "007", None]


def test_a_table_through_two_jobs(tmp_path):
    source = pa.table({"n": [1, 2, 3], "k": pa.array([7, 8, 7], pa.int8()), "code": ["7"] * 3})
    pq.write_table(source, tmp_path / "in.parquet")
    output = rr.ParquetOutput(partition_by=["k", "code"])
    first = run(tmp_path / "in.parquet", tmp_path / "run=1", rr.ParquetInput(), output)
    assert first.to_arrow().sort_by("n").equals(source)
    second = run(tmp_path / "run=1/k=7", tmp_path / "b", rr.ParquetInput(), rr.ParquetOutput())
    assert second.to_arrow().equals(source.take([0, 2]))


@every_output
def test_a_job_with_no_rows_writes_no_part(tmp_path, file, output):
    result = run(file(""), tmp_path / "out", None, output(["k", "n"], partition_by=["k"]))
    assert parts(tmp_path / "out") == []
    assert (list(result.records()), result.to_arrow().column_names) == ([], ["n", "k"])


def test_the_manuals_sample_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/tables.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    found = values(rr.ParquetInput(), tmp_path / "visits/day=2024-03-*")
    assert found == [{"page": "/", "visits": 2, "day": "2024-03-01"}]


def test_a_result_does_not_gain_the_folders_of_directory(tmp_path, file):
    output = rr.ParquetOutput(directory=lambda *_: "k=1")
    result = run(file("a\n"), tmp_path / "out", None, output)
    assert list(result.records()) == [(None, {"key": 0, "value": "a"})]


@pytest.mark.long
@every_output
def test_the_same_bytes_on_ray(tmp_path, output):
    source = pa.table(
        {"n": range(3000), "k": [f"{n % 7}/é" if n % 5 else None for n in range(3000)]}
    )
    pq.write_table(source, tmp_path / "in.parquet", row_group_size=1000)
    job = rr.Job(
        input_format=rr.ParquetInput(),
        mapper=lambda _, row: [(row["n"] % 11, row)],
        output_format=output(partition_by=["k"]),
        reducers=2,
        split_size=4096,
    )
    written = []
    for runner in "inline", "ray":
        result = job.run(tmp_path / "in.parquet", out := tmp_path / runner, runner=runner)
        written.append({name: (out / name).read_bytes() for name in parts(out)})
        assert sorted(int(row["n"]) for _, row in result.records()) == list(range(3000))
    assert written[0] == written[1] and len(written[0]) == 16


@pytest.mark.long
def test_odd_texts_on_every_store(root):
    dicts = [{"n": n, "k": k} for n, k in enumerate([*ODD, "", None])]
    out = f"{root}/table"
    result = run(pa.Table.from_pylist(dicts), out, None, rr.ParquetOutput(partition_by=["k"]))
    assert result.to_arrow().sort_by("n").to_pylist() == dicts
