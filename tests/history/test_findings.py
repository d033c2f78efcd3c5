"""What a finding must not say: of packed files, later stages, resumed runs and old histories."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from history.test_causes import PLANTED, Story

import rayreduce as rr
from rayreduce.history import entries, wording
from rayreduce.history.comparison import caveats
from rayreduce.history.diagnosis import diagnose, main_causes


def said(status):
    return " ".join(f"{fact} {advice}" for fact, advice in diagnose(status))


def resumed(status, kept):
    """As if a resume had found that many more parts, each like those of the maps that ran."""
    (stage,) = status.stages
    ran = stage.maps.total
    counters = {name: n * (ran + kept) // ran for name, n in stage.counters["task"].items()}
    maps = replace(stage.maps, total=ran + kept, done=ran + kept)
    stage = replace(stage, kept_parts=kept, maps=maps, counters={"task": counters})
    times = [replace(t, tasks=ran + kept) if t.kind == "map" else t for t in status.times]
    return replace(status, stages=(stage,), times=tuple(times))


def test_neither_of_two_like_maps_is_blamed():
    story = Story({"a": 2}, maps=2, phases={"m0": {"mapper": 20.1}, "m1": {"mapper": 20}})
    assert "in your mapper" in (words := said(story.run()))
    assert "Map 0" not in words


def test_packed_files_are_not_to_be_stored_as_more_files():
    story = Story(maps=1, times_as_large={"m0": 40}, labels={0: "in/0.txt and 1,200 more"})
    assert diagnose(story.run())[0].advice.startswith("Small files are packed into one map.")


def test_a_later_stage_is_not_told_of_its_temporary_files():
    status = PLANTED["only one file"][0].run()
    times = tuple(replace(time, stage=1) for time in status.times)
    status = replace(status, stages=status.stages * 2, settings=status.settings * 2, times=times)
    assert "with 1 map for 4 slots. Lower split_size, or give the stage before" in said(status)


def test_cores_that_a_resume_left_idle_are_no_fault():
    status = Story(maps=1, reducers=0, times_as_large={"m0": 40}).run()
    assert "Cores were idle" in said(status)
    assert diagnose(resumed(status, kept=7)) == []


def test_kept_parts_do_not_change_what_is_said_of_those_that_ran():
    status = Story(reducers=0, phases={"map": {"mapper": 20}}).run()
    assert said(resumed(status, kept=800)) == said(status) != ""


def test_the_main_causes_add_up():
    status = Story(phases={"m5": {"mapper": 3}}, fails_after={"m1": 1}).run()
    causes = main_causes(status)
    assert list(causes)[6:] == ["the rest"]
    assert sum(causes.values()) == pytest.approx(wording.elapsed(status))


def test_a_comparison_says_which_figures_are_not_of_a_whole_run():
    whole = Story(reducers=0).run()
    assert caveats(whole, whole) == []
    partial, rest = caveats(Story().run(until=1), resumed(whole, kept=2))
    assert "is still running, so its figures are partial" in partial
    assert "its times leave out the work that it kept" in rest


def test_a_history_of_the_first_release_is_masked_and_says_what_it_lacks(home):
    (stored,) = Path(__file__).with_name("version-1").glob("*.json")
    plain, secret = json.loads(stored.read_text()), "{'password': 'hunter2'}"
    status, (stage,) = plain["status"], plain["status"]["stages"]
    status |= {"state": "failed", "error": secret, "end_time": status["start_time"] + 9}
    stage |= {"partition_records": [6, 0], "map_seconds": {"mapper": 9}}
    stage["reduces"]["total"] = 2
    (summary := home / "history" / stored.name).parent.mkdir(parents=True)
    summary.write_text(json.dumps(plain))
    printed = entries.pack(entries.PRINTED, [0, "map", 0, 0], secret)
    summary.with_suffix(".events").write_bytes(stored.with_suffix(".events").read_bytes() + printed)

    client = rr.Client()
    for answer in client.history("last"), client.status("last"), [*client.follow_logs("last")]:
        assert "'password': '***'" in repr(answer)
        assert "hunter2" not in repr(answer)
    assert client.status("last").stages[0].unknown_partitions == (1,)
    assert "one long task would not show" in said(client.status("last"))
