"""A driver, a head and a worker whose versions of Ray, Python or rayreduce differ."""

import json
import time

import pytest
import ray
from clusters import Cluster, actors, wait_until
from drivers import python
from helpers import write
from tallies import assert_right, tally, write_numbers

import rayreduce as rr
from rayreduce.runtime.request import PROTOCOL

pytestmark = pytest.mark.long

# Ray adds a driver's folder to its workers' paths, so a node's own rayreduce is chosen at start.
OTHER_RELEASE = """
import sys
from importlib.machinery import PathFinder

class Finder:
    def find_spec(self, name, *_):
        return PathFinder.find_spec(name, [{folder!r}]) if name == "rayreduce" else None

sys.meta_path.insert(0, Finder())
"""

JOIN = """
import json, sys
from unittest.mock import patch
import ray, rayreduce as rr
ours = ray._private.utils.compute_version_info()
for versions in [("2.1.0", ours[1]), (ours[0], "3.1.0")]:
    with patch("ray._private.utils.compute_version_info", return_value=versions):
        try:
            rr.Client()
        except rr.RayReduceError as error:
            print(json.dumps(str(error)))
rr.Client()
"""


def with_release(folder, protocol):
    """The environment of a node whose rayreduce has no trackers that we know."""
    write(folder / "sitecustomize.py", OTHER_RELEASE.format(folder=str(folder)))
    write(folder / "rayreduce/__init__.py", "")
    write(folder / "rayreduce/runtime/__init__.py", "")
    if protocol > 1:
        write(folder / "rayreduce/runtime/request.py", f"PROTOCOL = {protocol}")
    return {"PYTHONPATH": str(folder)}


def test_a_driver_that_differs_from_the_head_is_told_how(tmp_path, numbers, output, monkeypatch):
    with monkeypatch.context() as head:
        head.setenv("PYTHONPATH", with_release(tmp_path / "old", 1)["PYTHONPATH"])
        with Cluster(tmp_path, nodes=1) as cluster:
            head.undo()
            said = rf"rayreduce differ: the head has .*protocol 1\).*protocol {PROTOCOL}\)"
            for use in (lambda: tally().run(numbers, output), rr.fs.ls, rr.Client().jobs):
                with pytest.raises(rr.RayReduceError, match=said):
                    use()
            assert not ray.util.list_named_actors(all_namespaces=True)

            with python("-c", JOIN, **cluster.environ) as driver:
                told, errors = driver.communicate()
    assert driver.returncode == 0, errors
    of_ray, of_python = map(json.loads, told.splitlines())
    assert of_ray.startswith("The versions of Ray differ") and "has Ray 2.1.0" in of_ray
    assert f"pip install ray=={ray.__version__}" in of_ray
    assert of_python.startswith("The versions of Python differ") and "Python 3.1.0" in of_python


def test_a_worker_with_another_rayreduce_is_named_and_left_out(tmp_path, numbers, output, capsys):
    said = rf"rayreduce differ: the node at 127.0.0.1 has .*protocol {PROTOCOL + 1}\)"
    with Cluster(tmp_path, nodes=1, head_cpus=0) as cluster:
        cluster.add_node(env=with_release(tmp_path / "new", PROTOCOL + 1))
        with pytest.raises(rr.JobFailed, match=said):
            tally().run(numbers, output)
        assert not output.exists()

        capsys.readouterr()
        sound, told = cluster.add_node(), []
        wait_until(lambda: sound.node_id in {node.id for node in rr.Client().nodes()})
        source = write_numbers(tmp_path / "many", maps=20, lines=10)
        heard = tmp_path / "heard"

        def wait(_):
            while not heard.exists():
                time.sleep(0.01)

        handle = tally(wait, split_size=80).submit(source, output)
        wait_until(lambda: told.append(capsys.readouterr().err) or "differ" in "".join(told))
        heard.touch()
        assert_right(result := handle.result())
        assert result.counters["job"]["failed_attempts"] == 0
        assert sound.node_id in {each["Address"]["NodeID"] for each in actors("TaskTracker")}
