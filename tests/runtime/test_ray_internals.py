"""Each thing that we take from Ray's private modules still does what we need of it."""

import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest
import ray
from clusters import Cluster, wait_until
from drivers import passes, python

import rayreduce as rr
from rayreduce import local_ray, ray_internals, session
from rayreduce.ray_internals import autoscaler, connecting, hooks, memory
from rayreduce.ray_internals import node as nodes


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_the_embedded_rays_folders_are_private(numbers, output, gate, tmp_path):
    (spills := tmp_path / "spills").mkdir(0o755)
    script = """
    from ray._private.node import Node
    def is_private(node):
        real = Path(node.get_session_dir_path()).resolve()
        return real.parent.stat().st_mode & 0o777 == 0o700
    def look_and_start(node, start=Node.start_gcs_server):
        assert is_private(node)
        start(node)
    Node.start_gcs_server = look_and_start
    tally().run(numbers, output, runner="ray")
    assert is_private(node := sys.modules["ray"]._private.worker._global_node)
    (spilled,) = Path(os.environ["RAY_object_spilling_directory"]).iterdir()
    assert spilled.stat().st_mode & 0o777 == 0o700
    private = (link := Path(node.get_session_dir_path())).resolve().parent
    session.disconnect()
    assert not private.exists() and not link.is_symlink()
    """
    passes(script, numbers, output, gate, RAY_object_spilling_directory=str(spills))
    assert mode(spills) == 0o755


@pytest.mark.parametrize("given_to", ["nobody", "head", "worker"])
@pytest.mark.long
def test_a_clusters_spill_files_are_hidden(tmp_path, given_to):
    (spills := tmp_path / "spills").mkdir()
    spills.chmod(0o777)
    options = {"head": {}, "worker": {}, given_to: {"object_spilling_directory": str(spills)}}

    @ray.remote(num_cpus=0, resources={"worker": 1})
    def hide_and_spill():
        ray_internals.hide_spill_files()
        kept = [ray.put(bytes(30_000_000)) for _ in range(4)]
        return ray_internals.session_folder(), len(ray.get(kept[0])), kept

    with Cluster(tmp_path, nodes=1, **options["head"]) as cluster:
        cluster._node_options = {}  # which every node would get
        cluster.add_node(resources={"worker": 1}, object_store_memory=80e6, **options["worker"])
        folder, restored, _kept = ray.get(hide_and_spill.remote())
        place = Path(folder) if given_to == "nobody" else spills
        files = wait_until(lambda: list(place.glob("ray_spilled*/*")))
        assert {mode(file.parent) for file in files} == {0o700}
    assert restored == 30_000_000 and mode(spills) == 0o777


