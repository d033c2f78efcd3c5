"""Running a query through a SQLAlchemy driver, without ever showing the password."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote, unquote_plus

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.sql.retries import ServerFull, retried
from rayreduce.formats.streams import unweighed_rows
from rayreduce.records.weights import weight

Params = Mapping[str, Any] | Sequence[Any] | None
Rows: TypeAlias = Sequence[Sequence[Any]] | pa.RecordBatch

_URL = re.compile(r"(?P<scheme>[\w+.-]+)://(?P<rest>.*)", re.DOTALL)
_OPTIONS = re.compile(r"^((?:[^?]*@)?[^?@:/]*(?::\d+)?(?:/[^?]*)?)(\?\w+=.*)", re.DOTALL)
_SECRET_OPTION = re.compile(r"(?i)[?&;]\w*(?:password|passwd|pwd|secret|token|key)\w*=([^&;]+)")
_FETCH_BYTES, _FEW_ROWS, _MAX_ROWS = 1 << 20, 16, 1024
_STREAMING_DIALECTS = "sqlite", "mysql", "mariadb"

# Failures are told apart by their text, since libpq gives no code for one to connect.
_FULL = re.compile(
    r"(?i)too many (connections|clients)|remaining connection slots"
    r"|max_user_connections|max_client_conn|ORA-(00018|00020|12516|12519|12520)"
)
_STARTING = re.compile(r"the database system is ")  # starting up, shutting down, in recovery mode
_DENIED = re.compile(
    r"(?i)(authentication|login) failed|no password supplied|(access|permission) denied|pg_hba"
    r"|not (allowed|permitted) to|does not exist|unknown database|ORA-01017"
)
_CONFLICT = re.compile(r"(?i)database is locked|deadlock (detected|found)|conflict with recovery")


class Survey(NamedTuple):
    """What planning has learnt of a query's whole result."""

    rows: int
    example: str | None = None
    """A SELECT of one row with the columns' names and types, for a driver that guesses them."""
    cells: tuple[str, ...] = ()
    """For such a driver, an expression for each column, which converts its values to its type."""


