import os
import pickle
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from getpass import getuser
from glob import glob
from pathlib import Path
from select import select
from threading import Semaphore, Thread

import pyarrow as pa
import pytest
import sqlalchemy
from sqlalchemy.dialects.postgresql.base import PGDialect

import rayreduce as rr
from rayreduce.context import TaskContext
from rayreduce.formats.sql import retries as sql_retries
from rayreduce.formats.sql.databases import Database

from .helpers import items, largest_batch, values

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
CELLS = [tuple(row.values()) for row in ROWS]
COLUMNS = 'id integer, skewed bigint, price float, "odd: ""name"" %s; --" text'
INSERT = "INSERT INTO things VALUES (?, ?, ?, ?)"


def fill(cursor, mark):
    cursor.execute(f"CREATE TABLE things ({COLUMNS})")
    cursor.executemany(INSERT.replace("?", mark), CELLS)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("sql") / "a shop.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        fill(connection, "?")
    return f":///{path}"


@pytest.fixture(scope="module")
def postgresql():
    """Debian's PostgreSQL on loopback. It will not run as root."""
    programs = max(glob("/usr/lib/postgresql/*/bin"))
    user = "postgres" if os.geteuid() == 0 else None
    port = free_port()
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
            with connected(f"postgresql{url}") as cursor:
                fill(cursor, "%s")
            yield url
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(scope="module")
def mariadb(tmp_path_factory):
    """Debian's MariaDB on loopback."""
    folder, port = tmp_path_factory.mktemp("mariadb"), free_port()
    options = ["--no-defaults", f"--datadir={folder}/data", "--skip-name-resolve"]
    subprocess.run(["mariadb-install-db", *options], check=True, capture_output=True)
    (folder / "init").write_text(
        f"CREATE DATABASE shop;\nCREATE USER ada IDENTIFIED BY '{PASSWORD}';\n"
        "GRANT ALL ON *.* TO ada WITH GRANT OPTION;\n"
    )
    options += [f"--user={getuser()}", "--bind-address=127.0.0.1", f"--port={port}", "--socket=s"]
    options += [f"--init-file={folder}/init"]
    with subprocess.Popen(["/usr/sbin/mariadbd", *options], stderr=subprocess.PIPE) as server:
        try:
            assert any(b"ready for connections" in line for line in server.stderr)
            Thread(target=server.stderr.read, daemon=True).start()
            url = f"://ada:{SPELT}@127.0.0.1:{port}/shop"
            with connected(f"mariadb{url}") as cursor:
                cursor.execute("SET sql_mode = 'ANSI_QUOTES'")
                fill(cursor, "%s")
            yield url
        finally:
            server.kill()


@contextmanager
def connected(url):
    """A cursor of the test's own on a server, which commits each statement."""
    dialect, _, rest = url.partition("://")
    driver = "mysql+mysqlconnector" if "mariadb" in dialect else "postgresql+psycopg"
    engine = sqlalchemy.create_engine(f"{driver}://{rest}", poolclass=sqlalchemy.NullPool)
    with closing(engine.raw_connection()) as connection:
        connection.driver_connection.autocommit = True
        yield connection.cursor()


