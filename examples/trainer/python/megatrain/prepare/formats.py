"""Tells a file's format, and reads the records of any format alike."""

import re
from collections.abc import Iterator
from typing import Any

from .arrow_reader import read_arrow, read_parquet
from .json_reader import read_json
from .packages import MissingPackageError
from .report import Place, PrepareError
from .schema import Schema, is_conversation
from .source import Source
from .table_reader import CsvOptions, is_header, read_csv
from .writer import MAGIC

FORMATS = ("text", "json", "jsonl", "csv", "parquet", "arrow")
_EXTENSIONS = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_JSON_START = re.compile(r'[\s\[]*\{\s*"')


def detect_format(source: Source, schema: Schema, delimiter: str | None) -> str:
    """Returns one of FORMATS. The extension decides, or else whether the file starts with a known record or header."""
    if source.head.startswith(MAGIC):
        raise PrepareError(f"{source.path} is a token file already; give it to megatrain as it is")
    if source.head.startswith(b"PAR1") and b"\0" in source.head:
        return "parquet"
    if source.extension in _EXTENSIONS:
        return _EXTENSIONS[source.extension]
    if _JSON_START.match(source.start):
        try:
            _, first = next(_json_records(source, schema), (None, None))
        except MissingPackageError:
            raise
        except PrepareError as error:
            raise PrepareError(f"{error}. If the file is plain text, pass --format text") from error
        if is_conversation(first) or (isinstance(first, dict) and schema.count_known(first)):
            return "json"
    line, line_end, _ = source.start.lstrip("\n").partition("\n")
    return "csv" if line_end and is_header(line, schema, delimiter) else "text"


def read_records(source: Source, file_format: str, schema: Schema, csv: CsvOptions) -> Iterator[tuple[Place, Any]]:
    """Yields each record with its place in the file. The format may be any but "text"."""
    if file_format == "csv":
        return read_csv(source, schema, csv)
    if file_format == "parquet":
        return read_parquet(source)
    if file_format == "arrow":
        return read_arrow(source)
    return _json_records(source, schema, has_tables=file_format == "json")


def _json_records(source: Source, schema: Schema, has_tables: bool = False) -> Iterator[tuple[Place, Any]]:
    for place, value in read_json(source):
        yield from _records_in(value, place, schema, has_tables)


def _records_in(value: Any, place: Place, schema: Schema, has_tables: bool) -> Iterator[tuple[Place, Any]]:
    """Yields the records of one top-level JSON value, which may be a record, a list of records, or a whole table."""
    records = _wrapped_records(value, schema)
    if records is None and has_tables and isinstance(value, dict):
        records = _table_rows(value, schema, place)
    if records is None:
        yield place, value
        return
    for number, record in enumerate(records, 1):
        inner = Place(place.path, number, f"{place.unit} {place.number}, record")
        if isinstance(record, dict):
            yield from _records_in(record, inner, schema, has_tables=False)
        else:
            yield inner, record


def _wrapped_records(value: Any, schema: Schema) -> list[Any] | None:
    """Returns the records in a wrapper such as {"data": [...]}, or None if the value is no such wrapper."""
    if isinstance(value, list):
        return None if is_conversation(value) else value
    if not isinstance(value, dict) or schema.count_known(value):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and schema.count_known(lists[0][0]) else None


def _table_rows(table: dict[str, Any], schema: Schema, place: Place) -> list[Any] | None:
    """Returns the rows of a table that pandas' to_json has saved as `columns`, `index` or `split`, or None if the value
    is no such table.
    """
    names, data = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(data, list) and schema.count_known(names):
        if all(isinstance(row, list) and len(row) == len(names) for row in data):
            return [dict(zip(map(str, names), row, strict=True)) for row in data]
        return None
    inner = list(table.values())
    if not inner or not all(isinstance(item, dict) and item.keys() == inner[0].keys() for item in inner):
        return None
    if not schema.count_known(table):
        return inner if schema.count_known(inner[0]) else None
    if not all(label.isdecimal() for label in inner[0]):
        raise PrepareError(
            f"{place}: each field holds an object, as when pandas saves a table column by column, but their keys are "
            "not row numbers; save it with to_json(orient='records')"
        )
    return [{name: column[label] for name, column in table.items()} for label in inner[0]]
