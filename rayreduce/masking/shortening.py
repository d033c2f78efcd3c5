"""Masks secrets in text, and shortens text without leaving part of a secret."""

import os
from functools import lru_cache

from rayreduce.masking.shapes import shaped_secrets
from rayreduce.masking.values import KnownSecrets, environment_secrets

MASK = "***"

_MARGIN = 8192  # characters searched past a cut, to recognise a secret that crosses it


def masked(text: str, known: KnownSecrets, start: int = 0, stop: int | None = None) -> str:
    """`text[start:stop]`, masked. Secrets are looked for in all of `text`."""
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
    """At most the first `limit` characters. They are masked only if the text is cut."""
    if len(text) <= limit:
        return text
    return masked(text[: limit + _MARGIN], _known_secrets(), 0, limit)[:limit]


def ending(text: str, limit: int) -> str:
    """At most the last `limit` characters. They are masked only if the text is cut."""
    if len(text) <= limit:
        return text
    window = text[-limit - _MARGIN :]
    return masked(window, _known_secrets(), len(window) - limit)[-limit:]


def shortened(text: str, limit: int, gap: str = "...") -> str:
    """At most `limit` characters, with `gap` in place of the middle."""
    if len(text) <= limit:
        return text
    half = (limit - len(gap)) // 2
    if len(text) <= limit + 2 * _MARGIN:  # one search is quicker, and masking may make it fit
        text = masked(text, _known_secrets())
        return text if len(text) <= limit else text[:half] + gap + text[-half:]
    return beginning(text, half) + gap + ending(text, half)


def _known_secrets() -> KnownSecrets:
    return _secrets_of(tuple(os.environ.items()))


@lru_cache(1)
def _secrets_of(environ: tuple[tuple[str, str], ...]) -> KnownSecrets:
    return KnownSecrets(environment_secrets(dict(environ)))
