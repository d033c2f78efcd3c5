import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import ray
from clusters import Cluster, wait_until

from rayreduce import ray_internals
from rayreduce.runtime.tasktracker.disk import remove_torn_files


def finished_spill_files(session, object_size):
    """Those that Ray has filled, and after that has closed."""
    filled = {
        path.resolve()
        for path in session.glob("ray_spilled_objects*/*-multi-*")
        if path.stat().st_size > object_size * int(path.name.rpartition("-")[2])
    }
    for process in psutil.process_iter() if filled else ():
        with suppress(psutil.Error):
            filled -= {Path(file.path) for file in process.open_files()}
    return sorted(filled)


def test_of_rays_spill_files_only_those_that_were_left_half_written_are_removed(tmp_path):
    with Cluster(tmp_path, nodes=1, object_store_memory=80 * 2**20):
        objects = [ray.put(np.full(2**20, n)) for n in range(15)]
        session = Path(ray_internals.session_folder())
        whole = wait_until(lambda: finished_spill_files(session, 8 * 2**20))[0]
        count = whole.name.rpartition("-")[2]
        copies = [whole.with_name(f"{name}-multi-{count}") for name in ("cut", "empty", "open")]
        for copy, size in zip(copies, (whole.stat().st_size - 1, 0, 100), strict=True):
            with open(shutil.copy(whole, copy), "r+b") as file:
                file.truncate(size)
        with open(copies[2], "ab"):
            remove_torn_files(session)
        assert [copy.exists() for copy in copies] == [False, False, True]
        assert [int(ray.get(each)[-1]) for each in objects] == list(range(15))
