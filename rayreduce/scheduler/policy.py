"""The scheduler's waits and limits, each with its reason. Times are seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    node_wait: float = 3
    """How long a core idles before it takes a map whose block is on another node: about what
    reading that block over a busy network would cost."""
    rack_wait: float = 1
    """How much longer before it takes one from another rack."""

    patience: float = 60
    """The least timeout for what is not the user's loop: starting a slot, planning, committing.

    A short `task_timeout` must not fail a slow import.
    """
    install_patience: float = 900
    """The same for starting a slot when the job has a `runtime_env`. It outlasts the 600 s that
    Ray gives an install, so that Ray's own error is the one reported."""
    kill_wait: float = 5
    """How long a killed attempt may stay silent before it is written off. A kill takes
    milliseconds unless the node itself is stuck."""
    tracker_wait: float = 30
    """How long a TaskTracker may stay silent before it is replaced, at the cost of its node's
    map output. It outlasts a pause for swap or for a virtual machine's move."""
    node_patience: float = 20
    """How long a job waits on a cluster where no node could meet its need: `ray start` takes less.
    With an autoscaler that is adding no node, it waits three times as long."""
    give_way_wait: float = 5
    """How long a rerun map may go without a core before a reduce gives up its own. It is longer
    than both waits for locality, which end by themselves."""
    patrol_every: float = 0.5
    """How often every running attempt is looked at."""

    max_losses: int = 10
    """How often one task, or its output, may be lost through no fault of its own. Past that it
    is probably what kills the nodes."""
    max_counters: int = 100_000
    """The most counters in a job, each of which is in every status that is asked for."""
    max_counts: int = 50_000_000
    """The most values of counters in a stage. Each task's are kept, in case it runs again."""
    commit_attempts: int = 4
    """The fewest tries for a commit or an abort: `max_attempts=1` is about the user's code."""
    strikes: int = 3
    """Failures in a row after which a job leaves a node out."""
    left_out_for: float = 300
    """How long the job then leaves that node out."""

    straggler_age: float = 5
    """No younger attempt is copied: a copy could win back little more than its slot's start."""
    straggler_factor: float = 2
    """A straggler has run this many times as long as its finished peers."""
    speculative_share: float = 0.1
    """The most of the cluster's cores that one job's copies take, though one is always allowed."""
