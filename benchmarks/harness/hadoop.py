"""Real Hadoop, from the client jars in the pyspark package, in one JVM that stays warm."""

import importlib.util
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SOURCE = Path(__file__).parent.parent / "jobs" / "HadoopJobs.java"
_JARS = ("hadoop-client-*", "slf4j-api-*", "jcl-over-slf4j-*")

_running: list[subprocess.Popen[str]] = []


@contextmanager
def started(cores: int, heap_mb: int) -> Iterator[None]:
    pyspark = importlib.util.find_spec("pyspark")
    assert pyspark and pyspark.origin
    jars = [jar for name in _JARS for jar in Path(pyspark.origin).parent.glob(f"jars/{name}")]
    with tempfile.TemporaryDirectory() as folder:
        classes = ["-cp", ":".join(map(str, [folder, *jars]))]
        subprocess.run(["javac", *classes, "-d", folder, _SOURCE], check=True)
        java = ["java", *classes, f"-Xmx{heap_mb}m", "-XX:+UseParallelGC"]
        with subprocess.Popen(
            [*java, "-Dslf4j.internal.verbosity=ERROR", _SOURCE.stem, str(cores), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as jvm:
            _running.append(jvm)
            yield


def run(job: str, source: Path, output: Path) -> None:
    jvm = _running[-1]
    assert jvm.stdin and jvm.stdout
    print(job, source, output, sep="\t", file=jvm.stdin, flush=True)
    if jvm.stdout.readline() != "true\n":
        raise RuntimeError(f"Hadoop's {job} job failed.")
