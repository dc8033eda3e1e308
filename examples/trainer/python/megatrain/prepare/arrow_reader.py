"""Streams the rows of Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import limits, packages
from .json_reader import DECODER
from .report import Place, PrepareError
from .source import Source

_BATCH_ROWS = 256
_BATCH_BYTES = 16 << 20
"""Fewer rows are taken at once if they are large, as those with images are."""


def _plain(value: Any, arrow_type: Any) -> Any:
    """Returns a cell as it would be in a JSON file."""
    if not isinstance(value, str | dict | list):
        return value
    if getattr(arrow_type, "extension_name", None) == "arrow.json":  # The `Json` of `datasets`.
        return DECODER.decode(str(value))
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if isinstance(value, dict):
        # A struct has every key that any row uses, with nulls for the rest.
        return {key: _plain(item, arrow_type.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(arrow_type, "item_type"):  # A map comes as a list of pairs.
        return {str(key): _plain(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list):
        item_type = arrow_type.value_type
        return [_plain(item, item_type) for item in value]
    return value


def column_types(batch: Any) -> dict[str, Any]:
    return {column.name: column.type for column in batch.schema}


def plain_row(cells: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    """Returns a row as it would be in a JSON file, except that bytes stay bytes."""
    return {column: _plain(cell, types[column]) for column, cell in cells.items()}


def binary_values(value: Any) -> Iterator[bytes]:
    """Yields all bytes within a row, and those of each `data:` URI."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from binary_values(item)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str) and value.startswith("data:"):
        yield value.encode()


def _rows_within_bound(rows: int, size: int) -> int:
    return min(max(_BATCH_BYTES * rows // max(size, 1), 1), _BATCH_ROWS)


def _rows(source: Source, batches: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    """Yields each row as a dictionary. Rows become Python objects a few at a time, which bounds the memory."""
    number = 0
    for batch in batches:
        types = column_types(batch)
        count = _rows_within_bound(batch.num_rows, batch.get_total_buffer_size())
        for first in range(0, batch.num_rows, count):
            for cells in batch.slice(first, count).to_pylist():
                number += 1
                place = Place(source.path, number, "row")
                try:
                    row = plain_row(cells, types)
                    too_deep = limits.too_deep(row)
                except RecursionError:
                    too_deep = True
                except ValueError as error:
                    raise PrepareError(f"{place}: a cell of the type Json is not valid JSON: {error}") from None
                if too_deep:
                    raise PrepareError(f"{place}: it is nested more than {limits.DEPTH} deep")
                yield place, row


def read_arrow(source: Source) -> Iterator[tuple[Place, Any]]:
    """Yields the rows of a file in Arrow's streaming format, which is the one that `datasets` writes."""
    packages.require("pyarrow")
    import pyarrow

    try:
        with source.path.open("rb") as file, pyarrow.ipc.open_stream(file) as stream:
            limits.check_columns(len(stream.schema), source.path)
            for row in _rows(source, stream):
                source.fraction_read = file.tell() / source.size
                yield row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise PrepareError(
            f"{source.path} is truncated or no Arrow file of `datasets` ({error}); save other Arrow data as Parquet"
        ) from error


def open_parquet(path: Path) -> Any:
    """Opens a file so that it is read page by page, and not a whole column of a row group at a time."""
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        path,
        buffer_size=1 << 20,
        pre_buffer=False,
        thrift_string_size_limit=limits.PARQUET_STRING_BYTES,
        thrift_container_size_limit=limits.PARQUET_LIST_ENTRIES,
    )


def rows_at_once(file: Any) -> int:
    """Returns how many rows of an open Parquet file to unpack together."""
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    return min((_rows_within_bound(each.num_rows, each.total_byte_size) for each in groups if each.num_rows), default=1)


def read_parquet(source: Source) -> Iterator[tuple[Place, Any]]:
    """Yields the rows of a Parquet file."""
    packages.require("pyarrow")
    import pyarrow

    try:
        with open_parquet(source.path) as file:
            limits.check_columns(file.metadata.num_columns, source.path)
            total = file.metadata.num_rows
            for place, row in _rows(source, file.iter_batches(rows_at_once(file))):
                source.fraction_read = place.number / max(total, place.number)
                yield place, row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise PrepareError(f"{source.path} is truncated or not valid Parquet: {error}") from error
