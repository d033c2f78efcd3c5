"""`rayreduce mrjob`, against mrjob's own local runner."""

import gzip
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

EXAMPLES = Path(importlib.util.find_spec("mrjob").origin).parent / "examples"
POEMS = sorted((EXAMPLES / "docs-to-classify").iterdir())
POEM = EXAMPLES / "docs-to-classify" / "happiness-milne.txt"

# What stock mrjob needs in order to import on a Python that no longer has these modules.
STAND_INS = {
    "pipes.py": "from shlex import quote",
    "pyspark.py": "",
    "distutils/__init__.py": "",
    "distutils/spawn.py": "from shutil import which as find_executable",
    "distutils/version.py": "def LooseVersion(text): return [*map(int, text.split('.'))]",
}


@pytest.fixture(scope="session")
def local_runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    (folder / "distutils").mkdir()
    for name, code in STAND_INS.items():
        (folder / name).write_text(code)
    env = os.environ | {"PYTHONPATH": str(folder), "SETUPTOOLS_USE_DISTUTILS": "stdlib"}
    options = ["-r", "local", "--no-conf", "--no-bootstrap-mrjob", "--num-cores", "1"]

    def run(script, *arguments):
        command = [sys.executable, script, *options, *arguments]
        done = subprocess.run(command, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run


@pytest.fixture
def mrjob(cli):
    def run(script, *arguments, runner="inline", **options):
        return cli("mrjob", "--runner", runner, script, "--no-conf", *arguments, **options)

    return run


def job(body, end="Job.run()"):
    head = "import os\nfrom mrjob import protocol, step\nfrom mrjob.job import MRJob\n"
    body = textwrap.indent(textwrap.dedent(body), "    ")
    Path("job.py").write_text(
        f"{head}class Job(MRJob):{body}\nif __name__ == '__main__':\n    {end}\n"
    )
    return "job.py"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mr_count_lines_by_file", [POEM]),
        ("mr_count_lines_right", [POEM]),
        ("mr_grep", ["-e", "Waterproof", POEM]),
        ("mr_most_used_word", [POEM]),
        ("mr_most_used_word", ["--stop-words-file", EXAMPLES / "stop_words.txt", POEMS[0]]),
        ("mr_next_word_stats", [POEMS[0]]),
        ("mr_text_classifier", ["--min-df", "1", POEMS[2], POEMS[3]]),
        ("mr_wc", [POEM]),
        ("mr_word_freq_count", [POEMS[0]]),
        ("mr_words_containing_u_freq_count", [POEMS[0]]),
    ],
)
@pytest.mark.long
def test_the_examples_print_the_same_bytes(mrjob, local_runner, name, arguments):
    expected = local_runner(EXAMPLES / f"{name}.py", *arguments)
    assert expected
    assert mrjob(EXAMPLES / f"{name}.py", *arguments).stdout_bytes == expected


def test_the_sampler_example_reads_stdin(mrjob):
    lines = [f"line {number}" for number in range(50)]
    result = mrjob(EXAMPLES / "mr_log_sampler.py", "--sample-size", 5, stdin="\n".join(lines))
    assert len(set(result.stdout.splitlines()) & set(lines)) == 5


def test_a_failure_shows_the_traceback(mrjob):
    once = "-D", "mapreduce.map.maxattempts=1"
    report = mrjob(EXAMPLES / "mr_boom.py", *once, POEM, status=1).stderr.rpartition("Error: ")[2]
    assert "Exception: BOOM" in report
    assert str(POEM) in report


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("mr_spark_wordcount", [], "a spark step"),
        ("mr_jar_step_example", [], "a jar step"),
        ("mr_nick_nack", [], "nicknack.MultipleValueOutputFormat"),
        ("mr_wc", ["-r", "emr"], "-r emr"),
        ("mr_wc", ["-r", "hadoop", "--hadoop-args=-lazyOutput"], "--hadoop-args"),
    ],
)
def test_what_needs_another_engine_is_refused(mrjob, name, arguments, cause):
    assert cause in mrjob(EXAMPLES / f"{name}.py", *arguments, POEM, status=1).stderr


