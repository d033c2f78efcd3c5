"""Starting and stopping Ray, each time in a new process with a new home."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from clusters import wait_until
from gates import is_running
from helpers import is_cleaned_up

DRIVER = """
import sys, threading
import ray  # first, as a user may
import rayreduce as rr
from gates import Gate
from rayreduce import session

starters = [threading.Thread(target=session.connect) for _ in range(3)]
[thread.start() for thread in starters]
[thread.join() for thread in starters]

gate = Gate.__new__(Gate)
gate.folder = __import__("pathlib").Path(sys.argv[3])
handle = rr.Job(lambda key, line: gate.wait()).submit(*sys.argv[1:3], runner="ray")
print(ray._private.worker._global_node.get_session_dir_path(), flush=True)
sys.stdin.readline() or handle.result()
"""


@contextmanager
def driver(numbers, output, gate):
    """A process whose job is at the gate, all its descendants, and Ray's folder."""
    environ = os.environ | {"HOME": str(output.parent), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", DRIVER, numbers, output, gate.folder],
        env=environ,
        cwd=numbers,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            folder = process.stdout.readline().strip()
            gate.arrivals()
            yield process, psutil.Process(process.pid).children(recursive=True), folder
        finally:
            process.kill()


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_a_local_run_is_closed_and_ctrl_c_leaves_nothing(numbers, output, gate):
    with driver(numbers, output, gate) as (process, family, folder):
        pids = {process.pid, *(member.pid for member in family)}
        sockets = [each for each in psutil.net_connections() if each.pid in pids]
        assert sum(each.status == "LISTEN" for each in sockets) >= 5
        assert all(is_loopback(end) for each in sockets for end in (each.laddr, each.raddr) if end)
        logs = os.listdir(os.path.join(folder, "logs"))
        assert "raylet.out" in logs
        assert not [name for name in logs if "dashboard" in name or "monitor" in name]

        process.stdin.close()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() != 0
        assert process.stdout.read() == ""
    assert not any(is_running(pid) for pid in pids)
    assert is_cleaned_up(output) and not os.path.exists(folder)


def test_a_killed_driver_takes_ray_along_and_the_next_clears_up(numbers, output, gate):
    with driver(numbers, output, gate) as (_, family, folder):
        pass
    wait_until(lambda: not any(is_running(member.pid) for member in family))

    for arrival in gate.folder.iterdir():
        arrival.unlink()
    with driver(numbers, output.with_name("second"), gate) as (process, family, _):
        process.communicate("exit with the job still running\n")
    assert process.returncode == 0
    assert not any(is_running(member.pid) for member in family)
    assert not os.path.exists(folder) and not output.with_name("second").exists()


@pytest.mark.parametrize("start", ["", "with local_ray.closed_start(): ray.init('local')"])
def test_every_slot_hashes_text_alike(numbers, output, start):
    """The user's own Ray stands for a stock cluster, whose nodes have no seed."""
    script = f"""
import sys, ray, rayreduce as rr
from unittest.mock import patch
from rayreduce import local_ray
with patch.dict(local_ray.SLOT_ENVIRON, clear=True):
    {start or "pass"}
job = rr.Job(lambda *_: [(hash("text"), 1)], rr.Sum(), split_size=400, reducers=1)
job.run(*sys.argv[1:], runner="ray")
"""
    unseeded = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    subprocess.run([sys.executable, "-c", script, numbers, output], env=unseeded, check=True)
    seeded = [sys.executable, "-c", "print(hash('text'), 200, sep='\\t')"]
    expected = subprocess.check_output(seeded, env=unseeded | {"PYTHONHASHSEED": "0"})
    assert (output / "part-00000").read_bytes() == expected


def test_numpy_in_a_slot_keeps_to_one_thread(numbers, output):
    script = """
import sys, threadpoolctl, rayreduce as rr
threads = lambda *_: [(max([1, *(p["num_threads"] for p in threadpoolctl.threadpool_info())]), 1)]
rr.Job(threads, rr.Sum()).run(*sys.argv[1:], runner="ray")
"""
    unset = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    subprocess.run([sys.executable, "-c", script, numbers, output], env=unset, check=True)
    assert (output / "part-00000").read_text() == "1\t200\n"


def test_bad_addresses_are_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{unused.getsockname()[1]}", "head", "ray://127.0.0.1:10001"]
        script = (
            "import json, sys, rayreduce as rr\n"
            "for address in sys.argv[1:]:\n"
            "    try: rr.Client(address)\n"
            "    except rr.RayReduceError as error: print(json.dumps(str(error)))\n"
        )
        told = subprocess.check_output([sys.executable, "-c", script, *addresses]).splitlines()
    starts = ["No Ray cluster answers", "'head' is not a Ray address", "A driver must run on"]
    assert [json.loads(line)[: len(s)] for line, s in zip(told, starts, strict=True)] == starts


def test_windows_is_told_at_once_to_use_wsl():
    script = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import rayreduce"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "On Windows, use it inside WSL" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("call", ["run(*sys.argv[1:])", "submit(*sys.argv[1:]).result()"])
def test_a_tiny_job_does_not_import_ray(numbers, output, call):
    script = f"import sys, rayreduce as rr; rr.Job().{call}; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, numbers / "0000.txt", output], check=True)
    assert (output / "_SUCCESS").exists()
