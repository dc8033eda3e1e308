"""Reads a chat's messages in the layouts that data sets use: roles, parts, reasoning, tool calls and loss flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .images import marks
from .json_reader import DECODER
from .report import Note, RecordError, excerpt
from .schema import CALLS, ROLES, fold
from .unused import refuse_in_message
from .values import as_text, parsed, shallow

Json = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_BESIDE_CALL = "text_beside_call"
"""The name under which --ignore-field leaves out the text of an answer that has calls."""
_FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    "masked": False,
}
"""The keys that say whether a message is trained on, each with the value that asks for training."""
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "image_url", "path", "url")
"""A part may give its image under any of these keys."""
TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Arguments(dict[str, Any]):
    """The arguments of a tool call that came as JSON text. Some templates want that text back, so it is kept."""

    spelling: str


@dataclass
class Turn:
    """One message of a chat, in the same form whatever layout the data had."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    """The tool calls. Each has a `function`, with a `name` and `arguments`."""
    others: Json = field(default_factory=dict)
    """The keys that only a template may know."""
    wanted: bool | None = None
    """What the message's flags say about training on it."""
    images: list[Any] = field(default_factory=list)
    """The image for each mark in `content`. It is None until it has been taken from the record's `images`."""
    has_parts: bool = field(default=False, compare=False)
    """Whether the file gave the content as a list of parts."""
    number: int = field(default=0, compare=False)
    """The turn's place among the record's messages, from 1. It is 0 if another field made the turn."""
    reasoning_key: str = field(default="", compare=False)
    """The key under which the file gave the reasoning."""

    @property
    def is_blank(self) -> bool:
        return not self.content.strip() and not self.calls

    def __str__(self) -> str:
        return f"message {self.number} ({self.role})" if self.number else f"the {self.role}'s text"


def read_turns(messages: list[Any], ignored: set[str], note: Note) -> list[Turn]:
    """Returns the turns of a list of messages. `ignored` has the keys that the user has asked not to read."""
    turns: list[Turn] = []
    for number, raw in enumerate(messages, 1):
        if not isinstance(raw, dict):
            raise RecordError(f"message {number} must have a role and content, but is {excerpt(raw)}")
        keys = _folded(raw, {"from": "role", "value": "content"}, number)
        keys = {key: value for key, value in keys.items() if key not in ignored}
        refuse_in_message(keys)
        flags = keys.keys() & _FLAGS
        is_call = fold(keys.get("role")) in CALLS
        content_key = next((key for key in raw if fold(key) in ("content", "value")), "content")
        turn = _turn(keys, number, content_key, ignored, note)
        if turn.wanted and turn.role != "assistant":
            raise RecordError(
                f"the `{min(flags)}` of {turn} asks to train on it, but only answers are trained on; "
                f"remove that flag, or pass --ignore-field {min(flags)} to train on every answer"
            )
        # Where each call is a message, they belong to the answer that they follow.
        is_only_call = is_call and not turn.others and not turn.reasoning
        if is_only_call and turns and (turns[-1].role, turns[-1].wanted) == ("assistant", turn.wanted):
            turns[-1].calls += turn.calls
        else:
            turns.append(turn)
        if turns[-1].calls and TEXT_BESIDE_CALL in ignored:
            turns[-1].content = ""
    return turns


def _folded(raw: Json, renames: dict[str, str], number: int) -> Json:
    """Returns a message with one spelling for each key.

    Nulls are dropped, since tables put one wherever another row has a value.
    """
    keys: Json = {}
    for key, value in raw.items():
        name = renames.get(fold(key), fold(key))
        if value is not None and keys.setdefault(name, value) != value:
            raise RecordError(f"message {number} gives its {name} twice")
    return keys


def _turn(keys: Json, number: int, content_key: str, ignored: set[str], note: Note) -> Turn:
    """Makes a turn of a message.

    It takes the keys that it knows out of `keys`, and the rest become the turn's `others`.
    """
    given = keys.pop("role", None)
    if fold(given) not in ROLES:
        raise RecordError(f"message {number} has the role {excerpt(given)}; use system, user, assistant or tool")
    turn = Turn(ROLES[fold(given)], others=keys, wanted=_wanted(keys), number=number)
    turn.calls = _calls(keys.pop("tool_calls", [])) + _calls(keys.pop("function_call", []))
    if turn.role == "assistant":
        for key in REASONING_KEYS:
            thought = as_text(keys.pop(key), key) if isinstance(keys.get(key), str | list | dict) else ""
            if not thought.strip():
                continue
            if turn.reasoning not in ("", thought):
                raise RecordError(f"message {number} gives its reasoning twice")
            turn.reasoning, turn.reasoning_key = thought, key
    if "content" not in keys and not turn.calls:
        raise RecordError(f"message {number} has no content")
    content = keys.pop("content", "")
    if fold(given) in CALLS:
        turn.calls += _calls(content)
    elif isinstance(content, list):
        _add_parts(turn, content, content_key, ignored, note)
    else:
        turn.content = as_text(content, content_key)
    return turn


