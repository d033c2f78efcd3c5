"""Databases behind ADBC drivers, which give Arrow: `postgresql+adbc://...` and the like."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayreduce.errors import RayReduceError
from rayreduce.formats.sql.databases import Database, Params, Rows, Survey, closed_with
from rayreduce.formats.streams import task_memory
from rayreduce.records.arrays import to_numpy, zero_filled
from rayreduce.sizes import MiB

# These databases write their own bounds as literals. A value that came back through Arrow would
# have lost its type: a NUMERIC or an enum would be bound as text.
_LITERAL_FUNCTIONS = {"postgresql": "quote_literal", "sqlite": "quote"}

_POSTGRESQL_BATCH_BYTES = 16 * MiB  # the driver's default
_SQLITE_BATCH_ROWS = 1024  # the driver's default
_ROUNDED = r"^-?\d\.\d{6}e[+-]\d+$"  # how the driver prints a real in a column of text
_TABLE = "rayreduce_rows"
# A value of each type, narrowest first.
_SQLITE_EXAMPLES = {"integer": "0", "real": "0.0", "text": "''", "blob": "x'00'"}


class Adbc(Database):
    def stored_name(self, name: str) -> str:
        return name

    def literal(self, sql: str) -> str:
        return sql

    def as_bound(self, column: str) -> str:
        function = _LITERAL_FUNCTIONS.get(self.dialect)
        return f"{function}({column})" if function else column

    def bind(self, bounds: list[Any]) -> tuple[list[str], list[Any]]:
        if self.dialect in _LITERAL_FUNCTIONS:
            return list(map(str, bounds)), []
        return ["?"] * len(bounds), bounds

    def _uri(self) -> str:
        return self._url.replace("+adbc", "", 1)

    def _connect(self, stack: ExitStack) -> Any:
        driver = importlib.import_module(f"adbc_driver_{self.dialect}.dbapi")
        return closed_with(stack, driver.connect(self._uri()))

    def _ping(self, connection: Any) -> None:
        with suppress(Exception):  # not every driver has transactions
            connection.rollback()
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
            cursor.fetchall()

    def _execute(
        self, stack: ExitStack, connection: Any, sql: str, params: Params, bounds: Sequence[Any]
    ) -> tuple[list[str], Iterator[Rows]]:
        if isinstance(params, Mapping):
            raise RayReduceError("With ADBC, params is a list for the query's ? or $1, $2, ...")
        cursor = closed_with(stack, connection.cursor())
        if self.dialect == "postgresql":
            size = min(task_memory() // 8, _POSTGRESQL_BATCH_BYTES)
            cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": size})
        cursor.execute(sql, [*(params or ()), *bounds] or None)
        reader = cursor.fetch_record_batch()
        return reader.schema.names, iter(reader)


class AdbcSqlite(Adbc):
    """SQLite, whose driver takes column types from the first batch, and all NULLs for integers.

    So the query is prefixed with an example row of the right types, which is then dropped. The
    driver also rounds the numbers in a column that it widens, so SQLite converts those first.
    """

    def survey(self, sql: str, params: Params, names: list[str]) -> Survey:
        columns = _numbered(len(names))
        kinds = ", ".join(f"GROUP_CONCAT(DISTINCT {_kind_of(column)})" for column in columns)
        _, [(count, *found)] = self.ask(
            f"{_as_table(sql, len(names))} SELECT COUNT(*), {kinds} FROM {_TABLE}", params
        )
        widest = [_widest(set(each.split(",")) if each else set()) for each in found]
        examples = (
            f"{_SQLITE_EXAMPLES[kind]} AS {self.quoted(name)}"
            for kind, name in zip(widest, names, strict=True)
        )
        cells = tuple(map(_with_every_digit, columns, widest))
        return Survey(count, f"SELECT {', '.join(examples)}", cells)

    def rows(
        self, sql: str, params: Params, bounds: Sequence[Any], survey: Survey | None
    ) -> Iterator[tuple[list[str], Rows]]:
        if survey is None:  # it costs a run of the query, so it is made only if it is needed
            pieces = self.query(sql, params, bounds)
            names, first = next(pieces)
            if not (_leaves_a_type_open(first) or _may_be_rounded(first)):
                yield names, first
                yield from pieces
                return
            pieces.close()
            survey = self.survey(sql, params, names)
        # Without a LIMIT, SQLite is free to ignore a subquery's ORDER BY.
        table = _as_table(f"SELECT * FROM ({sql}\n) LIMIT -1", len(survey.cells))
        sql = f"{table} {survey.example} UNION ALL SELECT {', '.join(survey.cells)} FROM {_TABLE}"
        pieces = self.query(sql, params, bounds)
        names, first = next(pieces)
        yield names, first[1:]
        yield from pieces

    def _uri(self) -> str:
        return f"file:{quote(self._path)}?mode=ro"

    def _read_error(self, message: str) -> Exception:
        if "Type mismatch" in message:
            return RayReduceError(f"{message}\nCAST the column to one type, or set split_by.")
        return super()._read_error(message)


def _numbered(count: int) -> list[str]:
    return [f"c{n}" for n in range(count)]


def _as_table(sql: str, width: int) -> str:
    """A WITH clause for a query. Its columns are numbered, since a subquery may rename them."""
    return f"WITH {_TABLE}({', '.join(_numbered(width))}) AS ({sql}\n)"


def _kind_of(column: str) -> str:
    """An expression for a value's type, which is "long" for an integer that no real can hold."""
    is_long = f"typeof({column}) = 'integer' AND {column} <> CAST({column} AS REAL)"
    return f"CASE WHEN {is_long} THEN 'long' ELSE typeof({column}) END"


def _widest(kinds: set[str]) -> str:
    needed = {*kinds, "text"} if {"long", "real"} <= kinds else kinds
    return next((kind for kind in reversed(_SQLITE_EXAMPLES) if kind in needed), "integer")


def _leaves_a_type_open(first: Rows) -> bool:
    """Whether more rows may follow a first batch in which a column has only NULLs."""
    return (
        isinstance(first, pa.RecordBatch)
        and len(first) >= _SQLITE_BATCH_ROWS
        and any(column.null_count == len(first) for column in first.columns)
    )


def _may_be_rounded(first: Rows) -> bool:
    """Whether the driver may have made text of a real, or a real of a large integer."""
    for column in first.columns if isinstance(first, pa.RecordBatch) else ():
        if column.type == pa.string() and pc.match_substring_regex(column, _ROUNDED).true_count:
            return True
        if column.type == pa.float64():
            sizes = np.abs(to_numpy(zero_filled(column), np.float64))
            if ((sizes >= 2.0**53) & (sizes <= 2.0**63)).any():
                return True
    return False


def _with_every_digit(column: str, kind: str) -> str:
    """An expression for a column as that kind. Unlike CAST, `quote` keeps all of a real."""
    if kind not in ("text", "blob"):
        return column
    printed = f"CASE typeof({column}) WHEN 'real' THEN quote({column}) ELSE {column} END"
    return f"CAST({printed} AS {kind})"
