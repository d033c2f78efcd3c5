"""Turn a web site's links around: for each page, the pages that link to it.

rayreduce run examples/reverse_links.py examples/data/site backlinks
"""

import re
from pathlib import PurePath

import rayreduce as rr

LINK = re.compile(r'<a [^>]*href="([^"#]+)')


def mapper(path, html):
    for target in set(LINK.findall(html.decode())):
        yield target, PurePath(path).name


def reducer(target, sources):
    yield target, " ".join(sources)


job = rr.Job(input_format=rr.WholeFileInput(), mapper=mapper, reducer=reducer)
