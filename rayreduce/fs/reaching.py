"""Whether this process can reach a store, with the identity and the settings that it has."""

import os
from contextlib import suppress

from rayreduce.errors import RayReduceError, shown
from rayreduce.fs.stores import store_of


def obstacle(location: str, endpoint: str = "") -> str | None:
    """What keeps it from that location, if anything does. It makes a plan's first request.

    `endpoint` is the S3 server that somebody else means by it, if that is not Amazon's.
    """
    try:
        store = store_of(location)
    except RayReduceError as error:
        return str(error)
    if endpoint and store.is_amazon:
        return f"It would go to Amazon, where the driver goes to {shown(endpoint)}."
    # What may pass, or is wrong with the location itself, is left to the job.
    with suppress(RayReduceError, OSError):
        try:
            store.probe(location)
        except (ConnectionError, PermissionError) as error:
            return shown(str(error))
    return None


def own_endpoint() -> str:
    """The S3 server that this process's variables name, unless it is Amazon's."""
    named = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    return "" if ".amazonaws.com" in named else shown(named)
