"""Command lines that were run on Hadoop 3.5.0, and what it wrote."""

import bz2
import gzip
import json
import shutil
import zlib
from pathlib import Path

import pytest

CASES = sorted((Path(__file__).parent / "streaming-cases").glob("*/case.json"))
DECOMPRESS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".deflate": zlib.decompress}


def written(folder, comparison):
    paths = [path for path in folder.rglob("[!._]*") if path.is_file()]
    files = {p.relative_to(folder): DECOMPRESS.get(p.suffix, bytes)(p.read_bytes()) for p in paths}
    if comparison == "bytes":
        return files
    lines = {name: sorted(data.splitlines(keepends=True)) for name, data in files.items()}
    if comparison == "sorted-lines-per-part":
        return lines
    return sorted(line for each in lines.values() for line in each)


def check(path, folder, cli, runner):
    case = json.loads(path.read_text())
    shutil.copytree(path.parent, folder, dirs_exist_ok=True)
    result = cli("streaming", "--runner", runner, *case["args"], status=0 if case["ok"] else None)
    if not case["ok"]:
        assert result.exit_code
        assert result.stderr.endswith("Streaming Command Failed!\n")
        return
    assert (folder / "out/_SUCCESS").exists()
    assert written(folder / "out", case["compare"]) == written(folder / "expected", case["compare"])
    for group, counters in (case.get("counters") or {}).items():
        lines = "".join(f"\t\t{name}={value}\n" for name, value in sorted(counters.items()))
        assert f"\t{group}\n{lines}" in result.stderr


def test_all_the_cases_are_here():
    assert len(CASES) == 80


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_inline(path, folder, cli):
    check(path, folder, cli, "inline")


@pytest.mark.parametrize("name", ["counters", "secondary-sort", "side-files", "wordcount-archives"])
def test_on_ray(name, folder, cli):
    check(next(path for path in CASES if path.parent.name == name), folder, cli, "ray")
