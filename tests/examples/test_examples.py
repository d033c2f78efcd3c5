"""Each example, run by the command in its docstring, against an answer found another way."""

import csv
import gzip
import json
import re
import shlex
import sqlite3
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations, groupby
from pathlib import Path

import networkx
import numpy as np
import pyarrow.parquet as pq
import pytest
import scipy.cluster

import rayreduce as rr
from examples import near_duplicates

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
DATA = EXAMPLES / "data"


def command_of(example):
    return re.search(r"^(rayreduce run|python) (.*\\\n)*.*", example.read_text(), re.M)[0]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)

    def run(name, output):
        program, *arguments = shlex.split(command_of(EXAMPLES / f"{name}.py").replace("\\\n", ""))
        python = [sys.executable] if program == "python" else [sys.executable, "-m", program]
        subprocess.run([*python, *arguments], cwd=tmp_path, check=True)
        return tmp_path / output

    return run


@pytest.fixture
def sql():
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("""
            create table customers (id integer, name, city);
            create table clicks (user, time, page);
            create table orders ("order", customer, product, cents);
        """)
        for table in "customers", "clicks":
            _, *rows = csv.reader(lines_of(DATA / f"{table}.csv"))
            database.executemany(f"insert into {table} values (?, ?, ?)", rows)
        orders = map(json.loads, lines_of(DATA / "orders.jsonl"))
        database.executemany(
            "insert into orders values (:order, :customer, :product, :cents)", orders
        )
        yield lambda query: database.execute(query).fetchall()


def lines_of(path):
    return path.read_text(encoding="utf-8").splitlines()


def parts(output):
    return [lines_of(part) for part in sorted(output.glob("part-*"))]


def pairs(output):
    return dict(line.split("\t") for part in parts(output) for line in part)


def csv_rows(output):
    return [tuple(row.values()) for part in parts(output) for row in csv.DictReader(part)]


def as_text(rows):
    return [tuple(map(str, row)) for row in rows]


def words_in(text):
    return ["".join(run) for letters, run in groupby(text.lower(), str.isalpha) if letters]


def test_wordcount(run):
    text = " ".join(book.read_text(encoding="utf-8") for book in DATA.glob("books/*.txt"))
    counts = {word: int(count) for word, count in pairs(run("wordcount", "counts")).items()}
    assert counts == Counter(words_in(text))


def test_page_hits(run):
    logs = b"".join(gzip.decompress(log.read_bytes()) for log in DATA.glob("logs/*"))
    requests = [line.split() for line in logs.decode("latin-1").splitlines()]
    assert sum(len(fields) != 10 for fields in requests) == 4
    hits = Counter(fields[6].partition("?")[0] for fields in requests if fields[8:9] == ["200"])
    assert {page: int(count) for page, count in pairs(run("page_hits", "hits")).items()} == hits


@pytest.mark.long
def test_daily_logs(run, tmp_path):
    def hits():
        rows = pq.read_table(table).to_pylist()
        return {(row["day"], row["page"]): row["hits"] for row in rows}

    def kept(name):
        return [line for file in (table / "_outputs" / name).iterdir() for line in lines_of(file)]

    logs = [gzip.decompress(log.read_bytes()).splitlines() for log in sorted(DATA.glob("logs/*"))]
    requests = [line.decode("latin-1").split() for log in logs for line in log]
    requests = [fields for fields in requests if len(fields) == 10]
    served = (fields for fields in requests if fields[8] < "400")
    expected = Counter((f"2026-03-{f[3][1:3]}", f[6].partition("?")[0]) for f in served)
    table = run("daily_logs", "days")
    command = [sys.executable, "-m", "rayreduce", "run", EXAMPLES / "daily_logs.py"]
    options = [table, "--overwrite-partitions"]
    subprocess.run([*command, DATA / "logs/access-2.log.gz", *options], check=True)
    assert hits() == expected
    assert len(kept("errors")) == len(requests) - expected.total() > 0
    assert len(kept("bad_records")) == 4

    (tmp_path / "mended.log").write_bytes(logs[1][0] + b"\n")
    subprocess.run([*command, tmp_path / "mended.log", *options], check=True)
    first_day = {key: count for key, count in expected.items() if key[0] == "2026-03-02"}
    assert hits() == first_day | {("2026-03-03", "/prices.html"): 1}
    assert len(kept("bad_records")) == sum(len(line.split()) != 10 for line in logs[0]) < 4


