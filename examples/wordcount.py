"""Count the words of some books, whatever their case or punctuation.

rayreduce run examples/wordcount.py examples/data/books counts
"""

import re

import rayreduce as rr

WORD = re.compile(r"[^\W\d_]+")


def mapper(offset, line):
    for word in WORD.findall(line.lower()):
        yield word, 1


def reducer(word, counts):
    yield word, sum(counts)


job = rr.Job(mapper=mapper, combiner=reducer, reducer=reducer)
