"""Streams the rows of Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from typing import Any

from . import limits, packages
from .json_reader import DECODER
from .report import Place, PrepareError
from .source import Source

_BATCH_ROWS = 256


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


def _rows(source: Source, batches: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    """Yields each row as a dictionary. Rows become Python objects a few at a time, which bounds the memory."""
    number = 0
    for batch in batches:
        types = {column.name: column.type for column in batch.schema}
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            for cells in batch.slice(first, _BATCH_ROWS).to_pylist():
                number += 1
                place = Place(source.path, number, "row")
                try:
                    row = {column: _plain(cell, types[column]) for column, cell in cells.items()}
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


def read_parquet(source: Source) -> Iterator[tuple[Place, Any]]:
    """Yields the rows of a Parquet file."""
    packages.require("pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(
            source.path,
            thrift_string_size_limit=limits.PARQUET_STRING_BYTES,
            thrift_container_size_limit=limits.PARQUET_LIST_ENTRIES,
        ) as file:
            limits.check_columns(file.metadata.num_columns, source.path)
            total = file.metadata.num_rows
            for place, row in _rows(source, file.iter_batches(batch_size=_BATCH_ROWS)):
                source.fraction_read = place.number / max(total, place.number)
                yield place, row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise PrepareError(f"{source.path} is truncated or not valid Parquet: {error}") from error
