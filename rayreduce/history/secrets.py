"""Finds secrets in text: those of an environment by value, and others by their shape."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from urllib.parse import quote, unquote

from rayreduce.context import Counters
from rayreduce.history.wording import BUILT_IN_GROUPS
from rayreduce.scheduler.status import JobStatus, StageStatus
from rayreduce.scheduler.totals import nest

MASK = "***"

_SHORTEST = 6  # a shorter value would be found inside ordinary words and numbers
_SECRET_PARTS = ("PASSWORD", "PASSWD", "PASSPHRASE", "SECRET", "CREDENTIAL", "APIKEY", "AUTHTOKEN")
_SECRET_WORDS = {"TOKEN", "KEY", "PASS", "PWD", "PW", "AUTH", "COOKIE", "DSN", "WEBHOOK"}
_NOT_SECRET = re.compile(  # as in AWS_WEB_IDENTITY_TOKEN_FILE and SORT_KEY
    r"^PWD$|_(FILE|PATH|DIR|DIRECTORY|SOCK|MODE|TYPE|METHOD|COLUMN|FIELD|LIMIT)$"
    r"|^(SORT|JOIN|GROUP|PARTITION)_KEY$"
)
_WORD = re.compile(r"[a-z]{1,12}")

# Each has a text that it cannot match without, which is far quicker to look for. A password may
# hold "/" and "@", as people paste them, but in http://host:80/ann@example.com there is none.
_PORT = r"(?:(?<=http://)|(?<=https://))[\w.-]{1,256}:\d{1,5}[/?]"
_USER = rf"""://(?!{_PORT})([^\s/:?"<>]{{0,256}}:[^\s"<>]{{0,1024}}|[^\s/?,"'<>]{{1,1024}})@"""
_PARAMETER = (
    r"(?:secret|passw|credential)[\w.-]{0,40}"
    r"|(?:token|pwd|sig|signature|key|key_?id|auth|authorization)(?:[\d_.-][\w.-]{0,40})?"
)
_SHAPES = [
    ("://", _USER, f"://{MASK}@"),
    ("=", rf"""([?&;][\w.-]{{0,40}}(?i:{_PARAMETER})=)[^\s&;"'<>]+""", rf"\1{MASK}"),
    ("=", r"""(=(?i:(?<=password=)|(?<=passwd=)))('[^'\n]*'|"[^"\n]*"|[^\s&;"']+)""", f"={MASK}"),
    ("Bearer ", r"Bearer [\w.~+/=-]{16,}", f"Bearer {MASK}"),
]
# As `env` and `print(os.environ)` show a variable, which may be one that only the task has.
_VARIABLE = re.compile(r"""(?<!\w)(([A-Z]{1,40}_[A-Z\d_]{1,80})(?:=['"]?|['"]: ['"]))[^\s'"]{6,}""")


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
    name = name.upper().replace("-", "_")
    if _NOT_SECRET.search(name):
        return False
    return not _SECRET_WORDS.isdisjoint(name.split("_")) or any(p in name for p in _SECRET_PARTS)


def _without(secret: str, text: str) -> str:
    """A password that is a word, such as "postgres", is not what "postgresql" begins with."""
    if _WORD.fullmatch(secret):
        return re.sub(f"{secret}(?![a-z])", MASK, text)
    return text.replace(secret, MASK)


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
            if secret in text:
                text = _without(secret, text)
        for sign, shape, masked in _SHAPES:
            if sign in text:
                text = re.sub(shape, masked, text)
        if "_" in text:
            text = _VARIABLE.sub(lambda m: m[1] + MASK if _names_a_secret(m[2]) else m[0], text)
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
            ((group, name) if group in BUILT_IN_GROUPS else (self(group), self(name)), value)
            for group, named in counters.items()
            for name, value in named.items()
        )
