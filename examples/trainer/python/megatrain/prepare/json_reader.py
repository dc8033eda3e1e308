"""Streams the values of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

from . import limits, packages
from .report import Place, PrepareError
from .source import Source

WHOLE_ARRAY_CHARS = 1 << 22
"""A longer array is parsed record by record, so that memory does not grow with it."""
_VALUE_START = re.compile(r"[^\s,]")


class Number(float):
    """A number that keeps its spelling, so that an answer of 2.50 is not trained as 2.5."""

    spelling: str


def _number(spelling: str) -> Number:
    number = Number(spelling)
    number.spelling = spelling
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object, and refuses a key that appears twice with different values."""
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


def _too_long(place: Place) -> PrepareError:
    return PrepareError(
        f"{place}: a JSON value is longer than {limits.RECORD_CHARS:,} characters; "
        "save the records as one array, or one to a line"
    )


def _values(text: str, start: Place) -> Iterator[tuple[Place, Any]]:
    """Yields the values in a text that begins at `start`. White space or commas may lie between them."""
    line, counted, end = start.number, 0, 0
    while match := _VALUE_START.search(text, end):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        place = Place(start.path, line)
        try:
            value, end = DECODER.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            found = text[error.pos : error.pos + 30].partition("\n")[0]
            where = repr(found) if found else "the line's end, as if the file were truncated"
            place = Place(start.path, start.number + error.lineno - 1)
            raise PrepareError(f"{place}: not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
        except RecursionError:
            raise _too_deep(place) from None
        except ValueError as error:
            raise PrepareError(f"{place}: {error}") from None
        brackets = text.count("[", counted, end) + text.count("{", counted, end)
        if brackets > limits.DEPTH and limits.too_deep(value):
            raise _too_deep(place)
        yield place, value


def _begins_with_whole_line(text: str) -> bool:
    """Whether the first line that has content is JSON by itself, as in JSON Lines."""
    line, line_end, _ = text.lstrip().partition("\n")
    try:
        json.JSONDecoder().raw_decode(line)
    except (ValueError, RecursionError):
        return False
    return bool(line_end)


def _first_chars(source: Source, count: int) -> str:
    """Returns the start of the text, which is longer than `count` characters unless it is the whole text."""
    blocks, length = [], 0
    for block in source.blocks():
        blocks.append(block)
        length += len(block)
        if length > count:
            break
    return "".join(blocks)


class _Members:
    """An object as ijson builds it. Unlike a dictionary, it keeps repeated keys."""

    def __init__(self) -> None:
        self.pairs: list[tuple[str, Any]] = []

    def __setitem__(self, key: str, value: Any) -> None:
        self.pairs.append((key, value))


def _as_decoded(value: Any) -> Any:
    """Turns a value that ijson has built into the value that DECODER would have given."""
    if isinstance(value, _Members):
        return _object([(key, _as_decoded(item)) for key, item in value.pairs])
    if isinstance(value, list):
        return list(map(_as_decoded, value))
    if isinstance(value, Decimal):
        return _number(repr(float(value)) if "E" in str(value) else str(value))
    return value


def _array_elements(source: Source) -> Iterator[tuple[Place, Any]]:
    """Yields the elements of a top-level array one by one, without ever holding the whole array."""
    packages.require("ijson")
    import ijson

    events = ijson.sendable_list()
    # The compiled parser would turn half of a character, such as a cut emoji, into a question mark.
    parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True)
    builder = ijson.ObjectBuilder(map_type=_Members)
    place = Place(source.path, 1, "record")
    depth = length = 0
    try:
        for block in chain(source.blocks(), [""]):
            if length > limits.RECORD_CHARS:
                raise _too_long(place)
            length += len(block)
            if block:
                parser.send(block.encode())
            else:
                parser.close()
            for event, value in events:
                outer_depth = depth
                depth += event.startswith("start_") - event.startswith("end_")
                if 0 in (depth, outer_depth):
                    if not event.endswith("_array"):
                        raise ValueError("something other than an array follows the array")
                    continue
                if depth > limits.DEPTH + 1:
                    raise _too_deep(place)
                builder.event(event, value)
                if depth == 1:
                    yield place, _as_decoded(builder.value)
                    place, length = Place(source.path, place.number + 1, "record"), 0
            events.clear()
    except (ijson.JSONError, ValueError) as error:
        raise PrepareError(f"{place} or soon after: not valid JSON: {error}") from None
    finally:
        with suppress(ijson.JSONError):  # A parser that is stopped early finds its text incomplete.
            parser.close()


def read_json(source: Source) -> Iterator[tuple[Place, Any]]:
    """Yields each top-level value. Of a long array, it yields the elements instead."""
    text = _first_chars(source, WHOLE_ARRAY_CHARS)
    if len(text) > WHOLE_ARRAY_CHARS and not _begins_with_whole_line(text):
        if text.lstrip().startswith("["):
            yield from _array_elements(source)
            return
        text = _first_chars(source, limits.RECORD_CHARS)
    if _begins_with_whole_line(text):
        for number, line in enumerate(source.lines(), 1):
            yield from _values(line.removesuffix("\n"), Place(source.path, number))
    elif len(text) > limits.RECORD_CHARS:
        raise _too_long(Place(source.path, 1))
    else:
        yield from _values(text.rstrip(), Place(source.path, 1))
