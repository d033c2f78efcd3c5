"""Unpickles lists of floats of one length all at once, in half the time that pickle takes.

Their pickles are alike but for the floats, each of which is an opcode and eight bytes.
"""

import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_ROWS = 64  # to pay for the look
_AROUND, _EACH = 16, 9  # bytes of a pickle: the head and tail together, and a float
_HEAD = 15  # bytes before the first float's own
_LENGTHS = range(4, 1001)  # pickle marks off longer lists in thousands


def float_lists(offsets: NDArray[np.int64], data: NDArray[np.uint8]) -> list[Any] | None:
    """The pickles between these offsets, if that is what they all are."""
    if (count := len(offsets) - 1) < _LEAST_ROWS:
        return None
    size = int(offsets[1] - offsets[0])
    length, odd = divmod(size - _AROUND, _EACH)
    if odd or length not in _LENGTHS or (np.diff(offsets) != size).any():
        return None
    model = np.frombuffer(pickle.dumps([0.0] * length, 5), np.uint8)
    rows = data[offsets[0] : offsets[-1]].reshape(count, size)
    opcodes = slice(_HEAD + 8, -2, _EACH)
    if len(model) != size or any(
        (rows[:, part] != model[part]).any() for part in (slice(_HEAD), opcodes, slice(-2, None))
    ):
        return None
    floats = np.ndarray((count, length), ">f8", rows, _HEAD, (size, _EACH))
    return floats.astype(np.float64).tolist()  # type: ignore[no-any-return]
