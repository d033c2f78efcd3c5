import gzip
import hashlib
import io
import subprocess
import threading
import zlib
from base64 import b32encode
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest
from helpers import put
from warcio.archiveiterator import ArchiveIterator

import rayreduce as rr

from .helpers import items, read, values

PAGE = b"<p>A page</p>" * 50


def record(block, kind="resource", content_type="text/plain", more=""):
    digest = b32encode(hashlib.sha1(block).digest()).decode()
    head = (
        f"WARC/1.1\r\nWARC-Type: {kind}\r\nWARC-Target-URI: <http://example.com/é>\r\n"
        f"WARC-Date: 2024-03-13T14:05:00Z\r\nContent-Type: {content_type}\r\n{more}"
        f"WARC-Block-Digest: sha1:{digest}\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def response(body, headers=""):
    head = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n{headers}\r\n".encode()
    return record(head + body, "response", "application/http; msgtype=response")


def chunked(data):
    return b"".join(b"%x\r\n%s\r\n" % (len(e), e) for e in (data[:9], data[9:], b""))


def contents(*arguments, **options):
    return [getattr(e, "reason", None) or e["content"] for e in values(*arguments, **options)]


def test_a_row(file):
    path = file(response(PAGE, "Set-Cookie: a\r\nset-cookie: b\r\n"))
    ((key, row),) = read(rr.WarcInput(), path)
    assert (key, row.pop("headers")["warc-type"]) == (None, "response")
    assert row == {
        "type": "response",
        "url": "http://example.com/é",
        "date": datetime(2024, 3, 13, 14, 5, tzinfo=UTC),
        "status": 200,
        "http_headers": {"content-type": "text/html", "set-cookie": "a\nb"},
        "content_type": "text/html",
        "content": PAGE,
    }
    (columns,) = values(rr.WarcInput(), path, batches=True)
    del columns["headers"]
    assert columns | {"http_headers": dict(columns["http_headers"])} == row


def test_the_same_records_at_any_split_size_though_they_hold_warc_files(file):
    blocks = [record(b"inner") * n for n in range(8)]
    path, format = file(b"".join(map(record, blocks))), rr.WarcInput()
    for size in range(1, 9000, 311):
        assert contents(format, path, size) == blocks
    assert len(list(items(format, path, 1))) == 8
    for packed in [record(e) for e in blocks], [path.read_bytes()]:
        assert contents(format, file(b"".join(map(gzip.compress, packed)), "a.gz"), 99) == blocks


@pytest.mark.parametrize(
    "body, headers",
    [
        (chunked(PAGE)[:-2] + b"Trailer: x\r\n\r\n", "Transfer-Encoding: Chunked"),
        (chunked(gzip.compress(PAGE)), "Transfer-Encoding: chunked\r\nContent-Encoding: gzip"),
        (zlib.compress(PAGE), "Content-Encoding: deflate"),
        (zlib.compress(PAGE, wbits=-15), "Content-Encoding: deflate"),
        (pa.compress(PAGE, "brotli", asbytes=True), "Content-Encoding: br"),
        (pa.compress(PAGE, "zstd", asbytes=True), "Content-Encoding: zstd"),
        (PAGE, "Content-Encoding: gzip\r\nTransfer-Encoding: chunked"),
        (PAGE, "Content-Encoding: utf-8"),
    ],
    ids=range(8),
)
def test_a_body_is_decoded(file, body, headers):
    path = file(response(body, f"{headers}\r\n"))
    assert contents(rr.WarcInput(), path) == [PAGE]
    assert contents(rr.WarcInput(decode=False), path) == [body]


@pytest.mark.parametrize(
    "bad, told",
    [
        (response(gzip.compress(PAGE)[:-9], "Content-Encoding: gzip\r\n"), "not whole gzip"),
        (response(gzip.compress(bytes(9999)), "Content-Encoding: gzip\r\n"), "decodes to more"),
        (response(chunked(PAGE)[:99], "Transfer-Encoding: chunked\r\n"), "chunks"),
        (response(chunked(PAGE)[:14], "Transfer-Encoding: chunked\r\n"), "chunks"),
        (record(PAGE).replace(b"page", b"cage", 1), "WARC-Block-Digest"),
        (record(PAGE).replace(b"2024-03", b"2024-13"), "not a date"),
    ],
    ids=range(6),
)
def test_a_bad_record_spoils_no_other(file, bad, told):
    path = file(record(b"a") + bad + record(b"b"))
    for batches in False, True:
        first, reason, last = contents(rr.WarcInput(max_record_size=5000), path, batches=batches)
        assert (first, last) == (b"a", b"b")
        assert told in reason


def test_a_body_that_the_crawler_cut_is_given_as_far_as_it_goes(file):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    cut = record(head + chunked(PAGE)[:99], "response", "application/http", "WARC-Truncated: x\r\n")
    assert contents(rr.WarcInput(), file(cut)) == [PAGE[:89]]


def test_a_file_that_is_cut_short_or_has_a_wrong_length_fails(file):
    whole = record(b"some text")
    wrong = [whole.replace(b"Length: 9", b"Length: " + e) for e in (b"8", b"11", b"-9", b"")]
    for rest in *(whole[:size] for size in range(1, len(whole))), *wrong:
        for format, size in (rr.WarcInput(), 1 << 20), (rr.WarcInput("response"), 50):
            with pytest.raises(rr.RayReduceError, match=f"damaged .* offset {len(whole)} "):
                read(format, file(whole + rest), size)


def test_types_and_the_limit(file):
    path = file(record(bytes(9999)) + response(PAGE))
    assert contents(rr.WarcInput(["response"], max_record_size=999), path) == [PAGE]
    with pytest.raises(rr.RayReduceError, match="max_record_size"):
        read(rr.WarcInput(max_record_size=999), path)
    with pytest.raises(rr.RayReduceError, match="types must be some of warcinfo, response"):
        rr.WarcInput("responses")


def test_a_table_reader_names_it_and_text_input_gives_its_lines(file):
    for path in file(record(b"a")), file(gzip.compress(record(b"a")), "a.gz"):
        for format in rr.CsvInput(), rr.JsonLinesInput():
            with pytest.raises(rr.RayReduceError, match="WarcInput"):
                read(format, path)
        assert values(rr.TextInput(), path)[0] == "WARC/1.1"
        assert values(rr.TextInput(None), path)[0] == b"WARC/1.1"


@pytest.mark.long
def test_every_store(root):
    pages = [b"%d" % n * 999 for n in range(99)]
    job = rr.Job(
        input_format=rr.WarcInput(), output_format=rr.ParquetOutput(), reducers=0, split_size=60_000
    )
    source = put(f"{root}/in", b"".join(map(response, pages)))
    result = job.run(source, f"{root}/out", runner="inline")
    assert result.to_arrow()["content"].to_pylist() == pages
    assert result.counters["job"]["maps"] > 2


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(chunked(gzip.compress(PAGE + self.path.encode())))


@pytest.mark.system
@pytest.mark.parametrize("options", [[], ["--no-warc-compression"]])
def test_what_wget_wrote(tmp_path, options):
    with HTTPServer(("127.0.0.1", 0), Site) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{e}" for e in ("a", "gone", "b")]
        command = ["wget", "-q", "--no-config", "--no-proxy", "--warc-file=crawl", *options, *urls]
        subprocess.run(command, cwd=tmp_path)
        server.shutdown()
    (path,) = tmp_path.glob("crawl.warc*")
    found = values(rr.WarcInput("response"), path, 500)
    assert [(e["url"], e["status"]) for e in found] == list(zip(urls, [200, 404, 200], strict=True))
    assert [e["content"] for e in found] == [PAGE + e for e in (b"/a", b"/gone", b"/b")]
    theirs = ArchiveIterator(io.BytesIO(path.read_bytes()))
    assert [(e["type"], e["content"]) for e in values(rr.WarcInput(), path, 500)] == [
        (each.rec_type, each.content_stream().read()) for each in theirs
    ]
