"""Reads the label by which a record for KTO says whether its answer is desirable."""

from dataclasses import replace
from typing import Any

from .records import Chat
from .report import RecordError, excerpt
from .schema import Schema, fold

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
"""A table spells a label as text."""


def split_label(record: Any, schema: Schema) -> tuple[bool | None, Any]:
    """Returns the record's label, or None if it has none, and the record without that field."""
    if not isinstance(record, dict):
        return None, record
    keys = [key for key, value in record.items() if schema.is_label(key) and value not in (None, "")]
    if not keys:
        return None, record
    if len(keys) > 1:
        raise RecordError(f"the fields {keys[0]!r} and {keys[1]!r} mean the same; remove one")
    value = record[keys[0]]
    if fold(value) not in _LABELS or str(value).startswith("-"):
        raise RecordError(f"its `{keys[0]}` must be true for a desirable answer or else false, not {excerpt(value)}")
    return _LABELS[fold(value)], {key: other for key, other in record.items() if key != keys[0]}


def check_label(label: bool | None, kind: str) -> None:
    """Refuses a record that is neither one answer with its label nor a pair, whose sides need none."""
    if kind == "preference" and label is not None:
        raise RecordError("it has both a label and two answers; --ignore-field label takes `chosen` as desirable")
    if kind == "text":
        raise RecordError("it is plain text, and KTO needs a `prompt`, a `completion` and a `label`")
    if kind != "preference" and label is None:
        raise RecordError(
            "it has no `label`, which KTO needs: true for a desirable answer, and else false. "
            "--field label=NAME reads another field, and --kind preference reads `chosen` and `rejected`"
        )


def last_round(chat: Chat) -> Chat:
    """Returns the chat with only its answers to the last question trained on, since the label judges those."""
    last = chat.answers[-1]
    asked = max((index for index, turn in enumerate(chat.turns[:last]) if turn.role == "user"), default=-1)
    return replace(chat, answers=[index for index in chat.answers if index > asked])