class Database:
    """A database, given by its URL. `name` is the only form of the URL that is safe to show."""

    def __init__(self, url: str) -> None:
        if not (match := _URL.fullmatch(url)):
            raise RayReduceError(
                "SqlInput reads a database URL, such as sqlite:///shop.db or "
                "postgresql://user@host/shop, and its input is not one."
            )
        self.scheme, rest = match["scheme"], match["rest"]
        self.dialect = self.scheme.partition("+")[0]
        self._was_reached = False
        self._secrets = _SECRET_OPTION.findall(rest) + _SECRET_OPTION.findall(unquote_plus(rest))
        if self.dialect == "sqlite":
            self._path = os.path.abspath(rest.partition("?")[0].removeprefix("/"))
            self.name = self._url = f"{self.scheme}:///{self._path}"
            return
        # A driver would take what follows a bare @ or / in a password for the host, and show it.
        rest = _OPTIONS.sub(lambda match: match[1] + match[2].replace("@", "%40"), rest)
        login, at, place = rest.rpartition("@")
        user, colon, password = login.partition(":")
        spelt = quote(unquote(password), safe="")
        self._secrets += [password, unquote(password), spelt, *_SECRET_OPTION.findall(rest)]
        self._url = f"{self.scheme}://{user.replace('@', '%40')}{colon}{spelt}{at}{place}"
        self.name = f"{self.scheme}://{user}{at}{re.split('[?;]', place)[0]}"

    def __repr__(self) -> str:
        return self.name

    def _hide(self, error: BaseException) -> str:
        text = str(getattr(error, "orig", None) or error).strip()
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        return text

    @contextmanager
    def _failing(self, doing: str, judge: Callable[[str], Exception]) -> Iterator[None]:
        """Replace a driver's error with the one that `judge` makes of its message."""
        try:
            yield
        except (RayReduceError, MemoryError):
            raise
        except ImportError as error:
            raise RayReduceError(
                f"Reading {self.name} needs the package {error.name or self._hide(error)}. Install "
                "it where the job runs; rayreduce[sql] brings SQLAlchemy, but no driver."
            ) from None
        except Exception as error:
            raise judge(f"Cannot {doing} {self.name}: {self._hide(error)}") from None

    def _connect_error(self, message: str) -> Exception:
        if _FULL.search(message):
            return ServerFull(message)
        # A server that has never answered is more likely a wrong URL than an outage.
        if _STARTING.search(message) or (self._was_reached and not _DENIED.search(message)):
            return ConnectionError(message)
        return RayReduceError(f"{message}\nCheck the URL, and that the server is up.")

    def _query_error(self, connection: Any, message: str) -> Exception:
        first_line = message.partition("\n")[0]  # the others may quote the query
        if _CONFLICT.search(first_line) or not self._is_alive(connection):
            return ConnectionError(message)
        return RayReduceError(f"{message}\nCheck the query.")

    def _read_error(self, message: str) -> Exception:
        return ConnectionError(message)

    def _is_alive(self, connection: Any) -> bool:
        try:
            self._ping(connection)
        except Exception:
            return False
        return True

    def _reach(self, stack: ExitStack) -> Any:
        if self.dialect == "sqlite" and not os.path.isfile(self._path):  # connecting would make it
            raise RayReduceError(
                f"There is no SQLite database at {self._path}. Write sqlite:///relative.db or "
                "sqlite:////absolute.db."
            )
        with self._failing("connect to", self._connect_error):
            connection = self._connect(stack)
        self._was_reached = True
        return connection

    def check(self) -> None:
        """Fail now if the database cannot be reached."""
        with ExitStack() as stack:
            retried(lambda: self._reach(stack))

    def query(
        self, sql: str, params: Params, bounds: Sequence[Any] = ()
    ) -> Generator[tuple[list[str], Rows], None, None]:
        """Run a query, and yield (column names, some rows) at least once.

        The query is retried only until it gives a row. A second run may give its rows in another
        order, so after that the task's whole attempt fails, and its output is dropped.
        """

        def start() -> tuple[ExitStack, list[str], Rows, Iterator[Rows]]:
            with ExitStack() as stack:
                connection = self._reach(stack)
                with self._failing("run the query on", partial(self._query_error, connection)):
                    names, pieces = self._execute(stack, connection, sql, params, bounds)
                    first = next(pieces, [])
                return stack.pop_all(), names, first, pieces

        stack, names, first, pieces = retried(start)
        with stack:
            yield names, first
            with self._failing("finish reading", self._read_error):
                for rows in pieces:
                    yield names, rows

    def rows(
        self, sql: str, params: Params, bounds: Sequence[Any], survey: Survey | None
    ) -> Iterator[tuple[list[str], Rows]]:
        """Like `query`, for the rows that the job reads. `survey` describes the whole query."""
        return self.query(sql, params, bounds)

    def ask(self, sql: str, params: Params) -> tuple[list[str], list[Sequence[Any]]]:
        """The names and all the rows of a small result."""
        pieces = list(self.query(sql, params))
        return pieces[0][0], [row for _, rows in pieces for row in _tuples(rows)]

    def survey(self, sql: str, params: Params, names: list[str]) -> Survey:
        """Scan a query's whole result for what its readers need to know."""
        _, [(count,)] = self.ask(f"SELECT COUNT(*) FROM ({sql}\n) q", params)
        return Survey(count)

    def stored_name(self, name: str) -> str:
        """A column's name as the database has it. SQLAlchemy gives Oracle's ID as id."""
        import sqlalchemy

        dialect: Any = sqlalchemy.make_url(self._sqlalchemy_url).get_dialect()()
        return str(dialect.denormalize_name(name) if dialect.requires_name_normalize else name)

    def quoted(self, identifier: str) -> str:
        marks = {"mysql": "``", "mariadb": "``", "bigquery": "``", "mssql": "[]"}
        opening, closing = tuple(marks.get(self.dialect, '""'))
        return opening + identifier.replace(closing, 2 * closing) + closing

    def literal(self, sql: str) -> str:
        """Escape `sql` so that nothing in it is taken for a parameter."""
        return sql.replace(":", r"\:")

    def as_compared(self, column: str) -> str:
        """An expression that sorts a column as `<` compares it."""
        return column

    def as_bound(self, column: str) -> str:
        """An expression for a column's value, in the form that `bind` takes.

        Python would change the order of some of PostgreSQL's types, such as intervals.
        """
        return f"CAST({column} AS text)" if self.dialect == "postgresql" else column

    def bind(self, bounds: list[Any]) -> tuple[list[str], list[Any]]:
        """The SQL that stands for each bound, and the `bounds` to give to `query`."""
        return [f":rayreduce_{n}" for n in range(len(bounds))], bounds

    @property
    def _sqlalchemy_url(self) -> str:
        return re.sub("^postgres:", "postgresql:", self._url)  # as many hosts spell it

    def _engine(self, **connect_args: Any) -> Any:
        import sqlalchemy

        return sqlalchemy.create_engine(
            self._sqlalchemy_url,
            poolclass=sqlalchemy.NullPool,
            hide_parameters=True,
            connect_args=connect_args,
        )

    def _connect(self, stack: ExitStack) -> Any:
        return closed_with(stack, self._engine().connect())

    def _ping(self, connection: Any) -> None:
        if connection.invalidated:
            raise ConnectionError
        connection.rollback()
        connection.dialect.do_ping(connection.connection.dbapi_connection)

    def _execute(
        self, stack: ExitStack, connection: Any, sql: str, params: Params, bounds: Sequence[Any]
    ) -> tuple[list[str], Iterator[Rows]]:
        import sqlalchemy

        if params and not isinstance(params, Mapping):
            raise RayReduceError("With SQLAlchemy, params is a dict for the query's :names.")
        values = dict(params or {}) | {f"rayreduce_{n}": bound for n, bound in enumerate(bounds)}
        streaming = connection.execution_options(stream_results=True, max_row_buffer=_MAX_ROWS)
        result = closed_with(stack, streaming.execute(sqlalchemy.text(sql), values))
        fetch = _fetch_from_stream if self.dialect in _STREAMING_DIALECTS else _fetch_from_server
        return list(result.keys()), fetch(result)


