import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

import rayreduce as rr
from rayreduce.cli import main


@pytest.fixture(autouse=True)
def books(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books/old/none").mkdir(parents=True)
    for name, data in {"a.txt": b"A\r\n\xff", "b.gz": b"BB", "old/_c": b""}.items():
        (tmp_path / "books" / name).write_bytes(data)
    return tmp_path / "books"


def fs(*arguments, code=0, input=None):
    result = CliRunner().invoke(main, ["fs", *arguments], input=input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def listed(*arguments):
    return [line.split(None, 1)[1] for line in fs("ls", *arguments).stdout.splitlines()]


def tree(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_a_folder_goes_in_and_comes_out_the_same(books, tmp_path):
    fs("put", "books", "rrfs:///deep/books", "--block-size", "3", "--replication", "1")
    fs("get", "/deep/books", "copy")
    assert tree(tmp_path / "copy") == tree(books)
    assert fs("ls", "/deep/books").stdout.split() == [
        *("4", "rrfs:///deep/books/a.txt", "2", "rrfs:///deep/books/b.gz"),
        *("-", "rrfs:///deep/books/old/"),
    ]
    assert fs("du", "/deep").stdout.split() == ["6", "rrfs:///deep"]
    assert fs("cat", "/deep/*/*.{txt,gz}").stdout_bytes == b"A\r\n\xffBB"


def test_targets_work_as_those_of_cp():
    fs("put", "books/a.txt", "/renamed")
    fs("put", "books/a.txt", "/slash/")
    fs("put", "books/b.gz", "/slash")
    fs("put", "books/*.*", "/many")
    fs("put", "-", "/piped", input=b"in")
    fs("mv", "/many/*.gz", "/piped", "/moved/here")
    assert listed("-R") == [
        f"rrfs:///{name}"
        for name in (
            *("many/", "many/a.txt", "moved/", "moved/here/", "moved/here/b.gz"),
            *("moved/here/piped", "renamed", "slash/", "slash/a.txt", "slash/b.gz"),
        )
    ]


@pytest.mark.parametrize(
    "command",
    [
        ["put", "books/b.gz", "/books/a.txt"],
        ["put", "books", "/"],
        ["put", "-", "/books/a.txt"],
        ["get", "/books/b.gz", "books/a.txt"],
        ["mv", "/books/b.gz", "/books/a.txt"],
    ],
)
def test_nothing_is_replaced_without_asking(books, command):
    fs("put", "books", "/books")
    before = tree(books), rr.fs.ls(recursive=True)
    assert "exists already" in fs(*command, code=1).stderr
    assert (tree(books), rr.fs.ls(recursive=True)) == before
    fs(*command, "-f")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["put", "nothing*", "/x"], "matches nothing"),
        (["put", "books", "/../../escape"], "cannot hold '..'"),
        (["put", "books/a.txt", "s3://bucket/x"], "not in the block store"),
        (["put", "books/a.txt", "/books/a.txt/x"], "Not a directory"),
        (["put", "books/a.txt", "/x", "--replication", "0"], "replication is a whole number"),
        (["put", "books/a.txt", "/x", "--block-size", "huge"], "block_size must be"),
        (["put", "books/a.txt", "/x", "--block-size", "2GiB"], "at most 1.0 GiB"),
        (["put", "books", "/x", "--block-size", "0"], "block_size must be"),
        (["put", "-", "/new/"], "rrfs:///new/NAME"),
        (["put", "-f", "-", "/books"], "rrfs:///books/NAME"),
        (["get", "/books", "rrfs:///x"], "get copies to this machine"),
        (["ls", "/missing"], "rrfs:///missing matches nothing"),
        (["cat", "/books"], "rrfs:///books/*"),
        (["rm", "/books/*"], "use -r"),
        (["rm", "-r", "/"], "root cannot be deleted"),
        (["rm", "-r", ""], "not in the block store"),
        (["mv", "/books", "/books/old"], "into itself"),
        (["fsck", "/missing"], "rrfs:///missing"),
    ],
)
def test_mistakes_are_named_and_change_nothing(command, message):
    fs("put", "books", "/books")
    before = listed("-R")
    assert message in fs(*command, code=1).stderr
    assert listed("-R") == before


def test_rm():
    fs("put", "books", "/books")
    fs("rm", "/books/*.txt")
    fs("rm", "-f", "/books/*.txt")
    assert listed("/books") == ["rrfs:///books/b.gz", "rrfs:///books/old/"]
    fs("rm", "-r", "/books", "/books/old")
    assert listed() == []


def test_a_star_passes_over_only_what_a_shell_would(books):
    (books / "old/.d").touch()
    fs("put", "books/old/*", "/new")
    assert listed("/new") == ["rrfs:///new/_c", "rrfs:///new/none/"]
    fs("put", "books/old/.*", "/")
    fs("rm", "-r", "/*")
    assert listed() == ["rrfs:///.d"]
    fs("rm", "-r", "rrfs:///{*,.*}")
    assert listed() == []


def test_mv_never_replaces_a_folder_that_holds_files():
    fs("put", "books", "/books")
    fs("put", "books", "/other/")
    assert "not empty: rrfs:///other/books" in fs("mv", "-f", "/books", "/other", code=1).stderr


def test_damage_fails_fsck_and_get_leaves_no_half_file(tmp_path):
    fs("put", "books/a.txt", "/f", "--block-size", "2")
    assert "healthy" in fs("fsck").stdout
    next((tmp_path / "home").glob("**/data/*/*-1")).unlink()
    assert "rrfs:///f block 1: no good replica" in fs("fsck", code=1).stdout
    assert "Block 1 of rrfs:///f" in fs("get", "/f", "out/f", code=1).stderr
    assert tree(tmp_path / "out") == {}


def test_odd_names_are_kept_and_cannot_steer_the_terminal():
    fs("put", "books/a.txt", name := "/[é] *\x1b[2J\n%20")
    assert listed() == [r"rrfs:///[é] *\x1b[2J\n%20"]
    assert fs("cat", name).stdout_bytes == b"A\r\n\xff"


def test_a_pipe_between_two_commands_and_a_bar_on_a_terminal(tmp_path):
    (tmp_path / "big").write_bytes(data := os.urandom(3_000_000))
    program = f"'{sys.executable}' -m rayreduce fs"
    screen, terminal = pty.openpty()
    script = f"{program} put big /a && {program} cat /a | {program} put - /b"
    subprocess.run(script, shell=True, stderr=terminal, check=True)
    assert b"2.9/2.9 MiB" in os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert rr.fs.cat("/b") == data


@pytest.mark.parametrize("name", ["decommission", "recommission"])
def test_with_no_cluster_there_is_no_node_to_name(name):
    assert "on no cluster" in fs(name, "192.0.2.12", code=1).output
