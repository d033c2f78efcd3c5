"""Keep a Parquet table of hits by day and page. A run replaces only the days that its logs have.

rayreduce run examples/daily_logs.py examples/data/logs/access-1.log.gz days --overwrite-partitions

Run it on each day's log, and again on any that was fixed. Lines that cannot be read are kept in
days/_outputs/bad_records, and requests that failed in days/_outputs/errors. A rerun replaces both.
"""

import re
from datetime import datetime
from functools import cache

import rayreduce as rr

REQUEST = re.compile(r'\[(?P<day>[^:]+):.*\] "[A-Z]+ (?P<page>[^ ?]+)\S* \S+" (?P<status>\d{3}) ')


@cache
def day_of(text):
    return datetime.strptime(text, "%d/%b/%Y").date()


def mapper(offset, line):
    request = REQUEST.search(line)
    if not request:
        raise ValueError("not a line of an access log")
    if request["status"] < "400":
        yield (day_of(request["day"]), request["page"]), 1
    else:
        rr.output("errors").write(line, None)


job = rr.Job(
    mapper,
    rr.Sum(),
    output_format=rr.ParquetOutput(["day", "page", "hits"], partition_by=["day"]),
    outputs={"errors": rr.TextOutput()},
    max_bad_records=0.05,
)
