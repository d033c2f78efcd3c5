"""A NameNode over real folders, with no Ray, a manual clock and links that a test can cut."""

import errno
import random
from concurrent.futures import Future
from pathlib import Path

import rayreduce as rr
from rayreduce.blockstore.disk import Disk
from rayreduce.blockstore.members import StoreNode
from rayreduce.blockstore.namenode import NameNode
from rayreduce.blockstore.reader import FileReader
from rayreduce.blockstore.writer import FileWriter


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def replicas(folder):
    """The block files under a home or a store's folder."""
    return sorted(Path(folder).glob("**/data/*/*"))


def tree(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def flip(path, offset=20):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def check_delete_if_empty(service):
    """For the service of an empty store."""
    service.delete_if_empty("/")
    assert service.stat(["/"])[0].is_folder
    service.make_folder("/holds-folder/empty", True)
    with rr.fs.open_output_stream("/holds-file/file"):
        pass
    for path in "/missing", "/holds-file/file", "/holds-file", "/holds-folder":
        service.delete_if_empty(path)
    assert len(service.listing("/", True)) == 4
    service.delete_if_empty("/holds-folder/empty")
    service.delete_if_empty("/holds-folder")
    assert [path for path, _ in service.listing("/", True)] == ["/holds-file", "/holds-file/file"]


class Link:
    def __init__(self, name, disk):
        self.name, self.disk = name, disk
        self.is_cut = self.is_full = self.is_running = False
        self.calls = []

    def call(self, method, *args):
        self.calls.append(method)
        self.is_running |= method == "survey"
        future = Future()
        try:
            if self.is_cut or not self.is_running:
                raise ConnectionError("cut")
            if self.is_full and method in ("receive", "append_log", "install_log"):
                raise OSError(errno.ENOSPC, "No space left on device")
            args = [arg.result() if isinstance(arg, Future) else arg for arg in args]
            future.set_result(getattr(self.disk, method)(*args))
        except OSError as error:
            future.set_exception(error)
        return future

    def export(self, block):
        return self.call("export", block)

    def stop(self):
        self.is_running = False


class TickingNameNode(NameNode):
    """In place of the thread that ticks while a call waits."""

    def __init__(self, stores):
        super().__init__(lambda: stores.time, patience=0)
        self._stores_under_test = stores

    def _wait(self, condition):
        for _ in range(3):
            if not condition():
                self._stores_under_test.settle(1)
        return condition()


class Stores:
    """Also a client's connection, on the node `node`. A name's first letter is its rack.

    The first node is the head. `compute` and `draining` name others that are such.
    """

    node, is_worker, owner = "elsewhere", False, None

    def __init__(self, folder, *names, compute=()):
        self.folder, self.time = folder, 0.0
        self.compute, self.draining = set(compute), set()
        self.restart(*names)

    def restart(self, *names):
        self.service = TickingNameNode(self)
        self.links = {}
        self.start(*names)

    def start(self, *names, ticks=12):
        self.links |= {name: Link(name, Disk.open(self.folder / name)) for name in names}
        self.settle(ticks)

    def stop(self, *names):
        for name in names:
            self.links.pop(name).is_cut = True
        self.settle()

    def settle(self, ticks=12):
        for _ in range(ticks):
            self.time += 1
            self.service.tick({name: self._node(name) for name in self.links})

    def _node(self, name):
        is_storage, is_head = name not in self.compute, name == next(iter(self.links))
        return StoreNode(name[0], self.links[name], is_storage, is_head, name in self.draining)

    def drain(self, *names, ticks=12):
        self.draining.update(names)
        self.settle(ticks)

    def running(self):
        return [name for name, link in self.links.items() if link.is_running]

    def call(self, site, method, *args):
        return self.links[site.actor].call(method, *args)

    def share(self, content):
        return content

    def write(self, path, data, block_size=100, **settings):
        with FileWriter(self, path, block_size=block_size, **settings) as file:
            file.write(data)

    def read(self, path):
        return FileReader(self, path).read().to_pybytes()

    def paths(self):
        return [path for path, _ in self.service.listing("/", True)]

    def holders(self, path):
        return [sorted(site.node for site in sites) for sites in self.service.open(path, None)[1]]

    def counts(self):
        return {name: len(replicas(self.folder / name)) for name in self.links}
