"""The rows of a query, read in parallel by ranges of one column."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from typing import Any

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.protocols import BadRecord, InputFormat
from rayreduce.formats.rows import as_records, first_repeated
from rayreduce.formats.schemas import to_arrow
from rayreduce.formats.sql.adbc import Adbc, AdbcSqlite
from rayreduce.formats.sql.databases import Database, MySql, Params, Rows, Survey
from rayreduce.records.batch import Batch
from rayreduce.sizes import MiB

# Each split is a connection and, without an index, a scan of the whole query.
_SERVER_SPLITS = 8  # a server's other clients need connections too
_SQLITE_SPLITS = 64
_CELL_BYTES = 32  # a guess at what a cell costs to read, in bytes of a file
_SLICE_ROWS = 16 * 1024


@dataclass(frozen=True)
class SqlSplit:
    """The rows with `low <= split_by < high`. None is no bound; the first split has the NULLs."""

    database: Database
    length: int
    column: str = ""
    """`split_by` as SQL."""
    survey: Survey | None = None
    low: Any = None
    high: Any = None

    @property
    def source(self) -> str:
        return self.database.name


class SqlInput(InputFormat):
    """Reads the result of an SQL query. The key is `None` and the value is a dict for each row.

    Give the database's URL as the job's input. `params` are bound to the query's placeholders.

    With `split_by`, the name of a column of the result, several maps each read one range of that
    column, in order. There are at most `max_connections` such maps: by default 8, or 64 for SQLite.
    """

    packs = False
    reads_files = False

    def __init__(
        self,
        query: str,
        split_by: str | None = None,
        *,
        params: Params = None,
        max_connections: int | None = None,
    ) -> None:
        if not isinstance(query, str) or not query.strip("; \t\r\n"):
            raise RayReduceError(f"SqlInput takes the text of a query, not {query!r}.")
        if split_by is not None and not (isinstance(split_by, str) and split_by):
            raise RayReduceError(f"split_by must name a column, not {split_by!r}.")
        if isinstance(params, str | bytes) or not isinstance(params, Mapping | Sequence | None):
            raise RayReduceError(f"params must be a dict or a list, not {type(params).__name__}.")
        if max_connections is not None and (
            type(max_connections) is not int or max_connections < 1
        ):
            raise RayReduceError(f"max_connections must be 1 or more, not {max_connections!r}.")
        self.query, self.split_by, self.params = query.rstrip("; \t\r\n"), split_by, params
        self.max_connections = max_connections

    def _text(self, database: Database) -> str:
        return self.query if self.params else database.literal(self.query)

    def _table(self, database: Database) -> str:
        return f"({self._text(database)}\n) q"

    def find(self, source: str) -> Sequence[SqlSplit]:
        database = _database_at(source)
        if self.split_by is None:
            database.check()
            return [SqlSplit(database, MiB)]  # counting would cost as much as reading
        names, _ = database.ask(f"SELECT * FROM {self._table(database)} WHERE 1 = 0", self.params)
        stored = {name: database.stored_name(name) for name in names}
        column = stored.get(self.split_by, self.split_by)
        if column not in stored.values():
            raise RayReduceError(
                f"The query has no column {self.split_by!r}. Choose split_by= from {names}."
            )
        column = f"q.{database.literal(database.quoted(column))}"
        survey = database.survey(self._text(database), self.params, names)
        return [SqlSplit(database, survey.rows * len(names) * _CELL_BYTES, column, survey)]

    def cut(self, whole: SqlSplit, size: int) -> Iterable[SqlSplit]:
        if whole.survey is None:
            return [whole]
        usual = _SQLITE_SPLITS if whole.database.dialect == "sqlite" else _SERVER_SPLITS
        count = min(self.max_connections or usual, whole.survey.rows, -(-whole.length // size))
        bounds = self._bounds(whole, whole.survey.rows, count) if count > 1 else []
        length = whole.length // (len(bounds) + 1)
        ranges = pairwise([None, *bounds, None])
        return [replace(whole, length=length, low=low, high=high) for low, high in ranges]

    def _bounds(self, whole: SqlSplit, rows: int, count: int) -> list[Any]:
        """Values that divide the rows evenly into `count` ranges, in the database's own order."""
        database, table, column = whole.database, self._table(whole.database), whole.column
        with suppress(RayReduceError):  # not every type has a MIN
            _, [(low, high)] = database.ask(
                f"SELECT MIN({column}), MAX({column}) FROM {table}", self.params
            )
            # A serial number, most likely. Anything else may be skewed, and is worth a sort.
            if type(low) is type(high) is int and rows <= high - low + 1 <= 2 * rows:
                return sorted({low + (high - low + 1) * n // count for n in range(1, count)})
        step = -(-rows // count)
        _, bounds = database.ask(
            f"SELECT {database.as_bound('r.c')} FROM (SELECT {column} AS c, "
            f"ROW_NUMBER() OVER (ORDER BY {database.as_compared(column)}) AS n "
            f"FROM {table} WHERE {column} IS NOT NULL) r "
            f"WHERE r.n IN ({', '.join(str(n * step + 1) for n in range(1, count))}) ORDER BY r.n",
            self.params,
        )
        return list(dict.fromkeys(value for (value,) in bounds))

    def _statements(self, split: SqlSplit) -> Iterator[tuple[str, list[Any]]]:
        database = split.database
        if self.split_by is None:
            # The newline ends any trailing comment, in case the driver appends SQL.
            yield self._text(database) + "\n", []
            return
        table, column = self._table(database), split.column
        if split.low is None:
            yield f"SELECT * FROM {table} WHERE {column} IS NULL", []
        tests = {op: b for op, b in ((">=", split.low), ("<", split.high)) if b is not None}
        marks, bounds = database.bind(list(tests.values()))
        where = " AND ".join(f"{column} {op} {mark}" for op, mark in zip(tests, marks, strict=True))
        where = where or f"{column} IS NOT NULL"
        yield f"SELECT * FROM {table} WHERE {where} ORDER BY {column}", bounds

    def _results(self, split: SqlSplit) -> Iterator[tuple[list[str], Rows, range]]:
        """Some rows at a time, with their names and their numbers in the split."""
        position = 0
        for sql, bounds in self._statements(split):
            for names, result in split.database.rows(sql, self.params, bounds, split.survey):
                names = list(map(str, names))  # SQLAlchemy may give a subclass of str
                if (name := first_repeated(names)) is not None:
                    raise RayReduceError(f"The query has two columns {name!r}. Rename one with AS.")
                for start in range(0, len(result), _SLICE_ROWS):
                    rows = result[start : start + _SLICE_ROWS]
                    yield names, rows, range(position, position + len(rows))
                    position += len(rows)

    def reader(self, split: SqlSplit) -> Iterator[Batch | BadRecord]:
        for names, rows, numbers in self._results(split):
            if isinstance(rows, pa.RecordBatch):
                yield from as_records([Batch.of_table(rows, numbers)])
            else:
                dicts = list(map(dict, map(zip, repeat(names), rows)))
                yield Batch.of([None] * len(dicts), dicts, numbers)

    def batch_reader(self, split: SqlSplit) -> Iterator[Batch]:
        for names, rows, numbers in self._results(split):
            if not isinstance(rows, pa.RecordBatch):
                columns = map(to_arrow, names, map(list, zip(*rows, strict=True)))
                rows = pa.RecordBatch.from_arrays(list(columns), names)
            yield Batch.of_table(rows, numbers)


def _database_at(url: str) -> Database:
    dialect, _, driver = url.partition("://")[0].partition("+")
    if driver == "adbc":
        return AdbcSqlite(url) if dialect == "sqlite" else Adbc(url)
    return MySql(url) if dialect in ("mysql", "mariadb") else Database(url)
