"""The base of the outputs whose files store their column types: Parquet, ORC and Avro."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.casting import cast
from rayreduce.formats.directories import Directory
from rayreduce.formats.rows import Column
from rayreduce.formats.schemas import (
    SchemaLike,
    checked_schema,
    inheriting_field,
    plain,
    stand_in,
    to_arrow,
)
from rayreduce.formats.tables import TableOutputFormat, drifted

JAVA_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.json_(): pa.string(),
}
"""For each type that neither ORC nor Avro has, the nearest that holds its values."""


def as_plain(column: pa.Array) -> pa.Array:
    """Cast away dictionary and large types. `schema=` may name them, but only Parquet has them."""
    return cast(column, plain(column.type))


class TypedOutputFormat(TableOutputFormat):
    _name: str
    _codecs: tuple[str, ...]

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        *,
        schema: SchemaLike | None = None,
        compression: str | None = "snappy",
        directory: Directory | None = None,
        partition_by: Iterable[str] | None = None,
    ) -> None:
        known = checked_schema(schema)
        self.types = dict(zip(known.names, known.types, strict=True)) if known else {}
        names = columns or self.types or columns
        super().__init__(names, directory=directory, partition_by=partition_by)
        self.codec = "none" if compression is None else str(compression).lower()
        if self.codec not in self._codecs:
            raise RayReduceError(
                f"{self._name}'s compression must be one of {', '.join(self._codecs)}, "
                f"not {compression!r}."
            )
        if unknown := [name for name in self.types if name not in (self.columns or ())]:
            raise RayReduceError(f"schema has {unknown[0]!r}, but columns does not. Add it there.")
        self.reconciles = not self.columns or len(self.types) < len(self.columns)
        self._models: dict[str, pa.DataType] = {}
        self._check()

    def _check(self) -> None:
        """Raise now for options that would make every task fail."""

    @abstractmethod
    def storable(self, column: pa.Array) -> pa.Array:
        """A column in the nearest type that the format has. Raises ValueError if there is none."""

    def reconcile_with(self, files: Sequence[str], published: str) -> None:
        """As `reconcile`, for new parts of the table that has the part `published`."""
        table = self.schema_of(published)
        for field in self.file_schema(self.first_schema()):
            if field.name in self.types and field.name in table.names:
                old = table.field(field.name).type
                if plain(old) not in (pa.null(), plain(field.type)):
                    raise drifted(field.name, old, field.type)
        self.reconcile(files, table)

    def inherit_types(self, types: pa.Schema) -> None:
        """Learn the types of the input's columns."""
        self._models = {field.name: plain(field.type) for field in types}

    def stored(self, name: str, column: Column) -> pa.Array:
        typed = to_arrow(name, column, self.types.get(name), self._models.get(name))
        try:
            return self.storable(typed)
        except ValueError as error:
            raise RayReduceError(
                f"{self._name} cannot store the column {name!r}: {error}. Convert it, or use "
                "RecordOutput."
            ) from None

    def partition_column(self, name: str, column: Column) -> pa.Array:
        return as_plain(to_arrow(name, column, self.types.get(name), self._models.get(name)))

    def field(self, name: str, kind: pa.DataType) -> pa.Field:
        if name in self.types or (model := self._models.get(name)) is None:
            return pa.field(name, kind)
        try:
            model = self.storable(pa.nulls(0, model)).type
        except ValueError:
            return pa.field(name, kind)
        return stand_in(name, model) if kind == pa.null() else inheriting_field(name, kind, model)

    def empty_schema(self) -> pa.Schema:
        chosen = [(name, self.partition_column(name, []).type) for name in self.partition_by]
        return pa.schema([*self.file_schema(self.first_schema()), *chosen])
