"""The pages in Chromium, served by `rayreduce ui` in a process of its own."""

import pytest
from gates import Gate
from helpers import total, write
from playwright.sync_api import expect
from tallies import tally, write_numbers

import rayreduce as rr
from benchmarks.history import chromium, served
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
    for width, scheme in ((360, "dark"), (700, "light"), (1280, "light")):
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
