"""What the job history costs a job, and how soon it is searched and a large job's page opens."""

import heapq
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import rayreduce as rr
from benchmarks import tiny
from benchmarks.harness import Data, Figure, Probe, datasets
from benchmarks.jobs import job

_COMMAND = [sys.executable, "-m", "rayreduce"]
_CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
]


def recording(data: Data, scratch: Path) -> Iterator[Figure]:
    words, page = datasets.words(replace(data, scale=data.scale / 25)), tiny.page(data)
    wordcount = job("ours.wordcount")

    def many_maps(source: Path, output: Path) -> None:
        size = (source / "page.txt").stat().st_size // data.scaled(300)
        rr.Job(reducer=rr.Count(), reducers=2, split_size=size).run(source, output, runner="ray")

    for label, run, source, pairs in [
        ("word count of 18 MB", wordcount, words, 7),
        ("300 maps that do almost nothing", many_maps, page, 9),
        ("a tiny job", wordcount, page, 60),
    ]:
        extra, plain = _extra_seconds(run, source, scratch / "output", pairs)
        yield Figure(f"{label}, {plain:.2f} s", 100 * extra / plain, "% more", at_most=2)


def _extra_seconds(
    run: Callable[[Path, Path], object], source: Path, output: Path, pairs: int
) -> tuple[float, float]:
    """The median cost of recording, over pairs of runs in alternating order, and a run without."""

    def timed(size: str) -> float:
        with patch.dict(os.environ, RAYREDUCE_HISTORY_SIZE=size):
            began = time.perf_counter()
            run(source, output)
            seconds = time.perf_counter() - began
        shutil.rmtree(output)
        return seconds

    timed("")
    runs = [{size: timed(size) for size in ("", "0")[:: (-1) ** pair]} for pair in range(pairs)]
    return statistics.median(r[""] - r["0"] for r in runs), statistics.median(r["0"] for r in runs)


def large_page(data: Data, scratch: Path) -> Iterator[Figure]:
    tasks = data.scaled(20_000)
    began = time.process_time()
    name = record_large_job(tasks, nodes=25)
    yield Figure("scheduling and recording it", time.process_time() - began, "s of CPU")
    with served() as url, chromium() as browser:
        page = browser.new_page()
        page.goto("about:blank")
        for label in ("first visit to a new server", "next visit"):
            began = time.perf_counter()
            page.goto(f"{url}jobs/{name}")
            page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
            yield Figure(f"{tasks:,} tasks, {label}", time.perf_counter() - began, "s", at_most=2)
            assert page.locator(".bar").count()


def search(data: Data, scratch: Path) -> Iterator[Figure]:
    """Each search is the first that its process makes, and reads every job from its file."""
    jobs, source = data.scaled(1000), tiny.page(data)
    counting = rr.Job(lambda _, line: [(word, 1) for word in line.split()], rr.Sum(), reducers=8)
    with patch.dict(os.environ, RAYREDUCE_HOME=str(scratch / "home"), RAY_ADDRESS="local"):
        model = counting.run(source, scratch / "output", runner="inline")
        _record_copies(model.id, jobs)
        for label, words, found in (("one job", "copy-0-", 1), ("all", "copy", jobs)):
            with served() as url:
                began = time.perf_counter()
                page = _fetch(f"{url}?words={words}")
                seconds = time.perf_counter() - began
            assert f"{found:,} of {jobs + 1:,} jobs" in page
            yield Figure(f"the page, finding {label}", seconds, "s", at_most=0.3)
        times = []
        for _ in range(5):
            began = time.perf_counter()
            listed = subprocess.check_output([*_COMMAND, "job", "list", "copy-0-"], text=True)
            times.append(time.perf_counter() - began)
            assert len(listed.splitlines()) == 2
        yield Figure("`job list`, whole process", statistics.median(times), "s", at_most=0.3)


