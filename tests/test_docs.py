"""The manual's samples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(*command):
        env = {**os.environ, "PATH": path}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/quick-start.md",
        "docs/writing-jobs.md",
        "docs/monitoring.md",
        "docs/diagnosis.md",
        "docs/models.md",
        "docs/tasks.md",
        "docs/resume.md",
    ],
)
def test_a_pages_python_runs_from_top_to_bottom(page, run, tmp_path):
    assert samples(page, "python")
    (tmp_path / "page.py").write_text("\n".join(samples(page, "python")))
    run(sys.executable, "page.py")


def test_the_quick_starts_commands(run):
    assert run("sh", "-ec", "\n".join(samples("docs/quick-start.md", "sh"))).count("\t") == 3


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
