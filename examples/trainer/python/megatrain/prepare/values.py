"""A field's value as text or as a list, in the spellings that JSON and tables give them."""

import ast
from typing import Any

from . import limits
from .json_reader import DECODER, Number
from .report import RecordError, excerpt


def as_text(value: Any, name: str) -> str:
    """Returns a string as it is, and a number as the file spelled it. `name` is the field's, for the error."""
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise RecordError(f"`{name}` must be text, not {excerpt(value)}")
    return value


def shallow(value: Any) -> Any:
    """Returns the value unless it nests too deep.

    JSON within a string needs this check, since the file's reader could not see it.
    """
    if limits.too_deep(value):
        raise RecordError(f"a value is nested more than {limits.DEPTH} deep")
    return value


def parsed(value: Any) -> Any:
    """Returns the list or the object that a table's cell spells, as JSON or, from pandas, as a Python literal.

    Any other value is returned as it is.
    """
    if isinstance(value, str):
        for parse in (DECODER.decode, ast.literal_eval):
            try:
                return shallow(parse(value.strip() or "[]"))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def as_list(value: Any, name: str) -> list[Any]:
    value = parsed(value)
    if not isinstance(value, list):
        raise RecordError(f"`{name}` must be a list, not {excerpt(value)}")
    return value
