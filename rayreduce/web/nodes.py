"""The nodes, as their page shows them."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from rayreduce.api.client import Client
from rayreduce.history import wording
from rayreduce.scheduler.status import AttemptRecord, JobStatus, NodeStatus


class NodeAtWork(NamedTuple):
    name: str
    node: NodeStatus
    work: list[tuple[JobStatus, AttemptRecord]]


def at_work(client: Client) -> list[NodeAtWork]:
    """Each node with its running attempts. A local job's node is known only from the history."""
    work = defaultdict(list)
    nodes, addresses = {node.id: node for node in client.nodes()}, client.addresses()
    for summary in client.summaries():
        if summary.status.state == "running":
            nodes = {node.id: node for node in summary.nodes} | nodes
            for attempt in client.attempts(summary.status.id):
                if attempt.ending is None:
                    work[attempt.node].append((summary.status, attempt))
    rows = [
        NodeAtWork(wording.node_name(id, addresses), replace(n, running=len(work[id])), work[id])
        for id, n in nodes.items()
    ]
    return sorted(rows, key=lambda row: row.name)
