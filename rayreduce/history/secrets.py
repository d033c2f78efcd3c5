"""Takes the secrets out of what the history stores."""

from collections.abc import Iterable
from dataclasses import replace

from rayreduce.context import Counters
from rayreduce.history.entries import History
from rayreduce.history.wording import BUILT_IN_GROUPS
from rayreduce.masking.shortening import masked
from rayreduce.masking.values import KnownSecrets, environment_secrets, url_secrets
from rayreduce.scheduler.status import JobStatus, StageStatus
from rayreduce.scheduler.times import WaveTime
from rayreduce.scheduler.totals import nest

__all__ = ["Redactor", "environment_secrets", "url_secrets"]


class Redactor:
    """Prepares text for storage: masks its secrets, and escapes invalid Unicode."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._known = KnownSecrets(secrets)

    def learn(self, secrets: Iterable[str]) -> None:
        self._known.learn(secrets)

    def __call__(self, text: str) -> str:
        text = text and masked(text, self._known)
        return text if text.isascii() else text.encode(errors="backslashreplace").decode()

    def status(self, job: JobStatus) -> JobStatus:
        return replace(
            job,
            name=self(job.name),
            error=job.error and self(job.error),
            inputs=tuple(map(self, job.inputs)),
            output=self(job.output),
            counters=self._counters(job.counters),
            stages=tuple(map(self._stage, job.stages)),
            settings=tuple(
                replace(s, name=self(s.name), shown={k: self(v) for k, v in s.shown.items()})
                for s in job.settings
            ),
            profile=tuple(line._replace(source=self(line.source)) for line in job.profile),
            times=tuple(map(self._time, job.times)),
        )

    def attempts_and_logs(self, history: History) -> History:
        """Mask those, and leave the summary as it is."""
        return History(
            history.summary,
            [replace(a, label=self(a.label), message=self(a.message)) for a in history.attempts],
            {attempt: self(text) for attempt, text in history.logs.items()},
        )

    def _stage(self, stage: StageStatus) -> StageStatus:
        return replace(
            stage,
            name=self(stage.name),
            counters=self._counters(stage.counters),
            heavy_keys=tuple(load._replace(key=self(load.key)) for load in stage.heavy_keys),
            bad_records=tuple(map(self, stage.bad_records)),
        )

    def _time(self, time: WaveTime) -> WaveTime:
        return replace(time, longest=tuple(t._replace(label=self(t.label)) for t in time.longest))

    def _counters(self, counters: Counters) -> Counters:
        return nest(
            ((group, name) if group in BUILT_IN_GROUPS else (self(group), self(name)), value)
            for group, named in counters.items()
            for name, value in named.items()
        )
