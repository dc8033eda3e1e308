"""Reads preference records, which have two answers to one prompt.

Those may be texts or chats, and the prompt may stand apart or within both.

The layouts are those of TRL, LLaMA-Factory, ms-swift and OpenAI. Each part of the prompt is kept, wherever it stands.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from .messages import Turn
from .records import Chat, Completion, RecordReader
from .report import Place, PrepareError, RecordError
from .schema import Match
from .tokenizer import Encoded
from .unused import NothingToLearn
from .values import parsed

_SIDES = ("chosen", "rejected")
_PLAIN_FIELDS = {("prompt", "prompt"), ("chosen", "chosen"), ("rejected", "rejected")}
"""TRL's fields, which it joins as they are. Any other name comes from a layout whose prompt is a user's message."""

_NO_PROMPT = "has no prompt"
_PLAIN = "is a plain prompt with its continuations"
_INSTRUCTION = "has the fields of a chat"


class PairReader:
    """Reads the pairs of a run. It remembers how each file's first pair of texts was read, and refuses another way."""

    def __init__(self) -> None:
        self._first: tuple[Place, str] | None = None

    def read(self, reader: RecordReader, place: Place) -> list[Chat] | list[Completion]:
        """Returns the chosen side and the rejected side."""
        match = reader.match = _with_request_opened(reader.match)
        for name in _SIDES:
            if match.values[name] == [] or not (reader.messages(name) or match.text(name).strip()):
                raise RecordError(f"its `{match.key(name)}` is empty, and a pair needs both sides")
        if match.values["chosen"] == match.values["rejected"]:
            raise NothingToLearn("its two sides are equal")
        if reader.as_chat or match.values.get("messages") or any(map(reader.messages, ("prompt", *_SIDES))):
            return _chats(reader)
        if not reader.question("prompt") and not match.text("prompt"):
            if match.text("system").strip() or reader.needs_template():
                raise RecordError("it has the fields of a chat, but no `prompt`")
            pair = _implied(match)
            self._check_form(place, _NO_PROMPT)
            return pair
        if set(match.aliases.items()) <= _PLAIN_FIELDS:
            self._check_form(place, _PLAIN)
            return [Completion(match.text("prompt"), match.text(name)) for name in _SIDES]
        self._check_form(place, _INSTRUCTION)
        if reader.has_template or reader.needs_template():
            return _chats(reader)
        return [Completion(reader.headings("prompt"), match.text(name)) for name in _SIDES]

    def _check_form(self, place: Place, form: str) -> None:
        """Refuses a pair of texts that would be read in another way than its file's first."""
        if self._first is None or self._first[0].path != place.path:
            self._first = (place, form)
        first, first_form = self._first
        if form == first_form:
            return
        if form == _NO_PROMPT:
            raise RecordError(f"it has no `prompt`, although {first.unit} {first.number} has one")
        way_out = "give every pair its `prompt`" if first_form == _NO_PROMPT else "pass --as-chat"
        raise PrepareError(f"{first} {first_form}, but {place.unit} {place.number} {form}; {way_out}")


def _with_request_opened(match: Match) -> Match:
    """Unpacks the `input` of OpenAI's layout, which is a whole request with the messages and the tools in it."""
    if match.aliases.get("rejected") != "non_preferred_output":
        return match
    request = parsed(match.values.get("prompt"))
    if not isinstance(request, dict) or "messages" not in request:
        return match
    inner = {"prompt": request["messages"]} | ({"tools": request["tools"]} if request.get("tools") else {})
    return replace(match, values=match.values | inner)


