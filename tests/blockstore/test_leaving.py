"""Nodes that drain, fall idle or are decommissioned, on real folders and without Ray."""

import io
import random

import pytest
from blockstore.stores import Stores, content, flip, replicas

from rayreduce import RayReduceError
from rayreduce.blockstore.blocks import CHUNK, Encoder, data_size
from rayreduce.blockstore.reader import FileReader
from rayreduce.blockstore.roster import AWAKE
from rayreduce.blockstore.writer import FileWriter
from rayreduce.ray_internals.removable import is_removable

DATA = content(550)
THREE = ("a1", "a2", "a3")


@pytest.fixture
def stores(tmp_path):
    return Stores(tmp_path, *THREE)


def write_on(stores, node, path, data=DATA, replication=1):
    stores.node, stores.is_worker = node, True
    stores.write(path, data, replication=replication)
    stores.node, stores.is_worker = "elsewhere", False


def idle(stores):
    stores.time += AWAKE
    stores.settle()


def set_free(stores, node, free):
    stores.links[node].disk.free = lambda: free
    stores.settle(3)


def decommission(stores, node):
    stores.service.set_decommissioned(node, True)
    stores.settle()
    return stores.service.departure(node)


class TestDraining:
    def test_sole_replicas_go_first_and_the_store_stops_when_all_have_gone(self, stores):
        write_on(stores, "a2", "/sole", sole := content(2000))
        write_on(stores, "a2", "/pair", replication=2)
        assert stores.service.has_sole_replicas("a2")
        stores.draining.add("a2")
        while stores.service.has_sole_replicas("a2"):
            assert sum(stores.counts().values()) <= 2 * 20 + 12
            assert all("a2" in nodes and len(nodes) == 2 for nodes in stores.holders("/pair"))
            stores.settle(1)
        assert all(set(nodes) - {"a2"} for nodes in stores.holders("/sole"))
        assert "a2" in stores.running()
        stores.settle()
        assert stores.running() == ["a1", "a3"]
        assert stores.holders("/pair") == [["a1", "a3"]] * 6
        assert stores.read("/sole") == sole

    def test_it_gets_no_block_even_from_its_own_tasks(self, stores):
        write_on(stores, "a2", "/old")
        stores.drain("a2", ticks=1)
        write_on(stores, "a2", "/new", replication=3)
        assert stores.holders("/new") == [["a1", "a3"]] * 6

    def test_several_at_once_leave_blocks_and_catalog_on_the_rest(self, stores):
        stores.write("/f", data := content(3000), replication=2)
        stores.drain("a2", ticks=1)
        stores.drain("a3", ticks=30)
        assert stores.running() == ["a1"]
        stores.restart("a1")
        assert stores.read("/f") == data

    def test_its_disk_is_left_whole_in_case_it_returns(self, stores):
        stores.write("/f", DATA)
        stores.drain("a2")
        stores.stop("a2"), stores.draining.clear(), stores.start("a2")
        assert stores.holders("/f") == [list(THREE)] * 6
        assert "receive" not in stores.links["a2"].calls

    def test_a_rotten_replica_elsewhere_does_not_count(self, stores, tmp_path):
        stores.stop("a3")
        stores.write("/f", DATA)
        flip(replicas(tmp_path / "a1")[0])
        stores.drain("a2")
        stores.stop("a2")
        assert stores.read("/f") == DATA

    def test_with_no_room_it_serves_on_and_holds_nothing_up_until_there_is(self, stores):
        write_on(stores, "a2", "/f")
        set_free(stores, "a1", 0), set_free(stores, "a3", 0)
        stores.drain("a2")
        assert not stores.service.has_sole_replicas("a2")
        assert stores.read("/f") == DATA
        set_free(stores, "a3", 1 << 30)
        stores.settle()
        assert stores.holders("/f") == [["a3"]] * 6

    def test_a_compute_node_takes_what_would_be_lost(self, tmp_path):
        stores = Stores(tmp_path, *THREE, compute=["a3"])
        write_on(stores, "a2", "/f")
        set_free(stores, "a1", 0)
        assert stores.running() == ["a1", "a2"]
        stores.drain("a2")
        stores.stop("a2")
        assert stores.read("/f") == DATA

    @pytest.mark.parametrize("ending", ["close", "abort"])
    def test_an_open_file_outlasts_the_node(self, stores, tmp_path, ending):
        file = FileWriter(stores, "/f", block_size=100, replication=1)
        file.write(DATA[:500])
        file._await_stored()
        stores.drain("a2", "a3")
        assert stores.running() == list(THREE)
        stores.stop("a2", "a3")
        file.write(DATA[500:])
        getattr(file, ending)()
        stores.settle()
        assert stores.counts() == {"a1": 6 if ending == "close" else 0}
        assert ending == "abort" or stores.read("/f") == DATA

    def test_a_block_that_was_half_written_is_waited_for(self, stores):
        stores.node, stores.is_worker = "a2", True
        with FileWriter(stores, "/f", block_size=1000, replication=1) as file:
            file.write(DATA)
            stores.drain("a2")
        stores.settle()
        assert "a2" not in stores.running()
        stores.node = "elsewhere"
        assert stores.read("/f") == DATA

    def test_a_write_with_nowhere_to_go_says_why(self, stores):
        stores.drain(*THREE)
        with pytest.raises(ConnectionError, match=r"No node takes blocks.*draining"):
            stores.write("/f", DATA)


