import pytest

from rayreduce import RayReduceError
from rayreduce.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [(5, 5), ("5", 5), ("5 B", 5), ("64MiB", 64 << 20), ("1.5 gb", 1_500_000_000), ("2k", 2048)],
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text, "split_size") == size


@pytest.mark.parametrize("text", [0, -1, "", "MiB", "1,5 GB", "4 bananas", True, None])
def test_anything_else_names_the_setting(text):
    with pytest.raises(RayReduceError, match="split_size must be a positive size"):
        parse_size(text, "split_size")


def test_sizes_print_in_binary_units():
    assert [format_size(n) for n in (0, 1536, 5 << 40)] == ["0 B", "1.5 KiB", "5.0 TiB"]
