"""The scheduler's time."""

import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Seconds since the epoch, from a clock that never goes back."""
    return _EPOCH + time.monotonic()
