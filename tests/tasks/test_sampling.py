from collections import Counter

from helpers import write

import rayreduce as rr


def test_a_sample_of_long_keys_fits_in_memory_and_still_balances(tmp_path, monkeypatch):
    def mapper(_, line):
        for side in "ab":  # a sample that kept every other key would miss one side
            yield side + line + "." * 20_000, 1

    sizes, fit = [], rr.RangePartitioner.fit

    def measured(sample, reducers):
        sizes.append(sample.nbytes)
        return fit(sample, reducers)

    def partition(key, values):
        yield rr.context().partition, 1

    monkeypatch.setattr(rr.RangePartitioner, "fit", measured)
    source = write(tmp_path / "in", "".join(f"{number:04}\n" for number in range(500)))
    job = rr.Job(
        mapper, partition, reducers=4, partitioner=rr.RangePartitioner(), task_memory="16MiB"
    )
    shares = Counter(key for key, _ in job.run(source, tmp_path / "out", runner="inline").records())
    assert sizes[0] <= 4 << 20
    assert len(shares) == 4 and max(shares.values()) < 400
