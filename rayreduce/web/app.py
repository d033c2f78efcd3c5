"""The routes of the live pages."""

import time
from dataclasses import asdict, fields
from importlib.resources import files
from typing import Any

from flask import Flask, abort, redirect, request
from werkzeug import Response
from werkzeug.exceptions import HTTPException

from rayreduce.api.client import Client, UnknownJob
from rayreduce.errors import RayReduceError
from rayreduce.history.comparison import caveats, compare, previous_run
from rayreduce.history.entries import History
from rayreduce.history.search import STATES, Search
from rayreduce.scheduler.status import AttemptRecord
from rayreduce.web import nodes, store
from rayreduce.web.guard import Guard
from rayreduce.web.link import Link
from rayreduce.web.pages import render, report
from rayreduce.web.paging import Paged
from rayreduce.web.reader import ClusterLost, NoAnswer

_CHECK_SECONDS = 3600  # `fsck` reads every replica in the store


class Site:
    def __init__(self, link: Link, guard: Guard) -> None:
        self._link, self._guard = link, guard
        self._check: store.Check | None = None
        self._killed: dict[str, float] = {}
        """When each job's kill button was pressed, since a stalled JobTracker cannot report it."""

    def jobs(self) -> tuple[str, int]:
        search = Search(**{each.name: request.args.get(each.name, "") for each in fields(Search)})
        try:
            everything = self._link.ask(Client.summaries)
        except ClusterLost:
            everything = self._link.ask(Client.summaries)  # now only this machine's jobs
        jobs, mistake = [], None
        try:
            jobs = search.among(summary.status for summary in everything)
        except RayReduceError as error:
            mistake = str(error)
        jobs.sort(key=lambda job: (job.state != "running", -job.start_time))
        page = self._page(
            "jobs.html",
            jobs=Paged(jobs, _page_number()),
            total=len(everything),
            listed={each.status.id: each.listed_state for each in everything},
            killed=self._killed,
            search={name: text for name, text in asdict(search).items() if text},
            states=STATES,
            mistake=mistake,
        )
        return page, 400 if mistake else 200

    def compare(self) -> str:
        """A single job is compared with its previous run."""
        names = request.args.getlist("job")
        if len(names) not in (1, 2):
            abort(400, "Tick two jobs in the list to compare them.")
        jobs = [self._link.ask(Client.status, name) for name in names]
        if len(jobs) == 1:
            jobs.append(previous_run(jobs[0], self._link.ask(Client.jobs)))
        jobs.sort(key=lambda job: job.start_time)
        return self._page("compare.html", jobs=jobs, sections=compare(*jobs), notes=caveats(*jobs))

    def job(self, job: str) -> str:
        history = self._link.ask(Client.history, job)
        return self._page("job.html", history=history, killed=self._killed.get(history.status.id))

    def report(self, job: str) -> Response:
        history = self._link.ask(Client.history, job)
        return _download(report(history), "text/html", f"{history.status.id}.html")

    def attempts(self, job: str) -> str:
        history, wanted = self._link.ask(Client.history, job), request.args.get("only", "")
        attempts = [
            a
            for a in history.attempts
            if wanted in ("", a.id.kind)
            or (wanted == "failed" and a.ending and a.ending.is_failure)
            or (wanted == "printed" and a.id in history.logs)
        ]
        paged = Paged(attempts, _page_number())
        return self._page("attempts.html", history=history, attempts=paged, only=wanted)

    def attempt(self, job: str, name: str) -> str:
        history = self._link.ask(Client.history, job)
        attempt = _attempt(history, name)
        tries = [a for a in history.attempts if a.id[:4] == attempt.id[:4]]
        return self._page("attempt.html", history=history, attempt=attempt, tries=tries)

    def log(self, job: str, name: str) -> Response:
        history = self._link.ask(Client.history, job)
        attempt = _attempt(history, name).id
        text = history.logs.get(attempt, "")
        return _download(text, "text/plain", f"{history.status.id}-{attempt}.log")

    def logs(self, job: str) -> Response:
        history = self._link.ask(Client.history, job)
        parts = (
            f"==> {attempt} <==\n" + text.removesuffix("\n") + "\n"
            for attempt, text in history.logs.items()
        )
        return _download("".join(parts), "text/plain", f"{history.status.id}.log")

    def kill(self, job: str) -> Response:
        job = self._link.ask(Client.status, job).id
        self._killed.setdefault(job, time.time())
        try:
            self._link.ask(Client.cancel, job)
        except RayReduceError:
            self._killed.pop(job, None)
            raise
        return redirect(f"/jobs/{job}", 303)

    def nodes(self) -> str:
        return self._page("nodes.html", nodes=self._link.ask(nodes.at_work))

    def store(self) -> tuple[str, int]:
        """A store that cannot be listed can still be checked."""
        self._link.need_cluster()
        path = "/" + request.args.get("path", "").strip("/")
        listing, mistake = None, None
        try:
            listing = self._link.ask(store.listing, path, _page_number())
        except NoAnswer:
            raise
        except RayReduceError as error:
            mistake = str(error)
        values = {"path": path, "listing": listing, "mistake": mistake, "check": self._check}
        return self._page("store.html", **values), 400 if mistake else 200

    def check_store(self) -> Response:
        self._link.need_cluster()
        self._check = self._link.ask(store.check, timeout=_CHECK_SECONDS)
        return redirect("/store", 303)

    def script(self) -> Response:
        script = files("rayreduce.web").joinpath("templates/live.js").read_bytes()
        return Response(script, mimetype="text/javascript")

    def error(self, error: Exception) -> tuple[str, int]:
        if isinstance(error, HTTPException):
            message, code = error.description, error.code or 500
        elif isinstance(error, NoAnswer):
            message, code = str(error), 503
        elif isinstance(error, UnknownJob) and (trouble := self._link.trouble):
            message, code = f"{trouble} This machine's own history has no such job.", 503
        else:
            message, code = str(error), 404 if isinstance(error, UnknownJob) else 400
        is_temporary = isinstance(error, RayReduceError) and request.method == "GET"
        values = {"message": message, "code": code, "live": is_temporary}
        return render("error.html", served=True, **values), code

    def _page(self, template: str, **values: Any) -> str:
        shared = {"form_key": self._guard.form_key, "trouble": self._link.trouble}
        return render(template, served=True, **shared, **values)


