"""Client calls to the NameNode about nodes that are being decommissioned or drained."""

import sys
import time
from collections.abc import Callable

from rayreduce import session
from rayreduce.blockstore.connection import connection
from rayreduce.blockstore.namenode import Departure, NameNode
from rayreduce.errors import RayReduceError

_POLL = 0.2
_STALL = 300.0  # longer than a transfer may take


def has_sole_replicas(node: str) -> bool:
    """Whether a node has blocks that no staying node has, and that can still be copied off it.

    This never starts a NameNode, never raises, and waits for two seconds at most.
    """
    if session.current() is None:
        return False
    from rayreduce.blockstore.actors import ask_if_running

    return bool(ask_if_running("has_sole_replicas", node))


def decommission(name: str, progress: Callable[[Departure], None] | None = None) -> Departure:
    """Move all blocks off a node, and return once it is empty."""
    service, node = _find(name)
    service.set_decommissioned(node, True)
    last, changed = None, time.monotonic()
    while not (departure := service.departure(node)).is_over:
        if departure != last or departure.open_files:
            last, changed = departure, time.monotonic()
        is_stalled = time.monotonic() > changed + _STALL
        if obstacle := departure.obstacle or (is_stalled and "No block has moved for 5 minutes."):
            raise RayReduceError(
                f"Node {name} is not safe to remove. {obstacle} It takes no blocks, and goes on "
                f"emptying when it can. `rayreduce fs recommission {name}` undoes that."
            )
        if progress:
            progress(departure)
        time.sleep(_POLL)
    return departure


def recommission(name: str) -> None:
    service, node = _find(name)
    service.set_decommissioned(node, False)


def _find(name: str) -> tuple[NameNode, str]:
    """The NameNode, and the id of the live node with that address, host name or id prefix."""
    service = connection().service
    if session.current() is None or session.is_embedded():
        raise RayReduceError("This block store is on no cluster. Name one with --address.")
    live = [node for node in sys.modules["ray"].nodes() if node["Alive"]]
    found = [n for n in live if name in (n["NodeManagerAddress"], n["NodeManagerHostname"])]
    found = found or [node for node in live if name and node["NodeID"].startswith(name)]
    if len(found) != 1:
        listed = (f"\n  {node['NodeID']}  {node['NodeManagerAddress']}" for node in found or live)
        problem = f"{len(found)} nodes match" if found else "No live node has the address or id"
        raise RayReduceError(f"{problem} {name!r}. Name one of these:{''.join(listed)}")
    return service, found[0]["NodeID"]  # type: ignore[return-value]
