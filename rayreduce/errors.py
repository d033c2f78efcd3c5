"""Errors. Each message names the cause and the mend."""

import errno
import re
import reprlib

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
"""The `errno` of a write to a full disk, or past a quota."""

# In a location, as `fs.uris.absolute` spells it: a login with a password, and the options. In a
# WebHDFS request: the token.
_SECRETS = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@]*@|;\?[\w%&=+.~-]*|(?<=[?&]delegation=)[\w%=-]+")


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


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def brief(value: object) -> str:
    """A user's key or record as it appears in a message: escaped, and cut if long."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python will not print an int of thousands of digits
        return f"<a very large {type(value).__name__}>"
