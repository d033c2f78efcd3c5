import os
import sys
from contextlib import suppress

import pytest
from clusters import Cluster, in_tasktrackers, wait_for_every_check
from helpers import write
from tallies import assert_right, tally

import rayreduce as rr
from rayreduce import ray_internals
from rayreduce.runtime.sharing import SampleFile


def test_a_log_that_grows_within_the_second_is_still_shared(tmp_path):
    log = write(tmp_path / "log", "one\n")
    witness = SampleFile.of(str(log), str(log))
    log.write_text("one\ntwo\n")
    os.utime(log, (witness.modified, witness.modified))
    assert witness.is_here()
    log.write_text("")
    assert not witness.is_here()


def test_an_output_in_rays_copy_of_the_working_directory_is_refused(tmp_path, numbers, monkeypatch):
    copy = tmp_path / "session_2027/runtime_resources/working_dir_files/_ray_pkg_1"
    copy.mkdir(parents=True)
    (tmp_path / "session_latest").symlink_to(copy)
    monkeypatch.chdir(copy)
    for output in ("counts", tmp_path / "session_latest/counts"):
        with pytest.raises(rr.RayReduceError, match=r"Ray's copy .* rrfs:///output"):
            tally().run(numbers, output, runner="inline")
    assert not os.listdir(copy)
    assert_right(tally().run(numbers, tmp_path / "counts", runner="inline"))


@pytest.mark.long
def test_nodes_go_to_a_store_as_themselves(s3, numbers, tmp_path, monkeypatch):
    """The worker's key, alice, has rights to one prefix. The driver's has all."""
    for file in numbers.iterdir():
        s3.put(f"numbers/{file.name}", file.read_bytes())
        s3.put(f"team/alice/numbers/{file.name}", file.read_bytes())
    hers, secret = f"{s3.root}/team/alice", os.urandom(12).hex()
    backwards = secret[::-1].encode()  # since `look` goes into the journal

    def look(_):
        assert os.environ["AWS_SECRET_ACCESS_KEY"] == "test"
        for folder, _, names in os.walk(ray_internals.session_folder()):
            for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
                with suppress(FileNotFoundError), open(path, "rb") as file:
                    assert backwards[::-1] not in file.read(), path

    with Cluster(tmp_path, nodes=1, head_cpus=0) as cluster:
        cluster.add_node(env={"AWS_ACCESS_KEY_ID": "alice"})
        wait_for_every_check()
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        before = s3.keys()
        for paths in [(f"{s3.root}/numbers", f"{hers}/no"), (f"{hers}/numbers", f"{s3.root}/no")]:
            with pytest.raises(rr.RayReduceError, match=r"reach .*AWS_ACCESS_KEY_ID.*role") as no:
                tally().submit(*paths)
            assert secret not in str(no.value)
        assert s3.keys() == before and not [j for j in rr.Client().jobs() if hers in j.output]

        assert_right(tally(look).run(f"{hers}/numbers", f"{hers}/sums"))
        given = tally(runtime_env={"env_vars": {"AWS_ACCESS_KEY_ID": "test"}})
        assert_right(given.run(f"{s3.root}/numbers", f"{s3.root}/sums"))
        assert in_tasktrackers(lambda _: "botocore" in sys.modules) == [False]
    kept = [file.read_bytes() for file in tmp_path.glob("node*/**/*") if file.is_file()]
    assert kept and not any(secret.encode() in content for content in kept)
