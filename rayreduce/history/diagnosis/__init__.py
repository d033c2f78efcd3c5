"""Why a job took its time, in words.

The job's elapsed time is shared out among causes. A cause becomes a finding when a fix could save
a good part of that time, and the findings that could save most come first.
"""

from collections.abc import Iterator
from dataclasses import replace

from rayreduce.history.diagnosis import counts
from rayreduce.history.diagnosis.findings import NOTICEABLE, Cause, Finding, Share
from rayreduce.history.diagnosis.shares import shares_of, waves_of
from rayreduce.history.wording import duration, elapsed, why_partial
from rayreduce.scheduler.status import JobStatus

__all__ = ["Finding", "diagnose", "main_causes", "time_account"]

_MAIN_CAUSES = 6


def time_account(job: JobStatus) -> dict[str, float]:
    """Seconds by cause, largest first. They add up to the job's elapsed time."""
    whole, account = elapsed(job), dict[str, float]()
    for share in _shares(job):
        account[share.cause.value] = account.get(share.cause.value, 0) + share.seconds
    known = sum(account.values())
    if known > whole:  # the reader's clock is behind the scheduler's
        account = {cause: seconds * whole / known for cause, seconds in account.items()}
    else:
        account[Cause.OTHER.value] = account.get(Cause.OTHER.value, 0) + whole - known
    ranked = sorted(account.items(), key=lambda item: -item[1])
    return {cause: seconds for cause, seconds in ranked if seconds > 1e-6}


def main_causes(job: JobStatus) -> dict[str, float]:
    """The account for display: the largest causes, and then the rest if that is over 1%."""
    account = time_account(job)
    whole = sum(account.values())
    main = {cause: s for cause, s in list(account.items())[:_MAIN_CAUSES] if s > whole / 100}
    rest = whole - sum(main.values())
    return main | {"the rest": rest} if rest > whole / 100 else main


def diagnose(job: JobStatus) -> list[Finding]:
    whole, shares = elapsed(job), list(_shares(job))
    findings: list[Finding] = []
    for index, (stage, settings) in enumerate(zip(job.stages, job.settings, strict=False)):
        own = [share for share in shares if share.stage == index]
        # A stage is judged by its own time. In a long pipeline, no cause is much of the total.
        stage_seconds = sum(share.seconds for share in own) if len(job.stages) > 1 else whole
        found = [
            *counts.skew(stage, own),
            *counts.combiner(stage, settings, own),
            *counts.spills(stage, settings, own),
            *(share.finding for share in own if share.finding and share.matters(stage_seconds)),
        ]
        prefix = f"Stage {index + 1}: " if len(job.stages) > 1 else ""
        findings += (_with_context(finding, prefix, job) for finding in found)
    findings += (_with_context(finding, "", job) for finding in counts.retries(job, shares))
    return sorted(findings, key=lambda each: -each.seconds if each.seconds >= NOTICEABLE else 0)


def _shares(job: JobStatus) -> Iterator[Share]:
    for wave in waves_of(job):
        for share in shares_of(wave):
            yield replace(share, stage=wave.time.stage)


def _with_context(finding: Finding, prefix: str, job: JobStatus) -> Finding:
    advice, seconds = finding.advice, min(finding.seconds, elapsed(job))
    if seconds >= NOTICEABLE:
        advice += f" Up to {duration(seconds)} of {duration(elapsed(job))} could be saved."
    if not job.times and finding.cause in (Cause.CODE, Cause.READING, Cause.WRITING):
        advice += " This job's history has only totals, so one long task would not show here."
    if job.state != "succeeded":
        advice += f" These figures are partial, since the job {why_partial(job)}."
    return Finding(prefix + finding.fact, advice, seconds, finding.cause)
