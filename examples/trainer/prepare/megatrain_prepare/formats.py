"""Tells a file's format, and reads the records of any format alike."""

from collections.abc import Iterator
from typing import Any

from .json_reader import read_json
from .report import Notes, Place, PrepareError
from .schema import Schema, is_conversation
from .source import Source
from .table_reader import find_header, read_csv, read_parquet

FORMATS = ("text", "json", "jsonl", "csv", "parquet")
_EXTENSIONS = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}


def detect_format(source: Source, schema: Schema, delimiter: str | None) -> str:
    """By the extension, or else by whether the file starts with a known record or header."""
    if source.head.startswith(b"PAR1") and b"\0" in source.head:
        return "parquet"
    if source.extension in _EXTENSIONS:
        return _EXTENSIONS[source.extension]
    try:
        _, first = next(read_json(source, open_arrays=True), (None, None))
        if isinstance(first, dict) and schema.count_known(first):
            return "json"
    except PrepareError:
        pass  # Not JSON. A fault of the file itself comes up again when it is read.
    start = next(source.blocks(), "")
    header = find_header(source, schema, delimiter, lines=1) if "\n" in start else None
    return "csv" if header and header.known > 1 else "text"


def read_records(
    source: Source, file_format: str, schema: Schema, delimiter: str | None, notes: Notes
) -> Iterator[tuple[Place, Any]]:
    if file_format == "csv":
        yield from read_csv(source, schema, delimiter, notes)
    elif file_format == "parquet":
        yield from read_parquet(source)
    else:
        for place, value in read_json(source, open_arrays=file_format == "json"):
            records = _wrapped_records(value, schema)
            if records is None:
                yield place, value
                continue
            for number, record in enumerate(records, 1):
                yield Place(place.path, number, f"line {place.number}, record"), record


def _wrapped_records(value: Any, schema: Schema) -> list[Any] | None:
    """The records in a value such as {"data": [...]}. None if the value is no such wrapper."""
    if isinstance(value, list):
        return None if is_conversation(value) else value
    if not isinstance(value, dict) or schema.count_known(value):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and schema.count_known(lists[0][0]) else None