def _alike(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns how many items both sequences begin with."""
    return sum(1 for _ in takewhile(lambda two: two[0] == two[1], zip(one, other, strict=False)))


def _implied(match: Match) -> list[Completion]:
    """Splits two texts that have no `prompt`. Their common start is the prompt."""
    texts = [match.text(name) for name in _SIDES]
    shared = texts[0][: _alike(*texts)].removesuffix(" ")
    if not shared:
        raise RecordError("its sides begin differently, and it has no `prompt`")
    return [Completion(shared, text[len(shared) :]) for text in texts]


def _has_question(turns: list[Turn]) -> bool:
    return bool(turns) and turns[0].role in ("system", "user")


def _chats(reader: RecordReader) -> list[Chat]:
    """Returns both sides as chats with one prompt, which is put together from every field that holds a part of it."""
    match = reader.match
    chosen, rejected = (
        reader.read(messages) if (messages := reader.messages(name)) else [Turn("assistant", match.text(name))]
        for name in _SIDES
    )
    # ms-swift's `rejected_response` takes the place of all that follows the last question.
    if _has_question(chosen) and not _has_question(rejected):
        asked = max((index + 1 for index, turn in enumerate(chosen) if turn.role == "user"), default=0)
        rejected = chosen[:asked] + rejected
    shared = chosen[: _alike(chosen, rejected)] if _has_question(chosen) else []
    sides = [chosen[len(shared) :], rejected[len(shared) :]]
    if sides[0] == sides[1]:
        raise NothingToLearn("its two sides are equal")
    if any(map(_has_question, sides)):
        raise RecordError("its sides do not answer one prompt")

    prompt = _joined(_conversation(reader, sides[0], bool(shared)), shared, match.key("messages"))
    if messages := reader.messages("prompt"):
        prompt = _joined(reader.question_turns(messages), prompt, match.key("prompt"))
    elif question := reader.question("prompt"):
        prompt = _with_question(prompt, question, match.key("prompt" if "prompt" in match.values else "input"))
    prompt = _joined(reader.history(), prompt, match.key("history"))
    if not prompt:
        raise RecordError("it has no `prompt`, and its sides hold none")

    chats = []
    for name, side in zip(_SIDES, sides, strict=True):
        try:
            chats.append(reader.chat(prompt + side, context=len(prompt)))
        except NothingToLearn:
            raise RecordError(f"its `{match.key(name)}` has no answer, and a pair needs both sides") from None
    return chats


def _conversation(reader: RecordReader, chosen: list[Turn], sides_hold_prompt: bool) -> list[Turn]:
    """Returns the part of the prompt that the record's `messages` hold.

    Data that also serves for fine-tuning has an answer at their end, which is no part of the prompt.
    """
    match = reader.match
    if sides_hold_prompt and not reader.messages("messages"):
        return []
    turns = reader.read(match.entries("messages"))
    if not turns or turns[-1].role != "assistant":
        return turns
    if chosen and turns[-len(chosen) :] == chosen:
        return turns[: -len(chosen)]
    if sides_hold_prompt or "prompt" in match.values:
        return []
    raise RecordError(f"its `{match.key('messages')}` end with an answer that is not its `{match.key('chosen')}`")


def _joined(first: list[Turn], second: list[Turn], key: str) -> list[Turn]:
    """Joins two parts of a prompt, of which `first` comes from the field `key`. What both parts have
    appears only once.
    """
    if any(second[at : at + len(first)] == first for at in range(len(second) + 1)):
        return second
    overlap = next((count for count in range(len(second), 0, -1) if first[-count:] == second[:count]), 0)
    if second and not overlap and first[-1].role == "user":
        raise _other_question(key)
    return first + second[overlap:]


def _with_question(prompt: list[Turn], question: str, key: str) -> list[Turn]:
    """Adds a question to a prompt.

    If the prompt ends with a question already, this one must be a copy of that, or of a part of it.
    """
    asked = [turn.content.strip() for turn in prompt if turn.role == "user"]
    if any(question.strip() in text for text in asked):
        return prompt
    if not prompt or prompt[-1].role != "user":
        return [*prompt, Turn("user", question)]
    raise _other_question(key)


def _other_question(key: str) -> RecordError:
    return RecordError(
        f"its `{key}` is not the question in its messages; --ignore-field {key} reads the record without it"
    )


def share_prompt(chosen: Encoded, rejected: Encoded) -> None:
    """Widens the masks, so that both sides are scored from the same token on.

    They could otherwise differ, because one side's tokens may merge the prompt's end with the start of its answer.
    """
    masks = [side.mask or [] for side in (chosen, rejected)]
    shared = min(_alike(chosen.ids, rejected.ids), *(mask.index(True) for mask in masks))
    for mask in masks:
        mask[shared : mask.index(True)] = [True] * (mask.index(True) - shared)
