"""Finds secrets in text: those of an environment by value, and others by their shape."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from urllib.parse import quote, unquote

from rayreduce.context import Counters
from rayreduce.scheduler.status import JobStatus, StageStatus
from rayreduce.scheduler.totals import nest

MASK = "***"

_SHORTEST = 6  # a shorter value would be found inside ordinary words and numbers
_SECRET_PARTS = ("PASSWORD", "PASSWD", "PASSPHRASE", "SECRET", "CREDENTIAL", "APIKEY", "AUTHTOKEN")
_SECRET_WORDS = {"TOKEN", "KEY", "PASS", "PWD", "PW", "AUTH", "COOKIE", "DSN", "WEBHOOK"}
_POINTERS = {"FILE", "PATH", "DIR", "SOCK", "MODE", "TYPE"}  # as in AWS_WEB_IDENTITY_TOKEN_FILE

# Each has a text that it cannot match without, which is far quicker to look for. A password may
# hold "/" and "@", as people paste them.
_USER = r"""://([^\s/@:"<>]{0,256}:[^\s"<>]{0,1024}|[^\s/"'<>]{1,1024})@"""
_PARAMETER = "token|secret|passw|pwd|sig|key|credential|auth"
_SHAPES = [
    ("://", _USER, f"://{MASK}@"),
    ("=", rf"""([?&;][\w.-]{{0,40}}(?i:{_PARAMETER})[\w.-]{{0,40}}=)[^\s&;"'<>]+""", rf"\1{MASK}"),
    ("=", r"""(=(?i:(?<=password=)|(?<=passwd=)))('[^'\n]*'|"[^"\n]*"|[^\s&;"']+)""", f"={MASK}"),
    ("Bearer ", r"Bearer [\w.~+/=-]{16,}", f"Bearer {MASK}"),
]


def environment_secrets(environ: Mapping[str, str | None] | None = None) -> set[str]:
    """The values of variables that are named like secrets, and the passwords of URLs in any."""
    found: set[str] = set()
    for name, value in (os.environ if environ is None else environ).items():
        if value and _names_a_secret(name):
            found.update((value, *value.splitlines()))
        if value:
            found |= url_secrets(value)
    return found


def url_secrets(text: str) -> set[str]:
    users = re.findall(_USER, text) if "://" in text and "@" in text else ()
    passwords = {user.partition(":")[2] for user in users}
    return passwords | set(map(unquote, passwords))


@lru_cache(1024)
def _names_a_secret(name: str) -> bool:
    words = name.upper().replace("-", "_").split("_")
    if name == "PWD" or words[-1] in _POINTERS:
        return False
    return not _SECRET_WORDS.isdisjoint(words) or any(p in name.upper() for p in _SECRET_PARTS)


class Redactor:
    """Makes text fit to store: without secrets, and valid Unicode."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets: list[str] = []
        self.learn(secrets)

    def learn(self, secrets: Iterable[str]) -> None:
        known = set(self._secrets)
        for secret in map(str.strip, secrets):
            if len(secret) >= _SHORTEST:
                known |= {secret, repr(secret)[1:-1], quote(secret, "", errors="replace")}
        self._secrets = sorted(known, key=len, reverse=True)  # one may be part of another

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        for sign, shape, masked in _SHAPES:
            if sign in text:
                text = re.sub(shape, masked, text)
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    def status(self, job: JobStatus) -> JobStatus:
        return replace(
            job,
            name=self(job.name),
            error=job.error and self(job.error),
            inputs=tuple(map(self, job.inputs)),
            output=self(job.output),
            counters=self._counters(job.counters),
            stages=tuple(map(self._stage, job.stages)),
            settings=tuple(
                replace(s, name=self(s.name), shown={k: self(v) for k, v in s.shown.items()})
                for s in job.settings
            ),
            profile=tuple(line._replace(source=self(line.source)) for line in job.profile),
        )

    def _stage(self, stage: StageStatus) -> StageStatus:
        return replace(
            stage,
            name=self(stage.name),
            counters=self._counters(stage.counters),
            heavy_keys=tuple(load._replace(key=self(load.key)) for load in stage.heavy_keys),
            bad_records=tuple(map(self, stage.bad_records)),
        )

    def _counters(self, counters: Counters) -> Counters:
        return nest(
            ((self(group), self(name)), value)
            for group, named in counters.items()
            for name, value in named.items()
        )
