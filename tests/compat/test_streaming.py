"""Streaming's rules beyond the recorded cases."""

import errno
import gzip
import random
import re
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from helpers import is_cleaned_up

import rayreduce as rr
from rayreduce.compat.streaming import outputs

LIB = "org.apache.hadoop.mapred.lib"
COMPARED = {"mapred_output_key_comparator_class": f"{LIB}.KeyFieldBasedComparator"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-io typedbytes", "typedbytes"),
        ("-D stream.reduce.output=rawbytes", "rawbytes"),
        ("-mapper com.example.Tokens", "com.example.Tokens"),
        (f"-partitioner {LIB}.TotalOrderPartitioner", "TotalOrderPartitioner"),
        ("-inputformat com.example.TextInputFormat", "com.example.TextInputFormat"),
        (f"-outputformat {LIB}.MultipleTextOutputFormat", "MultipleTextOutputFormat"),
        ("-D mapred.output.compress=true -D mapred.output.compression.codec=LzoCodec", "LzoCodec"),
        ("-D mapred.output.key.comparator.class=my.Order", "my.Order"),
        ("-D mapred.output.value.groupfn.class=my.Groups", "my.Groups"),
        ("-D mapred.max.map.failures.percent=5", "mapreduce.map.failures.maxpercent"),
        ("-D mapred.linerecordreader.maxlength=3", "line.maxlength"),
        ("-D mapreduce.job.reduces", "sets nothing"),
        ("-numReduceTasks -1", "whole number"),
        ("-D a=${b} -D b=x${a}", "refers to itself"),
        ("-D a=${a}${a}${a}${a}", "longer than"),
        (
            "-partitioner KeyFieldBasedPartitioner -D mapred.text.key.partitioner.options=-k1x",
            "-k1x",
        ),
        ("-mapper python3 mapper.py", "needs quotes"),
        ("-maper cat", "-maper"),
        ("-mapper -reducer cat", "-mapper needs a value"),
        ("-files absent.py", "absent.py"),
        ("-files in.txt#../up", "plain name"),
        ("-archives in.txt -mapper cat", "Cannot unpack"),
        ("-conf in.txt", "Cannot read the configuration"),
    ],
)
def test_refusals_name_their_cause(stream, words, cause):
    result = stream(b"line\n", *words.split(), status=1)
    assert cause in result.stderr
    assert not result.parts


def test_exit_statuses(cli):
    Path("in").write_text("a\n")
    assert "-numReduceTasks" in cli("streaming", "-help").stdout
    cli("streaming", status=1)
    cli("streaming", "-input", "absent", "-output", "out", status=5)
    cli("streaming", "streamjob", "-input", "in", "-output", "out")
    cli("streaming", "-input", "in", "-output", "out", status=5)


def test_other_spellings_that_hadoop_takes(stream):
    Path("a").write_text("A\n")
    Path("b").write_text("B\n")
    words = "-cacheFile", "a#x", "b#y", "-files=a#z", "-mapper", '"cat x y z"'
    grouping = {"mapred_output_value_groupfn_class": f"{LIB}.KeyFieldBasedComparator"}
    assert stream(b"", *words, mapred_task_timeout=-1, **grouping).text == b"A\t\nA\t\nB\t\n"


def test_a_script_may_name_its_counters_as_the_engine_does(stream):
    mapper = "sh -c 'echo reporter:counter:task,map_input_records,5 >&2'"
    log = stream(b"a\n", "-mapper", mapper).stderr
    assert "\t\tMap input records=1\n" in log
    assert log.endswith("\ttask\n\t\tmap_input_records=5\n")


def test_tuning_is_accepted_and_noted_once(stream):
    tuning = {"io_sort_mb": 1, "mapreduce_map_java_opts": "-Xmx1g", "mine": 1}
    log = stream(
        b"a\n", "-mapper", "cat", "-libjars", "x.jar", mapred_reduce_tasks=2, **tuning
    ).stderr
    [note] = [line for line in log.splitlines() if "no effect" in line]
    assert note.endswith(": -libjars, mapreduce.task.io.sort.mb, mapreduce.map.java.opts.")


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("-inputformat", "KeyValueTextInputFormat"),
        ("-inputformat", "NLineInputFormat"),
        ("-inputreader", "StreamXmlRecordReader,begin=O,end=!"),
    ],
)
def test_what_looks_binary_is_read_only_without_detection(stream, words):
    words = b"ORC\0!\n", "-mapper", "cat", *words
    assert "-D rayreduce.input.detect=false" in stream(*words, status=None).stderr
    assert b"ORC\0!" in stream(*words, rayreduce_input_detect="false").text


