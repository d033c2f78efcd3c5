"""Sizes in bytes, from and to the text that people write."""

import re

from rayreduce.errors import RayReduceError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?b)?|b)?", re.IGNORECASE)


def parse_size(size: int | str, setting: str) -> int:
    """Bytes in `64MiB`, `1.5 GB` or `4096`. A bare `k`, `m` or `g` is binary, as in Hadoop."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, suffix = match.groups()
        unit = (1000 if suffix == "b" else 1024) ** (" kmgt".index(prefix) if prefix else 0)
        if (parsed := int(float(number) * unit)) > 0:
            return parsed
    raise RayReduceError(f'{setting} must be a positive size, such as "64MiB", not {size!r}.')


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
