import re
import socket
import time

import pytest
from clusters import wait_until
from gates import Gate
from helpers import total, write, write_lines
from tallies import tally, write_numbers

import rayreduce as rr
from benchmarks.history import record_large_job
from rayreduce.history.entries import History, Summary
from rayreduce.scheduler.status import JobStatus, Progress, StageStatus
from rayreduce.web.app import make_app
from rayreduce.web.link import Link
from rayreduce.web.pages import report
from rayreduce.web.server import Server
from rayreduce.web.timeline import MAX_BARS, lay_out

EVIL = "<script>alert(1)</script>\"'><img src=x>"
TOKEN = "a-token-of-some-length"


@pytest.fixture
def site():
    return make_app(Link(rr.Client())).test_client()


def text(response, code=200):
    assert response.status_code == code, response.text[-500:]
    return response.text.partition("</style>")[2]


def form_key(site):
    return re.search(r'name="key" value="([^"]+)"', site.get("/store").text)[1]


def test_empty_and_unknown(site):
    assert "The store is empty" in text(site.get("/store"))
    assert "There is no job" in text(site.get("/jobs/nope"), 404)
    assert "matches nothing" in text(site.get("/store?path=nope"), 400)
    text(site.get("/nothing"), 404)


@pytest.mark.parametrize("fails", [False, True])
def test_a_jobs_text_stays_text(site, tmp_path, fails):
    def mapper(_, line):
        print(EVIL)
        rr.counter(EVIL, EVIL).add()
        if line == "bad" or fails:
            raise ValueError(EVIL)
        yield EVIL, 1

    source = write_lines(tmp_path / EVIL.replace("/", ""), ["a", "bad"])
    first = rr.Job(mapper, total, name=EVIL, reducers=2, max_bad_records=1)
    handle = rr.Pipeline(first, rr.Job()).submit(source, tmp_path / "<img src=y>", runner="inline")
    wait_until(handle.done)
    assert handle.status().state == ("failed" if fails else "succeeded")
    paths = ("", "/report", "/attempts", "/attempts/s0-map-00000-0")
    pages = [text(site.get(path)) for path in ("/", *(f"/jobs/{handle.id}{p}" for p in paths))]
    pages.append(text(site.get("/compare", query_string={"job": [handle.id, "last"]})))
    pages.append(text(site.get("/", query_string={"words": EVIL, "since": EVIL}), 400))
    for page in pages if fails else [*pages, handle.result()._repr_html_()]:
        assert "&lt;script&gt;alert(1)" in page
        assert "<script>" not in page
        assert "<img" not in page


def test_a_page_shows_progress_and_then_where_the_time_went(site, tmp_path):
    gate = Gate(tmp_path / "gate")
    handle = tally(in_reduce=lambda _: gate.wait()).submit(
        write_numbers(tmp_path / "in"), tmp_path / "out", runner="inline"
    )
    try:
        moving = r"(?s)Done</dt><dd>[1-9]\d%.*>\d+ reduced<"
        wait_until(lambda: re.search(moving, site.get(f"/jobs/{handle.id}").text))
    finally:
        gate.open()
    handle.result()
    page = text(site.get(f"/jobs/{handle.id}"))
    assert "Where the time went" in page
    assert "Done</dt>" not in page


def test_the_list_marks_a_job_whose_figures_are_old(site, monkeypatch):
    job = JobStatus("j", "n", "running", None, (), "o", 0, None, {}, (StageStatus("s"),))
    monkeypatch.setattr(rr.Client, "summaries", lambda _: [Summary(job, 0, silence=60)])
    assert ">silent 0%<" in text(site.get("/"))


def test_the_bar_of_one_map_moves_while_it_runs():
    stage = StageStatus("s", "map", maps=Progress(1, 0, 1, 0.4))
    job = JobStatus("j", "n", "running", None, (), "o", time.time(), None, {}, (stage,))
    assert 'map"><i style="width:40.000%"' in report(History(Summary(job, 0), [], {}))


