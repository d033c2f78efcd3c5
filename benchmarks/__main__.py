"""The command: python -m benchmarks."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks.harness import runner
from benchmarks.harness.cache import Data
from benchmarks.harness.report import Report, conditions
from benchmarks.harness.rows import rows_of, select, suite_names

PATH = click.Path(path_type=Path, resolve_path=True)


def _interpreters(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pythons = {}
    for each in given:
        engine, _, path = each.partition("=")
        if not (found := shutil.which(os.path.expanduser(path))):
            raise click.BadParameter(f"{each!r} is not an engine, `=` and the path of a Python.")
        pythons[engine] = os.path.abspath(found)  # not resolved, as a venv's Python is a link
    return pythons


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar="[SUITE or ROW]...", nargs=-1)
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Data size.")
@click.option("--repeat", default=4, type=click.IntRange(1), help="Timed runs, with the first.")
@click.option("--only", default="", metavar="ENGINE,...", help="Run these engines alone.")
@click.option(
    "--python",
    "pythons",
    multiple=True,
    callback=_interpreters,
    metavar="ENGINE=PATH",
    help="Run that engine under another interpreter.",
)
@click.option("--share-engines", is_flag=True, help="Start each engine once, not for each job.")
@click.option(
    "--data",
    type=PATH,
    default=Path(tempfile.gettempdir(), "benchdata"),
    help="Where generated data is kept, and outputs are written.",
)
@click.option("--markdown", type=PATH, help="Write the tables to this file.")
@click.option("--json", "saved", type=PATH, help="Add the results to those in this file.")
@click.option("--list", "listing", is_flag=True, help="Show the suites and their rows.")
def main(
    names: tuple[str, ...],
    scale: float,
    repeat: int,
    only: str,
    pythons: dict[str, str],
    share_engines: bool,
    data: Path,
    markdown: Path | None,
    saved: Path | None,
    listing: bool,
) -> None:
    """Time rayreduce beside its peers, and check that they agree. The default suite is `engine`."""
    if listing:
        for suite, row in select(name for name in suite_names() if rows_of(name)):
            click.echo(f"{suite:12}{row.name:30} {row.title}")
        return
    rows = select(names or ["engine"])
    record = _earlier(saved, scale, share_engines)
    options = runner.Options(repeat, only.split(",") if only else (), pythons, share_engines)
    for (_, name, contender), result in runner.run(rows, Data(data, scale), options):
        record["results"].setdefault(name, {})[contender] = result
        seconds = " ".join(f"{each:.2f}" for each in result.get("seconds", ()))
        click.echo(f"{name}, {contender}: {result.get('error') or seconds or 'done'}", err=True)
        if saved:
            saved.write_text(json.dumps(record, indent=1) + "\n")

    report = Report([row for _, row in rows], record["results"], scale)
    click.echo(f"\n{conditions(record)}\n")
    report.show()
    if markdown:
        markdown.write_text(report.markdown())
    if problems := list(report.problems()):
        raise click.ClickException("\n".join(problems))


def _earlier(saved: Path | None, scale: float, share_engines: bool) -> dict[str, Any]:
    """The record to add to, so that a long run can be made in pieces."""
    setting = {"machine": runner.machine(), "scale": scale, "share_engines": share_engines}
    if not (saved and saved.exists()):
        return setting | {"results": {}}
    record: dict[str, Any] = json.loads(saved.read_text())
    if record | setting != record:
        raise click.UsageError(
            f"{saved} is from another machine, --scale or --share-engines. Name a new file."
        )
    return record


if __name__ == "__main__":
    main()
