"""Find k clusters among points, repeating a job until their centres stop moving.

python examples/kmeans.py examples/data/points.csv centres 3

Each row of the input is a point. Each round's tasks read the last round's centres from a broadcast.
"""

import sys

import numpy as np
import pyarrow as pa

import rayreduce as rr

TOLERANCE = 1e-9  # of a centre's last move
POINTS = rr.CsvInput(schema=pa.schema({"x": pa.float64(), "y": pa.float64()}))


@rr.batch
def first_points(batch):
    return pa.record_batch({"key": np.zeros(len(batch), int), "value": as_lists(batch)})[:100]


def as_lists(batch):
    return pa.FixedSizeListArray.from_arrays(as_array(batch).ravel(), batch.num_columns)


def as_array(batch):
    return np.column_stack(batch.columns)


def spread_out(points, k):
    """Each further centre is the point that is furthest from those chosen so far."""
    centres = points[:1]
    while len(centres) < k:
        centres = np.vstack([centres, points[distances(points, centres).min(axis=1).argmax()]])
    return centres


def distances(points, centres):
    return np.linalg.norm(points[:, None] - centres, axis=2)


def one_round(centres):
    @rr.batch
    def assign(batch):
        """For each centre: how many of the points are nearest to it, and their sum."""
        points = as_array(batch)
        nearest = distances(points, centres.value).argmin(axis=1)
        found = np.unique(nearest)
        sums = [[np.sum(nearest == n), *points[nearest == n].sum(axis=0)] for n in found]
        return pa.record_batch({"key": found, "value": np.array(sums).tolist()})

    def move(centre, sums):
        count, *total = np.sum(list(sums), axis=0)
        yield centre, (np.array(total) / count).tolist()

    return rr.Job(assign, move, input_format=POINTS, output_format=rr.JsonLinesOutput(), reducers=1)


def kmeans(source, output, k):
    sampler = rr.Job(first_points, input_format=POINTS, output_format=rr.RecordOutput(), reducers=0)
    sample = sampler.run(source, output, overwrite=True)
    centres = spread_out(np.array([point for _, point in sample.records()]), int(k))
    while True:
        result = one_round(rr.broadcast(centres)).run(source, output, overwrite=True)
        before = centres.copy()
        for _, row in result.records():
            centres[row["key"]] = row["value"]
        if np.abs(centres - before).max() < TOLERANCE:
            return result


if __name__ == "__main__":
    kmeans(*sys.argv[1:])