def test_a_report_needs_nothing_else(site, tmp_path):
    result = tally().run(write_numbers(tmp_path / "in"), tmp_path / "out", runner="inline")
    page = site.get(f"/jobs/{result.id}/report").text
    assert "Partition sizes" in page
    assert "logs, keys and records" in page
    assert re.findall(r'(?:href|src|action)="(?!data:)|<script|url\(|@import', page) == []


@pytest.mark.parametrize(
    ("host", "code"),
    [
        *(("localhost:50030", 200), ("127.0.0.1:8000", 200), ("[::1]:50030", 200)),
        *(("example.test", 403), ("localhost.example.test", 403), ("127.0.0.1.example.test", 403)),
    ],
)
def test_only_loopback_names_are_answered(site, host, code):
    response = site.get("/", headers={"Host": host})
    assert response.status_code == code
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]


def test_a_token_is_needed_once_it_is_set():
    site = make_app(Link(rr.Client()), TOKEN).test_client()
    for path in ("/", "/store", "/live.js", "/?token=wrong", "/?token=", "/?token=é"):
        text(site.get(path), 401)
    text(site.get("/", headers={"Authorization": f"Bearer {TOKEN}", "Host": "head.test"}))
    assert site.get(f"/?token={TOKEN}").location == "/"
    text(site.get("/nodes"))
    assert site.get(f"/compare?job=a&token={TOKEN}&job=b+c").location == "/compare?job=a&job=b+c"
    for path in ("/%2Fexample.test", "/%5Cexample.test"):
        assert re.match(r"/[\w%]", site.get(f"{path}?token={TOKEN}").location)


def test_a_server_off_loopback_has_a_token(monkeypatch):
    class OnTheNetwork(socket.socket):
        def getsockname(self):
            return "192.0.2.1", super().getsockname()[1]

    servers = [Server(Link(rr.Client()), "127.0.0.1", 0)]
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", servers[0].url)
    with pytest.raises(rr.RayReduceError, match="--port"):
        Server(Link(rr.Client()), "127.0.0.1", int(servers[0].url.split(":")[2][:-1]))
    with pytest.raises(rr.RayReduceError, match="at least 16"):
        Server(Link(rr.Client()), "127.0.0.1", 0, "short")
    listener = OnTheNetwork(fileno=socket.create_server(("127.0.0.1", 0)).detach())
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: listener)
    servers.append(Server(Link(rr.Client()), "192.0.2.1", 0))
    assert re.fullmatch(r"http://192\.0\.2\.1:\d+/\?token=[\w-]{40,}", servers[1].url)
    for server in servers:
        server.close()


def test_only_our_own_form_kills_a_job(site, tmp_path):
    gate = Gate(tmp_path / "gate")
    numbers = write_numbers(tmp_path / "in")
    handle = tally(lambda _: gate.wait()).submit(numbers, tmp_path / "out", runner="inline")
    try:
        wait_until(lambda: "s0-map-00000-0" in text(site.get("/nodes")))
        kill, key = f"/jobs/{handle.id}/kill", {"key": form_key(site)}
        text(site.get(kill), 405)
        text(site.post(kill), 403)
        text(site.post(kill, data={"key": "guess"}), 403)
        text(site.post(kill, data=key, headers={"Sec-Fetch-Site": "cross-site"}), 403)
        assert "data-live" in text(site.get(f"/jobs/{handle.id}"))
        page = text(site.post(kill, data=key, follow_redirects=True))
    finally:
        gate.open()
    assert "The job was cancelled." in page
    assert "data-live" not in page
    assert handle.status().state == "cancelled"


