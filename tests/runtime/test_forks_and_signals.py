"""A driver that forks, or is told to end."""

import json
import signal

import pytest
from clusters import Cluster
from drivers import passes, python, started
from gates import is_running
from helpers import is_cleaned_up

FORK = """
handle = held.submit(numbers, output, runner=os.environ["RUNNER"])
gate.arrivals()
if not (child := os.fork()):
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with pytest.raises(rr.RayReduceError, match="fork"):
        handle.result()
    if os.environ["RUNNER"] == "ray":
        with pytest.raises(rr.RayReduceError, match='fork.*"spawn"'):
            tally().run(numbers, output.with_name("refused"))
    assert_right(tally().run(numbers, output.with_name("inline"), runner="inline"))
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
gate.open()
assert_right(handle.result())
assert_right(tally().run(numbers, output.with_name("next"), runner=os.environ["RUNNER"]))
"""


def test_a_forked_child_leaves_its_parents_job_alone(runner, numbers, output, gate):
    assert passes(FORK, numbers, output, gate, RUNNER=runner) == ""


@pytest.mark.long
def test_a_forked_child_leaves_its_parents_cluster_alone(tmp_path, numbers, output, gate):
    with Cluster(tmp_path, nodes=1) as cluster:
        assert passes(FORK, numbers, output, gate, RUNNER="ray", **cluster.environ) == ""


def test_a_pool_of_forks_runs_tiny_jobs(numbers, output, gate):
    script = """
    import multiprocessing
    def copy(name):
        return len(list(rr.Job().run(numbers / name, output / name).records()))
    tally().run(numbers, output.with_name("first"), runner="ray")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(copy, ["0000.txt", "0001.txt"]) == [50, 50]
    assert_right(tally().run(numbers, output.with_name("next"), runner="ray"))
    """
    assert passes(script, numbers, output, gate) == ""


@pytest.mark.parametrize(
    ("number", "call"),
    [
        (signal.SIGTERM, "held.run(numbers, output, runner=runner)"),
        (signal.SIGHUP, "held.submit(numbers, output, runner=runner); time.sleep(999)"),
    ],
)
def test_a_signal_cancels_and_then_ends_the_driver(runner, numbers, output, gate, number, call):
    with started(f"import time; runner = {runner!r}; {call}", numbers, output, gate) as process:
        slot = gate.arrivals()[0].pid
        process.send_signal(number)
        process.send_signal(number)
        assert process.communicate() == ("", "")
    assert process.returncode == -number
    assert is_cleaned_up(output) and not is_running(slot)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.long
def test_a_signal_cancels_and_then_ends_a_command(runner, tmp_path, numbers, output, gate, number):
    (tmp_path / "held.py").write_text(
        "from pathlib import Path\nfrom gates import Gate\nfrom tallies import tally\n"
        f"gate = Gate.__new__(Gate)\ngate.folder = Path({str(gate.folder)!r})\n"
        "job = tally(in_reduce=lambda _: gate.wait())\n"
    )
    arguments = [tmp_path / "held.py", numbers, output, "--runner", runner, "--json"]
    with python("-m", "rayreduce", "run", *arguments) as process:
        gate.arrivals()
        process.send_signal(number)
        told, errors = process.communicate()
    assert process.returncode == -number, errors
    assert json.loads(told)["state"] == "cancelled" and is_cleaned_up(output)


def test_only_default_handlers_are_replaced_and_only_while_a_job_runs(numbers, output, gate):
    script = """
    def handlers():
        return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)
    tally().run(numbers, output.with_name("first"), runner="inline")
    assert handlers() == (signal.SIG_DFL, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, own := lambda *_: gate.open())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    handle = held.submit(numbers, output, runner="inline")
    gate.arrivals()
    signal.raise_signal(signal.SIGHUP)
    signal.raise_signal(signal.SIGTERM)
    assert_right(handle.result())
    assert handlers() == (own, signal.SIG_IGN)
    """
    passes(script, numbers, output, gate)
