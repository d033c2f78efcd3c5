"""From the bytes of a WARC record to a row."""

import hashlib
import io
import re
import zlib
from base64 import b16encode, b32encode, b64encode, urlsafe_b64encode
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from rayreduce.errors import brief
from rayreduce.formats.compression import decompressed_up_to
from rayreduce.formats.extras import library
from rayreduce.sizes import format_size

_HEADERS = pa.map_(pa.string(), pa.string())
ROW = pa.schema(
    {
        "type": pa.string(),
        "url": pa.string(),
        "date": pa.timestamp("us", "UTC"),
        "headers": _HEADERS,
        "status": pa.int32(),
        "http_headers": _HEADERS,
        "content_type": pa.string(),
        "content": pa.binary(),
    }
)
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate", "zstd": "zstd", "br": "brotli"}
_MAGICS = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
_CHUNK = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]+)[ \t]*(?:;[^\n]*)?\r?\n")
_ADVICE = "Give WarcInput decode=False for the bytes as they were sent"
_DIGESTS = ("md5", "sha1", "sha256", "sha512")


class Unreadable(Exception):
    """A record cannot be parsed, but its bounds are known, so it can be skipped."""


class Parser:
    def __init__(self, decode: bool, limit: int) -> None:
        self._decode, self._limit = decode, limit
        headers = library("warcio.statusandheaders", "warc")
        self._parse = headers.StatusAndHeadersParser([], verify=False).parse

    def headers(self, head: bytes) -> dict[str, str]:
        return _by_name(self._parse(io.BytesIO(head)).headers)

    def row(self, headers: dict[str, str], block: bytes) -> dict[str, Any]:
        kind, url = headers.get("warc-type"), headers.get("warc-target-uri")
        if url and url[0] == "<" and url[-1] == ">":  # as WARC 1.0's grammar had it
            url = url[1:-1]
        content_type, status, http, content = headers.get("content-type"), None, None, block
        is_http = (content_type or "").lower().startswith("application/http")
        if is_http and block and (kind == "request" or block.startswith(b"HTTP/")):
            status, http, content = self._message(block, "warc-truncated" in headers)
            content_type = http.get("content-type")
        return {
            "type": kind,
            "url": url,
            "date": _date(headers.get("warc-date")),
            "headers": headers,
            "status": status,
            "http_headers": http,
            "content_type": content_type,
            "content": content,
        }

    def _message(self, block: bytes, is_cut: bool) -> tuple[int | None, dict[str, str], bytes]:
        """The status, the headers and the body of an HTTP request or response."""
        stream = io.BytesIO(block)
        parsed = self._parse(stream)
        while parsed.statusline.startswith("1") and block.startswith(b"HTTP/", stream.tell()):
            parsed = self._parse(stream)  # what came after 100 Continue or 103 Early Hints
        code, http = parsed.statusline[:3], _by_name(parsed.headers)
        status = int(code) if code.isdecimal() and block.startswith(b"HTTP/") else None
        body = stream.read()
        if not self._decode:
            return status, http, body
        if "chunked" in http.get("transfer-encoding", "").lower() and _CHUNK.match(body):
            body = _unchunked(body, is_cut)
        names = f"{http.get('content-encoding', '')},{http.get('transfer-encoding', '')}"
        for name in reversed(names.lower().split(",")):
            if body and (codec := _CODECS.get(name.strip())):
                body = self._decoded(body, codec)
        return status, http, body

    def _decoded(self, body: bytes, codec: str) -> bytes:
        if not body.startswith(_MAGICS.get(codec, b"")):
            return body  # the crawler decoded it, and kept the header
        if codec == "deflate" and not _has_zlib_header(body):
            codec = "raw deflate"
        try:
            content = decompressed_up_to(self._limit, body, codec)
        except ValueError as error:
            raise Unreadable(f"The HTTP body is not whole {codec} ({error}). {_ADVICE}.") from None
        if len(content) > self._limit:
            raise Unreadable(
                f"The HTTP body decodes to more than {format_size(self._limit)}. {_ADVICE}, or "
                "raise its max_record_size=."
            )
        return content


def _unchunked(body: bytes, is_cut: bool) -> bytes:
    """Undo chunked encoding. warcio would put a chunk's length in the content of a cut body."""
    chunks, at = [], 0
    while at < len(body) and (found := _CHUNK.match(body, at)):
        if not (size := int(found[1], 16)):
            break
        at = found.end() + size
        chunks.append(body[found.end() : at])
    else:
        if not is_cut:
            raise Unreadable(f"The chunks of the HTTP body break off. {_ADVICE}.")
    return b"".join(chunks)


def _has_zlib_header(body: bytes) -> bool:
    return body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0


def _by_name(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Headers by lowercase name. Repeats are joined by newlines, since cookies may hold commas."""
    headers: dict[str, str] = {}
    for name, value in pairs:
        name = name.lower()
        headers[name] = f"{headers[name]}\n{value}" if name in headers else value
    return headers


def _date(text: str | None) -> datetime | None:
    """Parse a WARC-Date. WARC 1.1 allows a year or a month alone."""
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        date = datetime.fromisoformat(text + {4: "-01-01", 7: "-01"}.get(len(text), ""))
        return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    raise Unreadable(f"The WARC-Date {brief(text)} is not a date.")


def check_digest(headers: dict[str, str], block: bytes) -> None:
    """Check a block against its digest. Revisits are skipped: wget gives them another block's."""
    name, _, stated = headers.get("warc-block-digest", "").partition(":")
    name = name.lower().replace("-", "")
    if name not in _DIGESTS or headers.get("warc-type") == "revisit":
        return
    digest, stated = hashlib.new(name, block, usedforsecurity=False).digest(), stated.rstrip("=")
    for spell in b32encode, b16encode, b64encode, urlsafe_b64encode:
        if spell(digest).decode().rstrip("=").lower() == stated.lower():
            return
    raise Unreadable(
        "The record does not match its WARC-Block-Digest. Fetch the file again, or give "
        "WarcInput check_digests=False if its writer made them wrongly."
    )
