"""Parquet in and out. The only module that imports pyarrow."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fourfold.errors import InputError
from fourfold.files.jsontext import to_json
from fourfold.files.rows import Row
from fourfold.files.writers import Writer

_ROW_GROUP_BYTES = 8 * 2**20
_MOST_NESTED = 30  # Arrow streams stop at 64 levels, and Parquet takes two for each list
_MISMATCH = (pa.ArrowException, OverflowError, RecursionError, TypeError, ValueError)


def read_parquet(path: Path) -> Iterator[Row]:
    number = 0
    with path.open("rb") as file:
        try:
            # With a buffer, a row group is read page by page: one may hold the whole file.
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            if len(set(names := table.schema_arrow.names)) < len(names):
                raise ValueError("two columns have the same name. Rename one of them.")
            for batch in table.iter_batches(batch_size=512, use_threads=False):
                values = [column.cast(_plain(column.type)).to_pylist() for column in batch.columns]
                for index, cells in enumerate(zip(*values, strict=True)):
                    number += 1
                    columns = dict(zip(batch.schema.names, cells, strict=True))
                    yield Row(f"{path}, row {number}", columns, original=(batch, index))
        except (pa.ArrowException, ValueError, OSError) as error:
            raise InputError(f"Cannot read {path} as Parquet after row {number}: {error}") from error


def count_rows(path: Path) -> int:
    with path.open("rb") as file:
        return pq.read_metadata(file).num_rows


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type with text in place of times, which Python cannot hold to the nanosecond."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_plain(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


class Parquet(Writer):
    """The spool is one Arrow stream for each batch, since a later batch may have other columns or types."""

    spooled = True

    def encode(self, rows: list[Row]) -> bytes:
        if isinstance(rows[0].original, tuple):
            runs = [list(run) for _, run in groupby((row.original for row in rows), key=lambda each: id(each[0]))]
            read = pa.Table.from_batches([run[0][0].slice(run[0][1], len(run)) for run in runs]).combine_chunks()
            fields, columns, records = list(read.schema), read.columns, [row.result for row in rows]
        else:
            fields, columns, records = [], [], [row.columns | row.result for row in rows]
        for name in dict.fromkeys(name for record in records for name in record):
            columns.append(column_of([record.get(name) for record in records]))
            fields.append(pa.field(name, columns[-1].type))
        table = pa.table(columns, schema=pa.schema(fields))
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        return stream.getvalue().to_pybytes()

    def publish(self, spool: Path, target: BinaryIO) -> None:
        kinds: dict[str, set[pa.DataType]] = {}
        for table in _tables(spool):
            for field in table.schema:
                kinds.setdefault(field.name, set()).add(field.type)
        schema = pa.schema([(name, _common_type(spool, name, found)) for name, found in kinds.items()])
        # A dictionary of floats is slow to build and never smaller.
        dictionaries = [field.name for field in schema if not pa.types.is_nested(field.type)]
        with pq.ParquetWriter(target, schema, use_dictionary=dictionaries, write_page_checksum=True) as writer:
            group, size = [], 0
            for table in _tables(spool):
                group.append(pa.table([_column(table, field.name, field.type) for field in schema], schema=schema))
                size += table.nbytes
                if size > _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.concat_tables(group))


def column_of(values: list[Any]) -> pa.Array:
    """Values of one type keep it. A mixture becomes text, which loses nothing."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {np.ndarray}:
        return pa.array([list(value) if value is not None and value.ndim > 1 else value for value in values])
    if len(kinds) <= 1 or kinds == {int, float}:
        try:
            array = pa.array(values)
            if _storable(array.type):
                return array
        except _MISMATCH:
            pass
    return _as_text(values)


def _storable(kind: pa.DataType, depth: int = 0) -> bool:
    inner = [kind.field(index).type for index in range(kind.num_fields)]
    if not inner:
        return not pa.types.is_struct(kind)  # Parquet has no empty object
    return depth < _MOST_NESTED and all(_storable(each, depth + 1) for each in inner)


def _as_text(values: list[Any]) -> pa.Array:
    return pa.array([each if each is None or isinstance(each, str) else to_json(each) for each in values], pa.string())


def _tables(spool: Path) -> Iterator[pa.Table]:
    with pa.OSFile(os.fsencode(spool)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def _common_type(spool: Path, name: str, kinds: set[pa.DataType]) -> pa.DataType:
    if len(known := kinds - {pa.null()}) <= 1:
        return next(iter(known), pa.null())
    try:
        schemas = [pa.schema([(name, kind)]) for kind in sorted(known, key=str)]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        for table in _tables(spool):  # a large integer may not fit a float
            _column(table, name, common)
    except _MISMATCH:
        return pa.string()
    return common


def _column(table: pa.Table, name: str, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if table.schema.get_field_index(name) < 0:
        return pa.nulls(len(table), kind)
    if table[name].type == kind:
        return table[name]
    values = table[name].to_pylist()
    return _as_text(values) if kind == pa.string() else pa.array(values, kind)
