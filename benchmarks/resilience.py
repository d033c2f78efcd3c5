"""Bounded memory, a wide shuffle and a lost node, each on a real Ray of its own."""

import resource
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import rayreduce as rr
from benchmarks.harness import CORES, Data, Figure, Probe, datasets

MB, GB = 10**6, 10**9
_LINE = np.dtype([("key", "S10"), ("rest", "V90")])


def _sort(**settings: Any) -> rr.Job:
    return rr.Job(input_format=rr.KeyValueInput(), partitioner=rr.RangePartitioner(), **settings)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("[!.]*"))


def _digest(folder: Path) -> tuple[int, int, bool]:
    """How many 100-byte lines there are, a sum of their hashes, and whether they are in order."""
    weights = np.random.default_rng(0).integers(1 << 63, size=25, dtype=np.uint64) * 2 + 1
    count, total, in_order, last = 0, 0, True, b""
    for path in sorted(folder.glob("[!._]*")):
        with path.open("rb") as file:
            while len(lines := np.fromfile(file, _LINE, 100_000)):
                mixed = lines.view(np.uint32).reshape(-1, 25).astype(np.uint64) @ weights
                total += int(((mixed ^ mixed >> 31) * mixed).sum())
                keys = lines["key"]
                in_order &= bool(last <= keys[0] and (keys[:-1] <= keys[1:]).all())
                count, last = count + len(lines), keys[-1]
    return count, total % (1 << 64), in_order


def _check_sorted(source: Path, output: Path) -> None:
    if _digest(output) != (*_digest(source)[:2], True):
        raise AssertionError(f"{output} is not {source} in order.")
    shutil.rmtree(output)


def _timed(job: rr.Job, source: Path, output: Path) -> float:
    began = time.perf_counter()
    job.run(source, output)
    seconds = time.perf_counter() - began
    _check_sorted(source, output)
    return seconds


def _warm_up(data: Data, scratch: Path) -> None:
    """Start every slot, those for reduces too."""
    from tests.clusters import actors, wait_until

    small = datasets.records(replace(data, scale=0.01))
    _timed(_sort(split_size="100kB", reducers=12), small, scratch / "warm")
    wait_until(lambda: len(actors("ReduceSlot")) == len(actors("MapSlot")))


@contextmanager
def _peaks() -> Iterator[Counter[str]]:
    """The most private memory that any one slot has had, and the tracker."""
    peaks: Counter[str] = Counter()
    closed = threading.Event()

    def watch() -> None:
        family, listed = [], 0.0
        while not closed.wait(0.02):
            if time.monotonic() > listed + 1:
                family, listed = _actors(), time.monotonic()
            for kind, process in family:
                with suppress(psutil.Error):
                    memory = process.memory_info()
                    peaks[kind] = max(peaks[kind], memory.rss - getattr(memory, "shared", 0))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        closed.set()
        watcher.join()


def _actors() -> list[tuple[str, psutil.Process]]:
    from tests.clusters import actors

    kinds = {"MapSlot": "slot", "ReduceSlot": "slot", "JobTracker": "tracker"}
    return [(kinds[each["ActorClassName"]], psutil.Process(each["Pid"])) for each in actors(*kinds)]


def capped_sort(data: Data, scratch: Path) -> Iterator[Figure]:
    """The store shrinks with the data, so that a trial at a small scale spills too."""
    from tests.clusters import Cluster

    sources = [datasets.records(replace(data, scale=data.scale * times)) for times in (1, 10)]
    job, paces = _sort(task_memory="256MiB"), []
    store = max(data.scaled(GB), 100 * MB)
    with Cluster(scratch, nodes=1, cpus=CORES, object_store_memory=store):
        _warm_up(data, scratch)
        for source in sources:
            size = _size(source) / GB
            with _peaks() as peaks:
                paces.append(_timed(job, source, scratch / "sorted") / size)
            yield Figure(f"{size:g} GB: time", paces[-1] * size, "s")
            yield Figure(f"{size:g} GB: largest slot", peaks["slot"] / MB, "MB", at_most=600)
            yield Figure(f"{size:g} GB: JobTracker", peaks["tracker"] / MB, "MB", at_most=300)
    yield Figure("time per GB, large over small", paces[1] / paces[0], "x", at_most=1.5)


def wide_shuffle(data: Data, scratch: Path) -> Iterator[Figure]:
    from tests.clusters import Cluster, in_tasktrackers, wait_until
    from tests.sabotage import segments_of

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    source = datasets.records(replace(data, scale=data.scale / 5))
    job = _sort(split_size=100_000, reducers=data.scaled(500))

    with Cluster(scratch, nodes=1, cpus=CORES, object_store_memory=GB):
        _warm_up(data, scratch)
        with _peaks() as peaks:
            handle = job.submit(source, scratch / "sorted")
            wait_until(lambda: handle.status().stages[0].reduces.done or handle.done(), 3600)
            (objects,) = in_tasktrackers(lambda tasktracker: len(segments_of(tasktracker)))
            status = handle.result().status
    _check_sorted(source, scratch / "sorted")
    maps, reduces = (status.counters["job"][kind] for kind in ("maps", "reduces"))
    yield Figure(f"{maps:,} maps by {reduces:,} reducers", status.end_time - status.start_time, "s")
    yield Figure("objects in the shuffle", objects, at_least=1, at_most=maps + _size(source) / MB)
    yield Figure("failed attempts", status.counters["job"]["failed_attempts"], at_most=0)
    yield Figure("JobTracker", peaks["tracker"] / MB, "MB", at_most=300)