def test_counters_close_the_run(stream):
    log = stream(b"a\nb\na\n", "-mapper", "cat", "-reducer", "uniq").stderr
    counters = log[log.index("Counters: ") :]
    assert "\tMap-Reduce Framework\n\t\tMap input records=3\n" in counters
    assert "\t\tReduce input groups=2\n" in counters
    assert "\t\tReduce output records=2\n" in counters


def test_the_environment_describes_the_split(stream, folder):
    mapper = "sh -c 'echo $map_input_file $map_input_start $mapreduce_map_input_length $A $(cat)'"
    words = "-mapper", mapper, "-reducer", "NONE", "-cmdenv", "A=two words"
    result = stream(b"aaa\nbbb\nccc\nddd\n", *words, mapred_map_tasks=2)
    assert list(result.parts.values()) == [  # the line at the cut belongs to the first
        f"file:{folder}/in.txt 0 8 two words aaa bbb ccc\t\n".encode(),
        f"file:{folder}/in.txt 8 8 two words ddd\t\n".encode(),
    ]


@pytest.mark.parametrize("maps", [1, 3, 7, 23])
def test_every_line_is_read_once_however_many_maps(stream, maps):
    result = stream(
        b"\xef\xbb\xbfa\r\n\nbb\rccc\r\ndddd\n\ne", "-reducer", "NONE", mapred_map_tasks=maps
    )
    assert result.text == b"0\ta\n6\t\n7\tbb\n10\tccc\n15\tdddd\n20\t\n21\te\n"


def test_subfolders_are_read_unless_told_otherwise(stream):
    Path("in/sub").mkdir(parents=True)
    Path("in/a").write_text("top\n")
    Path("in/sub/b").write_text("deep\n")
    words = "-input", f"file:{Path('in').absolute()}", "-mapper", "cat"
    assert stream(None, *words).text == b"deep\t\ntop\t\n"
    skip = "-Dmapreduce.input.fileinputformat.input.dir.nonrecursive.ignore.subdirs=true"
    assert stream(None, *words, skip).text == b"top\t\n"


def test_files_that_a_command_names_are_shipped(stream):
    Path("bin").mkdir()
    Path("bin/up.sh").write_text("tr a A\n")
    assert stream(b"a\n", "-mapper", "sh bin/up.sh", "-reducer", "./bin/up.sh").text == b"A\t\n"
    Path("cat").write_text("not a program")
    assert stream(b"a\n", "-mapper", "cat").text == b"a\t\n"
    path = Path("bin/up.sh").absolute()
    assert stream(b"a\n", "-file", path, "-mapper", path).text == b"A\t\n"


def test_an_archive_keeps_its_links_and_modes(stream):
    Path("env").mkdir()
    Path("env/run").write_text("#!/bin/sh\ntr a A\n")
    Path("env/run").chmod(0o755)
    Path("env/sh").symlink_to("/bin/sh")
    with tarfile.open("env.tgz", "w:gz") as archive:
        archive.add("env", ".")
    words = "-cacheArchive", "env.tgz#tools", "-mapper", "tools/sh -c tools/run"
    assert stream(b"a\n", *words).text == b"A\t\n"


def test_a_mapper_may_leave_side_files(stream):
    result = stream(b"a\n", "-mapper", "sh -c 'tee $mapred_work_output_dir/seen'")
    assert result.parts == {"part-00000": b"a\t\n", "seen": b"a\n"}


def test_a_combiner_leaves_a_longer_key_in_its_place(stream):
    data = b"".join(b"k%d\t%d\tv\n" % (n % 3, n) for n in range(12))
    job = "-mapper", "cat", "-reducer", "cat", "-numReduceTasks", 3
    order = {"mapred_text_key_comparator_options": "-k2,2nr", **COMPARED}
    plain = stream(data, *job, stream_num_map_output_key_fields=2, **order)
    combined = stream(data, *job, "-combiner", "cat", stream_num_map_output_key_fields=2, **order)
    assert combined.parts == plain.parts
    for part in plain.parts.values():
        numbers = [int(line.split()[1]) for line in part.splitlines()]
        assert numbers == sorted(numbers, reverse=True)


