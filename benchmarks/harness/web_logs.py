"""A web server's access log, in Apache's combined format."""

import gzip
import itertools
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from benchmarks.harness.cache import Data, dataset
from benchmarks.harness.datasets import parts, sentences, write_lines, zipf

LINES, CLIENTS, PAGES, REFERRERS = 3_220_000, 200_000, 200_000, 50_000
START, SECONDS = 1_700_000_000, 86_400

_SYSTEMS = (
    "Windows NT 10.0; Win64; x64",
    "Macintosh; Intel Mac OS X 10_15_7",
    "Linux; Android 10; K",
    "X11; Linux x86_64",
)
_BROWSERS = (
    "Mozilla/5.0 ({0}) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{1}.0.0.0 Safari/537.36",
    "Mozilla/5.0 ({0}; rv:{1}.0) Gecko/20100101 Firefox/{1}.0",
)
_AGENTS = [
    browser.format(system, version)
    for version, browser, system in itertools.product(range(119, 114, -1), _BROWSERS, _SYSTEMS)
]
_SECTIONS = ("/products/", "/blog/", "/static/img/", "/api/v1/items/", "/help/")
_OTHER_SITES = ("-", "https://search.example.org/", "https://news.example.net/")
_STATUSES = {"200": 0.9, "304": 0.06, "404": 0.025, "302": 0.01, "500": 0.005}


@dataset
def web_logs(data: Data, rng: Generator) -> None:
    """About 760 MB: a day's requests in order of time, with skewed clients and pages.

    A client keeps its user agent, and a page its size. zstd at level 1 shrinks the lines about
    7 times, and lz4 about 4.7 times.
    """
    lines, clients = data.scaled(LINES), data.scaled(CLIENTS)
    addresses = _joined(".", *(pa.array(rng.integers(1, 224, clients)) for _ in range(4)))
    agents = pa.array(_AGENTS).take(zipf(rng, len(_AGENTS), clients))
    sections = pa.array(_SECTIONS).take(rng.integers(len(_SECTIONS), size=PAGES))
    urls = _joined("", sections, sentences(rng, PAGES, 1), "/", pa.array(rng.permutation(PAGES)))
    sizes = pa.array(rng.lognormal(9, 1.2, PAGES).astype(np.int64))
    referrers = pa.concat_arrays([pa.array(_OTHER_SITES), _joined("", "https://example.com", urls)])
    seconds = pa.array(START + np.arange(SECONDS), pa.timestamp("s"))
    times = pc.strftime(seconds, "[%d/%b/%Y:%H:%M:%S +0000]")
    for path, rows in parts(data.folder, lines, ".log"):
        client, page = zipf(rng, clients, len(rows)), zipf(rng, PAGES, len(rows))
        method = pc.if_else(rng.random(len(rows)) < 0.95, "GET", "POST")
        status = pa.array(rng.choice(list(_STATUSES), len(rows), p=list(_STATUSES.values())))
        referrer = zipf(rng, REFERRERS, len(rows))
        fields = [
            addresses.take(client),
            "- -",
            times.take(rows * SECONDS // lines),
            _quoted(_joined(" ", method, urls.take(page), "HTTP/1.1")),
            status,
            pc.if_else(pc.equal(status, "200"), sizes.take(page), 0),
            _quoted(referrers.take(referrer)),
            _quoted(agents.take(client)),
        ]
        write_lines(path, _joined(" ", *fields))


@dataset
def gzipped_logs(data: Data, rng: Generator) -> None:
    """The same lines in one file, as the `gzip` command would write it: one member, at level 6."""
    plain = web_logs(data)
    with gzip.GzipFile(data.folder / "access.log.gz", "wb", compresslevel=6, mtime=0) as packed:
        for path in sorted(plain.iterdir()):
            packed.write(path.read_bytes())
    shutil.rmtree(plain)


def _joined(separator: str, *fields: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*(pc.cast(each, pa.string()) for each in fields), separator)


def _quoted(field: pa.Array) -> pa.Array:
    return _joined("", '"', field, '"')
