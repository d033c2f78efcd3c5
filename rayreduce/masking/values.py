"""Secrets whose values are known."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

from rayreduce.masking.named import Span
from rayreduce.masking.names import is_secret_variable
from rayreduce.masking.shapes import logins, shaped_secrets

_SHORTEST = 6  # a shorter value would be found inside ordinary words and numbers
_SHORTEST_PIECE = 12
_WORD = r"[a-z]{1,12}"
_TOKEN = r"(?!/)[\w+/=.~-]{16,}"  # unlike a URL or a path, its two ends are distinctive


def environment_secrets(environ: Mapping[str, str | None] | None = None) -> set[str]:
    """The values of variables that are named like secrets, and the passwords of URLs in any."""
    found: set[str] = set()
    for name, value in (os.environ if environ is None else environ).items():
        if value and is_secret_variable(name):
            found.update((value, *value.splitlines()))
        if value:
            found |= url_secrets(value)
    return found


def url_secrets(text: str) -> set[str]:
    passwords = {login[2] for login in logins(text) if login[2]}
    return passwords | set(map(unquote, passwords))


def secrets_in(text: str) -> set[str]:
    """The secrets in a command line or a setting, so that they can be masked elsewhere by value."""
    return {text[start:end].strip("'\"") for start, end in shaped_secrets(text)} | url_secrets(text)


class KnownSecrets:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._whole: frozenset[str] = frozenset()
        self._tokens: frozenset[str] = frozenset()
        self.learn(secrets)

    def learn(self, secrets: Iterable[str]) -> None:
        """Add secrets, and their escaped forms in a `repr` or a URL."""
        for secret in map(str.strip, secrets):
            if len(secret) >= _SHORTEST and secret not in self._whole:
                self._whole |= {secret, repr(secret)[1:-1], quote(secret, "", errors="replace")}
                if re.fullmatch(_TOKEN, secret):
                    self._tokens |= {secret}

    def spans(self, text: str) -> Iterator[Span]:
        for secret in self._whole:
            if secret in text:
                # If the password is a word, such as "postgres", leave "postgresql" alone.
                ending = "(?![a-z])" if re.fullmatch(_WORD, secret) else ""
                yield from (found.span() for found in re.finditer(re.escape(secret) + ending, text))
        for token in self._tokens:  # the user's code or a library may have printed only a part
            if token[:_SHORTEST_PIECE] in text:
                yield from _beginnings(token, text)
            if token[-_SHORTEST_PIECE:] in text:
                for start, end in _beginnings(token[::-1], text[::-1]):
                    yield len(text) - end, len(text) - start


def _beginnings(token: str, text: str) -> Iterator[Span]:
    """The spans where `text` has a prefix of `token` of at least `_SHORTEST_PIECE` characters."""
    end = 0
    while (start := text.find(token[:_SHORTEST_PIECE], end)) >= 0:
        end = start + _SHORTEST_PIECE
        stop = min(start + len(token), len(text))
        while end < stop and text[end] == token[end - start]:
            end += 1
        yield start, end
