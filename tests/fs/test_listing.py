import io

import pytest

import rayreduce as rr
from rayreduce.fs.listing import glob, list_files, stat
from rayreduce.fs.uris import absolute, join, resolve

NAMES = ["a.txt", "b.log", "[x].txt", "_hidden", "d/c.txt", "d/e/f.txt", "d/.git/g.txt", "%41"]


@pytest.fixture(params=["local", "rrfs"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    for name in NAMES:
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    if request.param == "local":
        return str(tmp_path / "in")
    rr.fs.put(tmp_path / "in", "/in")
    return "rrfs:///in"


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", ["%41", "[x].txt", "a.txt", "b.log", "d/c.txt", "d/e/f.txt"]),
        ("*.txt", ["[x].txt", "a.txt"]),
        ("**/*.txt", ["[x].txt", "a.txt", "d/c.txt", "d/e/f.txt"]),
        ("?.{txt,log}", ["a.txt", "b.log"]),
        ("[a-b].*", ["a.txt", "b.log"]),
        ("*/e/", ["d/e/f.txt"]),
        ("[x].txt", ["[x].txt"]),
        ("_*", ["_hidden"]),
    ],
)
def test_what_a_source_names(root, pattern, names):
    found = list_files(join(root, pattern))
    assert found == [(join(root, name), len(name), False) for name in names]


def test_a_source_that_matches_nothing(root):
    assert glob(join(root, "missing/*")) == []
    assert stat(join(root, "a.txt/x")) is None
    with pytest.raises(rr.RayReduceError, match="matches nothing"):
        list_files(join(root, "*.csv"))


def test_a_glob_at_the_stores_root(root):
    rr.fs.put(io.BytesIO(b"x"), "/top")
    assert list_files("rrfs:///t*") == [("rrfs:///top", 1, False)]
    assert ("rrfs:///top", 1, False) in list_files("rrfs:///")


def test_links_are_followed_and_each_file_is_listed_once(tmp_path):
    (folder := tmp_path / "in").mkdir(), (tmp_path / "other").mkdir()
    (folder / "a").touch(), (tmp_path / "other/b").touch()
    links = {"in/self": ".", "in/out": "../other", "other/back": "../in", "in/.#lock": "nowhere"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    for source in (str(folder), f"{folder}/**/?"):
        assert [file.location for file in list_files(source)] == [f"{folder}/a", f"{folder}/out/b"]
    (folder / "broken").symlink_to("nowhere")
    with pytest.raises(rr.RayReduceError, match="broken leads nowhere"):
        list_files(str(folder))


def test_a_name_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / "caf\udce9").touch()
    with pytest.raises(rr.RayReduceError, match=r"caf.udce9' is not UTF-8"):
        rr.fs.put(tmp_path, "/latin")
    assert stat("rrfs:///latin") is None


def test_locations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert absolute("a/../b") == absolute(f"file://{tmp_path}/b") == str(tmp_path / "b")
    assert resolve("rrfs:///a/b/")[1].lstrip("/") == resolve("rrfs://a/b")[1].lstrip("/") == "a/b"
    with pytest.raises(rr.RayReduceError, match="Cannot open nonsense://"):
        resolve("nonsense://host/x")
