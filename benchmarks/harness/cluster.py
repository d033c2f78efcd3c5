"""An engine on three hosts with slow links, with one slot a host and shared files."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import benchmarks
from benchmarks.harness.namespaces import HOME, PATH, Host, address_of
from benchmarks.jobs import daft_conf

MEGABITS = 300
ADDRESSES = {f"host{number}": address_of(number) for number in (1, 2, 3)}
HEAD = ADDRESSES["host1"]
RAY_PORT, SPARK_PORT = 6379, 7077
HEAP_MB = 2048  # of a Spark executor, as for each core of a local Spark

# The burst holds a few of TCP's 64 kB segments, and the queue is long enough to drop few packets.
_SHAPING = f"tbf rate {MEGABITS}mbit burst 256kb latency 100ms"
_PYTHON = shlex.quote(sys.executable)

_ENVIRON = {
    "PATH": f"{os.environ.get('PATH', os.defpath)}:{PATH}",
    "PYTHONPATH": str(Path(benchmarks.__file__).parent.parent),
    "JAVA_HOME": os.environ.get("JAVA_HOME", ""),
    "TMPDIR": f"{HOME}/tmp",
    "RAYREDUCE_HOME": f"{HOME}/rayreduce",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "PYSPARK_PYTHON": sys.executable,
    "SPARK_LOCAL_DIRS": f"{HOME}/tmp",
    "JAVA_TOOL_OPTIONS": f"-Djava.io.tmpdir={HOME}/tmp -XX:-UsePerfData",
    **daft_conf.ENVIRON,
}


@dataclass(frozen=True)
class _Cluster:
    hosts: Sequence[Host]
    driver: subprocess.Popen[str]


_running: list[_Cluster] = []


def missing() -> str | None:
    """What the hosts need and this machine lacks."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "root on Linux"
    for command in ("tc", "ip", "unshare", "nsenter"):
        if not shutil.which(command, path=PATH):
            return f"the command {command}"
    trial = f"unshare --net --mount tc qdisc add dev lo root {_SHAPING}"
    if subprocess.run(trial.split(), env={"PATH": PATH}, capture_output=True).returncode:
        return "permission to make namespaces, and a kernel with tc's tbf"
    return None


@contextmanager
def started(engine: str) -> Iterator[None]:
    """Start `rayreduce`, `daft` or `spark` on every host, and its driver on the first."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        switch = Host(folder / "switch", address_of(254))
        stack.callback(switch.power_off)
        hosts = []
        for name, address in ADDRESSES.items():
            host = Host(
                folder / name, address, setup="mkdir ~/tmp", names=ADDRESSES, environ=_ENVIRON
            )
            stack.callback(host.power_off)
            hosts.append(host)
        switch.bridge(*hosts, shaping=_SHAPING)
        (_start_spark if engine == "spark" else _start_ray)(hosts)
        driver = hosts[0].start(
            f"exec {_PYTHON} -m benchmarks.harness.cluster_driver {engine}",
            stdin=subprocess.PIPE,
            stderr=None,
        )
        stack.callback(driver.communicate)
        stack.callback(hosts[0].power_off)  # which ends the driver, even in the middle of a job
        _reply(driver)
        _running.append(_Cluster(hosts, driver))
        stack.callback(_running.pop)
        yield


def job(name: str) -> Callable[[Path, Path], None]:
    """The job `module.function` of `benchmarks.jobs`, called by the driver on the first host."""

    def run(source: Path, output: Path) -> None:
        driver = _running[-1].driver
        print(json.dumps([name, str(source), str(output)]), file=driver.stdin, flush=True)
        _reply(driver)

    return run


def bytes_on_the_wire() -> int:
    """Since the hosts booted. A byte is counted once, where it arrives."""
    return sum(host.bytes_received() for host in _running[-1].hosts)


def _reply(driver: subprocess.Popen[str]) -> None:
    assert driver.stdout
    if driver.stdout.readline() != "done\n":
        raise RuntimeError("The driver on the first host failed. Its traceback is above.")


def _start_ray(hosts: Sequence[Host]) -> None:
    head, *workers = hosts
    # Without this file, Ray's head asks the cloud's metadata service where it is.
    (head.home / "ray_bootstrap_config.yaml").write_text("{}")
    start = f"{_PYTHON} -m ray.scripts.scripts start --num-cpus=1 --disable-usage-stats"
    head.run(f"{start} --node-ip-address={HEAD} --head --port={RAY_PORT} --include-dashboard=false")
    for worker in workers:
        worker.run(f"{start} --node-ip-address={worker.address} --address={HEAD}:{RAY_PORT}")


def _start_spark(hosts: Sequence[Host]) -> None:
    from pyspark.find_spark_home import _find_spark_home

    home = shlex.quote(_find_spark_home())
    start = f"SPARK_HOME={home} {home}/bin/spark-class org.apache.spark.deploy"
    # A worker that finds no master waits up to 15 s before it tries again.
    hosts[0].run(f"""
        {start}.master.Master --host {HEAD} --port {SPARK_PORT} &> master.log &
        until (: > /dev/tcp/{HEAD}/{SPARK_PORT}) 2> /dev/null; do
            kill -0 $! || {{ cat master.log; exit 1; }}
            sleep 0.2
        done
    """)
    for host in hosts:
        options = f"--host {host.address} --cores 1 --memory {HEAP_MB}m --work-dir ~/work"
        host.run(f"{start}.worker.Worker {options} spark://{HEAD}:{SPARK_PORT} &> worker.log &")
