"""Build a full-text index: for each word, the books and the offsets of the lines that have it.

rayreduce run examples/inverted_index.py examples/data/books index
"""

import re
from collections import defaultdict
from pathlib import PurePath

import rayreduce as rr

WORD = re.compile(r"[^\W\d_]+")


def mapper(offset, line):
    book = PurePath(rr.context().input_file).name
    for word in set(WORD.findall(line.lower())):
        yield word, (book, offset)


def reducer(word, places):
    postings = defaultdict(list)
    for book, offset in places:  # they arrive in the order of the input, so they need no sort
        postings[book].append(offset)
    yield None, {"word": word, "postings": dict(postings)}


job = rr.Job(mapper=mapper, reducer=reducer, output_format=rr.JsonLinesOutput())
