"""Fills the templates. Whatever goes into one is escaped, and stripped of control characters."""

import time
from functools import cache
from typing import Any

import jinja2

from rayreduce.history import wording
from rayreduce.history.diagnosis import diagnose
from rayreduce.history.entries import History
from rayreduce.history.secrets import Redactor, environment_secrets
from rayreduce.scheduler.status import JobStatus
from rayreduce.sizes import format_size
from rayreduce.terminal import printable
from rayreduce.web import figures, timeline

REPORT_WARNING = "A report holds the job's logs, keys and records. Read it before you pass it on."


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def report(history: History) -> str:
    """The job's page, without links or scripts."""
    return render("job.html", history=history, served=False)


def notebook_summary(job: JobStatus) -> str:
    """A job's summary as HTML. Notebooks get shared, so secrets are masked as in the history."""
    return render("notebook.html", job=Redactor(environment_secrets()).status(job))


def _as_text(value: object) -> object:
    is_plain = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value).replace("\r\n", "\n")) if is_plain else value


def _without_middle(text: str, limit: int) -> str:
    half = limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rayreduce.web"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        wording=wording, figures=figures, lay_out=timeline.lay_out, diagnose=diagnose, now=time.time
    )
    environment.globals.update(report_warning=REPORT_WARNING)
    environment.filters.update(
        number="{:,}".format,
        percent="{:.0%}".format,
        css="{:.3f}%".format,
        size=format_size,
        duration=wording.duration,
        clock=wording.clock,
        gist=wording.gist,
        ends=_without_middle,
    )
    return environment
