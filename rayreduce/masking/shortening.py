"""Masks text, whole or as it is cut."""

import os
from functools import lru_cache

from rayreduce.masking.shapes import shaped_secrets
from rayreduce.masking.values import KnownSecrets, environment_secrets

MASK = "***"

_MARGIN = 8192  # characters past a cut in which a secret that it crosses can be recognised


def masked(text: str, known: KnownSecrets, start: int = 0, stop: int | None = None) -> str:
    """`text[start:stop]`, without any part of a secret that the whole text shows."""
    stop = len(text) if stop is None else stop
    pieces: list[str] = []
    position = start
    for first, end in sorted((*known.spans(text), *shaped_secrets(text))):
        if end > position and first < stop:
            if first > position or not pieces:
                pieces += text[position:first], MASK
            position = end
    return "".join(pieces) + text[position:stop]


def beginning(text: str, limit: int) -> str:
    """At most `limit` characters. If that is not all, they hold no secret."""
    if len(text) <= limit:
        return text
    return masked(text[: limit + _MARGIN], _known_here(), 0, limit)[:limit]


def ending(text: str, limit: int) -> str:
    """As `beginning`, from the other end."""
    if len(text) <= limit:
        return text
    window = text[-limit - _MARGIN :]
    return masked(window, _known_here(), len(window) - limit)[-limit:]


def shortened(text: str, limit: int, gap: str = "...") -> str:
    """At most `limit` characters, with `gap` for the middle."""
    if len(text) <= limit:
        return text
    half = (limit - len(gap)) // 2
    if len(text) <= limit + 2 * _MARGIN:  # one search is quicker, and may be all that it takes
        text = masked(text, _known_here())
        return text if len(text) <= limit else text[:half] + gap + text[-half:]
    return beginning(text, half) + gap + ending(text, half)


def _known_here() -> KnownSecrets:
    return _known_in(tuple(os.environ.items()))


@lru_cache(1)
def _known_in(environ: tuple[tuple[str, str], ...]) -> KnownSecrets:
    return KnownSecrets(environment_secrets(dict(environ)))