class TestScalingDown:
    def test_only_stores_with_blocks_stay_up_and_a_write_wakes_the_rest(self, stores):
        write_on(stores, "a2", "/one")
        idle(stores)
        assert stores.running() == ["a1", "a2"]
        assert stores.service.check("/").stores == 3
        assert stores.running() == ["a1", "a2"]
        stores.write("/three", DATA)
        assert stores.holders("/three") == [list(THREE)] * 6
        stores.service.delete("/one", False), stores.service.delete("/three", False)
        idle(stores)
        assert stores.running() == ["a1"]
        assert sum(stores.counts().values()) == 0

    def test_the_catalog_does_not_depend_on_stores_that_sleep(self, stores):
        write_on(stores, "a1", "/f")
        idle(stores)
        stores.restart("a1")
        assert stores.read("/f") == DATA

    def test_a_repair_wakes_a_store(self, stores):
        write_on(stores, "a1", "/f", DATA[:100], replication=2)
        idle(stores)
        [asleep], [_, holder] = set(THREE) - set(stores.running()), stores.running()
        stores.stop(holder)
        assert stores.holders("/f") == [["a1", asleep]]

    def test_a_store_that_cannot_be_woken_is_passed_over(self, stores):
        idle(stores)
        stores.links["a2"].is_cut = True
        stores.write("/f", DATA)
        assert stores.holders("/f") == [["a1", "a3"]] * 6

    def test_a_compute_node_gets_nothing(self, tmp_path):
        stores = Stores(tmp_path, "a1", "b1", compute=["b1"])
        assert stores.running() == ["a1"]
        write_on(stores, "b1", "/f", replication=3)
        stores.settle()
        assert stores.counts() == {"a1": 6, "b1": 0}
        assert stores.links["b1"].calls.count("survey") == 1
        health = stores.service.check("/")
        assert (health.stores, health.under_replicated) == (1, 0)
        assert "rayreduce/storage=true" in health.warnings[0]

    def test_a_compute_node_serves_what_it_has_from_before(self, stores):
        stores.write("/f", DATA, replication=1)
        stores.compute = {"a2", "a3"}
        stores.restart(*THREE)
        idle(stores)
        assert stores.counts() == dict.fromkeys(THREE, 2)
        assert stores.read("/f") == DATA

    def test_a_compute_node_whose_store_cannot_start_is_left_alone(self, tmp_path):
        stores = Stores(tmp_path, "a1", "a2", compute=["a2"])
        stores.restart("a1")
        stores.start("a2", ticks=0)
        stores.links["a2"].is_cut = True
        stores.settle(40)
        assert stores.running() == ["a1"]


