"""From a path or a URI to the `pyarrow.fs` file system that holds it.

A location is always a `str`: an absolute local path, or `scheme://...`. Nothing in it is
percent-decoded, so a file's name means the same on every store.
"""

import os
import pkgutil
import re
from functools import cache
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from rayreduce.errors import RayReduceError

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_UNDECODED = re.compile(r"[\ud800-\udfff]")  # how Python holds a name's bytes that are not UTF-8

# File systems of our own, as `module:factory`. They live in higher layers and load on first use.
_OWN_SCHEMES = {"rrfs": "rayreduce.blockstore.filesystem:arrow_filesystem"}


def absolute(location: str | os.PathLike[str]) -> str:
    """The form of a location that means the same in any working directory."""
    text = os.fspath(location)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"), errors="surrogateescape")
    if not text:
        raise RayReduceError("A path is empty. Name a file, a folder or a URI.")
    if text[:6].lower() == "rrfs:/":  # one spelling, so that locations can be compared
        return "rrfs:///" + "/".join(name for name in text[6:].split("/") if name not in ("", "."))
    return text if _URI.match(text) else os.path.abspath(os.path.expanduser(text))


def is_local(location: str) -> bool:
    return not _URI.match(location)


def join(location: str, *names: str) -> str:
    return "/".join((location.removesuffix("/"), *names))


def resolve(location: str) -> tuple[pa.fs.FileSystem, str]:
    """The file system of an absolute location, and its path there."""
    if _UNDECODED.search(location):
        raise RayReduceError(f"The name {location!r} is not UTF-8. Rename it.")
    if not (match := _URI.match(location)):
        return pa.fs.LocalFileSystem(), location
    scheme, authority, path = match.groups()
    filesystem, root = _connect(scheme.lower(), authority)
    return filesystem, (root.rstrip("/") + path).rstrip("/") or "/"


@cache
def _connect(scheme: str, authority: str) -> tuple[pa.fs.FileSystem, str]:
    if scheme in _OWN_SCHEMES:
        return pkgutil.resolve_name(_OWN_SCHEMES[scheme])(), f"/{authority}"
    try:
        filesystem, root = pa.fs.FileSystem.from_uri(f"{scheme}://{authority}/")
    except (pa.ArrowException, OSError, ValueError) as error:
        told = str(error).replace(authority, authority.rpartition("@")[2])  # not the password
        raise RayReduceError(
            f"Cannot open {scheme}:// locations: {told}. If it is a database, use rr.SqlInput."
        ) from None
    return filesystem, root
