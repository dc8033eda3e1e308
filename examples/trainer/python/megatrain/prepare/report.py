"""The errors and warnings for the user. All of them go to standard error."""

import io
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

Note = Callable[[str], None]
"""A function that counts the cause of a warning against the record at hand."""


class PrepareError(Exception):
    """An error that ends the program. Its message names the cause and the way out."""


class RecordError(PrepareError):
    """A fault of one record, which --skip-invalid may pass over. The caller adds the place."""


@dataclass(frozen=True)
class Place:
    """Where a record stands in a file, as messages name it."""

    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


class _Output(io.FileIO):
    """An output that ignores a closed pipe."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def unfailing(stream: TextIO) -> TextIO:
    """Returns the same stream in a form on which neither an odd character nor a reader that has gone ends the work."""
    output = _Output(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(output), stream.encoding, "backslashreplace", line_buffering=True)


def say(message: str) -> None:
    """Prints a line. On a terminal it first erases the progress bar."""
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{erase}megatrain-prepare: {message}", file=sys.stderr, flush=True)


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Sequence[object], most: int = 5) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


class Notes:
    """Counts everything that is skipped or left out, so that each cause is reported once, with its first place."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, cause: str, place: Place | Path, example: str = "") -> None:
        # Causes may quote the data, so their number needs a bound.
        if cause not in self._counts and len(self._counts) >= 50:
            cause = "further warnings of other causes"
        self._counts[cause] += 1
        if cause not in self._first:
            self._first[cause] = f"{place}: {example}" if example else str(place)

    def lines(self) -> list[str]:
        return [
            f"{cause} ({f'{count:,} times, first at' if count > 1 else 'at'} {self._first[cause]})"
            for cause, count in self._counts.items()
        ]
