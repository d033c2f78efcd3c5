"""Draws the headline chart: python -m benchmarks.chart results.json chart.svg"""

import json
from pathlib import Path
from typing import Any

import click

from benchmarks.harness.report import medians
from benchmarks.harness.rows import Row, select

# Mid-tones, on no background, so that the chart reads on a light page and on a dark one.
INK, OURS, PEER = "#7a828c", "#1f7ae0", "#7a828c80"

NAMES = {
    "rayreduce": "rayreduce",
    "hadoop": "Hadoop (Java)",
    "spark:rdd": "PySpark RDD",
    "spark:sql": "Spark SQL",
    "spark:sql+udf": "Spark SQL, UDF",
    "dask": "Dask bag",
    "dask:frequencies": "Dask frequencies()",
    "ray-data": "Ray Data",
    "duckdb": "DuckDB",
    "polars": "Polars",
}


@click.command()
@click.argument("results", type=click.File())
@click.argument("chart", type=click.Path(path_type=Path))
@click.argument("names", metavar="[SUITE or ROW]...", nargs=-1)
def main(results: Any, chart: Path, names: tuple[str, ...]) -> None:
    """Draw a panel for each row that RESULTS has, by default of `engine` and the join."""
    record = json.load(results)
    panels = {
        row.title: {NAMES[name]: taken for name, taken in seconds.items() if name in NAMES}
        for _, row in select(names or ["engine", "join"])
        if isinstance(row, Row) and (seconds := medians(row, record["results"].get(row.name, {})))
    }
    if not panels:
        raise click.ClickException(f"{results.name} has no times for those rows.")
    scale = "" if record["scale"] == 1 else f", at {record['scale']:g} of the usual size"
    draw(panels, f"Seconds, shorter is better. {record['machine']}{scale}.", chart)


def draw(panels: dict[str, dict[str, float]], caption: str, chart: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "", "font.size": 10, "text.color": INK})
    lines = -(-len(panels) // 2)
    most = max(map(len, panels.values()))
    figure = Figure(figsize=(9.6, lines * (0.55 + 0.27 * most) + 0.3), layout="constrained")
    for index, (title, seconds) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, 2, index)
        names = sorted(seconds, key=seconds.__getitem__)
        colours = [OURS if name == "rayreduce" else PEER for name in names]
        bars = axes.barh(names, [seconds[name] for name in names], 0.72, color=colours)
        figures = axes.bar_label(bars, fmt="{:.1f}", padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.14 * max(seconds.values())), ylim=(most - 0.4, -0.6))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, labelcolor=INK)
        for name, *texts in zip(names, axes.get_yticklabels(), figures, strict=True):
            for text in texts if name == "rayreduce" else ():
                text.set(color=OURS, fontweight="bold")
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(chart, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
