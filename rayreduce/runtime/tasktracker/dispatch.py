"""Takes each launched attempt to a slot, and brings back the one event that ends it."""

import asyncio
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ray import exceptions

from rayreduce.history.secrets import environment_secrets
from rayreduce.runtime.jobtracker.nodes import Node
from rayreduce.runtime.jobtracker.tracked import TrackedJob
from rayreduce.runtime.sharing import refusal
from rayreduce.runtime.shuffle import Stored
from rayreduce.runtime.slot.actor import MapSlot, Outcome, ReduceSlot, store_failure
from rayreduce.runtime.slot.heartbeat import GRACE
from rayreduce.runtime.tasktracker.agent import Agents
from rayreduce.runtime.tasktracker.pool import Member, Pool
from rayreduce.scheduler import events
from rayreduce.scheduler.commands import Launch
from rayreduce.scheduler.status import AttemptId, Kind
from rayreduce.spec.work import Cause, Failure

_BEAT = 0.5  # seconds between heartbeats, stretched so as not to exceed:
_BEATS_A_SECOND = 500
_FORCE_AFTER = GRACE + 0.5  # a slot that has not ended by then is frozen, or holds the GIL
_FATAL = re.compile(r"Fatal Python error: .*?(?=\n\s*Extension modules|\Z)", re.DOTALL)
_RAY_FRAME = re.compile(r'\n *File "[^"]*/(ray|rayreduce)/[^\n]*')


@dataclass(eq=False)
class Run:
    job: TrackedJob
    launch: Launch
    inputs: Sequence[Stored]
    task: asyncio.Task[events.AttemptEnded] = field(init=False)
    slot: Member | None = None
    stop: asyncio.Event = field(default_factory=asyncio.Event)


