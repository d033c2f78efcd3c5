"""Ray's own autoscaler, whose "cloud" starts nodes on this machine.

The cluster lives in namespaces of its own, where this file is run as a script.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
STORE = 200_000_000

# Version 2 wants a file of defaults for the fake cloud, which Ray's wheel lacks.
SECOND_MONITOR = """
import runpy
from ray.autoscaler._private import providers
providers._DEFAULT_CONFIGS["fake_multinode"] = lambda: "cluster.json"
runpy.run_module("ray.autoscaler.v2.monitor", run_name="__main__")
"""


@pytest.mark.cluster
@pytest.mark.parametrize("version", [1, 2])
def test_a_cluster_grows_for_a_job_loses_a_node_to_a_drain_and_shrinks_back(version, tmp_path):
    alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = f"ip link set lo up && {sys.executable} {__file__} {version}"
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # for Unix sockets
        paths = os.pathsep.join([str(TESTS), str(TESTS.parent)])
        env = os.environ | {"TMPDIR": short, "PYTHONPATH": paths, "RAYREDUCE_HOME": f"{short}/home"}
        subprocess.run([*alone, "bash", "-c", script], cwd=tmp_path, env=env, check=True)


def start_head(version):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as head

    worker = {"resources": {"CPU": 1, "object_store_memory": STORE}, "min_workers": 0}
    provider = {"type": "fake_multinode", "head_node_id": head, "launch_multiple": version == 2}
    flags = "use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"
    commands = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray"
    config = {
        "cluster_name": "fake",
        "max_workers": 2,
        "idle_timeout_minutes": 0.25,
        "upscaling_speed": 1.0,
        "provider": provider | dict.fromkeys(flags, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": worker | {"node_config": {}, "max_workers": 2},
        },
        "file_mounts_sync_continuously": False,
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        **{f"{name}_commands": [] for name in (*commands, "worker_start_ray")},
    }
    Path("cluster.json").write_text(json.dumps(config))
    env = os.environ | {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
        "RAY_CLOUD_INSTANCE_ID": head,
        "RAY_NODE_TYPE_NAME": "ray.head.default",
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
    }
    options = f"--num-cpus=0 --object-store-memory={STORE} --include-dashboard=false"
    path = Path("cluster.json").absolute()
    scaler = f"--autoscaling-config={path}" if version == 1 else "--no-monitor"
    command = f"ray start --head --disable-usage-stats {options} {scaler}"
    subprocess.run(command.split(), env=env, check=True)
    if version == 2:
        address = Path(env["TMPDIR"], "ray/ray_current_cluster").read_text()
        arguments = f"--gcs-address={address} --autoscaling-config={path} --logs-dir=."
        rotation = "--logging-rotate-bytes=0 --logging-rotate-backup-count=0"
        command = [sys.executable, "-c", SECOND_MONITOR, *arguments.split(), *rotation.split()]
        subprocess.Popen(command, env=env)


def main(version):
    import ray
    from clusters import drain, wait_until
    from gates import Gate
    from tallies import assert_right, endings, tally, write_numbers

    import rayreduce as rr

    def workers():
        return {n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}

    start_head(version)
    ray.init("auto")
    rr.fs.put(write_numbers(Path("numbers")), "rrfs:///numbers")
    assert not workers()

    first, last = Gate(Path("first").absolute()), Gate(Path("last").absolute())
    job = tally(lambda task: (first if task.partition < 3 else last).wait())
    handle = job.submit("rrfs:///numbers", "rrfs:///sums")
    first.arrivals(2)
    first.open()
    (waiting,) = last.arrivals(1)
    wait_until(lambda: handle.status().stages[0].maps.done == 3)
    (busy,) = (a.node for a in handle.attempts() if a.id.task == waiting.task and not a.ending)
    (leaving,) = workers() - {busy}
    drain(leaving, seconds=30)
    wait_until(lambda: leaving not in workers(), 30)
    last.open()
    assert_right(handle.result())
    assert not endings(handle, "map")

    wait_until(lambda: not workers(), 90)
    assert_right(handle.result())


if __name__ == "__main__":
    main(int(sys.argv[1]))
