"""Drivers in processes of their own, for tests that harm a driver or its Ray."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

# A script finds these names, and the paths that the test passes as `numbers`, `output` and `gate`.
_PRELUDE = """
import os, signal, sys
from pathlib import Path
import psutil, pytest
import rayreduce as rr
from gates import Gate
from helpers import is_cleaned_up
from rayreduce import session
from tallies import assert_right, tally

numbers, output = map(Path, sys.argv[1:3])
gate = Gate.__new__(Gate)
gate.folder = Path(sys.argv[3])
held = tally(in_reduce=lambda _, gate=gate: gate.wait())
"""


def _default_signals():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def python(*arguments, **environ):
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=_default_signals,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def started(script, numbers, output, gate, **environ):
    code = _PRELUDE + textwrap.dedent(script)
    return python("-c", code, numbers, output, gate.folder, **environ)


def passes(script, numbers, output, gate, **environ):
    """Run a script that must succeed, and return its stderr."""
    with started(script, numbers, output, gate, **environ) as process:
        _, errors = process.communicate()
    assert process.returncode == 0, errors
    return errors
