import csv
import gzip
import io
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.formats import lines
from rayreduce.formats.csv import rows as csv_rows

from .helpers import items, objects, read, table, values, write, write_parts

CELLS = st.text('a,"\n\r é', max_size=6)
PEOPLE = [{"id": "007", "name": "NA"}, {"id": "8", "name": "Zoë"}]


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Small files then cross the edges that large ones do."""
    monkeypatch.setattr(csv_rows, "_NEARBY", 3)
    monkeypatch.setattr(lines, "BATCH_BYTES", 16)


def dicts(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CELLS, CELLS).filter(lambda row: "".join(row).strip()), max_size=6),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 40),
)
def test_rows_are_the_same_at_every_split_size(tiny_blocks, file, rows, quoting, size):
    text = io.StringIO(newline="")
    csv.writer(text, quoting=quoting).writerows([("x\n", "y"), *rows])
    assert values(rr.CsvInput(), file(text.getvalue()), size) == dicts(text.getvalue())


@settings(max_examples=200)
@given(st.text('a,"\n\r', max_size=30), st.integers(1, 20))
def test_even_nonsense_is_the_same_at_every_split_size(tiny_blocks, file, text, size):
    path, format = file("x,y\n" + text), rr.CsvInput()
    found = values(format, path, size)
    assert found == values(format, path)
    if not any(isinstance(row, rr.BadRecord) for row in found):
        filled = [row for row in dicts("x,y\n" + text) if row["x"] or row["y"]]
        assert [row for row in found if any(row.values())] == filled


def test_a_large_file_is_read_in_parallel_with_true_offsets(file):
    rows = [f'{n},"line one\n{n},""two""\n"\n' for n in range(60_000)]
    path, format = file("n,text\n" + "".join(rows)), rr.CsvInput({"n": int})
    batches = list(items(format, path, 1_200_000, batches=True))
    assert len(format.cut(*format.find(str(path)), 1_200_000)) == 2
    assert [n for b in batches for n in b.values.field("n").to_pylist()] == list(range(60_000))
    assert batches[-1].offsets[-1] == path.stat().st_size - len(rows[-1])


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "id,name\n007,NA\n8,Zoë",
        "id;name\r\n007;NA\r\n8;Zoë\r\n",
        "id\tname\r007\tNA\r8\tZoë\r",
        '\ufeff"id","name"\n"007","NA"\n"8","Zoë"\n',
        "\n,\nid,name\n\n007,NA\n,\n  \n,,,\n8,Zoë\n\n",
        "id,name,,\n007,NA,,\n8,Zoë,,\n",
        'id, "name"\n007, NA\n8, "Zoë"\n',
        "sep=|\nid|name\n007|NA\n8|Zoë\n",
    ],
)
def test_files_as_people_save_them(file, text, size):
    assert values(rr.CsvInput(), file(text), size) == PEOPLE
    assert values(rr.CsvInput(), file(gzip.compress(text.encode()), "a.gz"), size) == PEOPLE


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings(file, encoding):
    path = file("id,name\n007,NA\n8,Zoë\n".encode(encoding))
    assert values(rr.CsvInput(encoding=encoding), path, 5) == PEOPLE
    assert "encoding=" in complaint(rr.CsvInput(), path)


def complaint(format, path):
    try:
        return next(row.reason for row in values(format, path) if isinstance(row, rr.BadRecord))
    except rr.RayReduceError as error:
        return str(error)


@pytest.mark.parametrize("title", ["Staff", "Staff{0}", 'The "staff, 2024; all, really'])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_is_noticed_and_can_be_skipped(file, title, delimiter):
    path = file((title + "\nid{0}name\n007{0}NA\n8{0}Zoë\n").format(delimiter))
    assert "skip_rows=" in complaint(rr.CsvInput(), path)
    assert values(rr.CsvInput(skip_rows=1), path, 4) == PEOPLE


def scores(top):
    return top + "".join(f"player {n},{n}.5\n" for n in range(12))


@pytest.mark.parametrize("title", ["Scores,Spring", "Exported,2024-05-01", "Scores, by player"])
def test_a_title_as_wide_as_the_header_is_noticed(file, title):
    path = file(scores(f"{title}\nname,score\n"))
    assert "seems to be a title" in complaint(rr.CsvInput(), path)
    assert values(rr.CsvInput(skip_rows=1), path)[0] == {"name": "player 0", "score": "0.5"}


def test_a_title_is_noticed_in_any_script(file):
    assert "seems to be a title" in complaint(
        rr.CsvInput(), file(scores("Итоги,Весна\nимя,балл\n"))
    )


@pytest.mark.parametrize("score", ["NA", "n/a", "#N/A", "null", "-", "—", "\\N", "", "7"])
def test_a_missing_first_value_does_not_make_a_title_of_the_header(file, score):
    path = file(scores(f"name,score\nAda,{score}\n"))
    assert values(rr.CsvInput(), path)[0] == {"name": "Ada", "score": score}


@pytest.mark.parametrize("score", ["1e-05", "<0.01", "$5", "€3", "(12)", "-Infinity", "#DIV/0!"])
def test_an_odd_first_value_does_not_make_a_title_of_the_header(file, score):
    path = file(scores(f"name,score\nAda,{score}\n"))
    assert values(rr.CsvInput(), path)[0] == {"name": "Ada", "score": score}


def test_a_row_of_units_under_a_wide_header_is_data(file):
    path = file("time,mass,speed,heat\ns,kg,m/s,K\n" + "1,2,3,4\n" * 12)
    assert values(rr.CsvInput(), path)[0] == {
        "time": "s",
        "mass": "kg",
        "speed": "m/s",
        "heat": "K",
    }


@pytest.mark.parametrize("options", [{"skip_rows": 0}, {"schema": {"name": str}}])
def test_a_header_that_looks_like_a_title_can_be_vouched_for(file, options):
    path = file(scores("name,score\nAda,absent\n"))
    assert values(rr.CsvInput(**options), path)[0] == {"name": "Ada", "score": "absent"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,a\n1,2,3\n", "repeated column name 'a'"),
        ("a,b;c\n1,2;3\n", "Pass delimiter="),
        ("a,b\n1,2,3\n", "3 fields, but the file has 2"),
        ("a,b\n1\n", "1 fields, but the file has 2"),
        ('a,b\n1,"open\n2,x\n', "quote=None"),
        ('a,b\n0,x\n1,"open', "quote=None"),
        ('a,b\n1,"open\n2,"x\n3,y\n', "quote=None"),
    ],
)
def test_what_cannot_be_read_says_why(file, text, message):
    assert message in complaint(rr.CsvInput(), file(text))


@pytest.mark.parametrize("header", ["ID,Name", "id ,NAME ", " Id,name"])
def test_a_schema_finds_its_columns_in_any_letter_case(file, header):
    path = file(f"{header}\n7,Ada\n")
    assert values(rr.CsvInput({"id": int, "name": str}), path) == [{"id": 7, "name": "Ada"}]


def test_a_name_that_two_columns_could_mean_is_refused(file):
    assert "Correct the name" in complaint(rr.CsvInput({"id": int}), file("ID,Id\n1,2\n"))


@pytest.mark.parametrize(
    "day",
    ["2024/03/13", "13.03.2024", "13 Mar 2024", "March 13, 2024", "13/03/2024", "3/13/2024"],
)
@pytest.mark.parametrize("time", ["09:05", "9:05:00", "9:05 am", "09:05:00.000"])
def test_dates_are_read_as_people_spell_them(file, day, time):
    path = file(f"day;at;note\n{day};{day} {time};\n;2024-01-02T03:04;x\n")
    assert values(rr.CsvInput({"day": date, "at": datetime}), path) == [
        {"day": date(2024, 3, 13), "at": datetime(2024, 3, 13, 9, 5), "note": ""},
        {"day": None, "at": datetime(2024, 1, 2, 3, 4), "note": "x"},
    ]


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        (" 9:05:30.25", "09:05:30.250"),
        (" 2:05:30.5 PM", "14:05:30.500"),
        (" 2:05pm", "14:05"),
        (", 12:05 AM", "00:05"),
        ("  12:05 PM", "12:05"),
    ],
)
def test_any_time_may_have_a_short_hour_and_a_fraction(file, time, expected):
    path = file(f"n;at\n1;March 13, 2024{time}\n")
    (row,) = values(rr.CsvInput({"at": pa.timestamp("ms")}), path)
    assert row["at"] == datetime.fromisoformat(f"2024-03-13 {expected}")


@pytest.mark.parametrize(
    ("cell", "kind", "message"),
    [
        ("3/13/2024 13:05 AM", datetime, "is not timestamp"),
        ("01/02/2024", date, "day_first="),
        ("1/2/2024 9:05", datetime, "day_first="),
        ("31/02/2024", date, "is not date32"),
        ("2024-01-02T03:04:05Z", datetime, "time zone"),
        ("3,5", float, 'decimal=","'),
    ],
)
def test_a_cell_with_no_single_meaning_names_the_option(file, cell, kind, message):
    assert message in complaint(rr.CsvInput({"cell": kind}), file(f"n;cell\n1;{cell}\n"))


@pytest.mark.parametrize(
    ("day_first", "day"), [(True, date(2024, 2, 1)), (False, date(2024, 1, 2))]
)
def test_options_settle_what_a_cell_means(file, day_first, day):
    format = rr.CsvInput({"day": date, "price": float}, day_first=day_first, decimal=",")
    assert values(format, file("day;price\n01/02/2024;3,5\n")) == [{"day": day, "price": 3.5}]


def test_bad_rows_keep_their_place_among_the_good(file):
    path = file("n,day\n1,2020-01-02\nx,\n3\n,2020-01-03\n")
    good, wrong, short, last = values(rr.CsvInput({"n": int, "day": date}), path)
    assert good == {"n": 1, "day": date(2020, 1, 2)}
    assert last == {"n": None, "day": date(2020, 1, 3)}
    assert (wrong.offset, short.offset) == (19, 22)
    assert "'x' in the column 'n' is not int64" in wrong.reason


def test_options(file):
    path = file('1,"a\nNA,b"\n')
    format = rr.CsvInput({"n": float, "t": str}, header=False, quote=None, nulls=["NA"])
    assert values(format, path, 2) == [{"n": 1.0, "t": '"a'}, {"n": None, "t": 'b"'}]
    assert values(rr.CsvInput(header=False), path) == [{"column_0": "1", "column_1": "a\nNA,b"}]
    assert values(rr.CsvInput(names=["a", "b"]), file("x,x\n1,2\n")) == [{"a": "1", "b": "2"}]
    assert values(rr.CsvInput(), file("0,1\na,b\n")) == [{"0": "a", "1": "b"}]
    assert "'age'" in complaint(rr.CsvInput({"age": int}), file("a,b\n1,2\n"))


@pytest.mark.parametrize("size", [50, 10_000])
def test_a_row_past_the_limit(file, size):
    path = file('a,b\n1,"' + "x,y\n" * 100 + '"\n')
    with pytest.raises(rr.RayReduceError, match=r"offset 4 of .*max_record_size"):
        read(rr.CsvInput(max_record_size=200), path, size)


@given(st.lists(st.tuples(*[st.text("a,;\"\n\r '=(\t", max_size=5)] * 2), max_size=5))
def test_any_text_survives(folder, pairs):
    expected = [{"k": key, "v": value} for key, value in pairs]
    exact = write(rr.CsvOutput(["k", "v"], escape_formulas=False), folder(), pairs)
    assert dicts(exact.read_bytes().decode()) == expected
    format = rr.CsvOutput(["k", "v"])
    assert values(format.input_format(), write(format, folder(), pairs)) == expected


def test_cells(folder):
    row = {"i": -1, "f": 2.0, "b": True, "n": None, "d": Decimal("1.50"), "l": [1, 2], "s": ""}
    expected = 'i,f,b,n,d,l,s\n-1,2.0,True,,1.50,"[1,2]",""\n'
    arrow = table(**{name: [value] for name, value in row.items()})
    for batch in [(None, row)], objects([(None, row)]), arrow:
        assert write(rr.CsvOutput(), folder(), batch).read_text() == expected


def test_formulas_are_escaped_and_other_text_is_not(tmp_path):
    formulas = ["=1+1", "+1+1", "-2+3", "@SUM(A1)", "\t=A1", "-cmd|'/C calc'!A0", "+A1", "'=1"]
    others = ["-5", "-1e+22", "+1 (555) 010-2000", "@ada hi!", "-", "=", "- a list", "'quoted'"]
    format = rr.CsvOutput(["=name"])
    path = write(format, tmp_path, [(None, cell) for cell in formulas + others])
    assert [row["'=name"] for row in dicts(path.read_text())] == [
        "'" + f for f in formulas
    ] + others
    assert [row["=name"] for row in values(format.input_format(), path)] == formulas + others


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_all_parts_have_one_header(tmp_path, compression):
    format = rr.CsvOutput(compression=compression)
    first = [[(None, {"a": "x\ny"})], [(None, {"=b": "=1", "a": ""})]]
    parts = write_parts(format, tmp_path, [], first, [[(None, {"c": None})]])
    format.reconcile(list(map(str, parts)))
    texts = [pa.input_stream(str(part)).read().decode() for part in parts]
    assert texts == [f"a,'=b,c\n{rows}" for rows in ("", '"x\ny",,\n"",\'=1,\n', ',,""\n')]
    assert sorted(tmp_path.iterdir()) == parts


def test_no_header(tmp_path):
    format = rr.CsvOutput(["a", "b"], delimiter="\t", header=False)
    assert write(format, tmp_path, [(1, 2)]).read_text() == "1\t2\n"
    assert values(format.input_format(), tmp_path) == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_its_mark_is_not_taken_for_utf8(file, encoding):
    path = file("a,b\n1,2".encode(encoding))
    assert encoding in complaint(rr.CsvInput(), path)
    assert values(rr.CsvInput(encoding=encoding), path) == [{"a": "1", "b": "2"}]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a", ", ", ', "', '"', "\n"]), max_size=12), st.integers(1, 12))
def test_spaced_rows_are_the_same_at_every_split_size(file, pieces, size):
    path = file('x, y\n1, "a\n2, b"\n3, "c, d"\n' + "".join(pieces))
    found = values(rr.CsvInput(), path, size)
    assert found == values(rr.CsvInput(), path)
    assert found[2] == {"x": "3", "y": "c, d"}


def test_a_blank_row_is_skipped_whatever_the_types(file):
    assert values(rr.CsvInput({"a": bytes}), file("a,b\n1,2\n,\n")) == [{"a": b"1", "b": "2"}]


def test_names_do_not_swap_the_columns_of_files_in_another_order(tmp_path):
    (tmp_path / "a.csv").write_text("id,buy,sell\n1,10,20\n")
    (tmp_path / "b.csv").write_text("id,Sell,Buy\n2,20,10\n")
    job = rr.Job(reducers=0, input_format=rr.CsvInput(names=["n", "paid", "got"]))
    with pytest.raises(rr.JobFailed, match="in another order"):
        job.run(tmp_path, runner="inline")
