"""Which workers an autoscaler or KubeRay may remove. This must run on the head."""

import json
import os
from pathlib import Path
from typing import Any

from rayreduce.ray_internals import this_node


def removable_workers() -> set[str]:
    """Their node ids. Ray does not mark them, so it is inferred from how each was started."""
    nodes = this_node().get_gcs_client().get_all_node_info().values()
    config = _ray_up_config()
    return {
        node.node_id.hex()
        for node in nodes
        if not node.is_head_node and is_removable(node.node_type_name, config)
    }


def is_removable(node_type: str, config: dict[str, Any] | None) -> bool:
    """Whether a worker of this type may be removed, given the `ray up` config, if any.

    KubeRay and version 2 of the autoscaler give each worker a type. Version 1 gives none.
    """
    if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return True
    if config is None:
        return bool(node_type)
    if config.get("provider", {}).get("type") == "local":  # its hosts keep their disks
        return False
    is_fixed = {
        name: each.get("min_workers", 0) >= each.get("max_workers", config.get("max_workers", 1))
        for name, each in config.get("available_node_types", {}).items()
    }
    return not (is_fixed.get(node_type) if node_type else all(is_fixed.values()))


def _ray_up_config() -> dict[str, Any] | None:
    """The cluster's YAML, which `ray up` leaves on the head as JSON."""
    try:
        return dict(json.loads(Path("~/ray_bootstrap_config.yaml").expanduser().read_text()))
    except (OSError, ValueError):
        return None
