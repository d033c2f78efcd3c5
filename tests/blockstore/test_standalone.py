"""One machine, no Ray: crashes, damage, full disks, and processes side by side."""

import io
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from blockstore.stores import Stores, check_delete_if_empty, content, flip, replicas, tree
from clusters import wait_until

import rayreduce as rr
from rayreduce.blockstore import locks, log
from rayreduce.blockstore.standalone import Standalone

DATA = content(300_000)


def put(path, data=DATA, **settings):
    rr.fs.put(io.BytesIO(data), path, **{"block_size": 100_000} | settings)


def python(code, *wrapper):
    command = [*wrapper, sys.executable, "-c", "import rayreduce as rr\n" + textwrap.dedent(code)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def reopened(home):
    return [path for path, _ in Standalone(home / "blocks").listing("/", True)]


def test_processes_share_one_home_and_import_no_ray(home):
    code = """
        import io, sys
        for n in range(40):
            rr.fs.put(io.BytesIO(b"%d" % n), f"/NAME/{n}")
            if n % 10 == 0:
                assert rr.fs.fsck().healthy
        print("ray" in sys.modules)
    """
    put("/mine")
    for process in [python(code.replace("NAME", name)) for name in "abc"]:
        assert process.communicate()[0] == "False\n"
    assert len(rr.fs.ls("/*/*")) == 120
    assert rr.fs.cat("/?/39") == b"393939"


def test_delete_if_empty(home):
    check_delete_if_empty(Standalone(home / "blocks"))


def test_a_killed_writer_leaves_no_file_and_its_blocks_are_collected(home):
    writer = python("""
        file = rr.fs.open_output_stream("/half", metadata={"block_size": "1000"})
        file.write(bytes(5500))
        print(flush=True)
        input()
    """)
    with writer:
        writer.stdout.readline()
        assert rr.fs.fsck().files == 0
        wait_until(lambda: len(replicas(home)) >= 5)
        writer.kill()
    assert reopened(home) == replicas(home) == []


@pytest.fixture
def lock_holder(home):
    """A process that has the store's lock until it reads a line."""
    put("/f")
    with python(f"""
        import pathlib
        from rayreduce.blockstore.locks import turn
        with turn(pathlib.Path("{home}/blocks")):
            print(flush=True)
            input()
    """) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_command_says_whom_it_waits_for_and_then_goes_on(lock_holder):
    command = [sys.executable, "-m", "rayreduce", "fs", "rm", "/f"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiter:
        try:
            told = waiter.stderr.readline()
        finally:
            lock_holder.communicate("\n")
    assert f"held by process {lock_holder.pid} (" in told
    assert waiter.returncode == 0
    assert rr.fs.ls() == []


@pytest.mark.parametrize(
    ("limit", "sent", "mend"),
    [("_SUSPENDED_LIMIT", signal.SIGSTOP, "suspended. Resume"), ("_LIMIT", 0, "Let it finish")],
)
def test_a_wait_for_the_lock_ends(lock_holder, monkeypatch, limit, sent, mend):
    monkeypatch.setattr(locks, limit, 0)
    os.kill(lock_holder.pid, sent)
    with pytest.raises(rr.RayReduceError, match=f"process {lock_holder.pid} .*{mend}"):
        rr.fs.rm("/f")
    lock_holder.kill()
    assert rr.fs.cat("/f") == DATA


def test_blocks_then_the_log_are_synced_before_the_answer(home, monkeypatch):
    put("/first", b"")
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_ino), fsync(fd)))
    put("/f")
    blocks = replicas(home)
    assert {path.stat().st_ino for path in [*blocks, blocks[0].parent]} <= set(synced[:-1])
    assert synced[-1] == (home / "blocks/store-0/catalog").stat().st_ino


@pytest.mark.parametrize("offset", [0, 7, 8, 70_000, -1])
def test_any_flipped_bit_is_caught(home, offset):
    put("/f")
    flip(replicas(home)[1], offset)
    with pytest.raises(rr.RayReduceError, match="Block 1 of rrfs:///f has no good replica"):
        rr.fs.cat("/f")
    assert rr.fs.fsck().damage == (("rrfs:///f", 1, 0, 1),)


def test_a_sound_block_in_the_wrong_place_is_caught(home):
    put("/f")
    shutil.copy(*replicas(home)[:2])
    assert not rr.fs.fsck().healthy


def test_a_torn_record_is_passed_over(home):
    put("/a")
    with (home / "blocks/store-0/catalog").open("ab") as file:
        file.write(log.frame("never acknowledged")[:-3])
    assert reopened(home) == ["/a"]
    put("/b")
    assert reopened(home) == ["/a", "/b"]