@pytest.mark.parametrize("odd", ["'w1', 7.0", "'w1', True"])
def test_numbers_reach_the_combiner_with_their_own_types(mrjob, local_runner, odd):
    script = job(f"""
        def mapper(self, _, line):
            for number in range(10_000):
                yield ({odd}) if number == 9_000 else (f"w{{number % 3}}", 7)
        def combiner(self, key, values):
            yield key, [value for value in values if repr(value) != "7"] or "sevens"
        def reducer(self, key, values):
            yield key, list(values)
    """)
    Path("in.txt").write_text("once\n")
    assert mrjob(script, "in.txt").stdout_bytes == local_runner(script, "in.txt")


def test_values_reach_each_role_as_the_protocol_leaves_them(mrjob, local_runner):
    script = job("""
        def mapper(self, _, line):
            shared = []
            for word in line.split():
                yield word, 1
                shared.append(word)
                yield (word, None), shared
                yield word, {1: (2.5, "é\\t")}
        def combiner_init(self):
            self.is_fresh = not hasattr(self, "is_fresh")
        def combiner(self, key, values):
            assert self.is_fresh
            for value in values:
                yield key, value
        def reducer(self, key, values):
            for value in values:
                yield key, repr(value)
                if isinstance(value, list):
                    value.append("spoilt")
    """)
    Path("in.txt.gz").write_bytes(gzip.compress(b"a b a\r\nb\rc caf\xe9\na b a"))
    assert mrjob(script, "in.txt.gz").stdout_bytes == local_runner(script, "in.txt.gz")


def test_a_role_may_yield_any_pair_and_a_job_may_replace_mrjobs_loops(mrjob):
    script = job("""
    def mapper(self, _, line):
        return [iter([word, 1]) for word in line.split()] or None
    def combiner(self, word, counts):
        yield [word, sum(counts)]
    def reducer(self, word, counts):
        yield word, next(counts)
        counts.close()
    @__import__("functools").wraps(MRJob.reduce_pairs)
    def reduce_pairs(self, pairs, step_num=0):
        return ((key.upper(), value) for key, value in MRJob.reduce_pairs(self, pairs, step_num))
    """)
    Path("in.txt").write_text("a b\n\nb\n")
    assert mrjob(script, "in.txt").stdout == '"A"\t1\n"B"\t2\n'


def test_a_role_that_raises_stop_iteration_fails_and_drops_no_record(mrjob):
    script = job("""
    def mapper(self, _, line):
        return [(next(iter(line.split())), 1)]
    """)
    Path("in.txt").write_text("a\n\nb\n")
    assert "StopIteration" in mrjob(script, "in.txt", status=1).stderr


def test_a_file_that_a_task_or_the_driver_leaves_open_is_flushed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = job(
        f"""
        log = open({str(Path("log").absolute())!r}, "a")
        def mapper(self, _, line):
            self.log.write(line)
        """,
        end="Job.run(); Job.log.write('done')",
    )
    Path("in.txt").write_text("a\nb\n")
    subprocess.run([sys.executable, "-m", "rayreduce", "mrjob", script, "in.txt"], check=True)
    assert Path("log").read_text() == "abdone"


def test_commands_filters_and_protocols(mrjob, local_runner):
    script = job("""
        INTERNAL_PROTOCOL = protocol.PickleProtocol
        OUTPUT_PROTOCOL = protocol.RawValueProtocol
        def steps(self):
            return [
                step.MRStep(mapper_cmd="tr A-Z a-z", combiner_cmd="uniq", reducer_cmd="uniq"),
                step.MRStep(mapper_pre_filter="grep o", mapper=self.size),
                step.MRStep(reducer_pre_filter="cat", reducer=self.show, reducer_final=self.end),
            ]
        def size(self, _, line):
            yield len(line), {line}
        def show(self, size, sets):
            yield None, f"{size} {sorted(set.union(*sets))}"
        def end(self):
            self.increment_counter("Reducers", "ended")
    """)
    result = mrjob(script, POEM)
    assert result.stdout_bytes == local_runner(script, POEM)
    assert "\tReducers\n\t\tended=1\n" in result.stderr


def test_files_setup_and_jobconf_on_ray(mrjob):
    Path("helper.py").write_text("SUFFIX = '!'")
    Path("data").mkdir()
    Path("data/word").write_text("shipped")
    script = job("""
        import helper
        DIRS = ["data"]
        JOBCONF = {"mapreduce.job.reduces": 7, "my.setting": 5}
        OUTPUT_PROTOCOL = protocol.RawProtocol
        def mapper(self, _, line):
            yield line, open("data/word").read() + self.helper.SUFFIX
        def reducer(self, key, values):
            yield key, " ".join([*values, *(os.environ[name] for name in ("my_setting", "A", "B"))])
    """)
    options = "--cmdenv", "A=a", "--setup", "export B=b", "-o", "out", "-q"
    result = mrjob(script, *options, stdin="key\n", runner="ray")
    assert result.stdout == ""
    parts = [path.read_text() for path in Path("out").glob("part-*")]
    assert sorted(parts) == [""] * 6 + ["key\tshipped! 5 a b\n"]