def _page_number() -> int:
    return request.args.get("page", 1, int)


def _attempt(history: History, name: str) -> AttemptRecord:
    attempt = next((a for a in reversed(history.attempts) if str(a.id) == name), None)
    if attempt is None:
        abort(404, f"Job {history.status.id} has no attempt {name}.")
    return attempt


def _download(text: str, kind: str, name: str) -> Response:
    response = Response(text.encode(errors="backslashreplace"), mimetype=kind)
    response.headers.set("Content-Disposition", "attachment", filename=name)
    return response


def make_app(link: Link, token: str | None = None) -> Flask:
    guard = Guard(token)
    site, app = Site(link, guard), Flask(__name__, static_folder=None)
    app.before_request(guard.admit)
    app.after_request(guard.harden)
    app.register_error_handler(HTTPException, site.error)
    app.register_error_handler(RayReduceError, site.error)
    app.get("/")(site.jobs)
    app.get("/compare")(site.compare)
    app.get("/jobs/<job>")(site.job)
    app.get("/jobs/<job>/report")(site.report)
    app.get("/jobs/<job>/attempts")(site.attempts)
    app.get("/jobs/<job>/attempts/<name>")(site.attempt)
    app.get("/jobs/<job>/attempts/<name>/log")(site.log)
    app.get("/jobs/<job>/logs")(site.logs)
    app.post("/jobs/<job>/kill")(site.kill)
    app.get("/nodes")(site.nodes)
    app.get("/store")(site.store)
    app.post("/store/check")(site.check_store)
    app.get("/live.js")(site.script)
    return app
