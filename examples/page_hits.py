"""Count the hits on each page in gzipped web server logs, skipping corrupt lines.

rayreduce run examples/page_hits.py examples/data/logs hits
"""

import re

import rayreduce as rr

REQUEST = re.compile(r'"[A-Z]+ (?P<page>[^ ?]+)\S* HTTP/[\d.]+" (?P<status>\d{3}) ')


def mapper(offset, line):
    request = REQUEST.search(line)
    if not request:
        raise ValueError("not a line of an access log")
    rr.counter("status", request["status"]).add()
    if request["status"] == "200":
        yield request["page"], 1


# Bad lines are counted and sampled. If more than 5% are bad, something is wrong: the job fails.
job = rr.Job(mapper=mapper, reducer=rr.Sum(), max_bad_records=0.05)
