"""What a failed job says: the exception, the user's line and the whole record, then the rest."""

import json
import site
from fractions import Fraction

import pyarrow as pa
import pytest
from helpers import write
from hypothesis import given, settings
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.errors import RECORD_LIMIT, brief, in_full
from rayreduce.history.wording import gist
from rayreduce.tasks import describe_failure

ROW = {f"column {n}": f"value {n}" for n in range(40, 0, -1)}


def message_of(mapper, record):
    with pytest.raises(rr.JobFailed) as failed:
        rr.Job(mapper).apply([(None, record)])
    return str(failed.value)


def parse(text):
    return json.loads(text)


def parsing(_, row):
    yield 1, parse(row["column 7"])


def test_the_users_line_and_the_record_come_before_the_folded_traceback():
    message = message_of(parsing, ROW)
    lines = [line for line in message.splitlines() if line.strip(" ~^")]
    error, place, line, record, *traceback = lines
    assert error.endswith("JSONDecodeError: Expecting value: line 1 column 1 (char 0)")
    assert gist(message) == error
    assert place.startswith(f'  File "{__file__}"') and place.endswith("in parse")
    assert line == "    return json.loads(text)"
    assert record.endswith(f"the record {ROW!r}.")
    frames = [line.split()[-1] for line in traceback if line.startswith("  File")]
    assert frames == ["parsing", "parse"]
    assert "  [3 frames in json, ending in raw_decode]" in traceback
    assert message.count("value 40") == 1


def test_one_frame_needs_no_traceback():
    message = message_of(lambda _, row: [(row["absent"], 1)], ROW)
    assert "KeyError: 'absent'" in message and "Traceback" not in message


def test_causes_and_groups_are_folded_too():
    def mapper(_, text):
        try:
            Fraction(text)
        except ValueError as error:
            raise ExceptionGroup("several", [error]) from None

    message = message_of(mapper, "x")
    assert "[1 frame in fractions, ending in __new__]" in message
    assert "fractions.py" not in message


def test_a_job_that_is_installed_is_no_library():
    scope = {"json": json}
    file = f"{site.getsitepackages()[0]}/shop/jobs.py"
    exec(compile("def mapper(text): json.loads(text)", file, "exec"), scope)
    with pytest.raises(ValueError) as raised:
        scope["mapper"]("x")
    error = raised.value.with_traceback(raised.tb.tb_next)
    assert describe_failure(error).message.splitlines()[1] == f'  File "{file}", line 1, in mapper'


def test_a_long_line_keeps_its_middle_whatever_the_exception_says():
    def mapper(_, line):
        raise ValueError("no " * 100_000)

    line = " ".join(map(str, range(3000)))
    message = message_of(mapper, line)
    assert repr(line) in message and "raise ValueError" in message
    assert len(message) < 2 * RECORD_LIMIT


def test_a_huge_field_gives_way_to_the_others():
    shown = in_full({"page": "x" * 10**7, **ROW})
    assert shown.endswith(repr(ROW)[1:]) and len(shown) <= RECORD_LIMIT


def test_a_skipped_record_keeps_its_columns():
    with pytest.raises(rr.JobFailed, match="max_bad_records") as failed:
        rr.Job(parsing, max_bad_records=1).apply([(None, ROW)] * 2)
    assert repr(ROW) in str(failed.value)


def test_a_url_and_an_address_in_a_record_are_no_login():
    line = "http://host:8080,ann@example.com"
    assert repr(line) in message_of(lambda *_: 1 / 0, line)


_leaves = st.none() | st.integers() | st.text("a'\\\né", max_size=9) | st.binary(max_size=9)


def _nested(inner):
    lists = st.lists(inner, max_size=3)
    return (
        lists
        | lists.map(tuple)
        | st.sets(_leaves, max_size=3)
        | st.dictionaries(_leaves, inner, max_size=3)
    )


@settings(max_examples=30)
@given(st.recursive(_leaves, _nested, max_leaves=8))
def test_a_record_within_the_limit_is_shown_as_python_shows_it(record):
    assert in_full(record) == repr(record)


def test_any_value_can_be_shown_in_short():
    class Faulty:
        def __repr__(self):
            raise OSError

    loop = []
    loop += [loop] * 9
    for value in (loop, list(range(10**5)), 10**5000, Faulty(), ["x" * 999] * 999):
        assert 0 < len(brief(value)) < 210


@pytest.mark.parametrize(
    ("format", "start"),
    [
        (rr.CsvInput(), "a,b\n1,2\n3,4,"),
        (rr.CsvInput(schema={"a": pa.int64(), "b": pa.string()}), "a,b\n1,2\nx,"),
        (rr.JsonLinesInput(), '{"a": 1}\n'),
    ],
)
def test_a_line_that_cannot_be_read_is_shown_whole(tmp_path, format, start):
    text = " ".join(map(str, range(500)))
    source = write(tmp_path / "in", f"{start}{text}\n")
    with pytest.raises(rr.JobFailed) as failed:
        rr.Job(input_format=format).run(source, tmp_path / "out", runner="inline")
    assert text in str(failed.value)
