"""The pages in Chromium, served by `rayreduce ui` in a process of its own."""

import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from clusters import wait_until
from gates import Gate
from helpers import total, write
from playwright.sync_api import expect
from tallies import tally, write_numbers

import rayreduce as rr
from benchmarks.history import chromium, served, server
from rayreduce.web.pages import report

pytestmark = pytest.mark.system
expect.set_options(timeout=60_000)

EVIL = "<img src=x onerror=\"document.title='owned'\">"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def url(home):
    with served() as url:
        yield url


@pytest.fixture
def page(browser, url):
    """It fails the test if a script breaks, or anything is asked of another origin."""
    faults = []
    page = browser.new_page(base_url=url)
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    page.on("request", lambda r: r.url.startswith((url, "file:")) or faults.append(r.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def numbers(tmp_path):
    return write_numbers(tmp_path / "numbers")


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


def assert_fits(page):
    backgrounds = set()
    for width, scheme in ((320, "dark"), (700, "light"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_running_job_appears_and_goes_on_without_a_reload(page, numbers, gate, tmp_path):
    page.goto("/")
    expect(page.locator("main")).to_contain_text("No job has run yet")
    job = tally(lambda _: (print("at the gate"), gate.wait()), name="sums")
    handle = job.submit(numbers, tmp_path / "out", runner="ray")
    page.get_by_role("link", name="sums").dispatch_event("click")
    expect(page.locator(".bar.map.running").first).to_be_visible()
    page.locator("#log-s0-map-00000-0 summary").dispatch_event("click")
    assert_fits(page)
    gate.open()
    expect(page.locator("header .state")).to_contain_text("succeeded")
    expect(page.locator("#text-s0-map-00000-0")).to_be_visible()  # it has stayed open
    expect(page.locator(".bar.reduce")).to_have_count(2)
    expect(page.get_by_role("button", name="Kill")).to_have_count(0)
    assert handle.result().state == "succeeded"


def test_the_kill_button_asks_and_then_kills(page, numbers, gate, tmp_path):
    handle = tally(lambda _: gate.wait()).submit(numbers, tmp_path / "out", runner="ray")
    page.goto("/nodes")
    expect(page.locator("main")).to_contain_text("s0-map-00000-0")
    assert_fits(page)
    page.goto(f"/jobs/{handle.id}")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Kill").click()
    assert handle.status().state == "running"
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Kill").click()
    expect(page.locator("header .state")).to_contain_text("cancelled")
    with pytest.raises(rr.JobCancelled):
        handle.result()


def test_a_failed_job_shows_its_traceback_and_log_as_text(page, numbers, tmp_path):
    def broken(_):
        print("last words", EVIL)
        raise ValueError(EVIL + "x" * 300)

    with pytest.raises(rr.JobFailed):
        tally(broken, name=EVIL).run(numbers, tmp_path / "out", runner="inline")
    page.goto("/jobs/last")
    expect(page.locator("#error")).to_contain_text(f"ValueError: {EVIL}")
    expect(page.locator("#error")).to_contain_text("in broken")
    expect(page.locator("#last-words")).to_have_text(f"last words {EVIL}")
    expect(page.locator("h1")).to_have_text(EVIL)
    assert page.locator("img").count() == 0
    assert_fits(page)
    page.locator("#failure a").click()
    expect(page.locator("#log")).to_contain_text("last words")
    assert_fits(page)


def test_a_skewed_job_names_its_key_on_the_page_and_in_the_report(page, tmp_path):
    def mapper(*_):
        return [(key, 1) for key in ["hot"] * 30_000 + list(range(4000))]

    job = rr.Job(mapper, total, reducers=8)
    result = job.run(write(tmp_path / "in", "a"), tmp_path / "out", runner="inline")
    saved = write(tmp_path / "report.html", report(rr.Client().history(result.id)))
    for address in (f"/jobs/{result.id}", saved.as_uri()):
        page.goto(address)
        expect(page.locator("#diagnosis")).to_contain_text("One key, 'hot', holds 98% of partition")
        expect(page.locator(".heavy-keys tbody tr").first).to_contain_text("30,000")
        heights = [bar.bounding_box()["height"] for bar in page.locator(".chart i").all()]
        assert heights.index(max(heights)) == result.heavy_keys[0].partition
        assert_fits(page)


def test_retries_and_speculation_are_marked(page, numbers, gate, tmp_path):
    def troubled(task):
        assert task.partition != 1 or task.attempt, "a first try"
        if task.partition == 2 and not task.attempt:
            gate.wait()

    result = tally(troubled, speculative=True).run(numbers, tmp_path / "out", runner="ray")
    page.goto(f"/jobs/{result.id}")
    for style, name in (
        ("failed", "00001-0"),
        ("retry", "00001-1"),
        ("stopped", "00002-0"),
        ("speculative", "00002-1"),
    ):
        expect(page.locator(f'.bar.{style}[title^="s0-map-{name}"]')).to_be_visible()
    page.locator(".bar.failed").dispatch_event("click")
    expect(page.locator("#error")).to_contain_text("a first try")


def test_the_block_store_is_browsed_and_checked(page, numbers):
    rr.fs.put(numbers, "/numbers")
    page.goto("/store")
    page.get_by_role("button", name="Check now").click()
    expect(page.locator("#health")).to_contain_text("healthy")
    page.get_by_role("link", name="numbers/").click()
    page.get_by_role("link", name="0002.txt").click()
    expect(page.locator("#blocks")).to_contain_text("local")
    assert_fits(page)


def test_runs_are_found_and_compared(page, numbers, tmp_path):
    def run(name, reducers):
        output = tmp_path / f"{name}{reducers}"
        return tally(name=name, reducers=reducers).run(numbers, output, runner="inline").id

    first, _ = run("sums", 2), run("other", 2)
    page.goto("/")
    page.get_by_role("searchbox").fill("SUMS")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#jobs")).to_contain_text("1 of 2 jobs")
    page.get_by_label(f"Compare {first}").check()
    page.get_by_role("searchbox").fill("half typed")
    second = run("sums", 3)
    expect(page.locator("#jobs tbody .state.succeeded")).to_have_count(2)
    expect(page.get_by_role("searchbox")).to_have_value("half typed")
    assert_fits(page)
    page.get_by_label(f"Compare {second}").check()
    page.get_by_role("button", name="Compare").click()
    changed = page.locator("#settings .changed")
    expect(changed.locator("th")).to_have_text(["output", "reducers"])
    expect(changed.last.locator("td")).to_have_text(["2", "3"])
    assert_fits(page)


def test_a_report_on_a_phone_shows_whole_files_and_keys(page, tmp_path):
    key = "/a/long/address/" * 3 + "and-its-end"
    source = write(tmp_path / ("a-long-name-" * 5) / "slow.txt", "a")
    job = rr.Job(lambda *_: rr.context().set_status("busy") or [(key, 1)] * 9, total)
    job.run(source, tmp_path / "out", runner="inline")
    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(write(tmp_path / "report.html", report(rr.Client().history("last"))).as_uri())
    for section, text in (("#attempts", "slow.txt"), (".heavy-keys", key)):
        cell = page.locator(f"{section} td", has_text=text)
        expect(cell).to_be_visible()
        assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        assert cell.evaluate("cell => cell.getBoundingClientRect().right") <= 320
    assert_fits(page)


def test_a_page_says_when_selected_text_holds_it_back(page, numbers, tmp_path):
    page.goto("/")
    page.get_by_text("No job has run yet").select_text()
    tally(name="sums").run(numbers, tmp_path / "out", runner="inline")
    expect(page.locator("#stale")).to_contain_text("paused while text is selected")
    assert "No job has run yet" in page.evaluate("String(getSelection())")
    page.locator("h1").select_text()  # which no change touches
    expect(page.locator("#jobs")).to_contain_text("sums")
    expect(page.locator("#stale")).to_be_hidden()


def test_a_page_says_when_its_server_stalls_or_restarts(browser, numbers, tmp_path, monkeypatch):
    def run(name):
        tally(name=name).run(numbers, tmp_path / name, runner="inline")

    monkeypatch.setenv("RAYREDUCE_UI_TOKEN", "a-token-of-some-length")
    with browser.new_page() as page:
        stale, jobs = page.locator("#stale"), page.locator("#jobs")
        with server() as (process, url):
            page.goto(url)
            process.send_signal(signal.SIGSTOP)
            run("stalled")
            expect(stale).to_contain_text("The server is slow to answer")
            expect(stale).to_be_in_viewport()
            process.send_signal(signal.SIGCONT)
            expect(jobs).to_contain_text("stalled")
            expect(stale).to_be_hidden()
        expect(stale).to_contain_text("The server does not answer")
        run("restarted")
        with server(urlsplit(url).port):
            expect(jobs).to_contain_text("restarted")
            expect(stale).to_be_hidden()
        monkeypatch.setenv("RAYREDUCE_UI_TOKEN", "another-token-of-some-length")
        with server(urlsplit(url).port):
            expect(stale).to_contain_text("These pages need a token")
            expect(jobs).to_contain_text("restarted")


def test_a_kill_is_pending_while_the_driver_is_suspended(page, tmp_path):
    script = "import time, rayreduce as rr; job = rr.Job(lambda *_: time.sleep(0.01))"
    write(tmp_path / "held.py", script), write(tmp_path / "in", "a\n" * 100_000)
    command = [sys.executable, "-m", "rayreduce", "run", "held.py", "in", "out", "--runner=inline"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as driver:
        try:
            [job] = wait_until(rr.Client().jobs)
            driver.send_signal(signal.SIGSTOP)
            page.goto(f"/jobs/{job.id}")
            page.once("dialog", lambda dialog: dialog.accept())
            page.get_by_role("button", name="Kill").click()
            expect(page.locator("#stopping")).to_contain_text("A kill is pending")
            expect(page.locator("header .state")).to_have_text("stopping")
            expect(page.locator("#silent")).to_contain_text("These figures are old")
            assert rr.Client().summaries()[0].is_stopping
            driver.send_signal(signal.SIGCONT)
            expect(page.locator("header .state")).to_have_text("cancelled")
            expect(page.locator("header .notice")).to_have_count(0)
        finally:
            driver.kill()
