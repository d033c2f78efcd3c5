"""Printing users' text safely, so that it cannot send control codes to the terminal."""

import re
import sys
from contextlib import suppress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with every control character but tab and newline spelled out as an escape."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def tell(text: str) -> None:
    """Print a line on stderr, unless that is closed."""
    with suppress(OSError, ValueError):
        print(printable(text), file=sys.stderr, flush=True)