@pytest.mark.parametrize("fault", ["full", "a file", "too long"])
def test_a_temporary_folder_that_ray_cannot_use_is_named(numbers, output, gate, tmp_path, fault):
    script = """
    import resource
    if os.environ["FAULT"] == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    with pytest.raises(rr.RayReduceError, match=f"in {os.environ['TMPDIR']}: .* set TMPDIR"):
        tally().run(numbers, output, runner="ray")
    assert not output.exists()
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        folder = {"full": short, "a file": numbers / "0000.txt", "too long": tmp_path / ("x" * 99)}
        errors = passes(script, numbers, output, gate, TMPDIR=str(folder[fault]), FAULT=fault)
    assert "Traceback" not in errors


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_the_temporary_folder_is_rays(monkeypatch, platform):
    rays = ray._common.utils.get_default_system_temp_dir
    monkeypatch.setattr(sys, "platform", platform)
    for name in ("TMPDIR", "RAY_TMPDIR"):
        monkeypatch.setenv(name, f"/{name}")
        assert ray_internals.temp_folder() == rays()
        with monkeypatch.context() as advised:
            advised.setenv(ray_internals.temp_variable(), "/elsewhere")
            assert rays() == "/elsewhere"


@pytest.mark.long
def test_a_driver_finds_its_cluster_and_asks_about_it(tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    (code / "module.py").touch()
    with Cluster(tmp_path, nodes=1) as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        assert connecting.automatic_address() == session.current().address
        assert connecting.has_raylet()
        node = ray_internals.this_node().node_id
        assert wait_until(lambda: autoscaler.load().free)[node]["CPU"] == 1
        assert not autoscaler.autoscaler().exists and not ray_internals.draining_nodes()
        assert 0 < memory.used() < memory.limit() < memory.total()
        assert os.path.isdir(os.path.join(ray_internals.session_folder(), "logs"))
        assert os.getcwd() in ray_internals.borrowed_import_paths()

        uploaded = ray_internals.upload_folders(
            {"working_dir": code.as_posix(), "py_modules": [code]}
        )
        assert all(
            uri.startswith("gcs://") for uri in (uploaded["working_dir"], *uploaded["py_modules"])
        )

        script = (
            "import ray, rayreduce.session as session; session.connect('auto');"
            "print(ray.get_runtime_context().get_job_id())"
        )
        with python("-c", script) as other:
            gone = other.communicate()[0].strip()
        wait_until(lambda: ray_internals.has_left(gone))
        assert not ray_internals.has_left(ray.get_runtime_context().get_job_id())


def test_ray_still_reads_the_switches_that_init_sets():
    source = Path(ray._private.worker.__file__).read_text()
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in source
    assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in Path(ray._raylet.__file__).read_bytes()
    assert "target=listen_error_messages" in source


def test_a_setting_that_a_newer_ray_has_dropped_is_left_out(monkeypatch):
    monkeypatch.setattr(hooks, "NEWEST_TESTED", (2, 0))
    wanted = local_ray.LEAN_CONFIG
    assert nodes.known_settings(wanted | {"enable_timeline_v0": False}) == wanted


@pytest.mark.long
def test_a_ray_that_would_not_be_closed_is_refused_and_leaves_no_process(numbers, output, gate):
    """Each change stands for a later Ray. None of them opens a port or calls out."""
    script = """
    from types import SimpleNamespace
    from unittest.mock import patch
    import ray
    from ray._private import services
    from ray._private.node import Node

    def refused(reason):
        with pytest.raises(rr.RayReduceError, match=f"cannot be kept closed.*{reason}.*ray<2"):
            tally().run(numbers, output, runner="ray")
        assert not psutil.Process().children() and not ray.is_initialized()

    with pytest.MonkeyPatch.context() as later:
        later.delattr(Node, "start_api_server")
        refused("it has no ray._private.node.Node.start_api_server")

    def start_another(node, start=Node.start_head_processes):
        start(node)
        services.start_ray_process(["touch", str(output)], "telemetry", False)

    with patch.object(Node, "start_head_processes", start_another):
        refused("a process 'telemetry'")

    wide = SimpleNamespace(laddr=SimpleNamespace(ip="0.0.0.0"), status="LISTEN")
    with patch.object(psutil.Process, "net_connections", return_value=[wide]):
        refused("gcs_server listened on 0.0.0.0")

    assert not output.exists()
    assert_right(tally().run(numbers, output, runner="ray"))
    """
    passes(script, numbers, output, gate)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (nodes._RAYLET_FLAGS[1:], "no --dashboard"),
        ((*nodes._RAYLET_FLAGS, "--x_agent_command"), "x_"),
    ],
)
def test_a_raylet_whose_agents_cannot_all_be_replaced_is_refused(flags, said):
    with pytest.raises(rr.RayReduceError, match=said):
        nodes._with_stand_ins(["raylet", *(f"{flag}=1" for flag in flags)], "port", "127.0.0.1")


@pytest.mark.long
def test_the_embedded_ray_needs_its_token(numbers, output, gate):
    script = """
    import subprocess
    join = f"import rayreduce as rr; rr.Client({session.connect().address!r})"
    assert "RAY_AUTH_MODE" not in os.environ
    stranger = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong"}
    done = subprocess.run([sys.executable, "-c", join], env=stranger, capture_output=True)
    assert b"needs its token" in done.stderr, done.stderr
    """
    session.disconnect()
    assert passes(script, numbers, output, gate) == ""
