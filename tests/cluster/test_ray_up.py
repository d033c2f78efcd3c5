"""The shipped cluster.yaml, from `ray up` to `ray down`. The tests run in order on one cluster."""

import hashlib
import json
import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from cluster.hosts import CHECKOUT, network, ray_up
from clusters import wait_until

from benchmarks.harness.namespaces import output_of

pytestmark = pytest.mark.cluster

WORDS = random.Random(0).choices([f"word{n}" for n in range(2000)], k=480_000)
BOOK = "".join(" ".join(WORDS[n : n + 12]) + "\n" for n in range(0, len(WORDS), 12))
COUNTS = sorted(f"{word}\t{count}" for word, count in Counter(WORDS).items())
BLOCKS = 24

# While ~/hold-reduce exists on a host, each reduce there waits, and says so.
JOB = """
import pathlib, time
import rayreduce as rr

def words(offset, line):
    rr.counter("book", "lines").add()
    for word in line.split():
        yield word, 1

class Total:
    def setup(self):
        while (pathlib.Path.home() / "hold-reduce").exists():
            (pathlib.Path.home() / "holding").touch()
            time.sleep(0.05)

    def __call__(self, word, counts):
        rr.counter("book", "words").add()
        yield word, sum(counts)

job = rr.Job(mapper=words, reducer=Total(), reducers=12)
"""


def run_job(output):
    return f"rayreduce run job.py rrfs:///book {output} --json"


def stores(host):
    return int(host.run("rayreduce fs fsck").partition("stores: ")[2].split()[0])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with network(tmp_path_factory.mktemp("hosts")) as (launcher, head, *workers):
        ray_up(launcher, head, workers)
        (head.home / "book.txt").write_text(BOOK)
        (head.home / "job.py").write_text(JOB)
        size = -(-len(BOOK) // BLOCKS)
        head.run(f"rayreduce fs put book.txt rrfs:///book --replication 2 --block-size {size}")
        yield SimpleNamespace(launcher=launcher, head=head, workers=workers)


@pytest.fixture(scope="module")
def undisturbed(cluster):
    counters = json.loads(cluster.head.run(run_job("rrfs:///counts")))["counters"]
    return SimpleNamespace(
        counters=counters, output=cluster.head.run("rayreduce fs cat '/counts/*'")
    )


def test_each_host_runs_its_own_install_and_keeps_its_share(cluster):
    for host in cluster.head, *cluster.workers:
        assert host.run("python -c 'import rayreduce; print(rayreduce.__file__)'").startswith(
            "/run/home/.rayreduce/venv/"
        )
        assert len([*host.home.glob(".rayreduce/home/blocks/*/data/*/*")]) >= BLOCKS * 2 // 3


def test_a_job_runs_its_maps_on_their_blocks(cluster, undisturbed):
    assert sorted(undisturbed.output.splitlines()) == COUNTS
    assert undisturbed.counters["job"]["maps"] == BLOCKS
    assert undisturbed.counters["job"]["data_local_maps"] >= BLOCKS * 3 // 4
    assert "succeeded" in cluster.workers[0].run("rayreduce job list")


@pytest.mark.parametrize("paths", ["book.txt rrfs:///refused", "rrfs:///book refused"])
def test_a_path_that_the_hosts_do_not_share_is_refused(cluster, paths):
    _, errors = cluster.head.fail(f"rayreduce run job.py {paths}")
    assert "does not share" in errors
    assert "rayreduce fs put" in errors
    assert not any((host.home / "refused").exists() for host in (cluster.head, *cluster.workers))
    assert "refused" not in cluster.head.run("rayreduce fs ls")


@pytest.mark.parametrize(
    "client", ["HOME=/tmp", "HOME=/tmp RAY_AUTH_MODE=disabled", f"RAY_AUTH_TOKEN={'0' * 64}"]
)
def test_a_client_without_the_token_gets_nothing(cluster, client):
    address = f"--address {cluster.head.address}:6379"
    output, errors = cluster.workers[0].fail(f"{client} rayreduce fs cat {address} /book")
    assert "word" not in output
    assert "needs its token" in errors


def test_a_link_cut_in_mid_job_changes_neither_output_nor_counters(cluster, undisturbed):
    """The cut host has finished maps, and is running reduces."""
    head, victim = cluster.head, cluster.workers[1]
    for host in head, *cluster.workers:
        (host.home / "hold-reduce").touch()
    job = head.start(run_job("rrfs:///again"))
    wait_until(lambda: (victim.home / "holding").exists() or job.poll() is not None)
    victim.cut()
    for host in head, *cluster.workers:
        (host.home / "hold-reduce").unlink()
    counters = json.loads(output_of(job))["counters"]

    assert head.run("rayreduce fs cat '/again/*'") == undisturbed.output
    for group in ("book", "task"):
        assert counters[group] == undisturbed.counters[group]
    wait_until(lambda: stores(head) == 2)


def test_every_byte_outlasts_a_host(cluster):
    """The cut host's blocks have been copied, so a second host can go as well."""
    head = cluster.head
    wait_until(lambda: "under-replicated blocks: 0" in head.run("rayreduce fs fsck"))
    cluster.workers[0].power_off()
    digest = head.run("rayreduce fs cat rrfs:///book | sha256sum").split()[0]
    assert digest == hashlib.sha256(BOOK.encode()).hexdigest()
    wait_until(lambda: stores(head) == 1)


def test_ray_down_stops_the_head(cluster):
    cluster.launcher.run(f"cd {CHECKOUT}; ray down -y ~/cluster.yaml")

    def has_stopped():
        with suppress(psutil.NoSuchProcess):
            names = {process.name() for process in psutil.Process(cluster.head.pid).children(True)}
            return not names & {"gcs_server", "raylet"}

    wait_until(has_stopped)