@pytest.mark.parametrize("harm", [lambda path: flip(path, -9), Path.unlink])
def test_a_damaged_catalog_is_refused_and_no_block_is_collected(home, harm):
    put("/a"), put("/b")
    harm(home / "blocks/store-0/catalog")
    with pytest.raises(rr.RayReduceError, match="--accept-loss"):
        Standalone(home / "blocks").check("/")
    assert len(replicas(home)) == 6
    assert rr.fs.fsck(accept_loss=True).healthy
    put("/c")
    assert reopened(home) == (["/c"] if harm is Path.unlink else ["/a", "/c"])


def test_the_log_is_rewritten_under_another_reader(home):
    other = Standalone(home / "blocks")
    put("/kept")
    for _ in range(8):
        rr.fs.create_dir("/d" * 1000)
        assert other.stat(["/d"])[0].is_folder
        rr.fs.delete_dir("/d")
    assert log.replay((home / "blocks/store-0/catalog").read_bytes()).changes < 10_000
    assert [path for path, _ in other.listing("/", True)] == ["/kept"]


def test_a_home_that_several_nodes_shared_opens_without_them(home):
    names = "store-0", "store-1", "store-2"
    Stores(home / "blocks", *names).write("/f", DATA, block_size=50_000, replication=1)
    assert rr.fs.cat("/f") == DATA
    rr.fs.mv("/f", "/g")
    assert Stores(home / "blocks", *names).read("/g") == DATA


@pytest.mark.parametrize("name", ["store-0.bak", "store-0 copy", "store-00", "store-1", "store-7"])
def test_a_backup_beside_the_store_is_left_alone_and_can_be_restored(home, name):
    put("/f")
    store, backup = home / "blocks/store-0", home / "blocks" / name
    before = tree(shutil.copytree(store, backup))
    rr.fs.rm("/f")
    assert rr.fs.fsck().files == 0
    assert tree(backup) == before
    shutil.rmtree(store)
    backup.rename(store)
    assert Standalone(home / "blocks").check("/").files == 1


def test_an_archive_a_begun_copy_and_another_stores_backup_are_left_alone(home):
    Stores(home / "blocks", "store-0.old").write("/old", b"data")
    (home / "blocks/store-0.tar").touch(), (home / "blocks/store-1").touch()
    (home / "blocks/store-2").mkdir()
    put("/f")
    assert reopened(home) == ["/f"]
    assert tree(home / "blocks/store-2") == {}


def test_one_node_of_a_cluster_does_not_open_alone(home):
    Stores(home / "blocks", "store-0", "b", "c").write("/f", b"data")
    with pytest.raises(rr.RayReduceError, match="Only 1 of the 3 copies"):
        rr.fs.ls()


def test_version_1_opens_and_a_newer_one_is_refused(home):
    shutil.copytree(Path(__file__).parent / "version-1", home / "blocks")
    assert rr.fs.cat("/kept/greeting") == b"hello, block store\n"
    assert reopened(home) == ["/kept", "/kept/empty", "/kept/greeting"]
    for path in [*replicas(home), home / "blocks/store-0/catalog"]:
        path.write_bytes(path.read_bytes()[:7] + b"\2" + path.read_bytes()[8:])
        with pytest.raises(rr.RayReduceError, match="Upgrade rayreduce"):
            rr.fs.cat("/kept/greeting")


@pytest.mark.system
def test_a_really_full_disk_harms_nothing_and_can_be_freed(home):
    home.mkdir()
    mount = f'mount -t tmpfs -o size=4m tmpfs {home} && exec "$@"'
    code = f"""
        import contextlib, io
        rr.fs.put(io.BytesIO(b"x" * 2**20), "/kept")
        rr.fs.put(io.BytesIO(b""), long := "/" + "n" * 4000)
        try:
            rr.fs.put(io.BytesIO(bytes(2**23)), "/big", block_size="1MiB")
        except rr.RayReduceError as error:
            print(error)
        with contextlib.suppress(OSError), open("{home}/filler", "wb") as filler:
            filler.write(bytes(2**23))
        assert rr.fs.cat("/kept") == b"x" * 2**20
        rr.fs.rm([long, "/kept"])
        rr.fs.put(io.BytesIO(b"again"), "/new")
        print(rr.fs.fsck().files)
    """
    output = python(code, "unshare", "--mount", "sh", "-c", mount, "sh").communicate()[0]
    assert "is full, so rrfs:///big was not written" in output
    assert output.endswith("\n1\n")
