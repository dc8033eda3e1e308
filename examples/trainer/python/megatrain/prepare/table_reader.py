"""Streams the rows of CSV and TSV files."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from . import limits
from .report import Place, PrepareError, excerpt
from .schema import Schema
from .source import Source

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"


@dataclass(frozen=True)
class CsvOptions:
    delimiter: str | None = None
    quotes: str | None = None
    """`csv` or `none`. By default quotes enclose cells, except that a table with tabs must show that they do."""


@dataclass(frozen=True)
class _Header:
    place: Place
    text: str
    delimiter: str
    cells: list[str]


class _InvalidCsvError(PrepareError):
    """The file breaks the rules of CSV's quotes. It may still be a table in which quotes are plain text."""

    pass


def _cells(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one line that are not empty."""
    csv.field_size_limit(limits.RECORD_CHARS)
    return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) if cell.strip()]


def is_header(line: str, schema: Schema, delimiter: str | None) -> bool:
    """Whether a line names several known columns."""
    return any(schema.count_known(_cells(line, each)) > 1 for each in delimiter or _DELIMITERS)


def _read_header(source: Source, schema: Schema, delimiter: str | None) -> _Header:
    """Finds the header and the delimiter. The header is the first row with several cells, so titles may stand above it.

    The header of a single column is the first row, or follows an empty one.
    """
    delimiters = delimiter or ("\t,;|" if source.extension == ".tsv" else _DELIMITERS)
    first: tuple[Place, str] | None = None
    follows_text = False
    for number, line in enumerate(source.lines(), 1):
        place = Place(source.path, number)
        rows = {each: _cells(line, each) for each in delimiters}
        best = max(rows, key=lambda each: schema.count_known(rows[each]))
        if schema.count_known(rows[best]) and (len(rows[best]) > 1 or not follows_text):
            return _Header(place, line, best, next(csv.reader([line], delimiter=best)))
        follows_text = all(rows.values())
        if follows_text and first is None:
            first = place, line
        if any(len(cells) > 1 for cells in rows.values()):
            break
    place, line = first or (Place(source.path, 1), "")
    raise PrepareError(
        f"{place}: no header with known columns in {excerpt(line.strip())}; if the header comes later, "
        f"remove the lines above it. {schema.hint}"
    )


def _rows(source: Source, header: _Header, **dialect: Any) -> Iterator[tuple[Place, str, list[str]]]:
    """Yields each row from the header on, as its place, its text in the file, and its cells."""
    place = header.place
    taken: list[str] = []
    length = 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in islice(source.lines(), header.place.number - 1, None):
            length += len(line)
            if length - line.endswith("\n") > limits.RECORD_CHARS:
                raise _InvalidCsvError(
                    f"{place}: a record is longer than {limits.RECORD_CHARS:,} characters; "
                    "a closing quote may be missing"
                )
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(lines(), strict=True, **dialect):
            yield place, "".join(taken).removesuffix("\n"), cells
            place, length = Place(source.path, place.number + len(taken)), 0
            taken.clear()
    except csv.Error as error:
        raise _InvalidCsvError(
            f"{place}: not valid CSV ({error}); a cell in quotes must end with one, and double those inside it. "
            "If quotes are plain text in this file, pass --quotes none"
        ) from None


def _written(cells: list[str], special: str) -> str:
    """Returns a row with tabs, as a program would write it that quotes each cell with a `special` character."""
    return "\t".join('"' + cell.replace('"', '""') + '"' if set(special) & set(cell) else cell for cell in cells)


def _quotes_between_tabs(source: Source, header: _Header) -> str:
    """Returns "csv" if quotes enclose the cells of a table with tabs, and "none" if they are text.

    Spreadsheets and pandas put quotes around the cells that need them, while most other programs write cells as they
    are. So quotes enclose cells if a cell needs them, and are text if a spreadsheet would have put them otherwise. A
    file with signs of both, or with only quotes that either could explain, is refused.
    """
    first: dict[str, Place] = {}
    try:
        for place, text, cells in _rows(source, header, delimiter="\t"):
            if '"' not in text:
                continue
            lines = [line for line in text.split("\n") if line.strip()]
            could_be_rows = len(lines) > 1 and all(line.count("\t") == len(header.cells) - 1 for line in lines)
            # Excel also puts quotes around a cell with a comma or, in some countries, a semicolon.
            if not any(text == _written(cells, '\t\n"' + more) for more in ("", ",", ";", ",;")):
                first.setdefault("none", place)
            elif could_be_rows or set('\t\n"').isdisjoint("".join(cells)):
                first.setdefault("either", place)
            else:
                first.setdefault("csv", place)
    except _InvalidCsvError:
        if "csv" in first:
            raise
        return "none"
    certain = first.keys() - {"either"}
    if len(certain) == 1 or not first:
        return next(iter(certain), "none")
    raise PrepareError(
        f"{first.get('none') or first['either']}: these quotes could be part of the text, or could enclose cells; "
        "pass --quotes none if they are text, or --quotes csv if a spreadsheet saved the file"
    )


def read_csv(source: Source, schema: Schema, options: CsvOptions) -> Iterator[tuple[Place, Any]]:
    """Yields each row below the header, as a dictionary by the columns' names."""
    header = _read_header(source, schema, options.delimiter)
    several = len(header.cells) > 1
    # Spaces beside delimiters are layout only if the header has them too.
    spaced = several and all(cell.startswith(" ") for cell in header.cells[1:])
    padded = several and all(cell.endswith(" ") for cell in header.cells[:-1])
    quotes = options.quotes
    if quotes is None and header.delimiter == "\t" and '"' not in header.text:
        quotes = _quotes_between_tabs(source, header)
    rows = _rows(
        source,
        header,
        # A table of one column has no delimiter: saved with semicolons, it leaves its commas without quotes.
        delimiter=header.delimiter if several or options.delimiter else _NO_DELIMITER,
        skipinitialspace=spaced,
        quotechar=None if quotes == "none" else '"',
    )
    names = _column_names(next(rows)[2], schema, header.place)
    # Nameless columns at the end are a spreadsheet's leftovers, and must not swallow the end of a split cell.
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    for place, text, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if stripped == names or not any(stripped):  # Tables that were joined end to end repeat their header.
            continue
        if width == 1 and len(text) < 200 and "\n" not in text and is_header(text, schema, options.delimiter):
            raise PrepareError(
                f"{place}: this could be the header, or line {header.place.number} could; remove the titles"
            )
        if any(stripped[width:]):
            raise PrepareError(
                f"{place}: {len(cells)} cells under a header of {width}; put quotes around text that holds "
                f"{header.delimiter!r}, or pass --delimiter"
            )
        values = [cell.strip(" ") for cell in cells] if padded else cells
        yield place, {name or "(unnamed column)": cell for name, cell in zip(names, values[:width], strict=False)}


def _column_names(cells: list[str], schema: Schema, place: Place) -> list[str]:
    limits.check_columns(len(cells), place)
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if count > 1 and schema.is_known(name):
            raise PrepareError(f"{place}: two columns are named {name!r}; rename or remove one")
    return names
