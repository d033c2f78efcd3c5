"""The cluster's load and its autoscaler's state, read from Ray's head. Each call blocks."""

import importlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray

_LABEL_IS_IN = 1  # of Ray's LabelSelectorOperator


class Request(NamedTuple):
    """A kind of task or actor that has no node yet."""

    resources: dict[str, float]
    labels: list[tuple[str, bool, list[str]]]
    """Its label constraints, as (key, whether the label must be in values or not, values)."""

    def accepts(self, labels: Mapping[str, str]) -> bool:
        return all((labels.get(key) in values) == is_in for key, is_in, values in self.labels)


class Load(NamedTuple):
    free: dict[str, dict[str, float]]
    """The available resources, by node."""
    draining: set[str]
    waiting: list[Request]
    groups: dict[str, list[dict[str, float]]]
    """The bundles of each pending placement group, by its id."""


class Autoscaler(NamedTuple):
    exists: bool
    is_adding_nodes: bool


def load() -> Load:
    messages = _messages()
    reply = messages.GetClusterResourceStateReply.FromString(_head().get_cluster_resource_state())
    state = reply.cluster_resource_state
    nodes = {node.node_id.hex(): node for node in state.node_states if node.status != messages.DEAD}
    return Load(
        {name: dict(node.available_resources) for name, node in nodes.items()},
        {name for name, node in nodes.items() if node.status == messages.DRAINING},
        [_request(each.request) for each in state.pending_resource_requests],
        {
            group.details.partition(":")[0]: [
                dict(each.resources_bundle) for each in group.requests
            ]
            for group in state.pending_gang_resource_requests
        },
    )


def _request(request: Any) -> Request:
    """Convert Ray's message. Label selectors after the first are fallbacks, and are ignored."""
    labels = [
        (each.label_key, each.operator == _LABEL_IS_IN, list(each.label_values))
        for selector in request.label_selectors[:1]
        for each in selector.label_constraints
    ]
    return Request(dict(request.resources_bundle), labels)


def autoscaler() -> Autoscaler:
    """The autoscaler's state.

    Version 1 reports in Ray's key-value store, and version 2 in the cluster's status.
    """
    messages = _messages()
    status = json.loads(
        ray.experimental.internal_kv._internal_kv_get("__autoscaling_status") or "{}"
    )
    first = status.get("autoscaler_report", {})
    second = messages.GetClusterStatusReply.FromString(_head().get_cluster_status())
    # Without an autoscaler, Ray reports each node under a type of its own, `node_<id>`.
    has_types = any(not name.startswith("node_") for name in first.get("active_nodes", ()))
    return Autoscaler(
        has_types or any(node.instance_id for node in second.cluster_resource_state.node_states),
        bool(
            first.get("pending_nodes")
            or first.get("pending_launches")
            or second.autoscaling_state.pending_instances
            or second.autoscaling_state.pending_instance_requests
        ),
    )


def _messages() -> Any:
    return importlib.import_module("ray.core.generated.autoscaler_pb2")


def _head() -> Any:
    return ray.experimental.internal_kv.internal_kv_get_gcs_client()