def _record_copies(job: str, count: int) -> None:
    from rayreduce.history.archive import Archive
    from rayreduce.history.entries import dump_summary

    archive = Archive.here()
    summary = archive.summary(job)
    assert summary
    for number in range(count):
        status = replace(summary.status, id=f"{job}-{number}", name=f"copy-{number}-of-a-job")
        data = dump_summary(replace(summary, status=status))
        Path(archive.path(status.id, "json")).write_bytes(data)
        shutil.copy(archive.path(job, "events"), archive.path(status.id, "events"))


def _fetch(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return str(response.read().decode())


def record_large_job(tasks: int, nodes: int) -> str:
    """The history of a job that the real scheduler ran on made-up nodes of 8 slots each."""
    from rayreduce.runtime.record import JobRecord
    from rayreduce.scheduler import commands, events
    from rayreduce.scheduler.core import Scheduler
    from rayreduce.spec.work import Cause, Failure, MapPlan, StagePlan, Submission, TaskReport

    rng, scheduler, now = random.Random(0), Scheduler(), time.time() - 86_400
    hosts = [rng.randbytes(28).hex() for _ in range(nodes)]
    free = {host: [f"MapSlot-{rng.randbytes(4).hex()}" for _ in range(8)] for host in hosts}
    maps = tuple(
        MapPlan(b"", 1, (rng.choice(hosts),), f"rrfs:///logs/{number}")
        for number in range(tasks - tasks // 20)
    )
    stages = (rr.Job(reducer=rr.Sum()).settings(),)
    submission = Submission("large", "large", ("rrfs:///logs",), "rrfs:///out", stages, b"")
    record = JobRecord(submission.id, scheduler)
    record.open(submission)
    running: list[tuple[float, commands.Launch, str]] = []

    def tell(event: events.Event) -> None:
        for command in scheduler.handle(event, now):
            if isinstance(command, commands.Launch):
                slot = free[command.node].pop()
                heapq.heappush(running, (now + rng.uniform(2, 6), command, slot))
                tell(events.AttemptStarted(command.attempt, slot))
            elif isinstance(command, commands.Finish):
                record.close(command.status)

    for number, host in enumerate(hosts):
        record.add_node(host, f"10.0.0.{number + 10}", ())
        tell(events.NodeJoined(host, cores=8))
    tell(events.JobSubmitted(submission))
    while not record.final:
        if not running:
            now += 1
            tell(events.Tick())
            continue
        now, launch, slot = heapq.heappop(running)
        free[launch.node].append(slot)
        attempt, records = launch.attempt, rng.randrange(900_000, 1_100_000)
        counters: Any = {"task": {f"{attempt.kind}_input_records": records}}
        seconds = {"read" if attempt.kind == "map" else "write": 1.5, "sort": 1.5, "shuffle": 1.0}
        if attempt.kind == "plan":
            tell(events.AttemptSucceeded(attempt, StagePlan(maps, tasks // 20)))
        elif rng.random() < 0.005:
            tell(events.AttemptFailed(attempt, Failure(Cause.ERROR, "OSError: Connection reset")))
        else:
            tell(events.AttemptSucceeded(attempt, TaskReport(counters, seconds=seconds), 1 << 28))
        record.poll()
    return submission.id


@contextmanager
def served() -> Iterator[str]:
    """The address of a `rayreduce ui`."""
    with server() as (_, url):
        yield url


@contextmanager
def server(port: int = 0) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """A `rayreduce ui`, and its address."""
    command = [*_COMMAND, "ui", "--port", str(port)]
    environ = {"RAY_ADDRESS": "local"} | dict(os.environ)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environ) as process:
        try:
            assert process.stdout
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


@contextmanager
def chromium(program: str = "chromium", host: str = "127.0.0.1") -> Iterator[Any]:
    """Playwright's handle on the system's Chromium, which can reach nothing but `host`."""
    from playwright.sync_api import sync_playwright

    if (path := shutil.which(program)) is None:
        raise FileNotFoundError(f"{program} is not on the PATH")
    flags = [*_CHROMIUM_FLAGS, f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


ROWS = [
    Probe("recording", "What recording its history costs a job", recording, engine="rayreduce"),
    Probe("search", "A search of 1,000 jobs", search),
    Probe("large-page", "The page of a large job, in Chromium", large_page),
]