def test_a_large_output_is_one_sorted_whole_and_no_line_is_mapped_twice(mrjob, folder):
    script = job("""
        def mapper(self, _, line):
            with open(os.environ["SEEN"], "a") as seen:
                seen.write(".")
            for number in range(2000):
                yield f"{number * 7919 % 2000:04}", line * 300
        def reducer(self, key, values):
            yield key, len(list(values))
    """)
    options = "--cmdenv", f"SEEN={folder}/seen", "-o", "out", "--cat-output"
    result = mrjob(script, *options, stdin="abcd\n" * 3)
    assert result.stdout == "".join(f'"{number:04}"\t3\n' for number in range(2000))
    assert len(list(Path("out").glob("part-*"))) > 1
    assert Path("seen").read_text() == "..."


def test_a_script_may_drive_the_runner_itself(cli):
    Path("lengths.py").write_text(
        textwrap.dedent("""
        from mrjob.job import MRJob
        class Lengths(MRJob):
            def mapper_raw(self, path, uri):
                self.increment_counter("files", "read")
                yield uri.rpartition("/")[2], len(open(path).read())
        """)
    )
    Path("driver.py").write_text(
        textwrap.dedent("""
        import json
        from lengths import Lengths
        job = Lengths(["--no-conf", "in.gz"])
        with job.make_runner() as runner:
            runner.run()
            print(json.dumps([list(job.parse_output(runner.cat_output())), runner.counters()]))
        """)
    )
    Path("in.gz").write_bytes(gzip.compress(b"12345"))
    assert json.loads(cli("mrjob", "driver.py").stdout) == [
        [["in.gz", 5]],
        [{"files": {"read": 1}}],
    ]


def test_a_raw_mapper_gets_a_snappy_file_as_it_is(mrjob):
    Path("raw.py").write_text(
        textwrap.dedent("""
        from mrjob.job import MRJob
        class Raw(MRJob):
            def mapper_raw(self, path, uri):
                yield path.rpartition(".")[2], open(path, "rb").read().hex()
        if __name__ == "__main__":
            Raw.run()
        """)
    )
    Path("in.snappy").write_bytes(b"\1\0a")
    assert mrjob("raw.py", "in.snappy").stdout == '"snappy"\t"010061"\n'


def test_what_looks_binary_is_read_without_detection(mrjob):
    Path("in").write_bytes(b"ORC\0\n")
    counts = mrjob(EXAMPLES / "mr_wc.py", "-D", "rayreduce.input.detect=false", "in").stdout
    assert '"lines"\t1' in counts


def test_a_driver_may_print_and_run_several_jobs_of_its_own(cli):
    Path("in").write_text("a\n")
    Path("both.py").write_text(
        textwrap.dedent("""
        from mrjob.job import MRJob
        class Upper(MRJob):
            def mapper(self, _, line):
                yield line.upper(), 1
        class Twice(MRJob):
            def mapper(self, _, line):
                yield line * 2, 2
        if __name__ == "__main__":
            print("before")
            for job in Upper(["--no-conf", "in"]), Twice(["--no-conf", "in"]):
                with job.make_runner() as runner:
                    runner.run()
                    print(*job.parse_output(runner.cat_output()))
        """)
    )
    assert cli("mrjob", "both.py").stdout == "before\n('A', 1)\n('aa', 2)\n"


def test_what_a_script_prints_after_its_job_is_no_record(mrjob):
    script = job(
        """
        def configure_args(self):
            super().configure_args()
            self.add_passthru_arg("--mention")
        def reducer(self, _, lines):
            self.increment_counter("job", "groups")
            yield self.options.mention, len(list(lines))
        """,
        end="Job.run(); print('done')",
    )
    result = mrjob(script, "--mention", "@python", stdin="a\nb\n")
    assert result.stdout == '"@python"\t2\ndone\n'
    assert "\tjob\n\t\tgroups=1\n" in result.stderr


