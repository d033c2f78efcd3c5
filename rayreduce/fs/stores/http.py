"""Read-only files on a web server."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import requests
from requests.adapters import HTTPAdapter, Retry

from rayreduce.errors import RayReduceError
from rayreduce.fs.ranges import RangeFile
from rayreduce.fs.stores.base import Entry, Store, changed, local_copy, reason
from rayreduce.fs.threads import REQUESTS
from rayreduce.fs.uris import Address, path_of
from rayreduce.sizes import MiB

_TIMEOUT = 60
_RETRY = Retry(4, backoff_factor=0.25, status_forcelist=(429, 500, 502, 503, 504))
_WHOLE = "whole "  # prefixes the version of a file that must be fetched in one request


class HttpStore(Store):
    threads = 8  # few, out of courtesy to somebody else's server
    can_list = False

    def __init__(self, address: Address) -> None:
        self._address = address
        self._session = requests.Session()
        self._session.auth = address.credentials if address.login else None
        self._session.headers["Accept-Encoding"] = "identity"
        adapter = HTTPAdapter(pool_maxsize=REQUESTS, max_retries=_RETRY)
        self._session.mount(f"{address.scheme}://", adapter)

    def _get(self, location: str, start: int = 0, stop: int = 0) -> requests.Response | None:
        """GET a file or a range, or return None if it is missing. Signed URLs do not allow HEAD."""
        scheme, host, query = self._address.scheme, self._address.host, self._address.query
        url = f"{scheme}://{host}{path_of(location)}{query and '?'}{query}"
        headers = {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        with _fetching(location):
            response = self._session.get(url, headers=headers, stream=True, timeout=_TIMEOUT)
        if response.ok or response.status_code == 416:
            return response
        response.close()
        if response.status_code in (404, 410):
            return None
        raise RayReduceError(
            f"Cannot fetch {location}: {response.status_code} {response.reason}. "
            "Check the URL and its login."
        )

    def stat(self, location: str) -> Entry | None:
        if not path_of(location).rpartition("/")[2]:
            raise _no_listing(location)
        if (response := self._get(location, 0, 1)) is None:
            return None
        with response:
            if response.url.partition("?")[0].endswith("/"):
                raise _no_listing(location)
            size, tag = _size(response), _tag(response)
            is_ranged = response.status_code == 206 and "Content-Encoding" not in response.headers
        if is_ranged and tag and size is not None and not tag.startswith("W/"):
            return Entry(location, size, version=tag)
        return Entry(location, size or 0, version=_WHOLE + tag)

    def listing(self, folder: str, recursive: bool) -> Iterable[tuple[str, Entry]]:
        raise _no_listing(folder)

    def known_version(self, file: Entry) -> str:
        return file.version.removeprefix(_WHOLE)

    def can_cut(self, file: Entry) -> bool:
        return not file.version.startswith(_WHOLE)

    def open(self, file: Entry) -> io.RawIOBase:
        if self.can_cut(file):
            return RangeFile(partial(self._fetch, file), file.size)
        with self._at_version(file) as response, _fetching(file.location):
            return local_copy(response.iter_content(MiB))

    def _fetch(self, file: Entry, start: int, stop: int) -> bytes:
        with self._at_version(file, start, stop) as response, _fetching(file.location):
            if response.status_code != 206 or _size(response) != file.size:
                raise changed(file.location)
            return response.content

    def _at_version(self, file: Entry, start: int = 0, stop: int = 0) -> requests.Response:
        response = self._get(file.location, start, stop)
        if response is None or file.version.removeprefix(_WHOLE) not in ("", _tag(response)):
            raise changed(file.location)
        return response


@contextmanager
def _fetching(location: str) -> Iterator[None]:
    try:
        yield
    except requests.RequestException as error:
        raise ConnectionError(f"Cannot fetch {location}: {reason(error)}.") from None


def _tag(response: requests.Response) -> str:
    """The ETag or modification time. Empty for an empty file, whose range request gives 416."""
    if response.status_code == 416:
        return ""
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _size(response: requests.Response) -> int | None:
    header = "Content-Length" if response.status_code == 200 else "Content-Range"
    size = response.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdigit() else None


def _no_listing(location: str) -> RayReduceError:
    return RayReduceError(
        f"{location} is a folder, and HTTP has no way to list one. Name each file, in a list or "
        "as {a,b}."
    )
