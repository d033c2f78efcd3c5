"""Running a query through a SQLAlchemy or an ADBC driver, without ever showing the password."""

import importlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from urllib.parse import quote, unquote, unquote_plus

import pyarrow as pa

from rayreduce.errors import RayReduceError

Params = Mapping[str, Any] | Sequence[Any] | None
Rows: TypeAlias = Sequence[Sequence[Any]] | pa.RecordBatch

_URL = re.compile(r"(?P<scheme>[\w+.-]+)://(?P<rest>.*)", re.DOTALL)
_OPTIONS = re.compile(r"^((?:[^?]*@)?[^?@:/]*(?::\d+)?(?:/[^?]*)?)(\?\w+=.*)", re.DOTALL)
_SECRET_OPTION = re.compile(r"(?i)[?&;]\w*(?:password|passwd|pwd|secret|token|key)\w*=([^&;]+)")
_FETCH_BYTES, _FIRST_ROWS, _MAX_ROWS = 1 << 20, 16, 1024


class Database:
    """A URL. `name` is the only form of it that may be shown."""

    def __init__(self, url: str) -> None:
        if not (match := _URL.fullmatch(url)):
            raise RayReduceError(
                "SqlInput reads a database URL, such as sqlite:///shop.db or "
                "postgresql://user@host/shop, and its input is not one."
            )
        self.scheme, rest = match["scheme"], match["rest"]
        self.dialect = self.scheme.partition("+")[0]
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
    def _failing(self, kind: type[Exception], doing: str, mend: str = "") -> Iterator[None]:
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
            raise kind(f"Cannot {doing} {self.name}: {self._hide(error)}{mend}") from None

    def _reach(self, stack: ExitStack, failure: type[Exception]) -> Any:
        if self.dialect == "sqlite" and not os.path.isfile(self._path):  # connecting would make it
            raise RayReduceError(
                f"There is no SQLite database at {self._path}. Write sqlite:///relative.db or "
                "sqlite:////absolute.db."
            )
        with self._failing(failure, "connect to", "\nCheck the URL, and that the server is up."):
            return self._connect(stack)

    def check(self) -> None:
        """Fail now if the database cannot be reached."""
        with ExitStack() as stack:
            self._reach(stack, RayReduceError)

    def query(
        self, sql: str, params: Params, bounds: Sequence[Any] = (), *, retry: bool = False
    ) -> Iterator[tuple[list[str], Rows]]:
        """The names of the result's columns and some of its rows, at least once.

        With `retry`, the database was reached before, so a failure to reach it may pass.
        """
        with ExitStack() as stack:
            connection = self._reach(stack, ConnectionError if retry else RayReduceError)
            with self._failing(RayReduceError, "run the query on", "\nCheck the query."):
                names, pieces = self._execute(stack, connection, sql, params, bounds)
                first = next(pieces, [])
            yield names, first
            with self._failing(ConnectionError, "finish reading"):
                for rows in pieces:
                    yield names, rows

    def quoted(self, identifier: str) -> str:
        marks = {"mysql": "``", "mariadb": "``", "bigquery": "``", "mssql": "[]"}
        opening, closing = tuple(marks.get(self.dialect, '""'))
        return opening + identifier.replace(closing, 2 * closing) + closing

    def literal(self, sql: str) -> str:
        """SQL in which nothing is to be taken for a parameter."""
        return sql.replace(":", r"\:")

    def bound(self, position: int, params: Params) -> str:
        """The placeholder of one of `query`'s bounds."""
        return f":rayreduce_{position}"

    def _connect(self, stack: ExitStack) -> Any:
        import sqlalchemy

        url = self._url
        if self.scheme == "postgres":  # as many hosts spell it
            url = url.replace("postgres", "postgresql", 1)
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, hide_parameters=True)
        return stack.enter_context(engine.connect())

    def _execute(
        self, stack: ExitStack, connection: Any, sql: str, params: Params, bounds: Sequence[Any]
    ) -> tuple[list[str], Iterator[Rows]]:
        import sqlalchemy

        if params and not isinstance(params, Mapping):
            raise RayReduceError("With SQLAlchemy, params is a dict for the query's :names.")
        values = dict(params or {}) | {f"rayreduce_{n}": bound for n, bound in enumerate(bounds)}
        streaming = connection.execution_options(stream_results=True, max_row_buffer=_MAX_ROWS)
        result = stack.enter_context(streaming.execute(sqlalchemy.text(sql), values))
        return list(result.keys()), _fetch(result)


def _fetch(result: Any) -> Iterator[Rows]:
    count = _FIRST_ROWS
    while rows := result.fetchmany(count):
        yield rows
        sample = rows[:: len(rows) // _FIRST_ROWS + 1]
        size = sum(len(v) if isinstance(v, str | bytes) else 8 for row in sample for v in row)
        count = max(1, min(_MAX_ROWS, _FETCH_BYTES * len(sample) // max(1, size)))


class _Adbc(Database):
    """`postgresql+adbc://...` and the like, whose drivers give Arrow."""

    def literal(self, sql: str) -> str:
        return sql

    def bound(self, position: int, params: Params) -> str:
        return f"${len(params or ()) + position + 1}" if self.dialect == "postgresql" else "?"

    def _connect(self, stack: ExitStack) -> Any:
        driver = importlib.import_module(f"adbc_driver_{self.dialect}.dbapi")
        is_file = self.dialect == "sqlite"
        uri = f"file:{quote(self._path)}?mode=ro" if is_file else self._url.replace("+adbc", "", 1)
        return stack.enter_context(driver.connect(uri))

    def _execute(
        self, stack: ExitStack, connection: Any, sql: str, params: Params, bounds: Sequence[Any]
    ) -> tuple[list[str], Iterator[Rows]]:
        if isinstance(params, Mapping):
            raise RayReduceError("With ADBC, params is a list for the query's ? or $1, $2, ...")
        cursor = stack.enter_context(connection.cursor())
        cursor.execute(sql, [*(params or ()), *bounds] or None)
        reader = cursor.fetch_record_batch()
        return reader.schema.names, iter(reader)


def database_at(url: str) -> Database:
    return (_Adbc if url.partition("://")[0].endswith("+adbc") else Database)(url)