SERVERS = [
    pytest.param(scheme, marks=pytest.mark.system)
    for scheme in ("postgresql+psycopg", "postgresql+adbc", "mariadb+mysqlconnector")
]
on_servers = pytest.mark.parametrize("url", SERVERS, indirect=True)
on_postgresql = pytest.mark.parametrize("url", SERVERS[:2], indirect=True)
on_mariadb = pytest.mark.parametrize("url", SERVERS[2:], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite", "sqlite+adbc"], indirect=True)


@pytest.fixture(params=["sqlite", "sqlite+adbc", *SERVERS])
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
    if "mariadb" in url:  # which finishes a recursive query before it sends a row
        query = f"SELECT seq AS n, '{'x' * 1000}' AS text FROM seq_1_to_10000000000"
        url += "?use_pure=true"  # the C extension reads to the end when it is closed
    with closing(items(rr.SqlInput(query), url)) as batches:
        assert next(iter(next(batches)))[1]["n"] == 1


def test_a_job_keeps_the_password_out_of_its_records_and_history(url, tmp_path, monkeypatch):
    def mapper(_, row):
        yield rr.context().input_file, 1

    monkeypatch.setenv("RAYREDUCE_HOME", str(tmp_path / "home"))
    job = rr.Job(
        input_format=rr.SqlInput("SELECT * FROM things", "id"),
        mapper=mapper,
        reducer=rr.Sum(),
        split_size=9000,
    )
    result = job.run(url, tmp_path / "out", runner="inline")
    assert list(result.records()) == [(url.replace(f":{SPELT}", ""), "200")]
    assert result.counters["job"]["maps"] == 3
    kept = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert kept and not any(b"s3cret" in path.read_bytes() for path in kept)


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


@pytest.mark.system
def test_postgresql_through_adbc_cuts_its_batches_by_bytes(postgresql):
    query = "SELECT repeat('x', 100000 * (n / 5000)) AS x FROM generate_series(1, 5200) n"
    cells = pa.array([""] * 4999 + ["x" * 100_000] * 201)
    url = f"postgresql+adbc{postgresql}"
    assert largest_batch(rr.SqlInput(query), url, cells, 16 << 20) < 4 << 20


def check_splits(url, query, column, params=None):
    """Each id comes once, and no map has most of them. Returns each map's rows."""
    format = rr.SqlInput(query, column, params=params)
    parts = [rows_in(format, [split]) for split in format.cut(*format.find(url), 2000)]
    assert sorted(row["id"] for part in parts for row in part) == list(range(200))
    assert max(map(len, parts)) < 120
    return parts


@on_postgresql
@pytest.mark.parametrize(
    "value",
    [
        "id * 0.10 + 1e20",
        "(enum_range(NULL::mood))[id % 4 + 1]",
        "md5(id::text)::uuid",
        "id::real / 3",
        "id::money",
        "'10.0.0.0'::inet + id",
        "make_interval(years => id % 2, days => (1 - id % 2) * 361, hours => id)",
        "timestamptz '2020-01-01' + id * interval '1 microsecond'",
        "ARRAY[id % 3, id]",
        "concat('$1 '' \\ %s ', id)",
    ],
)
def test_postgresql_splits_by_any_type_that_sorts(url, value):
    with connected(url) as cursor:
        cursor.execute("DROP TYPE IF EXISTS mood; CREATE TYPE mood AS ENUM ('z', 'a', 'y', 'b')")
    query = f"SELECT id, {value} AS v FROM things"
    check_splits(url, query, "v")
    mark, params = ("$1", [0]) if "adbc" in url else (":least", {"least": 0})
    check_splits(url, f"{query} WHERE id >= {mark}", "v", params)


@on_mariadb
def test_mysql_splits_by_an_enum(url):
    with connected(url) as cursor:
        cursor.execute("CREATE TABLE moods (id integer, mood ENUM('b', 'y', 'a', 'z'))")
        cursor.execute("INSERT INTO moods SELECT id, id % 4 + 1 FROM things")
    check_splits(url, "SELECT * FROM moods", "mood")


@on_sqlite
def test_sqlite_splits_by_a_column_of_several_types(url):
    query = "SELECT id, CASE id % 3 WHEN 0 THEN id WHEN 1 THEN id / 3.0 ELSE 'n' || id END AS v"
    check_splits(url, f"{query} FROM things", "v")


NUMBERS = "WITH RECURSIVE r(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM r WHERE n < 4999) "


@on_sqlite
@pytest.mark.parametrize("split_by", [None, "n"])
def test_sqlites_sparse_columns_keep_their_types(url, split_by):
    late = {"text": "'x'", "real": "1.5", "blob": "x'ff'", "whole": "7"}
    columns = ", ".join(f"CASE n WHEN 3000 THEN {v} END AS {name}" for name, v in late.items())
    query = f"{NUMBERS} SELECT n, {columns}, NULL AS never FROM r ORDER BY n DESC -- the end"
    expected = [{"n": n, **dict.fromkeys([*late, "never"])} for n in range(5000)]
    expected[3000].update(text="x", real=1.5, blob=b"\xff", whole=7)
    format = rr.SqlInput(query, split_by)
    for size in 400_000, 4_000_000:
        assert values(format, url, size) == (expected if split_by else expected[::-1])
    if "adbc" in url:
        assert len({batch.values.type for batch in items(format, url, 100_000, batches=True)}) == 1


@pytest.mark.parametrize(("split_by", "other"), [(None, "''"), ("n", "''"), ("n", "x''")])
def test_adbc_keeps_every_digit_of_reals_in_a_column_of_text(sqlite, split_by, other):
    query = f"{NUMBERS} SELECT n, CASE n WHEN 1 THEN {other} ELSE n + 1e6 / 3 END AS price FROM r"
    found = values(rr.SqlInput(query, split_by), f"sqlite+adbc{sqlite}", 40_000)
    prices = [float(row["price"]) for row in found if row["n"] != 1]
    assert prices == [n + 1e6 / 3 for n in range(5000) if n != 1]


@pytest.mark.parametrize("split_by", [None, "n"])
def test_adbc_does_not_round_a_large_integer_among_reals(sqlite, split_by):
    query = f"SELECT 0 AS n, 0.5 AS x UNION ALL SELECT 1, {2**53 + 1}"
    found = values(rr.SqlInput(query, split_by), f"sqlite+adbc{sqlite}")
    assert [row["x"] for row in found] == ["0.5", str(2**53 + 1)]


def test_adbc_finds_columns_that_a_subquery_would_rename(sqlite):
    query = f"{NUMBERS} SELECT n COLLATE BINARY, true, NULL AS never FROM r"
    found = values(rr.SqlInput(query), f"sqlite+adbc{sqlite}")
    assert list(found[7].values()) == [7, 1, None]


def test_adbc_splits_a_sqlite_query_of_over_a_thousand_columns(sqlite):
    query = f"SELECT {', '.join(f'{n} AS c{n}' for n in range(1100))}"
    [row] = values(rr.SqlInput(query, "c0"), f"sqlite+adbc{sqlite}")
    assert list(row.values()) == list(range(1100))


def test_adbc_widens_a_sqlite_column_or_says_how_to(sqlite):
    query = f"{NUMBERS} SELECT n, CASE n WHEN 3000 THEN 0.5 ELSE 1 END AS price FROM r"
    found = values(rr.SqlInput(query, "n"), f"sqlite+adbc{sqlite}")
    assert sum(row["price"] for row in found) == 4999.5
    with pytest.raises(rr.RayReduceError, match="CAST the column"):
        values(rr.SqlInput(query), f"sqlite+adbc{sqlite}")


@pytest.mark.system
@pytest.mark.parametrize("split_by", ["id", "ID", "lower", "Mixed"])
def test_names_that_sqlalchemy_folds_can_be_split_by(postgresql, split_by, monkeypatch):
    """PostgreSQL stands in for Oracle, whose upper-case names SQLAlchemy gives in lower case."""
    monkeypatch.setattr(PGDialect, "requires_name_normalize", True)
    query = 'SELECT id AS "ID", id AS "lower", id AS "Mixed" FROM things'
    [row, *_], *_ = check_splits(f"postgresql+psycopg{postgresql}", query, split_by)
    assert list(row) == ["id", "lower", "Mixed"]
    assert set(map(type, row)) == {str}


def test_oracles_names_are_unfolded_by_its_dialect():
    oracle = Database("oracle+oracledb://ada@127.0.0.1/shop")
    assert list(map(oracle.stored_name, ["id", "Mixed", "LEVEL"])) == ["ID", "Mixed", "LEVEL"]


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


class Relay:
    """Stands between a client and a server, and breaks their connections when it is told to."""

    def __init__(self, url):
        self._port = sqlalchemy.make_url(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._port}/", f":{self._listener.getsockname()[1]}/")
        if "mariadb" in url:  # the C extension would hold the GIL while it waits for the relay
            self.url += "?use_pure=true"
        self.is_down = False
        self.cut_at = None
        """Bytes that end the first connection to carry them, either way, before they arrive."""
        Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        address = "127.0.0.1", self._port
        with client, socket.create_connection(address) as server, suppress(OSError):
            while not self.is_down:
                source = select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if self.cut_at and self.cut_at in data:
                    self.cut_at = None
                    return
                (server if source is client else client).sendall(data)


@pytest.fixture
def relay(url):
    with closing(Relay(url)) as relay:
        yield relay


class Task(TaskContext):
    """A task that calls the next of `steps` each time it begins to wait, and may wait no more."""

    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)

    def set_status(self, status=""):
        super().set_status(status)
        if status:
            assert self.steps, status
            self.steps.pop(0)()


