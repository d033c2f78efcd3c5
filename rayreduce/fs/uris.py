"""How locations are spelled.

A location is always a `str`: an absolute local path, or `scheme://login@host;?options/path`. The
options stand before the path, so that a name can be joined to any location. Nothing in the path is
percent-decoded, so a file's name means the same on every store.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

from rayreduce.errors import RayReduceError, shown

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(//?)")
_LOGIN = re.compile(r"([^/:\[]*):(.*?)@(?=[^@/]*(?:/|\Z))", re.DOTALL)
_HOST_AND_PORT = re.compile(r"[^/:]*:\d+(?:[/?]|\Z)")
_OPTION = re.compile(r"\?(?=\w[\w.-]*=)")  # any other question mark is a wildcard
_UNDECODED = re.compile(r"[\ud800-\udfff]")  # how Python holds a name's bytes that are not UTF-8
_OPTIONS = ";?"

_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
_BUCKETS = ("s3", "gs")
_WEB = ("http", "https")
_KNOWN = (*_ALIASES, *_BUCKETS, *_WEB, "file", "rrfs", "hdfs", "webhdfs", "swebhdfs")
_EMBEDDED_URI = re.compile(f"/({'|'.join(_KNOWN)}):(?=/)")
_RAYS_CACHE = re.compile(r"/session_[^/]*/runtime_resources/")


class Address(NamedTuple):
    """The parts of a URI that say which store it is in. The first two are percent-encoded."""

    login: str
    query: str
    scheme: str
    host: str

    @property
    def credentials(self) -> tuple[str, str]:
        user, _, password = self.login.partition(":")
        return unquote(user), unquote(password)

    def options(self, *known: str) -> dict[str, str]:
        pairs = (option.partition("=") for option in self.query.split("&") if option)
        options = {name: unquote(value) for name, _, value in pairs}
        if unknown := options.keys() - known:
            raise RayReduceError(
                f"{self.scheme}:// locations have no option {min(unknown)!r}, only "
                f"{', '.join(known)}. For a question mark in a name, write [?]."
            )
        return options


def absolute(location: str | os.PathLike[str]) -> str:
    """Normalise a path or URI so that it means the same in any working directory."""
    if not (text := os.fspath(location)):
        raise RayReduceError("A path is empty. Name a file, a folder or a URI.")
    if not (match := _SCHEME.match(text)):
        return _absolute_path(text)
    scheme, rest, has_one_slash = match[1].lower(), text[match.end() :], match[2] == "/"
    if has_one_slash and scheme not in _KNOWN and os.path.isdir(f"{match[1]}:"):
        return _absolute_path(text)
    if scheme == "file":
        path = "/" + rest if has_one_slash else re.sub("^localhost(?=/)", "", rest)
        return _absolute_path(unquote(path, errors="surrogateescape") or "/")
    if scheme == "rrfs":
        return "rrfs:///" + "/".join(name for name in rest.split("/") if name not in ("", "."))
    if scheme == "hdfs" and has_one_slash:  # Hadoop's spelling of a path on the default NameNode
        if not isinstance(location, str):
            raise RayReduceError(f"pathlib has dropped a slash from {text}. Pass it as a str.")
        rest = "/" + rest
    return _absolute_uri(_ALIASES.get(scheme, scheme), rest)


def absolute_output(location: str | os.PathLike[str]) -> str:
    """Like `absolute`, but refuses Ray's copy of the working directory, which Ray later deletes."""
    if is_local(output := absolute(location)) and _RAYS_CACHE.search(os.path.realpath(output)):
        raise RayReduceError(
            f"The output {output} is in Ray's copy of the working directory, which Ray deletes "
            "and never sends back. Use rrfs:///output, a URI such as s3://, or the absolute path "
            "of a folder that every node mounts."
        )
    return output


def _absolute_path(path: str) -> str:
    path = os.path.expanduser(path)
    if (uri := _EMBEDDED_URI.search(path)) and not os.path.isdir(path[: uri.end()]):
        raise RayReduceError(
            f"A local path holds the start of a URI, {uri[1]}:/. Pass the URI by itself, as a str."
        )
    before, up, after = f"{path}/".rpartition("/../")
    # After a link, `..` means the parent of its target, so resolve that part on the disk.
    return os.path.abspath(f"{os.path.realpath(before + up)}/{after}" if up else path)


def _absolute_uri(scheme: str, rest: str) -> str:
    if _OPTIONS in rest.partition("/")[0]:
        return f"{scheme}://{rest}"
    login = ""
    if (match := _LOGIN.match(rest)) and (scheme in _BUCKETS or not _HOST_AND_PORT.match(rest)):
        user, password = (quote(unquote(each), safe="") for each in match.groups())
        login, rest = f"{user}:{password}@", rest[match.end() :]
    elif scheme in _WEB:
        # A user name without a password is a token, and so a secret.
        rest = re.sub("^([^/?@]+)@", r"\1:@", rest)
    rest, *query = rest.split("?", 1) if scheme in _WEB else _OPTION.split(rest, 1)
    host, slash, path = rest.partition("/")
    options = "".join(_OPTIONS + quote(each, safe="%&=+") for each in query)
    return f"{scheme}://{login}{host}{options}{slash}{path}"


def without_secrets(text: str) -> str:
    """Remove passwords and queries from every URI in `text`, however the user spelled it."""
    return re.sub(r"(?<![\w+.-])[a-zA-Z][\w+.-]+://\S*[@?]\S*", _shown_uri, text)


def _shown_uri(uri: re.Match[str]) -> str:
    return shown(absolute(uri[0]))


def is_local(location: str) -> bool:
    return not _URI.match(location)


def address_of(location: str) -> Address | None:
    if _UNDECODED.search(location):
        raise RayReduceError(f"The name {location!r} is not UTF-8. Rename it.")
    if not (match := _URI.match(location)):
        return None
    place, _, query = match[2].partition(_OPTIONS)
    login, _, host = place.rpartition("@")
    return Address(login, query, match[1].lower(), host)


def path_of(location: str) -> str:
    """The part of a location after the host, including its leading slash."""
    return match[3] if (match := _URI.match(location)) else location


def join(location: str, *names: str) -> str:
    return "/".join((location.removesuffix("/"), *names))


def name_of(location: str) -> str:
    return location.rpartition("/")[2]


def ancestors(location: str) -> Iterator[str]:
    """The folders above a location, nearest first and without a trailing slash."""
    root = len(location) - len(path_of(location))
    location = location.removesuffix("/")
    while (cut := location.rfind("/", root)) >= 0:
        yield (location := location[:cut])
