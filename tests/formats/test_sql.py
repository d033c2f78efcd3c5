import glob
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pytest

import rayreduce as rr

from .helpers import items, values

PASSWORD = "s3cret/pass"
SPELT = "s3cret%2Fpass"
ODD = 'odd: "name" %s; --'
ROWS = [
    {
        "id": n,
        "skewed": None if n % 7 == 0 else 2 ** (n % 40),
        "price": None if n == 5 else n / 4,
        ODD: None if n % 11 == 0 else f"it's {n % 13}",
    }
    for n in range(200)
]


def fill(connection, mark):
    columns = 'id integer, skewed bigint, price float, "odd: ""name"" %s; --" text'
    connection.execute(f"CREATE TABLE things ({columns})")
    insert = f"INSERT INTO things VALUES ({', '.join([mark] * 4)})"
    connection.cursor().executemany(insert, [tuple(row.values()) for row in ROWS])
    connection.commit()


@pytest.fixture(scope="module")
def sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("sql") / "a shop.db"
    with closing(sqlite3.connect(path)) as connection:
        fill(connection, "?")
    return f":///{path}"


@pytest.fixture(scope="module")
def postgresql():
    """Debian's PostgreSQL on loopback. It will not run as root."""
    import psycopg

    programs = max(glob.glob("/usr/lib/postgresql/*/bin"))
    user = "postgres" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [f"{programs}/{program}", "-D", "data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(PASSWORD)
        run("initdb", "-U", "ada", "-A", "scram-sha-256", "--pwfile=password", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            url = f"://ada:{SPELT}@127.0.0.1:{port}/postgres"
            with psycopg.connect(f"postgresql{url}") as connection:
                fill(connection, "%s")
            yield url
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(
    params=[
        "sqlite",
        "sqlite+adbc",
        pytest.param("postgresql+psycopg", marks=pytest.mark.system),
        pytest.param("postgresql+adbc", marks=pytest.mark.system),
    ]
)
def url(request):
    return request.param + request.getfixturevalue(request.param.partition("+")[0])


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.parametrize("split_by", [None, "id", "skewed", "price", ODD])
def test_every_row_comes_once_nulls_included(url, split_by):
    format = rr.SqlInput("SELECT * FROM things -- all of them", split_by)
    assert by_id(values(format, url)) == by_id(values(format, url, 5000, batches=True)) == ROWS
    splits = format.cut(*format.find(url), 5000)
    sizes = [sum(map(len, format.reader(split))) for split in splits]
    assert max(sizes) <= 70 if split_by else sizes == [200]


def test_the_order_is_the_same_at_every_split_size(url):
    format = rr.SqlInput("SELECT * FROM things ORDER BY id DESC;", "price")
    assert values(format, url, 4000) == values(format, url) == [ROWS[5], *ROWS[:5], *ROWS[6:]]


def test_values_are_bound_and_text_is_left_alone(url):
    mark = ":text" if "adbc" not in url else "?" if "sqlite" in url else "$1"
    query = f"SELECT id FROM things WHERE id < 9 AND 'it''s' = {mark}"
    for text, count in ("it's", 9), ("x' OR '1'='1", 0):
        format = rr.SqlInput(query, "id", params=[text] if "adbc" in url else {"text": text})
        assert len(values(format, url, 100)) == count
    format = rr.SqlInput("SELECT id, 'at :noon, 5%' AS note FROM things WHERE id < 4", "id")
    assert values(format, url, 100)[3] == {"id": 3, "note": "at :noon, 5%"}


@pytest.mark.parametrize(
    ("query", "split_by", "message"),
    [
        ("SELECT * FROM nothing_here", None, "nothing_here"),
        ("SELECT id FROM things", "idd", r"no column 'idd'.*\['id'\]"),
        ("SELECT id, id FROM things", None, "two columns 'id'"),
    ],
)
def test_a_wrong_query_is_explained_without_the_password(url, query, split_by, message):
    with pytest.raises(rr.RayReduceError, match=message) as caught:
        values(rr.SqlInput(query, split_by), url)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_huge_result_is_streamed(url):
    query = (
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 1e10) "
        "SELECT n, '" + "x" * 1000 + "' AS text FROM r"
    )
    with closing(items(rr.SqlInput(query), url)) as batches:
        assert next(iter(next(batches)))[1]["n"] == 1


def test_a_job_keeps_the_password_out_of_its_records_and_history(url, tmp_path):
    def mapper(_, row):
        yield rr.context().input_file, 1

    job = rr.Job(
        input_format=rr.SqlInput("SELECT * FROM things", "id"),
        mapper=mapper,
        reducer=rr.Sum(),
        split_size=9000,
    )
    result = job.run(url, tmp_path / "out", runner="inline")
    assert list(result.records()) == [(url.replace(f":{SPELT}", ""), "200")]
    assert result.counters["job"]["maps"] == 3
    kept = [path for path in Path(os.environ["RAYREDUCE_HOME"]).rglob("*") if path.is_file()]
    assert not any(b"s3cret" in path.read_bytes() for path in kept)


@pytest.mark.system
def test_postgresqls_own_types_split_and_arrive(postgresql):
    query = (
        "SELECT md5(id::text)::uuid AS u, DATE '2020-01-01' + id AS d, id * 0.10 AS m FROM things"
    )
    whole = values(rr.SqlInput(query), f"postgresql+psycopg{postgresql}")
    for column in "udm":
        for batches in False, True:
            format = rr.SqlInput(query, column)
            found = values(format, f"postgresql+psycopg{postgresql}", 5000, batches=batches)
            assert found == sorted(whole, key=lambda row: row[column])


@pytest.mark.parametrize(
    "scheme", ["postgresql+psycopg", "postgresql+adbc", "nosuch", "nosuch+adbc"]
)
@pytest.mark.parametrize(
    "rest",
    [
        "ada:s3cret@{}/shop",
        "ada:s3cret@s3cret@{}/shop",
        "ada:s3cret/%zz:?@{}/shop",
        "{}/shop?user=ada&password=s3cret@x",
    ],
)
def test_a_failure_to_connect_never_shows_the_password(scheme, rest):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"{scheme}://" + rest.format(f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(rr.RayReduceError, match=r"127\.0\.0\.1") as caught:
            rr.SqlInput("SELECT 1").find(url)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_sqlite_file_is_not_made(tmp_path):
    with pytest.raises(rr.RayReduceError, match="no SQLite database"):
        rr.SqlInput("SELECT 1").find(f"sqlite:///{tmp_path}/none.db")
    assert not list(tmp_path.iterdir())
