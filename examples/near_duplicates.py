"""Remove near-duplicate documents, by MinHash. Each line of the input is JSON with a "text".

rayreduce run examples/near_duplicates.py examples/data/articles.jsonl distinct

Two documents match if they share a bucket, which is likely once they share 75% of their 5-grams.
Matches join documents into clusters, and the first of each cluster is kept, its line unchanged.
A document is known by its place: its file and its offset.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

import rayreduce as rr

GRAM, BUCKETS, HASHES = 5, 14, 8  # words in an n-gram; a document's buckets; hashes in each
MATCH = "match"  # the key of every pair of documents that match

# To multiply by an odd number is to permute the 64-bit integers.
ODD = np.random.PCG64(1).random_raw(GRAM + BUCKETS * HASHES) | 1
WEIGHTS, PERMUTATIONS = ODD[:GRAM], ODD[GRAM:]


def ngrams(text):
    """A hash of each run of GRAM words."""
    words = np.fromiter(map(xxh3_64_intdigest, text.lower().encode().split()), np.uint64)
    return np.convolve(words, WEIGHTS, "valid") if len(words) >= GRAM else words[:0]


def buckets(texts):
    """The texts' buckets, and beside each the number of its text. A very short text has none."""
    each = list(map(ngrams, texts))
    hashes, counts = np.concatenate(each), np.array(list(map(len, each)))
    numbers = np.flatnonzero(counts)
    starts = (counts.cumsum() - counts)[numbers]
    least = np.column_stack([np.minimum.reduceat(hashes * odd, starts) for odd in PERMUTATIONS])
    return least.view(f"V{8 * HASHES}").ravel().tolist(), numbers.repeat(BUCKETS)


@rr.batch
def sign(lines):
    """Each line under its place, and each place under its buckets."""
    if lines := lines.filter(pc.match_substring_regex(lines["value"], r"\S")):
        files = pa.repeat(rr.context().input_file, len(lines))
        places = pa.StructArray.from_arrays([files, lines["key"]], ["0", "1"])
        keys, numbers = buckets(json.loads(line)["text"] for line in lines["value"].to_pylist())
        yield pa.record_batch({"key": places, "value": lines["value"]})
        yield pa.record_batch({"key": keys, "value": places.take(numbers)})


def match(key, values):
    """Pair the first document in a bucket with each of the others. Lines pass through."""
    first = next(values)
    if isinstance(key, bytes):
        yield from ((MATCH, (first, other)) for other in values)
    else:
        yield key, first


def cluster(key, values):
    """Mark all of a cluster but its first with None. One task holds every duplicate's place."""
    if key != MATCH:
        yield key, next(values)
        return
    earlier = {}

    def first_of(place):
        while place in earlier:
            earlier[place] = earlier.get(earlier[place], earlier[place])  # shorten the way
            place = earlier[place]
        return place

    for pair in values:
        first, other = sorted(map(first_of, pair))
        if first != other:
            earlier[other] = first
            yield other, None


def keep(place, values):
    values = list(values)
    if None in values:
        rr.counter("documents", "removed").add()
    else:
        rr.counter("documents", "kept").add()
        yield None, values[0]


job = rr.Pipeline(
    rr.Job(sign, match, name="match"),
    rr.Job(reducer=cluster, name="cluster"),
    rr.Job(reducer=keep, partitioner=rr.RangePartitioner(), name="keep"),  # in order of place
)