def test_the_block_store_shows_files_replicas_and_damage(site, home, tmp_path):
    rr.fs.put(write(tmp_path / "in", "x" * 2_500_000), "/a b/<i>&x[1]", block_size="1MiB")
    assert 'href="/store?path=%2Fa+b"' in text(site.get("/store"))
    page = text(site.get("/store", query_string={"path": "/a b/<i>&x[1]"}))
    assert "&lt;i&gt;&amp;x[1]" in page
    assert page.partition('id="blocks"')[2].count("local") == 3

    assert ">healthy<" in check_now(site)
    block = max(filter(lambda p: p.is_file(), home.rglob("*")), key=lambda p: p.stat().st_size)
    block.write_bytes(block.read_bytes().replace(b"xxxx", b"xxxy", 1))
    assert ">damaged<" in check_now(site)


def check_now(site):
    return site.post("/store/check", data={"key": form_key(site)}, follow_redirects=True).text


def test_a_check_finds_a_corrupt_catalog_as_fsck_does(site, home, tmp_path):
    rr.fs.put(write(tmp_path / "in", "x"), "/a-name")
    assert ">healthy<" in check_now(site)
    [catalog] = home.rglob("catalog")
    catalog.write_bytes(catalog.read_bytes().replace(b"a-name", b"a-nome"))
    page = check_now(site)
    assert ">healthy<" not in page
    with pytest.raises(rr.RayReduceError, match="log is damaged") as raised:
        rr.fs.fsck()
    assert f'id="verdict">{raised.value}<' in page


def test_a_check_links_and_marks_every_damaged_file(site, home, tmp_path):
    for number in range(120):
        write(tmp_path / f"in/{number:03}", "sound" if number == 1 else "rotten")
    rr.fs.put(tmp_path / "in", "/in")
    for block in home.glob("**/data/*/*"):
        block.write_bytes(block.read_bytes().replace(b"rotten", b"rutten"))
    page = check_now(site)
    assert len(set(re.findall(r'href="/store\?path=%2Fin%2F(\d+)"', page))) == 119
    assert "Blocks with no good replica: 119." in page
    assert ">119 damaged<" in page

    def marked():
        rows = text(site.get("/store?path=/in")).partition('id="files"')[2].split("<tr>")[2:5]
        return [">damaged<" in row for row in rows]

    assert marked() == [True, False, True]
    assert "no good replica" in text(site.get("/store?path=/in/000")).partition('id="blocks"')[2]
    rr.fs.put(tmp_path / "in/000", "/in/000", overwrite=True)
    assert marked() == [False, False, True]


def test_a_log_is_downloaded_whole(site, tmp_path):
    printed = f"{EVIL} é\n" * 15_000  # more than its page shows
    job = rr.Job(lambda *_: print(printed, end=""))
    job.run(write(tmp_path / "in", "a"), tmp_path / "out", runner="inline")
    response = site.get("/jobs/last/attempts/s0-map-00000-0/log")
    assert (response.mimetype, response.text) == ("text/plain", printed)
    assert re.fullmatch(
        r"attachment; .*-s0-map-00000-0\.log", response.headers["Content-Disposition"]
    )
    assert site.get("/jobs/last/logs").text == f"==> s0-map-00000-0 <==\n{printed}"
    text(site.get("/jobs/last/attempts/nope/log"), 404)


def test_a_large_job_is_drawn_with_few_bars_and_hides_no_failure(site):
    job = record_large_job(5000, nodes=4)
    history = rr.Client().history(job)
    bars = [bar for lanes in lay_out(history).nodes.values() for lane in lanes for bar in lane.bars]
    assert len(bars) < 2 * MAX_BARS < len(history.attempts) == sum(bar.count for bar in bars)
    failed = sum(bar.count for bar in bars if "failed" in bar.style)
    assert failed == history.status.counters["job"]["failed_attempts"] > 0
    assert "on the block&#39;s node" in text(site.get(f"/jobs/{job}"))
    assert "Page 2 of 5" in text(site.get(f"/jobs/{job}/attempts?page=2"))