class Dispatcher:
    def __init__(
        self,
        pool: Pool,
        agents: Agents,
        nodes: Mapping[str, Node],
        tell: Callable[[events.Event], None],
    ) -> None:
        self._pool, self._agents, self._nodes, self._tell = pool, agents, nodes, tell
        self._runs: dict[AttemptId, Run] = {}

    def launch(self, job: TrackedJob, launch: Launch) -> None:
        attempt = launch.attempt
        inputs = job.shuffle.segments(launch.inputs, attempt.task) if launch.inputs else ()
        run = self._runs[attempt] = Run(job, launch, inputs)
        run.task = asyncio.create_task(self._run(run))
        run.task.add_done_callback(partial(self._ended, run))

    def kill(self, attempt: AttemptId) -> None:
        """The slot hears of it through its heartbeat. If it does not end, it is killed."""
        if run := self._runs.get(attempt):
            run.stop.set()
            if run.slot:
                asyncio.get_running_loop().call_later(_FORCE_AFTER, run.task.cancel)
            else:
                run.task.cancel()

    def node_left(self, node: str) -> None:
        for run in self._runs.values():
            if run.launch.node == node:
                run.task.cancel()

    async def heartbeat(self, attempt: AttemptId) -> bool:
        """Wait until the attempt's next beat is due, and say whether it must stop."""
        if (run := self._runs.get(attempt)) is None:
            return True
        timeout = run.job.request.submission.stages[attempt.stage].task_timeout
        try:
            async with asyncio.timeout(
                min(max(_BEAT, len(self._runs) / _BEATS_A_SECOND), timeout / 4)
            ):
                return await run.stop.wait()
        except TimeoutError:
            return False

    async def unshared(self, job: TrackedJob, node: str) -> str | None:
        """Why the job cannot run on the node, if it does not share the job's paths."""
        if not job.request.environment and node not in job.sharing:
            address, paths = self._nodes[node].address, job.request.paths
            if paths and (location := await self._agents.call(node, paths.unshared)):
                return refusal(location, address)
            job.record.meet(node, address, await self._agents.call(node, environment_secrets))
            job.sharing.add(node)
        return None

    def _ended(self, run: Run, task: asyncio.Task[events.AttemptEnded]) -> None:
        attempt = run.launch.attempt
        del self._runs[attempt]
        run.stop.set()
        run.inputs = ()
        if task.cancelled():
            self._tell(events.AttemptStopped(attempt))
        elif error := task.exception():
            message = "".join(traceback.format_exception(error))
            self._tell(events.AttemptFailed(attempt, Failure(Cause.ERROR, message)))
        else:
            self._tell(task.result())

    async def _run(self, run: Run) -> events.AttemptEnded:
        job, attempt, node = run.job, run.launch.attempt, run.launch.node
        try:
            if reason := await self.unshared(job, node):
                job.printed(attempt, f"A node is left out of this job. {reason}\n")
                self._tell(events.NodeUnfit(attempt.job, node, reason))
                return events.AttemptStopped(attempt, reason)
            crew = self._pool.crew(node, job.runtime_env)
            slot = await crew.acquire(ReduceSlot if attempt.kind == Kind.REDUCE else MapSlot)
        except exceptions.RuntimeEnvSetupError as error:
            message = f"Ray could not set up the job's runtime_env. {error}"
            return events.AttemptFailed(attempt, Failure(Cause.HOPELESS, message))
        except (exceptions.RayError, TimeoutError) as error:
            await asyncio.sleep(1)  # if the node is dying, each try should not count as a loss
            return events.AttemptStopped(attempt, f"A slot could not start. {error}")
        run.slot = slot
        try:
            ending = await self._perform(run, slot)
        except exceptions.RayError as error:
            return await self._autopsy(run, slot, error)
        except BaseException:
            if words := await crew.discard(slot):
                job.printed(attempt, words.text)
            raise
        crew.release(slot)
        return ending

    async def _perform(self, run: Run, slot: Member) -> events.AttemptEnded:
        job, attempt = run.job, run.launch.attempt
        fresh = slot.fresh(
            attempt.job,
            package=job.package,
            environment=job.request.environment,
            profile=job.request.submission.profile,
            shared=run.launch.shared,
            inputs=run.inputs,
        )
        launch = replace(run.launch, shared=b"", inputs=())
        slot.attempts += 1
        self._tell(events.AttemptStarted(attempt, slot.name))
        if attempt.kind == Kind.MAP:
            stream = slot.actor.stream.remote(launch, fresh)
            await stream.completed()  # to await a segment itself would copy it to this node
            *objects, last = stream
        else:
            objects, last = [], slot.actor.run.remote(launch, fresh)
        outcome: Outcome = await last
        job.printed(attempt, outcome.printed)
        if isinstance(outcome.ending, events.AttemptSucceeded):
            job.record.reported(outcome.ending.result)
        if attempt.kind == Kind.MAP and isinstance(outcome.ending, events.AttemptSucceeded):
            slot.crew.shuffles |= bool(objects)
            job.shuffle.outputs[attempt] = [
                segment._replace(place=place, source=attempt)
                for segment, place in zip(outcome.segments, objects, strict=True)
            ]
        return outcome.ending

    async def _autopsy(self, run: Run, slot: Member, error: Exception) -> events.AttemptEnded:
        """Whose fault it was that a slot's call failed."""
        attempt = run.launch.attempt
        words = await asyncio.shield(slot.crew.discard(slot))
        if failure := store_failure(getattr(error, "cause", None) or error):
            return events.AttemptFailed(attempt, failure)
        if words is None:
            return events.AttemptStopped(attempt, "Its node stopped answering.")
        if words.attempts < slot.attempts:
            return events.AttemptStopped(attempt, "Its slot had died while it was idle.")
        run.job.printed(attempt, words.text)
        if isinstance(error, exceptions.OutOfMemoryError) or "low on memory" in str(error):
            message = "Ray killed its slot because the node was running out of memory."
            return events.AttemptFailed(attempt, Failure(Cause.MEMORY, message))
        if fatal := _FATAL.search(words.text):
            return events.SlotDied(attempt, _RAY_FRAME.sub("", fatal[0]).strip()[:4000])
        return events.SlotDied(attempt, "It exited or was killed, as the kernel does for memory.")