def lost_node(data: Data, scratch: Path) -> Iterator[Figure]:
    """The node goes when every map is done and a reduce too, which loses the most work."""
    from tests.clusters import Cluster, wait_until

    source, output = datasets.records(replace(data, scale=data.scale * 3)), scratch / "sorted"
    job, store = _sort(), max(data.scaled(3 * GB), 100 * MB)
    with Cluster(scratch, nodes=3, object_store_memory=store) as cluster:
        _warm_up(data, scratch)
        undisturbed = min(_timed(job, source, output) for _ in range(2))
        began = time.perf_counter()
        handle = job.submit(source, output)
        wait_until(lambda: handle.status().stages[0].reduces.done, 3600)
        killed = time.perf_counter()
        cluster.kill(cluster.nodes[2])
        wait_until(lambda: len(rr.Client().nodes()) == 2)
        noticed = time.perf_counter() - killed
        handle.result()
        disturbed = time.perf_counter() - began
    _check_sorted(source, output)
    yield Figure("undisturbed", undisturbed, "s")
    yield Figure("loss noticed after", noticed, "s", at_most=5)
    yield Figure("time with the loss, over undisturbed", disturbed / undisturbed, "x", at_most=2)


def drained_node(data: Data, scratch: Path) -> Iterator[Figure]:
    """The input has one replica, so a third of its blocks must move, and then the map output."""
    from tests.clusters import Cluster, drain, wait_until

    source, output = datasets.records(data), scratch / "sorted"
    with Cluster(scratch, nodes=3, object_store_memory=max(data.scaled(GB), 100 * MB)) as cluster:
        _warm_up(data, scratch)
        rr.fs.put(source, "rrfs:///records", replication=1, block_size=data.scaled(32 * MB))
        handle = _sort().submit("rrfs:///records", output)
        wait_until(lambda: handle.status().stages[0].maps.fraction > 0.6, 3600)
        leaving, began = cluster.nodes[2], time.perf_counter()
        finished = {attempt.id[:4] for attempt in handle.attempts() if attempt.ending}
        drain(leaving.node_id, 30)
        with suppress(AssertionError):
            wait_until(lambda: not psutil.Process(cluster.raylet_pid(leaving)).children(), 30)
        yield Figure("the node left after", time.perf_counter() - began, "s", at_most=30)
        cluster.kill(leaving)
        handle.result()
        again = [one for one in handle.attempts() if one.id.number and one.id[:4] in finished]
        yield Figure("finished maps that ran again", len(again), at_most=0)
        cluster.wait_until_dead(leaving)
        rr.fs.get("rrfs:///records", scratch / "back")
    _check_sorted(source, output)
    yield Figure(
        "records lost from the store", _digest(source)[0] - _digest(scratch / "back")[0], at_most=0
    )


def neighbours(data: Data, scratch: Path) -> Iterator[Figure]:
    """The job comes first and takes every CPU. Each task, ours or theirs, sleeps."""
    import ray

    from tests.clusters import Cluster, wait_until

    cpus, seconds, tasks = 4, 0.25, max(data.scaled(60), 8)
    (source := scratch / "input").write_text("x\n" * 3 * tasks)
    job = rr.Job(lambda *_: time.sleep(seconds), input_format=rr.NLineInput(1), reducers=0)
    theirs = ray.remote(lambda: time.sleep(seconds))
    with Cluster(scratch, nodes=1, cpus=cpus):
        ray.get([theirs.remote() for _ in range(4 * cpus)])
        handle = job.submit(source, scratch / "output")
        wait_until(lambda: not ray.available_resources().get("CPU"))
        began, before = time.perf_counter(), handle.status().stages[0].maps.done
        ray.get([theirs.remote() for _ in range(tasks)])
        room = cpus * (time.perf_counter() - began) / seconds
        ours = handle.status().stages[0].maps.done - before
        handle.result()
    yield Figure("the plain tasks' share of the CPUs", 100 * tasks / room, "%", at_least=40)
    yield Figure("the job's share meanwhile", 100 * ours / room, "%", at_least=40)


ROWS = [
    Probe("capped-sort", "Sort 1 GB and 10 GB in 256 MiB tasks and a 1 GB store", capped_sort),
    Probe("wide-shuffle", "2,000 maps by 500 reducers, with 1,024 open files", wide_shuffle),
    Probe("lost-node", "Sort 3 GB on three nodes, and lose one", lost_node),
    Probe("drained-node", "Sort 1 GB on three nodes, and give one 30 s of notice", drained_node),
    Probe("neighbours", "A job beside plain Ray tasks, on four CPUs", neighbours),
]
