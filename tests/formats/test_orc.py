from datetime import date, datetime
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.orc
import pytest

import rayreduce as rr

from .helpers import items, objects, read, table, values, write


def test_an_offset_is_a_row_number(tmp_path):
    pa.orc.write_table(pa.table({"n": range(5000)}), tmp_path / "a", stripe_size=1)
    found = list(items(rr.OrcInput(), tmp_path / "a", 10))
    assert len(found) == 5
    assert all(list(each.offsets) == each.values.field("n").to_pylist() for each in found)


@pytest.mark.parametrize("cell", ["x" * 500_000, bytes(500_000), [0] * 70_000], ids=type)
def test_large_rows_that_compress_well_come_a_few_at_a_time(tmp_path, cell):
    path = write(rr.OrcOutput(compression="zstd"), tmp_path, table(a=[cell] * 12))
    assert max(map(len, items(rr.OrcInput(), path))) <= 4


def test_a_dot_in_a_name(tmp_path):
    path = write(rr.OrcOutput(), tmp_path, table(**{"a": [{"b": 1}], "a.b": [2]}))
    assert values(rr.OrcInput(["a.b"]), path) == [{"a.b": 2}]


def test_a_uuid_is_text(tmp_path):
    path = write(rr.OrcOutput(), tmp_path, objects([(UUID(int=1), 1), (UUID(int=0), 2)]))
    assert [UUID(row["key"]).int for row in values(rr.OrcInput(), path)] == [1, 0]


def test_times_beyond_arrows_range_are_refused(tmp_path):
    far = {"n": [1], "until": [datetime(9999, 12, 31)]}
    with pytest.raises(rr.RayReduceError, match=r"'until'.*1677 to 2262"):
        write(rr.OrcOutput(), tmp_path / "ours", table(**far))
    pa.orc.write_table(pa.table(far), tmp_path / "a")
    with pytest.raises(rr.RayReduceError, match="1677 to 2262"):
        read(rr.OrcInput(), tmp_path / "a")
    assert values(rr.OrcInput(["n"]), tmp_path / "a") == [{"n": 1}]


def test_a_time_that_java_could_not_read_is_refused(tmp_path):
    with pytest.raises(rr.RayReduceError, match="before 1970 with a fraction"):
        write(rr.OrcOutput(), tmp_path, table(a=[[datetime(1960, 1, 1, microsecond=1)]]))


def test_our_own_early_dates_are_not_taken_for_julian(tmp_path):
    path = write(rr.OrcOutput(), tmp_path, table(a=[date.min]))
    assert values(rr.OrcInput(), path) == [{"a": date.min}]


def test_a_transactional_table_is_refused(tmp_path):
    names = "operation", "originalTransaction", "bucket", "rowId", "currentTransaction", "row"
    pa.orc.write_table(pa.table(dict.fromkeys(names, (1,))), tmp_path / "a")
    with pytest.raises(rr.RayReduceError, match="transactional"):
        read(rr.OrcInput(), tmp_path / "a")


def test_text_that_is_not_utf8_is_refused(tmp_path, file):
    data = write(rr.OrcOutput(compression=None), tmp_path, table(a=["text"])).read_bytes()
    with pytest.raises(rr.RayReduceError, match=r"input is .*damaged"):
        read(rr.OrcInput(), file(data.replace(b"text", b"te\xfft")))


def test_dates_and_times_as_spark_wrote_them():
    """The file is from Spark 4.3 in New York. Each row's text was cast to the other columns."""
    found = values(rr.OrcInput(), Path(__file__).with_name("spark-times.orc"))
    assert len(found) == 8
    for row in found:
        time = datetime.fromisoformat(row["text"])
        assert (row["day"], row["days"]) == (time.date(), [time.date(), None])
        assert (row["ntz"], row["nested"]) == (time, {"times": [("k", [time])]})
        assert row["time"] == (time if 1900 < time.year < 2100 else None)


def test_an_arrow_that_is_too_old_is_named(tmp_path, monkeypatch):
    pyarrow.orc.write_table(pa.table({"n": [1]}), tmp_path / "in")
    monkeypatch.delattr(pyarrow.orc.ORCFile, "iter_batches")
    with pytest.raises(rr.RayReduceError, match="Install PyArrow 27"):
        rr.Job(input_format=rr.OrcInput()).preview(tmp_path / "in")
