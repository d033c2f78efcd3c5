import json
import os
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

import rayreduce as rr
from benchmarks import chart, history, minhash
from benchmarks.harness import (
    Data,
    Figure,
    Goal,
    Growth,
    Probe,
    Row,
    Traffic,
    cluster,
    dataset,
    datasets,
    engines,
    lines_grouped,
    lines_in_any_order,
    lines_in_order,
    numbers_by_key,
)
from benchmarks.harness.answers import agree
from benchmarks.harness.report import Report
from benchmarks.harness.rows import rows_of, suite_names
from examples import near_duplicates
from rayreduce import session

ROW = Row(
    "job", "A job", datasets.words, dict.fromkeys(["us", "slow", "fast"]), [Goal(2, "slow", "fast")]
)


def timed(*seconds, answer=(1, 7)):
    return {"seconds": seconds, "memory": 5e8, "answer": answer}


def benchmark(folder, *arguments, share_engines=True):
    options = ["--repeat", "1", "--data", folder, "--json", folder / "results.json"]
    if share_engines:
        options.append("--share-engines")
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments, *options],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=False,
    ).returncode


def saved(folder):
    return json.loads((folder / "results.json").read_text())["results"]


@pytest.mark.parametrize(
    ("answer", "other", "same"),
    [
        (lines_in_any_order, "b\t2.0\na\t1.0\n", True),
        (lines_in_any_order, "a\t2.0\nb\t1.0\n", False),
        (lines_in_order, "a\t1.0\nb\t2.0\n", True),
        (lines_in_order, "b\t2.0\na\t1.0\n", False),
        (numbers_by_key, "b\t2.0000000000001\na\t1\n", True),
        (numbers_by_key, "a\t2.0\nb\t1.0\n", False),
    ],
)
def test_answers_tell_outputs_apart(tmp_path, answer, other, same):
    (parts := tmp_path / "parts").mkdir()
    for name, text in {
        "part-0": "a\t1.0\n",
        "part-1": "b\t2.0\n",
        ".crc": "x",
        "_log": "x",
    }.items():
        (parts / name).write_text(text)
    (tmp_path / "other").write_text(other)
    assert agree(answer(parts), answer(tmp_path / "other")) == same


def test_first_and_repeated_runs_are_each_judged_against_their_fastest_peer():
    results = {"us": timed(4, 1, 2, 90), "slow": timed(10, 10), "fast": timed(12, 3)}
    report = Report([ROW], {"job": results}, 1)
    assert report.markdown().splitlines()[2:] == [
        "| A job | us | 4 |  |  | 2 |  |  | 500 |",
        "|  | slow | 10 | 2.50x | 2x: met | 10 | 5.00x |  | 500 |",
        "|  | fast | 12 | 3.00x |  | 3 | 1.50x | 2x: MISSED | 500 |",
    ]
    assert not list(report.problems())


def test_a_single_run_is_not_shown_as_repeated():
    results = {"us": timed(4, 2), "slow": timed(10)}
    table = Report([ROW], {"job": results}, 1).markdown()
    assert table.splitlines()[3] == "|  | slow | 10 | 2.50x | 2x: met |  | 500 |"


def test_growth_is_judged_against_our_time_in_the_smaller_row():
    row = replace(ROW, growth=Growth(over="small", at_most=12))
    results = {"small": {"us": timed(2, 1)}, "job": {"us": timed(20, 15)}}
    assert Report([row], results, 1).markdown().splitlines()[-2:] == [
        "| A job | Our time over that in `small`, first run | 10 x | at most 12: met |",
        "|  | Our time over that in `small`, repeated | 15 x | at most 12: MISSED |",
    ]
    assert "Our time" not in Report([row], {"job": results["job"]}, 1).markdown()


def test_bytes_on_the_wire_are_judged_against_the_peer():
    row = replace(ROW, goals=(), traffic=Traffic(int, 0.75, "slow"))
    results = {"us": timed(1) | {"traffic": [8e7]}, "slow": timed(2) | {"traffic": [1e8]}}
    assert Report([row], {"job": results}, 1).markdown().splitlines()[2:] == [
        "| A job | us | 1 |  | 500 | 80 |  |  |",
        "|  | slow | 2 | 2.00x | 500 | 100 | 0.80x | at most 0.75x: MISSED |",
    ]


def test_a_group_that_is_split_is_a_wrong_answer(tmp_path):
    (tmp_path / "part-0").write_text("b 1\nb 2\na 1\n")
    assert lines_grouped(tmp_path) == lines_in_any_order(tmp_path)
    (tmp_path / "part-1").write_text("b 3\n")
    with pytest.raises(ValueError, match="not together"):
        lines_grouped(tmp_path)


