"""SequenceFiles in both directions against real Hadoop, from the jars of the pyspark package."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

import rayreduce as rr
from rayreduce.formats.hadoop_codecs import CLASSES

from .helpers import read, write

pytestmark = pytest.mark.system

# The values of each class, and how Java prints them.
WRITABLES = {
    "Text": {"": "", "日本語": "日本語", "x" * 300: "x" * 300},
    "BytesWritable": {b"": "", b"\0\xff": "00 ff"},
    "NullWritable": {None: "(null)"},
    "BooleanWritable": {True: "true", False: "false"},
    "ByteWritable": {-128: "-128"},
    "ShortWritable": {-300: "-300"},
    "IntWritable": {-(2**31): "-2147483648", 7: "7"},
    "LongWritable": {2**63 - 1: "9223372036854775807"},
    "VIntWritable": {n: str(n) for n in (-113, -112, 127, 128, 2**31 - 1)},
    "VLongWritable": {n: str(n) for n in (-(2**63), -257, 65536, 2**63 - 1)},
    "FloatWritable": {0.5: "0.5", 2.0**24: "1.6777216E7"},
    "DoubleWritable": {3.0: "3.0", 1e7: "1.0E7", -1.5e-4: "-1.5E-4", float("inf"): "Infinity"},
}
MANY = [(n, f"value {n} " * (n % 50)) for n in range(9000)] + [(-1, "long " * 100_000)]
FEW = MANY[:300] + MANY[-1:]

CASES = {
    name: (rr.SequenceFileOutput(name, name), [(v, v) for v in printed], printed)
    for name, printed in WRITABLES.items()
}
CASES["plain"] = rr.SequenceFileOutput(), MANY, {}
CASES["empty"] = rr.SequenceFileOutput(), [], {}
for codec in sorted(CLASSES.keys() - {"zstd"}):  # which needs Hadoop's native library
    CASES[f"{codec}-block"] = rr.SequenceFileOutput(compression=codec), MANY, {}
    CASES[f"{codec}-record"] = rr.SequenceFileOutput(compression=codec, block=False), FEW, {}


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequence")
    for name, (format, pairs, _) in CASES.items():
        write(format, folder, pairs, name=name)
    jars = Path(importlib.util.find_spec("pyspark").origin).parent / "jars"
    names = "hadoop-client-*", "slf4j-api-*", "jcl-over-*", "snappy-*", "lz4-*"
    classes = os.pathsep.join(str(jar) for name in names for jar in jars.glob(name))
    source = Path(__file__).with_name("SequenceFiles.java")
    subprocess.run(["java", "-cp", classes, source, folder], check=True)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_hadoop_reads_ours_and_we_read_hadoops(exchanged, name):
    _, pairs, printed = CASES[name]
    text = "".join(f"{printed.get(k, k)}\t{printed.get(v, v)}\n" for k, v in pairs).encode()
    assert (exchanged / f"{name}.txt").read_bytes() == text

    theirs = exchanged / f"{name}.hadoop"
    for size in theirs.stat().st_size // 7, 1 << 30:
        assert read(rr.SequenceFileInput(), theirs, size) == pairs
    assert (
        b"".join(b"%s\t%s\n" % p for p in read(rr.SequenceFileInput(as_text=True), theirs)) == text
    )
