"""Cut each user's clicks into sessions, with a secondary sort so that no user need fit in memory.

rayreduce run examples/sessions.py examples/data/clicks.csv sessions --param minutes=30
"""

from datetime import datetime, timedelta

import rayreduce as rr


def mapper(_, click):
    yield click["user"], datetime.fromisoformat(click["time"])


def job(minutes: float = 30):
    gap = timedelta(minutes=minutes)

    def reducer(user, times):
        start = end = next(times)
        clicks = 1
        for time in times:
            if time - end > gap:
                yield user, (start, end, clicks)
                start, clicks = time, 0
            end = time
            clicks += 1
        yield user, (start, end, clicks)

    return rr.Job(
        input_format=rr.CsvInput(),
        mapper=mapper,
        sort_values=True,
        reducer=reducer,
        output_format=rr.CsvOutput(columns=["user", "start", "end", "clicks"]),
    )