def test_inverted_index(run):
    expected = defaultdict(lambda: defaultdict(list))
    for book in DATA.glob("books/*.txt"):
        with book.open("rb") as file:
            while line := file.readline():
                for word in set(words_in(line.decode())):
                    expected[word][book.name].append(file.tell() - len(line))
    entries = [json.loads(line) for part in parts(run("inverted_index", "index")) for line in part]
    assert {entry["word"]: entry["postings"] for entry in entries} == expected


def test_reverse_links(run):
    site = networkx.DiGraph()

    class Links(HTMLParser):
        def handle_starttag(self, tag, attributes):
            if tag == "a":
                site.add_edge(page.name, dict(attributes)["href"])

    for page in DATA.glob("site/*"):
        Links().feed(page.read_text())
    expected = {page: " ".join(sorted(sources)) for page, sources in site.pred.items() if sources}
    assert pairs(run("reverse_links", "backlinks")) == expected


def test_pagerank(run):
    graph = networkx.read_edgelist(DATA / "links.txt", create_using=networkx.DiGraph)
    assert any(not links for links in graph.succ.values())
    expected = networkx.pagerank(graph, tol=1e-12)
    ranks = pairs(run("pagerank", "ranks/final"))
    shares = {page: float(rank) / len(graph) for page, rank in ranks.items()}
    assert shares == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("side", "output"), [("reduce", "joined"), ("map", "enriched")])
@pytest.mark.long
def test_join(run, sql, side, output):
    expected = sql("select orders.*, name, city from orders left join customers on id = customer")
    assert any(city is None for *_, city in expected)
    joined = pq.read_table(run(f"{side}_side_join", output)).to_pylist()
    assert sorted(tuple(row.values()) for row in joined) == sorted(expected)


def test_sessions(run, sql):
    expected = sql("""
        with starts as (
            select *, strftime('%s', time) - strftime('%s', lag(time, 1, time) over w) > 1800 as new
            from clicks window w as (partition by user order by time)
        ), numbered as (
            select *, sum(new) over (partition by user order by time) as session from starts
        )
        select user, datetime(min(time)), datetime(max(time)), count(*)
        from numbered group by user, session order by user, session
    """)
    assert sorted(csv_rows(run("sessions", "sessions"))) == as_text(expected)


def test_top_n(run, sql):
    expected = sql("""
        select product, cents, "order" from (
            select *, row_number() over (partition by product order by cents desc) as place
            from orders
        ) where place <= 3 order by product, place
    """)
    assert csv_rows(run("top_n", "top")) == as_text(expected)


def test_kmeans(run):
    (part,) = parts(run("kmeans", "centres"))
    centres = np.array([json.loads(line)["value"] for line in part])
    points = np.loadtxt(DATA / "points.csv", delimiter=",", skiprows=1)
    settled, _ = scipy.cluster.vq.kmeans2(points, np.array([[0.0, 0], [4, 1], [1, 4]]), iter=100)
    assert np.allclose(sorted(centres.tolist()), sorted(settled.tolist()), atol=0.05)
    assert np.allclose(scipy.cluster.vq.kmeans2(points, centres)[0], centres)


def first_of_each_cluster(lines):
    """By the exact share of 5-grams, in data where it does not matter what share is a match."""
    texts = [json.loads(line)["text"].lower().split() for line in lines]
    grams = [{tuple(words[n : n + 5]) for n in range(len(words) - 4)} for words in texts]

    def firsts(share):
        graph = networkx.empty_graph(len(lines))
        for (a, ours), (b, theirs) in combinations(enumerate(grams), 2):
            if len(ours & theirs) > share * len(ours | theirs):
                graph.add_edge(a, b)
        return sorted(map(min, networkx.connected_components(graph)))

    assert firsts(0.25) == firsts(0.9)
    return [lines[n] for n in firsts(0.9)]


@pytest.mark.long
def test_near_duplicates(run):
    expected = first_of_each_cluster(lines_of(DATA / "articles.jsonl"))
    assert parts(run("near_duplicates", "distinct")) == [expected] and len(expected) == 20