class TestDecommission:
    def test_it_empties_a_node_and_can_be_undone(self, stores):
        stores.write("/one", DATA, replication=1), stores.write("/three", DATA)
        reader = FileReader(stores, "/one")
        assert decommission(stores, "a2").is_over
        assert stores.counts()["a2"] == 0
        assert reader.read().to_pybytes() == DATA
        stores.write("/later", DATA)
        assert stores.running() == ["a1", "a3"]
        stores.service.set_decommissioned("a2", False)
        stores.settle()
        assert stores.holders("/three") == stores.holders("/later") == [list(THREE)] * 6

    def test_it_goes_on_after_a_restart(self, stores):
        write_on(stores, "a2", "/f")
        stores.service.set_decommissioned("a2", True)
        stores.restart(*THREE)
        assert stores.service.departure("a2").is_over
        stores.restart("a1", "a3")
        assert stores.read("/f") == DATA

    def test_the_head_hands_on_the_catalog_too(self, stores):
        stores.service.make_folder("/d", True)
        idle(stores)
        assert decommission(stores, "a1").is_over
        stores.restart("a2", "a3")
        assert stores.paths() == ["/d"]

    def test_it_waits_for_open_files(self, stores):
        with FileWriter(stores, "/f", block_size=100, replication=1) as file:
            file.write(DATA)
            file._await_stored()
            left = decommission(stores, "a2")
            assert (left.is_over, left.open_files, left.obstacle) == (False, 1, None)
        stores.settle()
        assert stores.service.departure("a2").is_over

    def test_it_says_what_is_in_the_way(self, stores, tmp_path):
        write_on(stores, "a2", "/f")
        flip(replicas(tmp_path / "a2")[0])
        set_free(stores, "a1", 0), set_free(stores, "a3", 0)
        assert "room for 6 of its blocks" in decommission(stores, "a2").obstacle
        set_free(stores, "a1", 1 << 30)
        assert "damaged" in decommission(stores, "a2").obstacle
        stores.service.delete("/f", False)
        assert decommission(stores, "a2").is_over

    def test_the_last_node_that_takes_blocks_is_refused(self, tmp_path):
        stores = Stores(tmp_path, "a1", "a2", compute=["a2"])
        with pytest.raises(RayReduceError, match="only one that takes blocks"):
            stores.service.set_decommissioned("a1", True)
        stores.write("/f", DATA)
        assert stores.counts()["a1"] == 6


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8))
def test_nodes_that_leave_with_notice_lose_no_block(tmp_path, seed):
    chance, names = random.Random(seed), ["a1", "a2", "b1", "b2", "b3"]
    stores, model = Stores(tmp_path, *names, compute=["b3"]), {}
    for step in range(40):
        node, path = chance.choice(list(stores.links)[1:] or names[1:]), f"/{chance.randrange(4)}"
        is_up = node in stores.links and node not in stores.draining
        match chance.choice(["write", "write", "delete", "drain", "out", "in", "idle", "return"]):
            case "write":
                model[path] = content(chance.randrange(900), step)
                write_on(stores, node, path, model[path], chance.choice([1, 2, 3]))
            case "delete" if path in model:
                del model[path]
                stores.service.delete(path, False)
            case "drain" if is_up:
                stores.draining.add(node)
            case "out" | "in" as way if is_up:
                stores.service.set_decommissioned(node, way == "out")
            case "idle":
                stores.time += AWAKE
            case "return":
                stores.start(*(name for name in names if name not in stores.links), ticks=2)
        stores.settle(chance.randrange(1, 4))
        for name in set(stores.links) - set(stores.running()):  # Ray may end any idle node
            if name in stores.draining or chance.random() < 0.3:
                del stores.links[name]
                stores.draining.discard(name)
                stores.settle(1)
        assert {path: stores.read(path) for path in stores.paths()} == model
    stores.settle(30)
    assert stores.draining.isdisjoint(stores.running())
    health = stores.service.check("/")
    assert (health.healthy, health.under_replicated) == (True, 0)


@pytest.mark.parametrize("size", [1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_a_blocks_size_is_known_from_its_file(size):
    encoder = Encoder("f-0", file := io.BytesIO())
    encoder.write(memoryview(bytes(size)))
    encoder.finish()
    assert data_size(file.tell()) == size


def ray_up(provider, **workers):
    types = {name: {"min_workers": a, "max_workers": b} for name, (a, b) in workers.items()}
    head = {"head": {"max_workers": 0}}
    return {"provider": {"type": provider}, "available_node_types": head | types}


@pytest.mark.parametrize(
    ("node_type", "config", "expected"),
    [
        ("", None, False),
        ("worker", None, True),
        ("local.cluster.node", ray_up("local"), False),
        ("", ray_up("aws", worker=(4, 4)), False),
        ("", ray_up("aws", worker=(0, 4)), True),
        ("disks", ray_up("aws", disks=(3, 3), spot=(0, 9)), False),
        ("spot", ray_up("aws", disks=(3, 3), spot=(0, 9)), True),
    ],
)
def test_which_workers_may_be_removed(node_type, config, expected, monkeypatch):
    assert is_removable(node_type, config) == expected
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    assert is_removable(node_type, config)
