"""The live pages' addresses."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, Generic, TypeVar

from flask import Flask, abort, redirect, request
from werkzeug import Response
from werkzeug.exceptions import HTTPException

from rayreduce import fs
from rayreduce.api.client import Client, UnknownJob
from rayreduce.errors import RayReduceError
from rayreduce.history import wording
from rayreduce.web import store
from rayreduce.web.guard import Guard
from rayreduce.web.pages import render, report

Item = TypeVar("Item")

_PAGE = 100


class Paged(Generic[Item]):
    """The part of a long list that the request asks for."""

    def __init__(self, everything: Sequence[Item]) -> None:
        self.total, self.pages = len(everything), max(-(-len(everything) // _PAGE), 1)
        self.page = min(max(request.args.get("page", 1, int), 1), self.pages)
        self.rows = everything[(self.page - 1) * _PAGE : self.page * _PAGE]


class Site:
    def __init__(self, client: Client, guard: Guard) -> None:
        self._client, self._guard = client, guard
        self._checked: tuple[float, Any] | None = None

    def jobs(self) -> str:
        jobs = sorted(self._client.jobs(), key=lambda j: (j.state != "running", -j.start_time))
        return self._page("jobs.html", jobs=Paged(jobs))

    def job(self, job: str) -> str:
        return self._page("job.html", history=self._client.history(job))

    def report(self, job: str) -> Response:
        history = self._client.history(job)
        response = Response(report(history), mimetype="text/html")
        response.headers.set("Content-Disposition", "attachment", filename=f"{job}.html")
        return response

    def attempts(self, job: str) -> str:
        history, wanted = self._client.history(job), request.args.get("only", "")
        attempts = [
            a
            for a in history.attempts
            if wanted in ("", a.id.kind)
            or (wanted == "failed" and a.ending and a.ending.is_failure)
            or (wanted == "printed" and a.id in history.logs)
        ]
        return self._page("attempts.html", history=history, attempts=Paged(attempts), only=wanted)

    def attempt(self, job: str, name: str) -> str:
        history = self._client.history(job)
        attempt = next((a for a in reversed(history.attempts) if str(a.id) == name), None)
        if attempt is None:
            abort(404, f"Job {job} has no attempt {name}.")
        tries = [a for a in history.attempts if a.id[:4] == attempt.id[:4]]
        return self._page("attempt.html", history=history, attempt=attempt, tries=tries)

    def kill(self, job: str) -> Response:
        return redirect(f"/jobs/{self._client.cancel(job).id}", 303)

    def nodes(self) -> str:
        """A local job's Ray is private to its driver, so its node is known from the history."""
        client, work = self._client, defaultdict(list)
        nodes, addresses = {node.id: node for node in client.nodes()}, client.addresses()
        for summary in client.summaries():
            if summary.status.state == "running":
                nodes = {node.id: node for node in summary.nodes} | nodes
                for attempt in client.attempts(summary.status.id):
                    if attempt.ending is None:
                        work[attempt.node].append((summary.status, attempt))
        rows = [
            (wording.node_name(name, addresses), replace(node, running=len(work[name])), work[name])
            for name, node in nodes.items()
        ]
        return self._page("nodes.html", nodes=sorted(rows, key=lambda row: row[0]))

    def store(self) -> str:
        addresses = self._client.addresses()  # which joins the cluster, if there is one
        path = "/" + request.args.get("path", "").strip("/")
        entries = Paged(store.listing(path))
        return self._page(
            "store.html",
            path=path,
            entries=entries,
            stored=[store.describe(entry) for entry in entries.rows],
            addresses=addresses,
            checked=self._checked,
        )

    def check_store(self) -> Response:
        health = fs.fsck()
        self._checked = time.time(), health
        return redirect("/store", 303)

    def script(self) -> Response:
        script = files("rayreduce.web").joinpath("templates/live.js").read_bytes()
        return Response(script, mimetype="text/javascript")

    def error(self, error: Exception) -> tuple[str, int]:
        if isinstance(error, HTTPException):
            message, code = error.description, error.code or 500
        else:
            message, code = str(error), 404 if isinstance(error, UnknownJob) else 400
        return render("error.html", served=True, message=message, code=code), code

    def _page(self, template: str, **values: Any) -> str:
        return render(template, served=True, form_key=self._guard.form_key, **values)


def make_app(client: Client, token: str | None = None) -> Flask:
    guard = Guard(token)
    site, app = Site(client, guard), Flask(__name__, static_folder=None)
    app.before_request(guard.admit)
    app.after_request(guard.harden)
    app.register_error_handler(HTTPException, site.error)
    app.register_error_handler(RayReduceError, site.error)
    app.get("/")(site.jobs)
    app.get("/jobs/<job>")(site.job)
    app.get("/jobs/<job>/report")(site.report)
    app.get("/jobs/<job>/attempts")(site.attempts)
    app.get("/jobs/<job>/attempts/<name>")(site.attempt)
    app.post("/jobs/<job>/kill")(site.kill)
    app.get("/nodes")(site.nodes)
    app.get("/store")(site.store)
    app.post("/store/check")(site.check_store)
    app.get("/live.js")(site.script)
    return app
