"""The scheduler's time."""

import time

_EPOCH = time.time() - time.monotonic()


def now() -> float:
    """Seconds since the epoch, which never go back."""
    return _EPOCH + time.monotonic()