KILLED_HALF_WAY = """
import os, signal
from dataclasses import replace
import rayreduce as rr
from examples.near_duplicates import job

def dies(*_):
    os.kill(os.getpid(), signal.SIGKILL)

match, cluster, keep = job.jobs
rr.Pipeline(match, replace(cluster, reducer=dies), keep).run(
    "examples/data/articles.jsonl", "distinct", runner="inline"
)
"""


@pytest.mark.long
def test_near_duplicates_killed_half_way_and_resumed(run, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_HALF_WAY], cwd=tmp_path).returncode == -9
    command = [sys.executable, "-m", *command_of(EXAMPLES / "near_duplicates.py").split()]
    resumed = subprocess.run([*command, "--resume"], cwd=tmp_path, capture_output=True, text=True)
    assert "Kept stage 1 (match)" in resumed.stderr
    assert parts(tmp_path / "distinct") == [
        first_of_each_cluster(lines_of(DATA / "articles.jsonl"))
    ]


def numbered_words(start, stop):
    return " ".join(f"w{n}" for n in range(start, stop))


@pytest.mark.parametrize("split_size", [None, 6000])
def test_near_duplicates_join_in_chains_and_across_files(tmp_path, split_size):
    drifting = [numbered_words(n, n + 60) for n in range(0, 80, 2)]  # the ends share no word
    odd = ["", "too short to match", "Ça  va\tbien \\ très bien", " ça va bien \\ TRÈS\nbien "]
    texts = np.random.default_rng(0).permutation([*drifting, *odd, *odd, numbered_words(200, 260)])
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    (source := tmp_path / "in").mkdir()
    files = [lines[:20], [" "], ['{"text":\t"short"}'], lines[20:]]
    for number, some in enumerate(files):
        (source / f"{number}.jsonl").write_text("\n".join(some) + "\n\n", encoding="utf-8")
    job = rr.Pipeline(*(replace(each, split_size=split_size) for each in near_duplicates.job.jobs))
    result = job.run(source, tmp_path / "out", runner="inline")
    expected = first_of_each_cluster([*files[0], *files[2], *files[3]])
    assert [line for part in parts(tmp_path / "out") for line in part] == expected
    assert result.counters["documents"] == {"kept": 8, "removed": 42}


@pytest.mark.parametrize(("shared", "chance"), [(20, 0.053), (30, 0.772), (36, 0.9996)])
def test_near_duplicates_match_as_often_as_minhash_should(shared, chance):
    """Each pair has 40 5-grams in all."""
    starts = range(0, 50_000, 50)
    texts = [numbered_words(n, n + 4 + count) for n in starts for count in (40, shared)]
    keys, _ = near_duplicates.buckets(texts)
    pairs = np.array(keys).reshape(len(starts), 2, 14)
    assert (pairs[:, 0] == pairs[:, 1]).any(axis=1).mean() == pytest.approx(chance, abs=0.03)


@pytest.mark.system
def test_embeddings(run, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    vectors = pq.read_table(list(run("embeddings", "vectors").glob("part-*")))
    books = [line for book in DATA.glob("books/*.txt") for line in lines_of(book)]
    assert sorted(vectors["text"].to_pylist()) == sorted(books)

    from examples.embeddings import job

    texts = [
        "A cat sat on a mat.",
        "Rates fell.",
        "The kitten lay on the rug.",
        "Bonds got dearer.",
    ]
    (tmp_path / "texts").write_text("\n".join(texts * 5))
    capfd.readouterr()
    handles = [replace(job, split_size=30).submit(tmp_path / "texts", tmp_path / "first")]
    found = np.array(handles[0].result().to_arrow()["vector"].to_pylist())[:4]
    assert np.argsort(found @ found.T)[:, -2].tolist() == [2, 3, 0, 1]
    assert np.allclose(np.linalg.norm(found, axis=1), 1)
    handles.append(replace(job, split_size=30).submit(tmp_path / "texts", tmp_path / "second"))
    handles[1].result()
    slots = {a.slot for handle in handles for a in handle.attempts() if a.id.kind == "map"}
    assert capfd.readouterr().err.count("Loading") == len(slots)


def test_the_manual_gives_every_command():
    manual = (ROOT / "docs" / "examples.md").read_text()
    assert [each.name for each in EXAMPLES.glob("*.py") if command_of(each) not in manual] == []
