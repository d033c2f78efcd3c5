"""Each test runs `rayreduce` in this process, in a folder of its own."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from rayreduce.cli import main

collect_ignore = ["streaming-cases"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(folder):
    def run(*words, status=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, words)), stdin, catch_exceptions=False)
        assert status in (None, result.exit_code), result.stderr
        return result

    return run


@pytest.fixture
def stream(cli):
    """Runs a Streaming job on `data`. The result's `parts` holds what it wrote, by name."""

    def run(data, *words, status=0, runner="inline", **properties):
        if data is not None:
            Path("in.txt").write_bytes(data)
            words = ("-input", "in.txt", *words)
        settings = [f"-D{name.replace('_', '.')}={value}" for name, value in properties.items()]
        words = ("--runner", runner, "--overwrite", "-output", "out", *settings, *words)
        result = cli("streaming", *words, status=status)
        result.parts = {p.name: p.read_bytes() for p in sorted(Path("out").glob("[!_.]*"))}
        result.text = b"".join(result.parts.values())
        return result

    return run
