"""What a job may replace, and what it must leave alone."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import contents, names, put, total, values, words, write

import rayreduce as rr

JOB = rr.Job(words, total, reducers=2)


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in" / "text", "new words here\n").parent


@pytest.fixture
def earlier(tmp_path):
    job = rr.Job(words, total, reducers=3, output_format=rr.TextOutput(directory=lambda k, _: k))
    job.run(write(tmp_path / "old", "old stale words\n"), tmp_path / "out", runner="inline")
    return tmp_path / "out"


def test_existing_output_is_refused(source, earlier, runner):
    before = contents(earlier)
    with pytest.raises(rr.RayReduceError, match="already exists"):
        JOB.run(source, earlier, runner=runner)
    assert contents(earlier) == before


def test_overwrite_leaves_only_the_new_output(source, earlier, runner):
    JOB.run(source, earlier, overwrite=True, runner=runner)
    assert sorted(path.name for path in earlier.iterdir()) == [
        ".rayreduce",
        "_SUCCESS",
        "part-00000",
        "part-00001",
    ]


def test_a_failed_overwrite_keeps_the_old_output(source, earlier, runner):
    before = contents(earlier)
    with pytest.raises(rr.JobFailed):
        rr.Job(words, lambda *_: 1 / 0).run(source, earlier, overwrite=True, runner=runner)
    assert contents(earlier) == before
    assert not (earlier / "_temporary").exists()


@pytest.mark.parametrize(
    "found",
    [
        ["thesis.tex"],
        ["part-00000"],
        ["_SUCCESS", "notes/mine.txt"],
        ["_SUCCESS", "part-00000", "part-numbers.xlsx"],
        ["_SUCCESS", "part-00000", "part-00000.bak"],
    ],
)
def test_overwrite_replaces_nothing_but_a_jobs_output(source, tmp_path, found):
    for name in found:
        write(tmp_path / "out" / name, "precious")
    with pytest.raises(rr.RayReduceError, match="only an earlier job's output"):
        JOB.run(source, tmp_path / "out", overwrite=True, runner="inline")
    assert sorted(contents(tmp_path / "out")) == found


@pytest.mark.parametrize("output", ["in", "in/counts", "in/text", ".", "link/counts"])
def test_output_that_overlaps_the_input_is_refused(source, tmp_path, output):
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(rr.RayReduceError, match="overlaps the input"):
        JOB.run(source, tmp_path / output, overwrite=True, runner="inline")
    assert list(contents(source)) == ["text"]


@pytest.mark.parametrize("how", ["linked", "nested"])
def test_overwrite_spares_another_jobs_output(source, earlier, tmp_path, how):
    other = tmp_path / "other" if how == "linked" else earlier / "other"
    JOB.run(source, other, runner="inline")
    if how == "linked":
        (earlier / "link").symlink_to(other)
    with pytest.raises(rr.RayReduceError, match="only an earlier job's output"):
        JOB.run(source, earlier, overwrite=True, runner="inline")
    assert len(contents(other)) == 3


def test_overwrite_spares_what_the_input_links_to(source, earlier):
    (source / "link").symlink_to(earlier)
    with pytest.raises(rr.RayReduceError, match="overlaps the input"):
        JOB.run(source, earlier, overwrite=True, runner="inline")


def test_a_failed_job_leaves_an_empty_folder_that_it_did_not_make(source, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(rr.JobFailed):
        rr.Job(lambda *_: 1 / 0).run(source, tmp_path / "out", runner="inline")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_killed_runs_leftovers_do_not_block_a_rerun(source, tmp_path):
    write(
        tmp_path / "out" / "_temporary" / "20270101-101101-8d7c61" / "attempt-1" / "part-00000",
        "half",
    )
    JOB.run(source, tmp_path / "out", runner="inline")
    assert list(contents(tmp_path / "out")) == ["_SUCCESS", "part-00000", "part-00001"]


@pytest.mark.parametrize("name", ["part-numbers.xlsx", "part-00007", "old/part-00009", ".notes"])
def test_a_file_that_the_record_does_not_list_is_somebody_elses(source, earlier, name):
    write(earlier / name, "precious")
    before = contents(earlier)
    with pytest.raises(rr.RayReduceError, match=f"holds {name}"):
        JOB.run(source, earlier, overwrite=True, runner="inline")
    assert contents(earlier) == before


def test_a_file_added_while_the_job_runs_is_spared_too(source, earlier):
    before = contents(earlier) | {"part-00001": b"precious"}
    job = rr.Job(lambda *_: write(earlier / "part-00001", "precious") and None, reducers=2)
    with pytest.raises(rr.JobFailed, match="holds part-00001"):
        job.run(source, earlier, overwrite=True, runner="inline")
    assert {n: data for n, data in contents(earlier).items() if "_temporary" not in n} == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_tools_temporary_folder_is_left_alone(source, tmp_path, overwrite):
    theirs = write(tmp_path / "out/_temporary/0/task_1/part-00000", "theirs")
    with pytest.raises(rr.RayReduceError, match="another tool"):
        JOB.run(source, tmp_path / "out", overwrite)
    assert list(contents(tmp_path / "out").values()) == [theirs.read_bytes()]


def test_a_file_browsers_litter_is_neither_in_the_way_nor_deleted(source, earlier):
    write(earlier / "old/.DS_Store", "view")
    JOB.run(source, earlier, overwrite=True)
    assert list(contents(earlier)) == ["_SUCCESS", "old/.DS_Store", "part-00000", "part-00001"]


def test_what_hadoop_and_spark_wrote_can_be_replaced(source, tmp_path):
    spark = "part-00000-0f8fad5b-d9cb-469f-a165-70867728950e-c000.snappy.parquet"
    for number, part in enumerate(["part-r-00000", f"day=1/{spark}"]):
        folder, _, name = f"{tmp_path}/{number}/{part}".rpartition("/")
        for path in (f"{folder}/{name}", f"{folder}/.{name}.crc", f"{tmp_path}/{number}/_SUCCESS"):
            put(path, "")
        JOB.run(source, tmp_path / str(number), overwrite=True)
        assert list(contents(tmp_path / str(number))) == ["_SUCCESS", "part-00000", "part-00001"]


def test_a_folder_that_a_shell_has_emptied_is_empty(source, tmp_path):
    JOB.run(source, output := tmp_path / "out")
    for path in output.glob("[!.]*"):
        path.unlink()
    assert len(list(JOB.run(source, output).records())) == 3


def test_an_earlier_result_does_not_give_a_later_jobs_records(source, tmp_path):
    first = JOB.run(source, tmp_path / "out")
    write(tmp_path / "out/mine.txt", "not the job's")
    assert len(list(first.records())) == 3
    os.remove(tmp_path / "out/mine.txt")
    JOB.run(source, tmp_path / "out", overwrite=True)
    for use in (
        first.to_arrow,
        lambda: list(first.records()),
        lambda: JOB.run(first, tmp_path / "o"),
    ):
        with pytest.raises(rr.RayReduceError, match="has replaced it"):
            use()


def test_dropping_folders_asks_a_little_for_each(source, tmp_path, monkeypatch):
    def run(year):
        format = rr.TextOutput(directory=lambda key, _: f"{year}/{key}")
        job = rr.Job(lambda *_: [(n, 1) for n in range(200)], output_format=format)
        job.run(source, tmp_path / "out", overwrite=True)

    run(2025)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    run(2026)
    assert sorted(os.listdir(tmp_path / "out")) == [".rayreduce", "2026", "_SUCCESS"]
    assert sum(str(path).rstrip("/").endswith("2025") for path in listed) < 10


def copy_of(fixture, root):
    """Of a folder that the first release wrote."""
    folder = Path(__file__).parent / "version-1" / fixture
    for name, data in contents(folder).items():
        put(f"{root}/out/{name}", data)
    return f"{root}/out"


def keys(output):
    return "".join(sorted(row["key"] for row in values(output, rr.CsvInput())))


def test_an_output_of_version_1_is_read_and_replaced(source, root):
    output = copy_of("finished", root)
    assert keys(output) == "abcdef"
    JOB.run(source, output, overwrite=True, runner="inline")
    assert names(output) == [".rayreduce/_files", "_SUCCESS", "part-00000", "part-00001"]


def test_an_unfinished_commit_of_version_1_is_carried_through(source, root):
    output = copy_of("unfinished", root)
    for half in (output, f"{output}/part-*"):
        with pytest.raises(rr.RayReduceError, match="not the whole"):
            keys(half)
    with pytest.raises(rr.RayReduceError, match="already exists"):
        JOB.run(source, output, runner="inline")
    assert keys(output) == "uvwxyz"
    assert names(output) == [".rayreduce/_files", "_SUCCESS", "part-00000", "part-00001"]


def test_a_record_of_version_1_opens(source, tmp_path):
    shutil.copytree(Path(__file__).parent / "version-1/recorded", output := tmp_path / "out")
    assert values(output, rr.CsvInput()) == [{"key": "=1+1", "value": "1"}]
    JOB.run(source, output, overwrite=True)
    assert list(contents(output)) == ["_SUCCESS", "part-00000", "part-00001"]


@pytest.mark.parametrize(
    ("text", "told"), [('{"version": 2}', "newer rayreduce"), ("", "damaged"), ("[]", "damaged")]
)
def test_a_record_that_cannot_be_read_is_named(source, earlier, text, told):
    write(earlier / ".rayreduce/_files", text)
    for use in (lambda: values(earlier), lambda: JOB.run(source, earlier, overwrite=True)):
        with pytest.raises(rr.RayReduceError, match=told):
            use()


def test_whoever_may_write_in_the_output_may_replace_its_record(source, tmp_path):
    (output := tmp_path / "out").mkdir()
    output.chmod(0o2777)
    rr.Job().run(source, output)
    assert (output / ".rayreduce").stat().st_mode == output.stat().st_mode


def test_an_output_that_cannot_all_be_deleted_is_left_whole(source, earlier, monkeypatch):
    before = names(str(earlier))
    monkeypatch.setattr(os, "access", lambda path, *_, **__: not path.endswith(".rayreduce"))
    with pytest.raises(rr.RayReduceError, match=r"may not delete \.rayreduce/_files"):
        rr.Job().run(source, earlier, overwrite=True)
    assert names(str(earlier)) == before


def linking(target):
    return rr.Job(lambda *_: os.symlink(target, f"{rr.context().output_folder}/latest"))


def test_a_side_file_that_is_a_link_is_kept_as_a_copy(source, tmp_path):
    for _ in range(2):
        linking(source / "text").run(source, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/latest").read_text() == "new words here\n"


@pytest.mark.parametrize("target", ["mine", "nothing"])
def test_any_other_link_is_refused(source, tmp_path, target):
    mine = write(tmp_path / "mine/data", "mine")
    with pytest.raises(rr.JobFailed, match="latest is a link"):
        linking(tmp_path / target).run(source, tmp_path / "out")
    assert mine.exists()


def test_a_side_files_name_must_be_text(source, tmp_path):
    job = rr.Job(lambda *_: open(f"{rr.context().output_folder}/caf\udce9", "w").close())
    with pytest.raises(rr.JobFailed, match="is not UTF-8"):
        job.run(source, tmp_path / "out")
