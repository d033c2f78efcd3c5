"""Reading Avro files, cut at their sync markers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import pyarrow as pa

from rayreduce.errors import RayReduceError
from rayreduce.formats.avro.blocks import Header, read_blocks, read_header
from rayreduce.formats.avro.records import Decoder, as_python, as_storage, fastavro
from rayreduce.formats.avro.schemas import NoArrowType, arrow_type, is_record, rewritten
from rayreduce.formats.files import MAX_RECORD_SIZE, FileSplit
from rayreduce.formats.nested import with_leaves
from rayreduce.formats.partitions.input import PartitionedInputFormat, Partitioning
from rayreduce.formats.protocols import BadRecord
from rayreduce.formats.rows import check_columns
from rayreduce.records.arrays import view
from rayreduce.records.batch import Batch
from rayreduce.sizes import parse_size


class AvroInput(PartitionedInputFormat):
    """Reads Avro files. The key is `None` and the value is the record, usually a dict.

    `columns` selects fields. Folders such as `day=2024-03-13/` add columns, unless `partitioning`
    is false.
    """

    splittable = True
    _content = "Avro"

    def __init__(
        self,
        columns: Iterable[str] | None = None,
        *,
        partitioning: Partitioning = True,
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(columns, partitioning=partitioning)
        self.max_record_size = parse_size(max_record_size, "max_record_size")
        fastavro()

    def file_types(self, whole: FileSplit) -> pa.Schema | None:
        for file, split in self._opened(whole):
            if header := read_header(file, split.source):
                fields, named = self._fields(header, split)
                types = {}
                for name, schema in fields.items():
                    with suppress(NoArrowType):
                        types[name] = arrow_type(schema, named)
                return pa.schema(types, header.metadata)
        return None

    def _fields(self, header: Header, split: FileSplit) -> tuple[dict[str, Any], dict[str, Any]]:
        """The schema of each column that is wanted, and of each named type."""
        named: dict[str, Any] = {}
        with _schema_errors(split.source):
            schema = fastavro().parse_schema(rewritten(header.schema, _simplest), named)
        if not is_record(schema):
            check_columns(self.columns, [], split.source)
            return {"value": schema}, named
        fields = {each["name"]: each["type"] for each in schema["fields"]}
        columns = self.columns_in(split, [each["name"] for each in schema["fields"]])
        return {name: fields[name] for name in columns or fields}, named

    def _decoded(
        self, file: BinaryIO, header: Header, split: FileSplit, form: Any
    ) -> Iterator[Batch | BadRecord]:
        with _schema_errors(split.source):
            decoder = Decoder(header.schema, form, split.source)
        return decoder.batches(read_blocks(file, header, split, self.max_record_size))

    def read(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        if (header := read_header(file, split.source)) is None:
            return
        names, _ = self._fields(header, split)
        for item in self._decoded(file, header, split, as_python):
            if self.columns and isinstance(item, Batch):
                keys, rows = item.objects()
                item = Batch.of(keys, [{n: row[n] for n in names} for row in rows], item.offsets)
            yield item

    def batch_reader(self, split: FileSplit) -> Iterator[Batch | BadRecord]:
        return self._read_each(split, self.tables)

    def tables(self, file: BinaryIO, split: FileSplit) -> Iterator[Batch | BadRecord]:
        if (header := read_header(file, split.source)) is None:
            return
        (fields, named), types = self._fields(header, split), {}
        for name, schema in fields.items():
            try:
                types[name] = arrow_type(schema, named)
            except NoArrowType as error:
                raise RayReduceError(
                    f"The column {name!r} of {split.source} holds {error}, which a batch cannot. "
                    "Use a mapper of records, or leave it out with columns=."
                ) from None
        table = _Table(pa.struct(types), is_record(header.schema))
        for item in self._decoded(file, header, split, as_storage):
            yield from table.of(item) if isinstance(item, Batch) else [item]


def _simplest(leaf: dict[str, Any]) -> Any:
    return leaf if "name" in leaf or "logicalType" in leaf else leaf["type"]


@contextmanager
def _schema_errors(source: str) -> Iterator[None]:
    avro = fastavro().schema
    try:
        yield
    except (avro.SchemaParseException, ValueError, TypeError, KeyError, RecursionError) as error:
        raise RayReduceError(
            f"{source} is damaged, or its Avro schema is invalid ({error!r}). Write it again."
        ) from None


class _Table:
    def __init__(self, kind: pa.DataType, are_rows: bool) -> None:
        self._kind, self._are_rows = kind, are_rows
        self._storage = with_leaves(pa.nulls(0, kind), lambda e: getattr(e, "storage", e)).type

    def of(self, records: Batch) -> Iterator[Batch | BadRecord]:
        _, values = records.objects()
        rows = values if self._are_rows else [{"value": each} for each in values]
        try:
            column = view(pa.array(rows, self._storage), self._kind)
        except pa.ArrowInvalid as error:
            if len(rows) == 1:
                reason = f"A value does not fit its type: {error}."
                yield BadRecord(records.offsets[0], reason, values[0])
                return
            for half in records.cut([0, len(rows) // 2]):
                yield from self.of(half)
        else:
            yield Batch.of_table(pa.RecordBatch.from_struct_array(column), records.offsets)
