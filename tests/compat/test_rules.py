"""The vectorised rules, against plain ones that take a record at a time."""

from decimal import Decimal

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from rayreduce.compat.framing import LineReader, LineWriter
from rayreduce.compat.streaming import hashing
from rayreduce.compat.streaming.arguments import split_command, split_paths
from rayreduce.compat.streaming.keyfields import KeyFields, KeySpec, parse_specs
from rayreduce.compat.streaming.ordering import sort_keys
from rayreduce.compat.streaming.partitioners import HadoopPartitioner, KeyFieldPartitioner
from rayreduce.formats.lines import split_lines
from rayreduce.records.batch import Batch


def column(keys):
    """With an offset, as slices have."""
    return pa.array([b"\t9:", *keys, b":\t1"], pa.large_binary())[1:-1]


def made_of(alphabet, size=10):
    return st.lists(st.sampled_from(alphabet), max_size=size).map(bytes)


def fields(options, separator=b"\t"):
    return KeyFields(tuple(parse_specs(options)[0]), separator)


def in_order(keys, key_fields):
    order = sort_keys(column(keys), key_fields).to_pylist()
    return [key for _, key in sorted(zip(order, keys, strict=True), key=lambda pair: pair[0])]


def java_hash(units, seed):
    for unit in units:
        seed = (31 * seed + unit) % 2**32
    return seed


def signed(data):
    return memoryview(data).cast("b")


def part_of(key, spec):
    """The bytes that a spec selects, or None."""
    words = key.split(b"\t")
    starts = [sum(len(word) + 1 for word in words[:at]) for at in range(len(words))]
    if spec.first_field > len(words):
        return None
    start, end = starts[spec.first_field - 1] + spec.first_byte - 1, len(key)
    if 0 < spec.last_field <= len(words):
        end = starts[spec.last_field - 1] + (spec.last_byte or len(words[spec.last_field - 1]))
    return key[start:end] if start < len(key) else None


SPECS = st.builds(
    KeySpec,
    *(st.integers(least, 3) for least in (1, 1, 0, 0)),
    reverse=st.booleans(),
)
KEYS = st.lists(made_of(b"\t\t\0\1ab\x7f"), min_size=1, max_size=12)


@given(
    st.lists(made_of(b"ab:\t"), min_size=1, max_size=8),
    st.sampled_from([b"\t", b":", b"::", b":a:", b"\n"]),
    st.integers(1, 3),
    st.sampled_from([b"\n", b"\r\n"]),
)
def test_lines_split_at_the_nth_separator(lines, separator, count, ending):
    pairs = [
        (separator.join(words[:count]), separator.join(words[count:]))
        for words in (line.split(separator) for line in lines)
    ]
    found, _ = split_lines(b"".join(line + ending for line in lines))
    batch = LineReader(separator, count).read(found)
    assert list(batch) == pairs
    joined = b"".join(key + separator + value + b"\n" for key, value in pairs)
    assert bytes(LineWriter(separator).write(batch)) == joined
    assert bytes(LineWriter(separator).write(Batch(batch.keys, batch.values))) == joined


def test_partitions_are_those_recorded_from_hadoop():
    texts = ["", "a", "the", "hello world", "héllo", "日本語", "a\tb"]
    keys = column([text.encode() for text in texts])
    assert HadoopPartitioner().assign(keys, 7).tolist() == [1, 2, 0, 0, 5, 0, 3]
    assert KeyFieldPartitioner(fields("-k1,1")).assign(keys, 7).tolist() == [0, 6, 1, 4, 4, 6, 6]


@given(st.lists(st.binary(), min_size=1), st.integers(0, 1))
def test_bytes_hash_as_in_java(keys, seed):
    assert hashing.hash_bytes(column(keys), seed).tolist() == [
        java_hash(signed(key), seed) for key in keys
    ]


def test_keys_may_be_longer_than_the_hash_window():
    keys = [b"a", bytes(range(256)) * 600, b"", b"\xfe" * 65_536, b"xy" * 20_000, b"z" * 40_000]
    assert hashing.hash_bytes(column(keys), 1).tolist() == [java_hash(signed(k), 1) for k in keys]


@given(st.lists(st.text(), min_size=1))
def test_strings_hash_over_utf16(texts):
    assert hashing.hash_strings(column([text.encode() for text in texts])).tolist() == [
        java_hash(memoryview(text.encode("utf-16-le")).cast("H"), 0) for text in texts
    ]


def test_key_fields_hash_invalid_utf8_as_replaced():
    hashes = KeyFieldPartitioner(fields("-k1,1")).hash(column([b"a\xff", "a\ufffd".encode()]))
    assert hashes[0] == hashes[1]


@given(KEYS, st.lists(SPECS, min_size=1, max_size=3))
def test_key_fields_hash_the_parts_in_a_row(keys, specs):
    assert KeyFieldPartitioner(KeyFields(tuple(specs))).hash(column(keys)).tolist() == [
        java_hash(signed(b"".join(part_of(key, spec) or b"" for spec in specs)), 0) for key in keys
    ]


@given(KEYS, st.lists(SPECS, min_size=1, max_size=3))
def test_sort_keys_order_as_the_specs_do(keys, specs):
    expected = list(keys)
    for spec in reversed(specs):
        parts = {key: part_of(key, spec) for key in keys}
        expected.sort(key=lambda k: (parts[k] is not None, parts[k] or b""), reverse=spec.reverse)
    assert in_order(keys, KeyFields(tuple(specs))) == expected


@given(st.lists(st.from_regex(r"-?[019]{1,22}(\.[019]{0,4})?", fullmatch=True), min_size=1))
def test_numbers_order_by_value(texts):
    keys = [f"x.{number}\t{text}".encode() for number, text in enumerate(texts)]
    for options, reverse in (("-k2,2n", False), ("-k 2 -nr", True)):
        expected = sorted(keys, key=lambda key: Decimal(key.split()[1].decode()), reverse=reverse)
        assert in_order(keys, fields(options)) == expected


def test_what_is_not_quite_a_number_orders_as_in_hadoop():
    keys = b"|-10|-2| 10|+5|0|abc|xyz|.5|1|1e3|1.5|2|12|12kg|12lb|12.5".split(b"|")
    assert in_order(keys[::-1], fields("-n")) == keys


def test_flags_apply_only_to_specs_with_none_of_their_own():
    specs, ignored = parse_specs("-r -k1,1 -k2.3n,4.5 -rn")
    assert specs == [KeySpec(1, 1, 1, 0, reverse=True), KeySpec(2, 3, 4, 5, numeric=True)]
    assert ignored == ["-rn"]


def test_a_long_separator_shifts_later_fields_as_in_hadoop():
    located = fields("-k1,1 -k2,2 -k3,3", b"::").locate(column([b"ab::cd::ef"]))
    parts = [bytes(part.data[part.starts[0] : part.ends[0]]) for _, part in located]
    assert parts == [b"ab", b"cd:", b"f"]


def test_commands_and_path_lists_are_cut_as_in_hadoop():
    assert split_command("""a"b c"d '' 'x "y"' "open end""") == [
        "a",
        "b c",
        "d",
        'x "y"',
        "open end",
    ]
    assert split_paths("a,b{c,{d,e}}f,,g") == ["a", "b{c,{d,e}}f", "g"]