@pytest.mark.parametrize(
    "setting",
    [
        "stream.num.reduce.output.key.fields=2",
        "stream.reduce.output.field.separator=,",
        "stream.reduce.output=keyonlytext",
    ],
)
def test_how_a_reducers_lines_are_split_moves_no_combined_line(stream, setting):
    data = b"".join(b"k%d\t%d\n" % (n % 3, n) for n in range(12))
    job = "-D", setting, "-mapper", "cat", "-reducer", "cut -f1,2", "-numReduceTasks", 3
    assert stream(data, *job, "-combiner", "cat").parts == stream(data, *job).parts


@pytest.mark.parametrize("reducers", [1, 3])
@pytest.mark.long
def test_a_tally_changes_neither_lines_nor_counters(stream, reducers, monkeypatch):
    monkeypatch.setattr("rayreduce.compat.streaming.tallying._TALLY_BYTES", 4_000_000)
    rng = random.Random(0)
    keys = [b"key%d" % rng.paretovariate(0.5) for _ in range(500_000)]
    data = b"".join(b"%b\t%d\n" % (k, max(n - 450_000, 0)) for n, k in enumerate(keys))
    job = "-mapper", "cat", "-numReduceTasks", reducers
    tallied = stream(data, *job, "-reducer", "cat", mapred_map_tasks=1)
    assert rr.Client().jobs()[-1].stages[0].heavy_keys[0].records == keys.count(b"key1")
    plain = stream(data, *job, mapred_map_tasks=1)
    assert tallied.parts == plain.parts
    counts = [re.findall(r"\w+ \w+put \w+=\d+", each.stderr) for each in (tallied, plain)]
    assert counts[0] == counts[1] != []


@pytest.mark.parametrize(
    "properties",
    [
        {},
        {"stream_map_output": "keyonlytext"},
        {"stream_reduce_input_field_separator": "="},
        {"stream_num_map_output_key_fields": 2},
        COMPARED | {"mapreduce_partition_keycomparator_options": "-k1,1nr"},
    ],
)
def test_tallied_lines_reach_the_reducer_as_plain_ones_do(stream, properties):
    rng = random.Random(0)
    ends = [b"\n", b"\t\n", b"\r\n"]
    counted = [b"%d%b" % (rng.paretovariate(0.5), rng.choice(ends)) for _ in range(50_000)]
    files = {
        "counted": b"".join(counted) + (b"7" * 300_000 + b"\n") * 9 + b"\n\n7",
        "bare": b"1\n2\n1\n",
        "distinct": b"2\n1\n",
        "valued": b"1\tb\n1\tb\n1\ta\n",
    }
    Path("in").mkdir()
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    job = "-input", "in", "-mapper", "cat", "-reducer", "cat"
    tallied = stream(None, *job, **properties)
    plain = stream(None, *job, "-combiner", f"{LIB}.IdentityReducer", **properties)
    assert tallied.parts == plain.parts
    assert tallied.text.count(b"\n") == 50_020
    assert int(re.search(r"Spilled Records=(\d+)", tallied.stderr)[1]) < 5000


