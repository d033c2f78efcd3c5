import time
from datetime import datetime

import pytest

import rayreduce as rr
from rayreduce.history.search import Search
from rayreduce.scheduler.status import JobStatus, StageStatus


def job(id, name, state, inputs, output, start):
    return JobStatus(
        id, name, state, None, inputs, output, start, None, {}, (StageStatus("parse"),)
    )


def at(moment):
    return datetime.fromisoformat(moment).timestamp()


JOBS = [
    job("j1", "Straße", "failed", ("/logs/jan", "s3://b/extra"), "/out/x", at("2020-01-30 23:59")),
    job("j2", "nightly", "succeeded", ("/logs/feb",), "/out/y", at("2020-01-31 00:00")),
    job("j3", "nightly", "failed", ("/out/y",), "/final", at("2020-01-31 23:59:59.5")),
    job("j4", "a [b]*", "running", ("/in",), "/z", time.time() - 7200),
]


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ({}, "1234"),
        ({"name": "STRASSE"}, "1"),
        ({"name": "[b]*"}, "4"),
        ({"name": "parse"}, "1234"),
        ({"name": "logs"}, ""),
        ({"name": "night", "state": "failed"}, "3"),
        ({"input": "extra"}, "1"),
        ({"input": "/out/y/"}, "3"),
        ({"output": "/out/y"}, "2"),
        ({"words": "/out/y"}, "23"),
        ({"words": "failed  Nightly"}, "3"),
        ({"words": "2020-01-31"}, "23"),
        ({"words": "j2"}, "2"),
        ({"since": "2020-01-31", "until": "2020-01-31"}, "23"),
        ({"until": "2020-01-30"}, "1"),
        ({"since": "2020-01-31 12:00"}, "34"),
        ({"since": "3h"}, "4"),
        ({"since": "1h"}, ""),
        ({"until": "7d"}, "123"),
        ({"since": "yesterday", "until": "today"}, "4"),
    ],
)
def test_a_job_must_meet_all_that_is_asked(asked, found):
    assert "".join(each.id[1] for each in Search(**asked).among(JOBS)) == found


@pytest.mark.parametrize("text", ["soon", "2020-13-01", "9999-12-31", "31/01/2020", "-3d", " "])
def test_a_time_that_cannot_be_read_is_refused(text):
    with pytest.raises(rr.RayReduceError, match="is not a time"):
        Search(until=text).among([])