def closed_with(stack: ExitStack, resource: Any) -> Any:
    """Close `resource` with `stack`, ignoring errors, which would hide the original one."""

    def close() -> None:
        with suppress(Exception):
            resource.close()

    stack.callback(close)
    return resource


def _tuples(rows: Rows) -> Iterable[Sequence[Any]]:
    if isinstance(rows, pa.RecordBatch):
        return zip(*(column.to_pylist() for column in rows.columns), strict=True)
    return list(rows)


def _fetch_from_server(result: Any) -> Iterator[Rows]:
    """Each fetch is a round trip, so it asks for as many rows as the last ones suggest."""
    count, most = _FEW_ROWS, min(_MAX_ROWS, unweighed_rows())
    while rows := result.fetchmany(count):
        yield rows
        sample = [tuple(row) for row in rows[:: len(rows) // _FEW_ROWS + 1]]
        count = max(1, min(most, _FETCH_BYTES * len(sample) // weight(sample)))


def _fetch_from_stream(result: Any) -> Iterator[Rows]:
    """A fetch costs no round trip, so each row is weighed before the next is asked for.

    SQLAlchemy holds the first row. It would add nothing to the others but its time.
    """
    if not (rows := result.fetchmany(1)):
        return
    rest = chain(rows, iter(result.cursor.fetchone, None))
    while True:
        rows, size = [], 0
        for row in islice(rest, _MAX_ROWS):
            rows.append(row)
            # Counts the lengths of text and bytes.
            if (size := size + sum(map(length_hint, row))) >= _FETCH_BYTES:
                break
        if not rows:
            return
        yield rows


class MySql(Database):
    """MySQL and MariaDB, which send a whole result without waiting to be asked for more."""

    def as_compared(self, column: str) -> str:
        return f"COALESCE({column})"  # a bare ENUM sorts by position, but compares as text

    @property
    def _is_connector(self) -> bool:
        return self.scheme.endswith("+mysqlconnector")

    def _engine(self, **connect_args: Any) -> Any:
        if not self._is_connector:
            return super()._engine(**connect_args)
        # SQLAlchemy has this driver buffer every result: early releases by an option of the
        # connection, and later ones by cursors of their own, of which one can stream.
        engine = super()._engine(**connect_args, buffered=False)
        if engine.dialect.execution_ctx_cls.__module__.endswith(".mysqlconnector"):
            engine.dialect.supports_server_side_cursors = True
        return engine

    def _execute(
        self, stack: ExitStack, connection: Any, sql: str, params: Params, bounds: Sequence[Any]
    ) -> tuple[list[str], Iterator[Rows]]:
        with suppress(Exception):  # by default, the server hangs up on a mapper that takes 60 s
            connection.exec_driver_sql("SET SESSION net_write_timeout = 86400")
        names, pieces = super()._execute(stack, connection, sql, params, bounds)
        if self._is_connector:  # its cursor will not close while it has unread rows
            stack.callback(connection.invalidate)
        return names, pieces