def test_sort_values_goes_with_hadoops_comparator(mrjob):
    script = job("""
        SORT_VALUES = True
        JOBCONF = {
            "mapred.output.key.comparator.class": "KeyFieldBasedComparator",
            "mapred.text.key.comparator.options": "-k1,1 -k2nr",
            "mapred.reduce.tasks": 3,
        }
        def mapper(self, _, line):
            yield "key", int(line)
        def reducer(self, key, values):
            yield key, list(values)
    """)
    assert mrjob(script, stdin="9\n100\n10\n").stdout == '"key"\t[100, 10, 9]\n'


def test_a_second_key_field_parts_no_key(mrjob):
    script = job("""
        JOBCONF = {"stream.num.map.output.key.fields": 2}
        def mapper(self, _, line):
            for number in range(6000):
                yield "key", f"{number} {line * 300}"
        def reducer(self, key, values):
            yield key, len(list(values))
    """)
    assert mrjob(script, stdin="abcd\n").stdout == '"key"\t6000\n'


@pytest.mark.long
def test_the_raw_mapper_example_with_a_library_and_a_python_of_its_own(mrjob, local_runner):
    with zipfile.ZipFile("library.zip", "w") as library:  # pages as JSON, in place of WARC
        library.writestr("warcio/__init__.py", "")
        library.writestr(
            "warcio/archiveiterator.py",
            textwrap.dedent("""
            import io, json
            from types import SimpleNamespace as Object
            def ArchiveIterator(file):
                for url, text in json.load(file).items():
                    headers = {"Content-Type": "text/plain", "WARC-Target-URI": url}
                    yield Object(
                        rec_type="conversion",
                        rec_headers=Object(get_header=headers.get),
                        content_stream=lambda: io.BytesIO(text.encode()),
                    )
            """),
        )
    pages = {"http://a.test/": "201-555-0100 or 201-555-0101"}, {"http://b.test/": "201-555-0100"}
    Path("a.wet").write_text(json.dumps(pages[0], indent=1))
    Path("b.wet.gz").write_bytes(gzip.compress(json.dumps(pages[1], indent=1).encode()))
    words = EXAMPLES / "mr_phone_to_url.py", "--py-files", "library.zip", "a.wet", "b.wet.gz"
    expected = local_runner(*words)
    assert expected.count(b"\n") == 2
    without_packages = f"{sys.executable} -S"  # so mrjob itself must be shipped
    assert mrjob(*words, "--python-bin", without_packages).stdout_bytes == expected


def test_a_script_that_starts_no_job_is_told_so(mrjob):
    assert "started no job" in mrjob(job(" pass", end="pass"), status=1).stderr


def test_the_runners_fs_reaches_every_store(mrjob, root):
    Path("in").write_text("one\n")
    script = job(
        """
        def mapper(self, _, line):
            yield line, 1
        """,
        end=f"""with Job([{root + "/in"!r}, "-o", {root + "/out"!r}]).make_runner() as runner:
        fs, output = runner.fs, {root + "/out"!r}
        fs.mkdir({root!r}), fs.put("in", fs.join({root!r}, "in"))
        runner.run()
        print(b"".join(fs.cat(output)), len(list(fs.ls(output))), fs.du(output + "/part-*"))
        fs.rm(output)
        print(fs.exists(output), fs.md5sum({root + "/in"!r})[:4])""",
    )
    assert mrjob(script).stdout.splitlines() == [r"""b'"one"\t1\n' 2 8""", "False 5bbf"]


def test_a_job_written_for_hadoop_sees_hadoops_splits(mrjob):
    Path("in").write_text("line\n" * 600_000)
    script = job("""
        def mapper_final(self):
            yield "maps", 1

        def mapper(self, _, line):
            pass
        """)
    assert [len(mrjob(script, "-r", r, "in").stdout.splitlines()) for r in ("hadoop", "local")] == [
        1,
        2,
    ]


def test_data_beside_an_imported_module_is_found(mrjob):
    Path("rates").mkdir()
    Path("rates/__init__.py").write_text("")
    Path("vat.txt").write_text("19")
    Path("in").write_text("x\n")
    read = "import pathlib\nvat = (pathlib.Path(__file__).parents[{}] / 'vat.txt').read_text"
    Path("taxes.py").write_text(read.format(0))
    Path("rates/deep.py").write_text(read.format(1))
    script = job("""
        import taxes, rates.deep
        def mapper(self, _, line):
            yield self.taxes.vat(), self.rates.deep.vat()
    """)
    assert mrjob(script, "-r", "inline", "in").stdout_bytes == b'"19"\t"19"\n'
