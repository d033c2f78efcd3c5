import json
from itertools import count

import pytest

from rayreduce.commit.areas import Area, AreaGone, area_of
from rayreduce.formats import finding
from rayreduce.fs.stores import store_of

from .simulator import Protocol, simulate
from .stores import S3, STORES, Disk, Gcs


@pytest.mark.parametrize("store", STORES)
@pytest.mark.long
def test_the_output_is_one_jobs_whatever_goes_wrong(store):
    seen = simulate(range(80), store)
    assert min(seen[each] for each in ("kill", "error", "freeze", "jobs killed", "jobs failed")) > 5
    assert seen["whole reads"] > seen["jobs succeeded"] > 150


@pytest.mark.long
@pytest.mark.parametrize("mishap", ["kill", "freeze"])
@pytest.mark.parametrize("store", [Disk, S3])
def test_a_mishap_at_each_operation_in_turn(store, mishap):
    for operation in count(1):
        if not simulate([3], store, planned=(mishap, operation))[mishap]:
            break
    assert operation > 150


def test_a_seed_always_tells_the_same_story():
    assert simulate(range(10), S3) == simulate(range(10), S3)


class ManifestAlone(Protocol):
    """The protocol of version 1: no lock, no fence, and a missing file is taken as moved."""

    def begin(self):
        self.store, self.temporary = store_of(self.output), f"{self.output}/_temporary"
        self.recover()
        self.store.make_folder(f"{self.temporary}/{self.job}", parents=True)
        self.store.write(f"{self.temporary}/{self.job}/claim", b"")

    def manifests(self):
        found = self.store.listing(self.temporary, False)
        return [entry for name, entry in found if name.endswith(".manifest")]

    def recover(self):
        for manifest in self.manifests():
            self.carry_forward(*json.loads(self.store.read(manifest)))

    def commit(self, staged):
        self.recover()
        if not self.store.stat(area := f"{self.temporary}/{self.job}"):
            raise AreaGone(area)
        old = [name for name in self.store.files(self.output) if "_temporary" not in name]
        new = {file.name: f"{area}/{file.source}" for file in staged}
        self.store.write(f"{area}/draft", json.dumps([old, new]).encode())
        self.store.move(f"{area}/draft", f"{area}.manifest")
        if len(self.manifests()) > 1:
            self.store.delete(f"{area}.manifest")
            raise OSError("Another job is committing.")
        self.carry_forward(old, new)

    def carry_forward(self, old, new):
        self.store.delete_all([f"{self.output}/{n}" for n in ["_SUCCESS", *old] if n not in new])
        for name, source in new.items():
            self.store.make_folder(f"{self.output}/{name}".rpartition("/")[0], parents=True)
            if self.store.stat(source):
                self.store.move(source, f"{self.output}/{name}")
        if new.keys() - self.store.files(self.output).keys():
            raise AreaGone(self.temporary)
        self.store.write(f"{self.output}/_SUCCESS", b"")
        self.store.delete_tree(self.temporary)

    def abort(self):
        area_of(self.output, self.job).discard()
        return False


def faults(store, protocol=Protocol):
    for seed in range(3000):
        try:
            simulate([seed], store, protocol)
        except AssertionError as error:
            yield str(error)


@pytest.mark.long
@pytest.mark.parametrize("store", [Disk, pytest.param(Gcs, marks=pytest.mark.long)])
def test_a_manifest_alone_is_found_wanting(store):
    assert any("_SUCCESS stands beside" in fault for fault in faults(store, ManifestAlone))


@pytest.mark.parametrize("store", [Disk, pytest.param(S3, marks=pytest.mark.long)])
def test_so_is_a_lock_that_does_not_stop_its_last_holder(store, monkeypatch):
    def write(self, name, data):
        self.store.make_folder(f"{self.output}/{name}".rpartition("/")[0], parents=True)
        self.store.write(f"{self.output}/{name}", data)

    def remove(self, files, tick):
        self.store.delete_all([file.location for file in files])

    for kind in (Area, *Area.__subclasses__()):
        monkeypatch.setattr(kind, "write", write)
        monkeypatch.setattr(kind, "remove", remove)
    assert any("_SUCCESS stands beside" in fault for fault in faults(store))


@pytest.mark.long
def test_so_is_a_reader_that_does_not_heed_the_record(monkeypatch):
    monkeypatch.setattr(finding._Listing, "check_whole", lambda *_: None)
    assert any("the reader got" in fault for fault in faults(Disk))
