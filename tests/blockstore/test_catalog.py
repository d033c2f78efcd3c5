import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayreduce import RayReduceError
from rayreduce.blockstore import log
from rayreduce.blockstore.catalog import Catalog, Entry, normalize, parent


class Copy:
    """A catalog with its log, edited under one term."""

    def __init__(self, term, of=None):
        self.term, self.files = term, 0
        self.log = log.snapshot(of.catalog if of else Catalog())
        self.catalog = log.replay(self.log).catalog

    def edit(self, changes):
        record = self.catalog.record(self.term, changes, ())
        self.log += log.frame(record)
        return self.catalog.apply(record)

    def put(self, path):
        self.files += 1
        self.edit(self.catalog.plan_folder(parent(path), parents=True))
        entry = Entry(f"{self.term}{self.files}", 1, 1, 1, modified=self.files)
        return self.edit(self.catalog.plan_file(path, entry, replace=True))

    def delete(self, path):
        folder = path in self.catalog.entries and self.catalog.entries[path].is_folder
        return self.edit(self.catalog.plan_delete(path, folder))

    def move(self, source, target):
        return self.edit(self.catalog.plan_move(source, target, replace=True))

    def play(self, edits):
        for name, *paths in edits:
            try:
                getattr(self, name)(*paths)
            except (OSError, RayReduceError):
                continue
        return self

    def merge(self, other):
        return self.catalog.merge(other.catalog, self.term)

    def tree(self):
        return {path: entry.file for path, entry in self.catalog.walk("/") if path != "/"}


paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(lambda p: "/" + "/".join(p))
edits = st.lists(
    st.tuples(st.sampled_from(["put", "put", "delete"]), paths)
    | st.tuples(st.just("move"), paths, paths),
    max_size=10,
)


@pytest.mark.parametrize("path", ["/a/b", "a/b", "rrfs:///a/b/", "RRFS://a//b", "/a/./b"])
def test_spellings_of_one_path(path):
    assert normalize(path) == "/a/b"


@pytest.mark.parametrize("path", ["/../x", "/a/../../x", "/a\0b", "/\udcff", "/" + "x" * 5000])
def test_names_that_are_refused(path):
    with pytest.raises(RayReduceError):
        normalize(path)


def test_only_replaced_and_deleted_files_free_their_blocks():
    copy = Copy("t").play([("put", "/d/a"), ("put", "/d/b"), ("put", "/d/c")])
    assert copy.move("/d", "/e") == []
    assert [entry.file for entry in copy.move("/e/a", "/e/b")] == ["t2"]
    assert [entry.file for entry in copy.put("/e/c")] == ["t3"]
    assert {entry.file for entry in copy.delete("/e")} == {"t1", "t4"}
    assert copy.tree() == {} == copy.catalog.files


def test_a_folder_cannot_move_into_itself_or_over_content():
    copy = Copy("t").play([("put", "/d/a"), ("put", "/e/a")])
    with pytest.raises(RayReduceError, match="into itself"):
        copy.move("/d", "/d/inner")
    with pytest.raises(OSError, match="not empty"):
        copy.move("/d", "/e")
    with pytest.raises(IsADirectoryError):
        copy.move("/d/a", "/e")


def test_the_deepest_path_needs_no_recursion():
    copy = Copy("t").play([("put", "/a" * 2000), ("move", "/a", "/b")])
    assert len(log.replay(copy.log).catalog.entries) == 2001
    assert len(copy.delete("/b")) == 1


@given(edits)
def test_log_and_snapshot_give_the_catalog_back(edits):
    copy = Copy("t").play(edits)
    for data in (copy.log, log.snapshot(copy.catalog)):
        read = log.replay(data)
        assert read.size == len(data)
        assert read.catalog.entries == copy.catalog.entries
        assert read.catalog.clock == copy.catalog.clock


def test_a_log_cut_anywhere_gives_an_earlier_state():
    copy = Copy("t").play([("put", "/a"), ("put", "/b"), ("delete", "/a")])
    states = [tuple(log.replay(copy.log[:n]).catalog.files) for n in range(len(copy.log) + 1)]
    assert list(dict.fromkeys(states)) == [(), ("t1",), ("t1", "t2"), ("t2",)]


@given(edits, edits)
def test_a_stale_copy_brings_nothing_back(before, after):
    stale = Copy("s", of=Copy("t").play(before))
    fresh = Copy("u", of=stale).play(after)
    expected = fresh.tree()
    assert fresh.merge(stale) == []
    stale.merge(fresh)
    assert stale.tree() == fresh.tree() == expected


@given(edits, edits, edits)
def test_copies_that_went_their_own_ways_lose_nothing_and_agree(before, left_edits, right_edits):
    base = Copy("t").play(before)
    left, right = Copy("l", of=base).play(left_edits), Copy("r", of=base).play(right_edits)
    old, ours, theirs = (set(copy.catalog.files) for copy in (base, left, right))
    other_way = Copy("m", of=right)
    other_way.merge(left)
    gone = left.merge(right)

    assert left.tree() == other_way.tree()
    assert set(left.catalog.files) >= (ours | theirs) - old
    assert set(left.catalog.files) <= ours | theirs
    assert {entry.file for entry in gone} == ours - set(left.catalog.files)
    assert len(left.tree()) + 1 == len(left.catalog.entries)
    merged = set(left.catalog.files)
    left.merge(other_way)
    assert set(left.catalog.files) == merged


def test_both_files_written_to_one_path_are_kept():
    left, right = Copy("l").play([("put", "/a")]), Copy("r").play([("put", "/b"), ("put", "/a")])
    left.merge(right)
    assert left.tree() == {"/a": "r2", "/a.conflict-l1": "l1", "/b": "r1"}
