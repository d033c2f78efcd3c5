"""The manual's samples run, and its links lead somewhere.

A page's `python` blocks run as one script, and its `sh` blocks as another. Each script starts in
a folder that holds only `examples/`. A `console` block is for commands that need the network, a
cluster or a server, and a `text` block is for output.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md"]
QUICK = {"README.md", "quick-start.md", "writing-jobs.md", "pipelines.md"}
"""The samples of every other page are marked `long`."""

LANGUAGES = {"python", "sh", "console", "text", "json", "yaml"}
BLOCK = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```", re.M)
LEAVES_THE_MACHINE = re.compile(r"^\s*(pip|ssh\S*|ray) .*", re.M)


def script(page, language):
    blocks = BLOCK.findall(page.read_text())
    return "\n".join(dedent(code) for found, code in blocks if found == language)


def pages_with(language):
    return [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK else pytest.mark.long)
        for page in MANUAL
        if script(page, language)
    ]


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAYREDUCE_HOME": str(tmp_path_factory.mktemp("home")),
    }

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_python_runs_from_top_to_bottom(page, run, tmp_path):
    (tmp_path / "page.py").write_text(script(page, "python"))
    run(sys.executable, "page.py")


@pytest.mark.parametrize("page", pages_with("sh"))
def test_a_pages_commands_run_from_top_to_bottom(page, run):
    commands = script(page, "sh")
    assert not LEAVES_THE_MACHINE.search(commands), "This command belongs in a console block."
    printed = run("sh", "-ec", commands)
    if page.name == "quick-start.md":
        assert printed.count("\t") == 3


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_no_sample_hides_under_another_language(page):
    assert {language for language, _ in BLOCK.findall(page.read_text())} <= LANGUAGES


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
