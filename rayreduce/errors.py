"""Errors. Each message names the cause and the mend."""

import errno
import re
from collections.abc import Iterable, Iterator

from rayreduce.masking.shortening import beginning, shortened

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
"""The `errno` of a write to a full disk, or past a quota."""

# In a location, as `fs.uris.absolute` spells it: a login with a password, and the options. In a
# WebHDFS request: the token. A record's next field, after a host or a port, is no login.
_SECRETS = re.compile(
    r"""(?<=://)[^/\s:@,;|'"\\]*:(?!\d{1,5}[,;|'"\\])[^/\s@]*@"""
    r"|;\?[\w%&=+.~-]*|(?<=[?&]delegation=)[\w%=-]+"
)

RECORD_LIMIT = 20_000
"""The most characters in which an error shows a record."""

_BRIEF = 200
_DEEPEST = 20
_BRACKETS = {list: "[]", tuple: "()", set: "{}", dict: "{}"}


def shown(text: str) -> str:
    """A location, or a message that names some, without their passwords and options."""
    return _SECRETS.sub("", text) if "://" in text else text


class RayReduceError(Exception):
    """Something that the user can mend. Raised inside a task, it ends the job without a retry."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(shown(each) if isinstance(each, str) else each for each in args))


class JobFailed(RayReduceError):
    """A job began and did not finish. It left no output.

    Its `__cause__` is the exception that the job's own code raised, where that can be had.
    """

    def __init__(self, *args: object, job_id: str | None = None) -> None:
        super().__init__(*args)
        self.job_id = job_id


class JobCancelled(JobFailed):
    """A job was stopped on request."""


class OutputMisused(RayReduceError):
    """A named output was not used as the job has it. It is no record's fault."""


class LoadFailed(Exception):
    """A broadcast's `load` raised. It is no record's fault, and another attempt may do better."""


def brief(value: object, limit: int = _BRIEF) -> str:
    """A user's value as it appears in a message: its `repr`, in about `limit` characters.

    If it is longer, its long fields lose their middles, and only then does it lose its last fields.
    """
    if type(value) not in _BRACKETS:
        return _field(value, limit)
    for longest in (limit, limit // 4, limit // 20):
        text = ""
        for piece in _pieces(value, max(longest, 40), _DEEPEST):
            text += piece
            if len(text) > limit:
                break
        else:
            return text
    return f"{beginning(text, limit)}..."


def in_full(record: object) -> str:
    """The record on which something failed."""
    return brief(record, RECORD_LIMIT)


def _pieces(value: object, longest: int, depth: int) -> Iterator[str]:
    """A piece at a time, since a value may be far too large to print."""
    if not (isinstance(value, Iterable) and (brackets := _BRACKETS.get(type(value))) and value):
        yield _field(value, longest)
    elif not depth:
        yield "...".join(brackets)
    else:
        yield brackets[0]
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from _pieces(item, longest, depth - 1)
            if isinstance(value, dict):
                yield ": "
                yield from _pieces(value[item], longest, depth - 1)
        yield ",)" if isinstance(value, tuple) and len(value) == 1 else brackets[1]


def _field(value: object, longest: int) -> str:
    if type(value) is str:
        return repr(shortened(value, longest))
    if type(value) is bytes:
        return repr(shortened(value.decode("latin-1"), longest).encode("latin-1"))
    try:
        return shortened(repr(value), longest)
    except Exception:  # a faulty __repr__, or an int of thousands of digits
        return f"<{'a very large' if isinstance(value, int) else 'a'} {type(value).__name__}>"
