"""No call from the server to its reader process waits for ever."""

import signal
from contextlib import closing

import pytest

import rayreduce as rr
from rayreduce.web import link as link_module
from rayreduce.web.app import make_app
from rayreduce.web.link import Link
from rayreduce.web.reader import Reader


@pytest.fixture
def link():
    """Its reader is a real process, but joins no cluster."""
    with closing(Link(rr.Client())) as link:
        link._reader, link._address = Reader("local"), "head:6379"
        yield link


def test_an_answer_that_cannot_be_pickled_fails_that_call_alone(link):
    with pytest.raises(rr.RayReduceError, match="cannot pickle 'generator'"):
        link.ask(rr.Client.follow_logs, "last")
    assert link.ask(rr.Client.jobs) == []
    assert link.trouble is None


def test_a_page_that_gets_no_answer_says_so_and_recovers(link, monkeypatch):
    site, reader = make_app(link).test_client(), link._reader._process
    reader.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(link_module, "_ANSWER_SECONDS", 0.01)
        for path in ("/", "/jobs/last", "/store"):
            response = site.get(path)
            assert response.status_code == 503
            assert "The cluster at head:6379 took over 10 ms to answer" in response.text
    reader.send_signal(signal.SIGCONT)
    assert site.get("/jobs/nope").status_code == 404
    assert link.trouble is None