@contextmanager
def waiting(*steps):
    task = Task(*steps)
    with task.active():
        yield task
    assert not task.steps


def nothing():
    pass


def rows_in(format, splits):
    return [row for split in splits for batch in format.reader(split) for _, row in batch]


@on_servers
@pytest.mark.parametrize(
    "moment", [b"1 = 0", b"COUNT", b"MIN", b"ROW_NUMBER", b"IS NULL", b">=", b"it's 5"]
)
def test_a_query_that_is_cut_before_its_first_row_runs_again(relay, moment):
    relay.cut_at = moment
    with waiting(nothing) as task:
        found = values(rr.SqlInput("SELECT * FROM things", "skewed"), relay.url, 5000)
    assert by_id(found) == ROWS
    assert task.status == ""


@on_servers
def test_a_job_that_is_cut_among_its_rows_has_each_once(relay, tmp_path):
    count, relay.cut_at = 40_000, b"row 39000"
    numbers = f"generate_series(1, {count}) seq" if "postgres" in relay.url else f"seq_1_to_{count}"
    query = f"SELECT seq, CONCAT(REPEAT('row ', 200), seq) AS text FROM {numbers}"
    job = rr.Job(lambda _, row: [(row["seq"], 1)], input_format=rr.SqlInput(query))
    result = job.run(relay.url, tmp_path / "out", runner="inline")
    assert [int(key) for key, _ in result.records()] == list(range(1, count + 1))
    assert result.counters["job"]["failed_attempts"] == 1


