"""Matches the images of a record with the places that its text marks for them.

There are three ways to mark a place, and a record uses the first that it has:

1. A part of the type `image` in a message's content, as in TRL. It may name its own image.
2. `<image>` in the text, as in LLaMA-Factory, or else what the model's own template writes for an image.
3. None. The images then stand before the first question, where TRL puts them if that is a plain text.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ..messages import Turn
from ..records import Chat
from ..report import Note, RecordError, counted, excerpt
from ..schema import Match, Schema, fold
from ..tokenizer import any_of
from ..values import as_list
from .marks import IMAGE

_MARK = "<image>"
_ROLES_WITH_IMAGES = ("user", "tool")


class Listed(NamedTuple):
    """The images that a record has beside its text, and the key that it gives them."""

    key: str
    images: list[Any]


NOTHING_LISTED = Listed("image", [])


def take_listed(match: Match, schema: Schema, note: Note) -> Listed:
    """Takes the record's `images` or `image` out of its unused fields."""
    found = {key: match.unused.pop(key) for key in list(match.unused) if schema.is_images(key)}
    if not found:
        return NOTHING_LISTED
    key = min(found, key=lambda key: fold(key) != "images")  # TRL prefers that one too.
    for other in found.keys() - {key}:
        note(f"the field {excerpt(other)} is not used, as the record has {excerpt(key)}")
    value = found[key]
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = as_list(value, key)  # A table's cell spells the list.
    return Listed(key, value if isinstance(value, list) else [value])


def images_of(chat: Chat) -> list[Any]:
    return [image for turn in chat.turns for image in turn.images]


def place_in_chat(chat: Chat, listed: list[Any], own_mark: str) -> Chat:
    """Returns the chat with an image behind each of its marks. `own_mark` is the model's spelling of one."""
    turns = chat.turns
    if not images_of(chat):
        turns = [_with_spelled_marks(turn, own_mark) for turn in turns]
    if not any(turn.images for turn in turns):
        first = next((turn for turn in turns if turn.role == "user"), None)
        if first and not first.has_parts:
            marked = replace(first, content=IMAGE * len(listed) + first.content, images=[None] * len(listed))
            turns = [marked if turn is first else turn for turn in turns]
    if wrong := [turn for turn in turns if turn.images and turn.role not in _ROLES_WITH_IMAGES]:
        raise RecordError(f"{wrong[0]} has an image, which only a question or a tool's result may have")

    marks = [image for turn in turns for image in turn.images]
    if marks != listed:  # Some data sets list the images that their parts name.
        _require_equal_counts(marks.count(None), listed)
    rest = iter(listed)
    turns = [replace(turn, images=[next(rest) if image is None else image for image in turn.images]) for turn in turns]
    return replace(chat, turns=turns)


def place_in_text(prompt: str, listed: list[Any], own_mark: str) -> str:
    """Does the same for a prompt that no chat template writes."""
    marked, count = any_of([_MARK, own_mark]).subn(IMAGE, prompt)
    if not count:
        return IMAGE * len(listed) + prompt
    _require_equal_counts(count, listed)
    return marked


def _with_spelled_marks(turn: Turn, own_mark: str) -> Turn:
    if turn.role not in _ROLES_WITH_IMAGES:
        return turn
    content, count = any_of([_MARK, own_mark]).subn(IMAGE, turn.content)
    return replace(turn, content=content, images=[None] * count)


def _require_equal_counts(marks: int, listed: list[Any]) -> None:
    if marks != len(listed):
        raise RecordError(
            f"it has {counted(len(listed), 'image')}, but {counted(marks, 'mark')} for them; each image in `images` "
            f"needs one part of the type `image` in a question, or else one {_MARK}"
        )
