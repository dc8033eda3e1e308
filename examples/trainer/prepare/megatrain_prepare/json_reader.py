"""Streams the values of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from . import limits
from .report import Place, PrepareError
from .source import Source

_CONTENT = re.compile(r"\S")


class Number(float):
    """Keeps its spelling, so that an answer of 2.50 is not trained as 2.5."""

    spelling: str


def _number(spelling: str) -> Number:
    number = Number(spelling)
    number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if seen.setdefault(key, value) != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
    return result


# NaN is how pandas writes a missing value.
DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=lambda _: None)


def _too_deep(place: Place) -> PrepareError:
    return PrepareError(f"{place}: the JSON is nested more than {limits.DEPTH} deep")


class _Cursor:
    """A position in the text, with only the current value in memory."""

    def __init__(self, source: Source) -> None:
        self._path = source.path
        self._blocks = source.blocks()
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> Place:
        return Place(self._path, self._line)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _check_length(self, length: int) -> None:
        if length > limits.RECORD_CHARS:
            raise PrepareError(
                f"{self.place}: a JSON value is longer than {limits.RECORD_CHARS:,} characters; "
                "save the records as one array, or one to a line"
            )

    def _read_more(self) -> bool:
        """Doubles the unread text, so that parsing a long value again and again stays linear."""
        parts = [self._text[self._at :]]
        self._check_length(len(parts[0]))
        wanted = min(len(parts[0]), limits.RECORD_CHARS + 1 - len(parts[0]))
        for block in self._blocks:
            parts.append(block)
            wanted -= len(block)
            if wanted <= 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def peek(self) -> str:
        """Skips white space, and returns the next character, or nothing at the end."""
        while not (match := _CONTENT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[Place, Any]:
        self.peek()
        place = self.place
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and self._read_more():
                    continue
                found = self._text[error.pos : error.pos + 30].partition("\n")[0]
                where = (repr(found) if found else "the line's end") + f" on line {line}" * (line != place.number)
                raise PrepareError(f"{place}: not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
            except RecursionError:
                raise _too_deep(place) from None
            except ValueError as error:
                raise PrepareError(f"{place}: {error}") from None
            self._check_length(end - self._at)
            brackets = sum(self._text.count(bracket, self._at, end) for bracket in "[{")
            if brackets > limits.DEPTH and limits.too_deep(value):
                raise _too_deep(place)
            self._advance(end)
            return place, value


def read_json(source: Source, open_arrays: bool) -> Iterator[tuple[Place, Any]]:
    """Yields each top-level value or, with `open_arrays`, the elements of one that is an array."""
    cursor = _Cursor(source)
    while cursor.peek():
        if not (open_arrays and cursor.take("[")):
            yield cursor.value()
            cursor.take(",")
            continue
        while not cursor.take("]"):
            if not cursor.peek():
                raise PrepareError(f"{cursor.place}: the file ends inside a JSON array, so it is truncated")
            yield cursor.value()
            if not cursor.take(",") and cursor.peek() not in ("]", ""):
                raise PrepareError(f"{cursor.place}: not valid JSON: a comma is missing before this record")