def test_a_write_that_fails_behind_the_task_fails_the_job(stream, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(outputs.Text, "write", full)
    assert "space" in stream(b"a\n", "-mapper", "cat", status=1).stderr
    assert is_cleaned_up(Path("out"))


def test_aggregate_over_many_batches(stream):
    rng = random.Random(0)
    rows = [(int(rng.paretovariate(0.3)), rng.randrange(-5, 99)) for _ in range(100_000)]
    data = "".join(f"longvaluesum:{k}\t{v}\nUniqValueCount:u{k % 2}\t{v}\n" for k, v in rows)
    data += f"LongValueSum:wraps\t{2**63 - 1}\nLongValueSum:wraps\t+1\n"
    totals = Counter({"wraps": -(2**63), "u0": 104, "u1": 104})
    for key, value in rows:
        totals[str(key)] += value
    result = stream(data.encode(), "-mapper", "cat", "-reducer", "Aggregate", "-numReduceTasks", 2)
    assert sorted(result.text.decode().splitlines()) == sorted(
        f"{k}\t{v}" for k, v in totals.items()
    )


@pytest.mark.parametrize(
    "line", [b"Sum:a\t1", b"a\t1", b"LongValueSum:a\t1_0", b"DoubleValueSum:a\tinf"]
)
def test_aggregate_refuses_what_java_would(stream, line):
    assert (
        "aggregate cannot take"
        in stream(line, "-mapper", "cat", "-reducer", "aggregate", status=1).stderr
    )


def test_field_selection_promotes_values_to_keys(stream):
    words = "-mapper", f"{LIB}.FieldSelectionMapReduce", "-Dmapred.data.field.separator=."
    assert (
        stream(b"a.b.c..\n", *words, map_output_key_value_fields_spec=":9,1-").text == b".b.c\t\n"
    )


@pytest.mark.parametrize("maps", [1, 5])
def test_xml_records(stream, maps):
    reader = "-inputreader", "StreamXmlRecordReader,begin=<p>,end=</p>"
    data = b"<doc><p>a\nb</p> junk </p><p></p>\n<p>c</p></doc>"
    result = stream(
        data, *reader, "-mapper", "tr '\n' _", "-reducer", "NONE", mapred_map_tasks=maps
    )
    assert result.text.replace(b"\n", b"") == b"<p>a_b</p>\t_<p></p>\t_<p>c</p>\t_"
    assert "no end mark" in stream(b"<p>a</p><p>b", *reader, status=1).stderr


def test_sequence_files_carry_one_job_to_the_next(stream):
    written = "-outputformat", "org.apache.hadoop.mapred.SequenceFileOutputFormat"
    stream(b"b\t\xc3\xa9\na\t1\n", "-mapper", "cat", *written, mapred_output_compress="true")
    Path("out").rename("pairs")
    assert list(rr.Job(input_format=rr.SequenceFileInput()).run("pairs", "text").records()) == [
        ("a", "1"),
        ("b", "é"),
    ]
    read = "-input", "pairs", "-inputformat", "SequenceFileInputFormat"
    assert stream(None, *read, "-mapper", "cat").text == "a\t1\nb\té\n".encode()


def test_a_script_reads_writables_as_java_prints_them(stream):
    Path("one").write_text("x\n")
    job = rr.Job(lambda *_: [(1e7, b"\xff")], reducers=0, output_format=rr.SequenceFileOutput())
    job.run("one", "pairs")
    read = "-input", "pairs", "-inputformat"
    assert stream(None, *read, "SequenceFileInputFormat", "-mapper", "cat").text == b"1.0E7\t\xff\n"
    assert stream(None, *read, "SequenceFileAsTextInputFormat").text == b"1.0E7\tff\n"
    assert "DoubleWritable" in stream(None, *read, "SequenceFileInputFormat", status=1).stderr


def test_null_output_and_compressed_lazy_output(stream):
    assert not stream(b"a\n", "-outputformat", f"{LIB}.NullOutputFormat").parts
    gzipped = {"mapred_output_compress": "TRUE", "mapred_output_compression_codec": "GzipCodec"}
    result = stream(b"a\n", "-mapper", "cat", "-lazyOutput", "-numReduceTasks", 7, **gzipped)
    assert {name: gzip.decompress(data) for name, data in result.parts.items()} == {
        "part-00002.gz": b"a\t\n"
    }


def test_the_block_store_can_be_the_default_file_system(cli):
    Path("in").write_text("b\na\n")
    cli("fs", "put", "in", "rrfs:///streaming/in")
    paths = "-input", "/streaming/in", "-output", "/streaming/out"
    cli("streaming", "-fs", "rrfs:///", *paths, "-mapper", "cat")
    assert cli("fs", "cat", "rrfs:///streaming/out/part-00000").stdout == "a\t\nb\t\n"


@pytest.mark.parametrize("place", ["in.csv", "rrfs:///headed.csv"])
def test_a_file_is_cut_only_where_hadoop_would_cut_it(stream, place):
    Path("in.csv").write_text("header\n" + "".join(f"{n}\n" for n in range(650_000)))
    rr.fs.put("in.csv", "/headed.csv", overwrite=True)
    words = ("-input", place, "-mapper", "tail -n +2", "-reducer", "wc -l")
    assert stream(None, *words).text.strip() == b"650000"
    assert stream(None, *words, mapreduce_job_maps=3).text.strip() == b"649998"


def test_each_member_of_an_archive_has_its_own_process(stream):
    with tarfile.open("in.tgz", "w:gz") as archive:
        for name in "ab":
            Path(name).write_text(f"header\n{name}\n")
            archive.add(name)
    assert stream(None, "-input", "in.tgz", "-mapper", "tail -n +2").text == b"a\t\nb\t\n"
