"""k-means and embeddings. Each engine runs the same NumPy and the same model."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rayreduce as rr

ROUNDS, CLUSTERS = 20, 10


def first_centres(source: Path) -> np.ndarray:
    return as_array(next(pq.ParquetFile(min(source.iterdir())).iter_batches(CLUSTERS))).copy()


def as_array(batch: pa.RecordBatch) -> np.ndarray:
    return batch["point"].flatten().to_numpy().reshape(len(batch), -1)


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (points @ (-2 * centres.T) + (centres**2).sum(axis=1)).argmin(axis=-1)


def totals(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """For each centre, the sum of its points and then their number."""
    members = nearest(points, centres) == np.arange(len(centres))[:, None]
    return np.column_stack([members.astype(float) @ points, members.sum(axis=1)])


def add(key, values):
    yield key, np.sum(list(values), axis=0).tolist()


def moved(centres: np.ndarray, sums) -> np.ndarray:
    centres = centres.copy()
    for centre, (*total, count) in sums:
        if count:
            centres[centre] = np.array(total) / count
    return centres


def save(centres: np.ndarray, output: Path) -> None:
    output.write_text("".join(f"{n}\t{x:.6f}\n" for n, x in enumerate(centres.ravel())))


def _loop(mapper_for, inputs, source: Path, output: Path, **settings) -> None:
    centres = first_centres(source)
    for _ in range(ROUNDS):
        job = rr.Job(mapper_for(rr.broadcast(centres)), add, combiner=add, reducers=1, **settings)
        centres = moved(centres, job.run(inputs, runner="ray").records())
    save(centres, output)


def kmeans(source: Path, output: Path) -> None:
    """The points are read once, as Spark's are. Each map takes a share of the blocks."""
    files = map(pq.ParquetFile, sorted(source.iterdir()))
    blocks = rr.broadcast([as_array(batch) for file in files for batch in file.iter_batches()])
    shares = os.cpu_count()
    (numbers := Path(f"{output}-shares")).write_text("".join(f"{n}\n" for n in range(shares)))

    def mapper_for(centres):
        def assign(_, share):
            for block in blocks.value[int(share) :: shares]:
                yield from enumerate(totals(block, centres.value).tolist())

        return assign

    _loop(mapper_for, numbers, source, output, input_format=rr.NLineInput(1))


def kmeans_by_point(source: Path, output: Path) -> None:
    def mapper_for(centres):
        def assign(_, row):
            yield int(nearest(np.array(row["point"]), centres.value)), [*row["point"], 1.0]

        return assign

    _loop(mapper_for, source, source, output, input_format=rr.ParquetInput())


def _spark_loop(cached, assign, source: Path, output: Path) -> None:
    from pyspark import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    centres = first_centres(source)
    for _ in range(ROUNDS):
        shared = cached.context.broadcast(centres)
        sums = cached.flatMap(lambda item, shared=shared: assign(item, shared.value))
        centres = moved(centres, sums.reduceByKey(np.add, 1).collect())
        shared.destroy()
    cached.unpersist()
    save(centres, output)


def _spark_blocks(source: Path):
    """A partition for each core, whose files are read with Arrow."""
    from pyspark import SparkContext

    def read(path):
        return map(as_array, pq.ParquetFile(path).iter_batches())

    return SparkContext.getOrCreate().parallelize(sorted(source.iterdir())).flatMap(read)


def spark_kmeans(source: Path, output: Path) -> None:
    def assign(points, centres):
        return enumerate(totals(points, centres))

    _spark_loop(_spark_blocks(source).cache(), assign, source, output)


def spark_kmeans_by_point(source: Path, output: Path) -> None:
    def assign(point, centres):
        yield int(nearest(point, centres)), np.append(point, 1)

    _spark_loop(_spark_blocks(source).flatMap(iter).cache(), assign, source, output)


def embeddings(source: Path, output: Path) -> None:
    """With a new broadcast, so that each run loads the model, as Ray Data's new actors do."""
    from examples import embeddings as example

    example.embedder = rr.broadcast(load=example.Embedder)
    replace(example.job, split_size="4KiB").run(source, output, runner="ray")


def ray_data_embeddings(source: Path, output: Path) -> None:
    import ray.data

    from benchmarks.harness import CORES
    from examples.embeddings import Embedder

    class Embed(Embedder):
        def __call__(self, lines):
            return lines.append_column("vector", super().__call__(lines["text"].to_pylist()))

    lines = ray.data.read_text(str(source), override_num_blocks=4 * CORES).materialize()
    actors = ray.data.ActorPoolStrategy(size=CORES)
    vectors = lines.map_batches(Embed, batch_size=32, batch_format="pyarrow", compute=actors)
    vectors.materialize().write_parquet(str(output))  # the actors hold every CPU until then
