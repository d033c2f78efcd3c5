"""Errors, and how they show locations and records. Each message gives the cause and the fix."""

import errno
import re
from collections.abc import Iterable, Iterator

from rayreduce.masking.shortening import beginning, shortened

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
"""The `errno` of a write to a full disk, or past a quota."""

# Matches `user:password@` and the options in a location as `fs.uris.absolute` writes it, and the
# token in a WebHDFS request. Text such as `://host:80,a@b`, where the next field of a record
# follows a host or a port, is not taken for a login.
_SECRETS = re.compile(
    r"""(?<=://)[^/\s:@,;|'"\\]*:(?!\d{1,5}[,;|'"\\])[^/\s@]*@"""
    r"|;\?[\w%&=+.~-]*|(?<=[?&]delegation=)[\w%=-]+"
)

RECORD_LIMIT = 20_000
"""The most characters of a record that an error shows."""

_BRIEF = 200
_DEEPEST = 20
_BRACKETS = {list: "[]", tuple: "()", set: "{}", dict: "{}"}


def shown(text: str) -> str:
    """`text` with passwords and options removed from every location in it."""
    return _SECRETS.sub("", text) if "://" in text else text


class RayReduceError(Exception):
    """An error that the user can fix. Raised inside a task, it ends the job without a retry."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(shown(each) if isinstance(each, str) else each for each in args))


class JobFailed(RayReduceError):
    """A job began and did not finish. It left no output.

    Its `__cause__` is the exception that the job's own code raised, if that is available.
    """

    def __init__(self, *args: object, job_id: str | None = None) -> None:
        super().__init__(*args)
        self.job_id = job_id


class JobCancelled(JobFailed):
    """A job was stopped on request."""


class OutputMisused(RayReduceError):
    """A named output was used in a way that the job does not declare. Never a bad record."""


class LoadFailed(Exception):
    """A broadcast's `load` raised. The attempt is retried, and no record is counted as bad."""


def brief(value: object, limit: int = _BRIEF) -> str:
    """A user's value as it appears in a message: its `repr`, in about `limit` characters.

    To fit, long fields are first shortened in the middle. If that is not enough, the end is cut.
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
    """Like `brief`, with a higher limit, for the record that caused an error."""
    return brief(record, RECORD_LIMIT)


def _pieces(value: object, longest: int, depth: int) -> Iterator[str]:
    """Yield the `repr` of `value` in pieces, since the whole may be far too large to build."""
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
