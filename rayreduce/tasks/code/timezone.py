"""A process's local time zone, in a form that means the same on another machine."""

import os
import tempfile
import time
import zoneinfo
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SYSTEM = "/etc/localtime"
_MAX_BYTES = 1 << 16


class Zone(NamedTuple):
    name: str
    """The zone's name, in the form of the TZ variable."""
    rules: bytes
    """The content of the zone's file. Empty if the name is itself a rule."""


def current() -> Zone:
    if (name := os.environ.get("TZ")) is not None:
        return Zone(name, _rules(name))
    return Zone(os.path.realpath(_SYSTEM).rpartition("zoneinfo/")[2], _rules(_SYSTEM))


def adopt(zone: Zone) -> None:
    if current() != zone:
        name = zone.name
        if _rules(name) != zone.rules:  # this machine lacks the zone, or has other rules for it
            name = os.path.join(tempfile.gettempdir(), "localtime")
            Path(name).write_bytes(zone.rules)
        os.environ["TZ"] = name
    time.tzset()


def _rules(name: str) -> bytes:
    for folder in zoneinfo.TZPATH or ("",):
        with suppress(OSError), open(os.path.join(folder, name.removeprefix(":")), "rb") as file:
            return file.read(_MAX_BYTES)
    return b""
