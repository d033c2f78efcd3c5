"""Checks whether this process can reach a store with its own credentials and settings."""

import os
from contextlib import suppress

from rayreduce.errors import RayReduceError, shown
from rayreduce.fs.stores import store_of


def obstacle(location: str, endpoint: str = "") -> str | None:
    """Why this process cannot reach `location`, or None if it can.

    It makes the first request that planning would. `endpoint` is the S3 server that the driver
    uses, if that is not Amazon's.
    """
    try:
        store = store_of(location)
    except RayReduceError as error:
        return str(error)
    if endpoint and store.is_amazon:
        return f"It would go to Amazon, where the driver goes to {shown(endpoint)}."
    # Leave temporary errors, and faults of the location itself, for the job to report.
    with suppress(RayReduceError, OSError):
        try:
            store.probe(location)
        except (ConnectionError, PermissionError) as error:
            return shown(str(error))
    return None


def own_endpoint() -> str:
    """The S3 endpoint in this process's environment. Empty if there is none, or it is Amazon's."""
    named = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    return "" if ".amazonaws.com" in named else shown(named)
