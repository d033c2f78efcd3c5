"""Avro and ORC in both directions against Apache's Java libraries, from pyspark's jars."""

import importlib.util
import json
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest

import rayreduce as rr

from .helpers import table, values, write
from .test_avro_and_orc import ROWS, TYPED, as_table, rows

pytestmark = pytest.mark.system

OUTPUTS = {"avro": rr.AvroOutput, "orc": rr.OrcOutput}
CODECS = [(extension, codec) for extension, each in OUTPUTS.items() for codec in each._codecs]


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    for extension, codec in CODECS:
        write(OUTPUTS[extension](compression=codec), folder, rows(*ROWS), name=codec)
    for output in OUTPUTS.values():
        write(output(), folder, table(**TYPED), name="typed")
        write(output(), folder, name="empty")
    jars = Path(importlib.util.find_spec("pyspark").origin).parent / "jars"
    source = Path(__file__).with_name("TableFiles.java")
    subprocess.run(
        ["java", "-XX:TieredStopAtLevel=1", "-cp", jars / "*", source, folder], check=True
    )
    return folder


@pytest.mark.parametrize("extension, codec", CODECS)
def test_every_codec(exchanged, extension, codec):
    lines = (exchanged / f"{codec}.{extension}.txt").read_text().splitlines()
    if extension == "avro":
        assert list(map(json.loads, lines)) == ROWS
    else:
        assert lines == [' {id} "{text}"'.format(**row) for row in ROWS]
    theirs = exchanged / f"{codec}.{extension}.java"
    for size in theirs.stat().st_size // 7, 1 << 30:
        assert values(OUTPUTS[extension]().input_format(), theirs, size) == ROWS
    with pytest.raises(rr.RayReduceError, match=f"{extension.title()}Input"):
        values(rr.TextInput(), theirs)


@pytest.mark.parametrize("extension", OUTPUTS)
def test_every_type_and_no_rows(exchanged, extension):
    output = OUTPUTS[extension]()
    assert as_table(output, exchanged / f"typed.{extension}.java").equals(pa.table(TYPED))
    assert values(output.input_format(), exchanged / f"empty.{extension}.java") == []