@on_servers
def test_an_outage_is_waited_out_unless_it_lasts_or_the_job_is_cancelled(relay, monkeypatch):
    format = rr.SqlInput("SELECT * FROM things")
    splits = pickle.loads(pickle.dumps(format.find(relay.url)))
    relay.is_down = True
    with waiting(nothing, nothing, lambda: setattr(relay, "is_down", False)):
        assert by_id(rows_in(format, splits)) == ROWS

    relay.is_down = True
    with waiting(lambda: rr.context().cancel()), pytest.raises(rr.JobCancelled):
        rows_in(format, splits)

    monkeypatch.setattr(sql_retries, "OUTAGE_SECONDS", 0)
    with waiting(nothing), pytest.raises(ConnectionError, match="Cannot connect") as caught:
        rows_in(format, splits)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.fixture
def guest(url):
    """The URL of a user who may have one connection."""
    limit = "CONNECTION LIMIT 1" if "postgres" in url else "WITH MAX_USER_CONNECTIONS 1"
    with connected(url) as cursor:
        cursor.execute(f"CREATE USER guest {password_is(url, PASSWORD)} {limit}")
        cursor.execute("GRANT SELECT ON things TO guest")
        yield url.replace("ada", "guest")
        cursor.execute("REVOKE SELECT ON things FROM guest")
        cursor.execute("DROP USER guest")


def password_is(url, password):
    return f"{'PASSWORD' if 'postgres' in url else 'IDENTIFIED BY'} '{password}'"


@on_servers
def test_a_full_server_is_waited_for_longer_than_an_outage(guest, monkeypatch):
    monkeypatch.setattr(sql_retries, "OUTAGE_SECONDS", 0)
    format, waits = rr.SqlInput("SELECT * FROM things", "id"), Semaphore(0)

    def read():
        with Task(*[waits.release] * 100).active():
            return values(format, guest, 5000)

    with ThreadPoolExecutor() as pool:
        with connected(guest):
            reading = pool.submit(read)
            reading.add_done_callback(lambda _: waits.release(3))
            for _ in range(3):
                waits.acquire()
        assert reading.result() == ROWS


@on_servers
def test_a_wrong_password_fails_at_once_even_in_a_map(url, guest):
    format = rr.SqlInput("SELECT * FROM things")
    splits = format.find(guest)
    with connected(url) as cursor:
        cursor.execute(f"ALTER USER guest {password_is(url, 'another')}")
    for read in lambda: format.find(guest), lambda: rows_in(format, splits):
        with waiting(), pytest.raises(rr.RayReduceError, match="Cannot connect"):
            read()


def test_a_wrong_query_fails_at_once(url):
    query = "SELECT nope, 'too many connections', 'deadlock detected' FROM things"
    with waiting(), pytest.raises(rr.RayReduceError, match="Check the query"):
        values(rr.SqlInput(query), url)


@pytest.mark.long
@on_sqlite
def test_a_locked_sqlite_file_is_waited_for(url):
    script = (
        "import sqlite3, sys; writer = sqlite3.connect(sys.argv[1]); "
        "writer.execute('BEGIN EXCLUSIVE'); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, url.partition(":///")[2]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with waiting(writer.communicate):
            assert values(rr.SqlInput("SELECT * FROM things"), url) == ROWS


def test_no_more_maps_connect_than_max_connections(url):
    for limit, maps in (None, 64 if "sqlite" in url else 8), (1, 1), (70, 70):
        format = rr.SqlInput("SELECT * FROM things", "id", max_connections=limit)
        assert len(format.cut(*format.find(url), 1)) == maps


@pytest.mark.parametrize("limit", [0, 2.0, "8", True])
def test_max_connections_is_a_count(limit):
    with pytest.raises(rr.RayReduceError, match="max_connections"):
        rr.SqlInput("SELECT 1", max_connections=limit)


@on_mariadb
def test_mysql_waits_for_a_slow_mapper(url):
    [row] = values(rr.SqlInput("SELECT @@net_write_timeout AS seconds"), url)
    assert row["seconds"] > 3600