def _wanted(keys: Json) -> bool | None:
    """Takes the flags out of `keys`, and returns whether they ask for training, or None if there are none.

    Any one flag can keep a message from being trained on.
    """
    answers = []
    for name in [name for name in keys if name in _FLAGS]:
        value = keys.pop(name)
        if fold(value) not in TRUTHS:
            raise RecordError(
                f"a message's {name} must be 0 or 1, or false or true, not {excerpt(value)}; "
                f"if it is no flag for training, pass --ignore-field {name}"
            )
        answers.append(TRUTHS[fold(value)] == _FLAGS[name])
    return all(answers) if answers else None


def type_of_part(part: Mapping[str, Any]) -> str:
    """Qwen's layout leaves the type out, and has only the key `image` or `text`."""
    given = next((value for key, value in part.items() if fold(key) == "type" and value is not None), None)
    is_image = part.get("image") is not None and part.get("text") is None
    return fold(given) if given is not None else "image" if is_image else "text"


def _add_parts(turn: Turn, parts: list[Any], content_key: str, ignored: set[str], note: Note) -> None:
    """Adds to a turn a content that is a list of parts, each of which is text, an image, reasoning or a tool call."""
    turn.has_parts = True
    pieces = []
    flags: set[str] = set()
    wishes = set()
    for raw in parts:
        part = _folded(raw, {}, turn.number) if isinstance(raw, dict) else {"text": raw}
        part = {key: value for key, value in part.items() if key not in ignored & _FLAGS.keys()}
        flags |= part.keys() & _FLAGS
        wishes.add(_wanted(part) is not False)
        kind = type_of_part(part)
        part.pop("type", None)
        if (kind in ignored and kind != "text") or (kind in IMAGE_PARTS and ignored & {"image", "images"}):
            continue
        if kind in IMAGE_PARTS:
            pieces.append(marks.IMAGE)
            turn.images.append(_own_image(part, note))
            continue
        if medium := next((medium for medium in ("video", "audio") if medium in kind), None):
            raise RecordError(f"{turn} has {medium}, which is not supported; --ignore-field {kind} reads the rest")
        key = next((key for key in ("text", "value", "content", kind) if key in part), None)
        if kind in CALLS:
            turn.calls += _calls(part[key] if key else part)
            continue
        is_reasoning = kind in REASONING_KEYS and turn.role == "assistant"
        if key is None or not (is_reasoning or key == "text" or kind.endswith("text")):
            raise RecordError(f"`{content_key}` must be text, not {excerpt(raw)}")
        if is_reasoning:
            turn.reasoning += as_text(part.pop(key), kind)
            turn.reasoning_key = kind
        else:
            pieces.append(as_text(part.pop(key), key))
        _note_unused(part, note)
    turn.content = (marks.BREAK if turn.images else "").join(pieces)
    if False in wishes and turn.role == "assistant":
        if True in wishes and turn.wanted is not False:
            raise RecordError(
                f"the parts of {turn} differ in `{min(flags)}`, but an answer is trained on whole or not at all; "
                "give them one value, or make each a message"
            )
        turn.wanted = False


def _own_image(part: Json, note: Note) -> Any:
    """Returns the image that a part names, or None if it only marks the place of one."""
    key = next((key for key in IMAGE_KEYS if part.get(key, "") != ""), None)
    _note_unused({name: value for name, value in part.items() if name != key and value != ""}, note)
    return part[key] if key else None


def _note_unused(part: Json, note: Note) -> None:
    for key in part:
        note(f"a key of a message's part is not used: {excerpt(key)}")


def _calls(value: Any) -> list[Json]:
    value = parsed(value)
    return [_call(parsed(call)) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any) -> Json:
    """Returns a tool call in OpenAI's layout, with a `function` that has a `name` and `arguments`."""
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id", "type") if key in call}
        call = {**outer, "type": "function", "function": {key: call[key] for key in call if key not in outer}}
    function = call["function"] if isinstance(call, dict) else call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RecordError(f"a tool call must name its function, but is {excerpt(function)}")
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), "arguments")
    function = {("arguments" if name == key else name): value for name, value in function.items()}
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments"))}}


def _arguments(value: Any) -> Any:
    """Returns a call's arguments as an object, which most templates expect.

    They would quote OpenAI's string a second time.
    """
    if not isinstance(value, str) or not value:
        return value or {}
    try:
        decoded = shallow(DECODER.decode(value))
    except (ValueError, RecursionError):
        raise RecordError(f"the arguments of a tool call are not JSON: {excerpt(value)}") from None
    if isinstance(decoded, str) and decoded.lstrip().startswith(("{", '"')):
        return _arguments(decoded)
    if isinstance(decoded, dict):
        decoded = Arguments(decoded)
        decoded.spelling = value
    return decoded
