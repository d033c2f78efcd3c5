"""Tables that keep deleted rows in their files, and a log that says which files are live."""

import re

from rayreduce.errors import RayReduceError

LOGS = {
    "_delta_log": "a Delta Lake table",
    ".hoodie": "a Hudi table",
    "metadata": "an Iceberg table",
    "_spark_metadata": "the output of Spark Structured Streaming",
}
"""A description of each kind of table, by the name of its log's folder."""

_IN_LOG = re.compile(
    r"(.*?)/(_delta_log|\.hoodie|_spark_metadata|metadata(?=/[^/]*\.metadata\.json\Z))/", re.DOTALL
)


def log_of(path: str) -> tuple[str, str] | None:
    """The table and the log's folder, if `path` is in a log. End a folder's path with a slash."""
    return (match[1], match[2]) if (match := _IN_LOG.match(path)) else None


def table_refusal(table: str, log: str) -> RayReduceError:
    return RayReduceError(
        f"{table} is {LOGS[log]}. Its files include deleted rows, and only its log, {log}, says "
        "which are live. Export it with its own library, or give the job a list of the live files."
    )