def test_the_hosts_need_root_and_tc(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    assert "root" in engines.missing("rayreduce-hosts")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr(cluster, "PATH", str(tmp_path))
    assert "tc" in engines.missing("rayreduce-hosts")


def test_a_peer_is_looked_for_in_its_own_interpreter(tmp_path):
    venv.create(tmp_path, symlinks=True)
    assert engines.missing("duckdb") is None
    assert engines.missing("duckdb", f"{tmp_path}/bin/python") == "the Python package duckdb"


def test_daft_is_told_not_to_report_before_ray_starts(monkeypatch):
    def connect(address):
        raise InterruptedError(os.environ.get("DO_NOT_TRACK"))

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(session, "connect", connect)
    with pytest.raises(InterruptedError, match="1"), engines.started("daft"):
        pass


def test_a_probe_is_judged_by_its_bounds():
    figure = Figure("Local maps", 97, "%", at_least=95)
    results = {"probe": {"rayreduce": {"figures": [vars(figure)]}}}
    table = Report([Probe("probe", "Locality", list)], results, 1).markdown()
    assert "| Locality | Local maps | 97 % | at least 95: met |" in table


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        (timed(1, answer=(1, 8)), "us and slow disagree"),
        (timed(1, answer=(0, 0)), "slow wrote nothing"),
        ({"error": "No Java."}, "slow failed. No Java."),
    ],
)
def test_a_wrong_answer_or_a_failure_is_a_problem(result, problem):
    (found,) = Report([ROW], {"job": {"us": timed(1), "slow": result}}, 1).problems()
    assert problem in found


def test_data_is_seeded_and_kept(tmp_path):
    one, other = (datasets.events(Data(tmp_path / name, 0.0001)) for name in "ab")
    assert lines_in_order(one) == lines_in_order(other)
    assert lines_in_order(one)[0] == 1000
    (one / "mark").touch()
    assert (datasets.events(Data(tmp_path / "a", 0.0001)) / "mark").exists()


def test_half_made_data_is_not_kept(tmp_path):
    @dataset
    def interrupted(data, rng):
        (data.folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted(Data(tmp_path, 1))
    assert not list(tmp_path.iterdir())


def test_names_are_unique_across_suites():
    names = [row.name for suite in suite_names() for row in rows_of(suite)]
    assert len(names) == len(set(names))


@pytest.mark.long
def test_rayreduce_agrees_with_duckdb_and_polars_and_the_chart_is_drawn(tmp_path):
    assert benchmark(tmp_path, "--scale", "0.001", "--only", "rayreduce") == 0
    assert benchmark(tmp_path, "--scale", "0.001", "--only", "duckdb,polars") == 0
    assert set(saved(tmp_path)["sort"]) == {"rayreduce", "duckdb", "polars"}
    assert saved(tmp_path)["sort"]["rayreduce"]["answer"][0] == 10_000
    assert benchmark(tmp_path, "--scale", "0.002") == 2  # it would mix scales in one file

    chart.main([f"{tmp_path}/results.json", f"{tmp_path}/chart.svg"], standalone_mode=False)
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
    assert "DuckDB" in (tmp_path / "chart.svg").read_text()


@pytest.mark.long
@pytest.mark.parametrize(("share_engines", "starts"), [(False, 2), (True, 1)])
def test_an_engine_starts_for_each_job_under_its_own_interpreter(tmp_path, share_engines, starts):
    python, log = tmp_path / "python", tmp_path / "log"
    python.write_text(f'#!/bin/sh\necho "$2" >>{log}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    options = ["--scale", "0.001", "--only", "duckdb,polars", "--python", f"duckdb={python}"]
    assert benchmark(tmp_path, "mean", "sort", *options, share_engines=share_engines) == 0
    assert log.read_text().count("benchmarks.harness.worker") == starts


@pytest.mark.long
def test_the_sorts_of_the_shuffle_suite_are_right(tmp_path):
    options = ["--scale", "0.002", "--only", "rayreduce,duckdb"]
    assert benchmark(tmp_path, "sort-10gb", "many-tasks", *options) == 0
    assert saved(tmp_path)["sort-10gb"]["duckdb"]["answer"][0] == 200_000
    assert len(saved(tmp_path)["many-tasks"]["rayreduce"]["figures"]) == 3


def test_a_duplicate_that_is_kept_or_a_cluster_that_is_lost_is_a_wrong_answer(tmp_path):
    source = minhash.articles(Data(tmp_path, 0.0005))
    with pytest.raises(ValueError, match="duplicate was kept"):
        minhash.one_of_each(source)
    near_duplicates.job.run(source, output := tmp_path / "output", runner="inline")
    assert minhash.one_of_each(output) == (80,)
    lines = (part := output / "part-00000").read_text().splitlines(keepends=True)
    part.write_text("".join(line for line in lines if '"id": "7-' not in line))
    with pytest.raises(ValueError, match="cluster was removed"):
        minhash.one_of_each(output)


@pytest.mark.cluster
def test_both_engines_shuffle_between_the_hosts(tmp_path):
    if missing := engines.missing("spark-hosts"):
        pytest.skip(f"It needs {missing}.")
    assert benchmark(tmp_path, "network", "--scale", "0.02") == 0
    ours, spark, *_ = saved(tmp_path)["network"].values()
    assert min(ours["traffic"] + spark["traffic"]) > 500_000


def test_the_history_suite_records_a_job_with_the_real_scheduler():
    job = history.record_large_job(tasks=40, nodes=2)
    assert rr.Client().status(job).state == "succeeded"


@pytest.mark.system
def test_every_peer_agrees_with_rayreduce(tmp_path):
    assert benchmark(tmp_path, "engine", "classics", "--scale", "0.001") == 0
    ran = {name: set(results) for name, results in saved(tmp_path).items()}
    absent = {"daft"} if engines.missing("daft") else set()  # the `bench` extra cannot hold it
    rows = [*rows_of("engine"), *rows_of("classics")]
    assert ran == {row.name: set(row.runs) - absent for row in rows}
