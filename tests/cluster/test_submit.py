"""Jobs sent from a laptop to a head that has no CPUs."""

from types import SimpleNamespace

import pytest
from cluster.hosts import network, ray_up

pytestmark = pytest.mark.cluster

MAIN = """
import sys
import rayreduce as rr

def words(offset, line):
    from splitting import split
    return [(word, 1) for word in split(line)]

rr.fs.put("books", "rrfs:///books", overwrite=True)
print(dict(rr.Job(words, rr.Sum()).run("rrfs:///books", sys.argv[1]).records()))
"""

SCRIPT = """
import io
import rayreduce as rr

rr.fs.put(io.BytesIO(b"to be or not to be"), "rrfs:///line")
job = rr.Job(lambda offset, line: [(word, 1) for word in line.split()], rr.Sum())
print(dict(job.run("rrfs:///line", "rrfs:///sent").records()))
"""

COUNTS = "{'be': '2', 'not': '1', 'or': '1', 'to': '2'}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with network(tmp_path_factory.mktemp("hosts")) as (laptop, head, worker, _):
        options = f"--num-cpus=0 --include-dashboard=true --dashboard-host={head.address}"
        ray_up(laptop, head, [worker], head_options=options)
        laptop.run("mkdir -p project/books; echo to be or not to be > project/books/hamlet")
        (laptop.home / "project/main.py").write_text(MAIN)
        (laptop.home / "project/splitting.py").write_text("split = str.split")
        submit = f"cd project; ray job submit --address http://{head.address}:8265 --working-dir ."
        yield SimpleNamespace(laptop=laptop, head=head, submit=submit)


def test_ray_job_submit(cluster):
    assert COUNTS in cluster.laptop.run(f"{cluster.submit} -- python main.py rrfs:///counts")


def test_a_relative_output_is_refused(cluster):
    told = cluster.laptop.fail(f"{cluster.submit} -- rayreduce run wordcount rrfs:///books counts")
    assert "Ray's copy of the working directory" in "".join(told)
    assert not cluster.head.run("find /tmp/ray/ -name counts")


def test_ray_submit_after_rayreduce_stop(cluster):
    assert "1 JobTracker" in cluster.laptop.run("ray exec cluster.yaml 'rayreduce stop'")
    (cluster.laptop.home / "script.py").write_text(SCRIPT)
    assert COUNTS in cluster.laptop.run("ray submit cluster.yaml script.py")
