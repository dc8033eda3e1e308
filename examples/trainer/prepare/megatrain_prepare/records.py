"""Turns the fields of a record into a document, a prompt with its completion, or a chat."""

import ast
import re
from dataclasses import dataclass
from typing import Any

from .json_reader import DECODER, Number
from .report import RecordError, excerpt
from .schema import Match, fold, is_conversation

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_CONVERSATION_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)


class NothingToLearn(Exception):  # noqa: N818
    """A valid record with no target. It is dropped and counted."""


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """The indices of the messages to train on."""
    tools: list[Any] | None = None


Example = Document | Completion | Chat


def make_example(match: Match, has_template: bool, pairs_as_chat: bool) -> Example:
    values = match.values
    if match.kind == "text":
        text = _text(values["text"], "text")
        if not text.strip():
            raise NothingToLearn("its text is empty")
        return Document(text)
    if match.kind in ("messages", "sharegpt"):
        return _chat(values, _messages(values.get("messages", values.get("conversations"))))
    if match.kind == "prompt-completion":
        return _pair(values, pairs_as_chat)
    return _instruction(values, has_template)


def has_blank_part(example: Example) -> bool:
    if isinstance(example, Chat):
        return any(
            message["role"] in ("user", "assistant") and not message["content"].strip() and "tool_calls" not in message
            for message in example.messages
        )
    return isinstance(example, Completion) and not example.prompt.strip()


def _text(value: Any, name: str) -> str:
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise RecordError(f"`{name}` must be text, not {excerpt(value)}")
    return value


def _answer(value: Any, name: str) -> str:
    text = _text(value, name)
    if not text.strip():
        raise NothingToLearn("its answer is empty")
    return text


def _list(value: Any, name: str) -> list[Any]:
    """A table's cell holds a list as JSON or, from pandas, as a Python literal."""
    if isinstance(value, str):
        for parse in (DECODER.decode, ast.literal_eval):
            try:
                value = parse(value.strip() or "[]")
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list):
        raise RecordError(f"`{name}` must be a list, not {excerpt(value)}")
    return value


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _text(value, "content")
    parts = [{fold(key): item for key, item in part.items()} if isinstance(part, dict) else part for part in value]
    return "".join(_text(part.get("text", part) if isinstance(part, dict) else part, "content") for part in parts)


def _message(raw: Any, number: int) -> Message:
    if not isinstance(raw, dict):
        raise RecordError(f"message {number} must have a role and content, but is {excerpt(raw)}")
    message: Message = {}
    for key, value in raw.items():
        name = {"from": "role", "value": "content"}.get(fold(key), fold(key))
        if value is not None and message.setdefault(name, value) != value:
            raise RecordError(f"message {number} gives its {name} twice")
    role = _ROLES.get(fold(message.get("role")))
    if role is None:
        raise RecordError(
            f"message {number} has the role {excerpt(message.get('role'))}; use system, user, assistant or tool"
        )
    if calls := _list(message.pop("tool_calls", []), "tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    elif "content" not in message:
        raise RecordError(f"message {number} has no content")
    return {**message, "role": role, "content": _content(message.get("content", ""))}


def _tool_call(call: Any) -> Any:
    """Templates expect arguments as an object. Given OpenAI's string, many would quote it a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"a tool call must name its function, but is {excerpt(call)}")
    if isinstance(arguments := function.get("arguments"), str):
        try:
            function["arguments"] = DECODER.decode(arguments or "{}")
        except (ValueError, RecursionError):
            raise RecordError(f"the arguments of a tool call are not JSON: {excerpt(arguments)}") from None
    return call


def _messages(value: Any) -> list[Message]:
    return [_message(raw, number) for number, raw in enumerate(_list(value, "messages"), 1)]


def _chat(values: dict[str, Any], messages: list[Message], context: int = 0) -> Chat:
    """The first `context` messages are not trained on."""
    system = _text(values.get("system", ""), "system")
    if system.strip() and not (messages and messages[0]["role"] == "system" and messages[0]["content"] == system):
        messages = [{"role": "system", "content": system}, *messages]
        context += 1
    answers = [
        index
        for index, message in enumerate(messages)
        if index >= context and message["role"] == "assistant" and _is_trained(message)
    ]
    if not answers:
        raise NothingToLearn("it has no answer to train on")
    return Chat(messages, answers, _list(values.get("tools", []), "tools") or None)


def _is_trained(message: Message) -> bool:
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise RecordError(f"a message's weight must be 0 or 1, not {excerpt(weight)}")
    return bool(weight and (message["content"].strip() or "tool_calls" in message))


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _pair(values: dict[str, Any], as_chat: bool) -> Example:
    prompt, completion = values["prompt"], values["completion"]
    if all(isinstance(cell, str) and _CONVERSATION_CELL.match(cell) for cell in (prompt, completion)):
        prompt, completion = _list(prompt, "prompt"), _list(completion, "completion")
    if as_chat or is_conversation(prompt) or is_conversation(completion):
        before = _messages(prompt) if is_conversation(prompt) else [_turn("user", _text(prompt, "prompt"))]
        if not is_conversation(completion):
            completion = [_turn("assistant", _answer(completion, "completion"))]
        return _chat(values, before + _messages(completion), context=len(before))
    if values.get("system") or values.get("tools"):
        raise RecordError("`system` and `tools` have no place in a plain prompt and completion; pass --as-chat")
    return Completion(_text(prompt, "prompt"), _answer(completion, "completion"))


def _instruction(values: dict[str, Any], has_template: bool) -> Example:
    instruction, extra = _text(values["instruction"], "instruction"), _text(values.get("input", ""), "input")
    output = _answer(values["output"], "output")
    history = []
    for exchange in _list(values.get("history", []), "history"):
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise RecordError(f"`history` must hold pairs of question and answer, not {excerpt(exchange)}")
        history += [_turn("user", _text(exchange[0], "history")), _turn("assistant", _text(exchange[1], "history"))]
    if has_template or history:
        question = "\n\n".join(part for part in (instruction, extra) if part.strip())
        return _chat(values, [*history, _turn("user", question), _turn("assistant", output)])
    system = _text(values.get("system", ""), "system")
    sections = (("", system), ("### Instruction:\n", instruction), ("### Input:\n", extra))
    prompt = "".join(f"{title}{text}\n\n" for title, text in sections if text.strip())
    return Completion(prompt + "### Response:\n", output)
