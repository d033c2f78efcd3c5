"""A command's stderr: counters, statuses and a log."""

import re
import sys
from collections import Counter

from rayreduce.context import Counters, context
from rayreduce.errors import brief
from rayreduce.masking.shortening import ending
from rayreduce.sizes import KiB

_TAIL_LINES, _TAIL_BYTES = 20, 4 * KiB
_LONGEST_LINE = 64 * KiB  # an endless line is logged in pieces
_COUNTER = re.compile(r"counter:([^,]*),([^,]*),([+-]?[0-9]{1,19})")
# renamed, so as not to clash with the engine's groups.
_RENAMED_GROUPS = {"job": "script.job", "task": "script.task"}


def reported(counters: Counters) -> Counters:
    """The counters that scripts reported, in the groups that they named."""
    named = {kept: group for group, kept in _RENAMED_GROUPS.items()}
    return {named.get(g, g): values for g, values in counters.items() if g not in _RENAMED_GROUPS}


class Reporter:
    """Acts on `reporter:counter:GROUP,NAME,AMOUNT` and `reporter:status:TEXT`; logs the rest."""

    def __init__(self, prefix: str = "reporter:", *, listens: bool = True) -> None:
        self._prefix = prefix.encode("utf-8", "surrogateescape")
        self._listens = listens
        self._task = context()
        self._unfinished = self._tail = b""
        self._has_warned = False

    def read(self, data: bytes) -> None:
        """Process the next bytes of stderr. Empty bytes mark its end."""
        text, self._unfinished = self._unfinished + data, b""
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if data and len(text) - end < _LONGEST_LINE:
            text, self._unfinished = text[:end], text[end:]
        if self._prefix in text:
            text = self._apply_reports(text.splitlines())
        if text:
            # Keep extra, so that a secret at the cut can still be found.
            self._tail = (self._tail + text)[-4 * _TAIL_BYTES :]
            sys.stderr.write(text.decode(errors="replace"))

    def tail(self) -> list[str]:
        """The last lines of the log."""
        return ending(self._tail.decode(errors="replace"), _TAIL_BYTES).splitlines()[-_TAIL_LINES:]

    def _apply_reports(self, lines: list[bytes]) -> bytes:
        """Act on the lines that are reports, and return the others."""
        log = [line for line in lines if not line.startswith(self._prefix)]
        # Scripts count record by record, so most reports repeat. The latest status must come last.
        for line, times in reversed(Counter(reversed(lines)).items()):
            if self._listens and line.startswith(self._prefix):
                report = line.removeprefix(self._prefix).decode(errors="replace")
                if not self._apply(report, times) and not self._has_warned:
                    self._has_warned = True
                    log.append(f"Ignored a malformed report, {brief(report)}.".encode())
        return b"\n".join([*log, b""])

    def _apply(self, report: str, times: int) -> bool:
        kind, colon, text = report.partition(":")
        if kind == "status" and colon:
            self._task.set_status(text.strip())
        elif counted := _COUNTER.fullmatch(f"{kind}:{text.strip()}"):
            if not -(2**63) <= (amount := int(counted[3])) < 2**63:
                return False
            group = _RENAMED_GROUPS.get(counted[1], counted[1])
            self._task.counter(group, counted[2]).add(amount * times)
        else:
            return False
        return True
