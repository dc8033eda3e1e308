"""Turns the fields of a record into a document, a prompt with its completion, or a chat."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from .messages import TRUTHS, Json, Turn, read_turns
from .report import Note, RecordError, excerpt
from .schema import TEMPLATE_ARGUMENTS, Match, fold, is_conversation, role_of
from .unused import NothingToLearn
from .values import as_list, as_text, parsed

_CONVERSATION_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)
_MESSAGE_CELL = re.compile(r"""\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """A text that is trained on whole."""

    text: str


@dataclass(frozen=True)
class Completion:
    """A prompt, and the text to train on that follows it. No chat template is involved."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    """Turns that a chat template is to render."""

    turns: list[Turn]
    answers: list[int]
    """The indices of the turns to train on."""
    tools: list[Any] | None = None
    arguments: Json = field(default_factory=dict)
    """What the record passes to the chat template."""


Example = Document | Completion | Chat


def has_blank_part(example: Example) -> bool:
    """Whether a prompt, a question or an answer is blank, which deserves a warning."""
    if isinstance(example, Chat):
        return any(turn.role in ("user", "assistant") and turn.is_blank for turn in example.turns)
    return isinstance(example, Completion) and not example.prompt.strip()


def as_messages(value: Any, key: str) -> list[Any] | None:
    """Returns the messages of a value that is a list of them, a single one, or a table's cell that spells either.

    It returns None for any other value.
    """
    if isinstance(value, str) and _CONVERSATION_CELL.match(value):
        return as_list(value, key)
    if isinstance(value, str) and _MESSAGE_CELL.match(value):
        # Text may well be a JSON object, so this one must look like a message in full.
        cell = parsed(value)
        is_message = isinstance(cell, dict) and role_of(cell) and {"content", "value"} & set(map(fold, cell))
        return [cell] if is_message else None
    messages = [value] if isinstance(value, dict) else value
    return messages if is_conversation(messages) else None


class RecordReader:
    """Reads the fields of one record as text or as turns."""

    def __init__(self, match: Match, has_template: bool, as_chat: bool, note: Note) -> None:
        self.match = match
        self.has_template = has_template
        self.as_chat = as_chat
        self._note = note

    def example(self) -> Example:
        """Returns the record's example. The record may be of any kind but `preference` and `tokens`."""
        match = self.match
        if match.kind == "text":
            text = match.text("text")
            if not text or text.isspace():
                raise NothingToLearn("its text is empty")
            return Document(text)
        if match.kind in ("messages", "sharegpt"):
            return self.chat(self.read(match.entries("messages" if match.kind == "messages" else "conversations")))
        if match.kind == "prompt-completion":
            return self._completion()
        return self._instruction()

    def read(self, messages: list[Any]) -> list[Turn]:
        return read_turns(messages, self.match.ignored, self._note)

    def messages(self, name: str) -> list[Any] | None:
        return as_messages(self.match.values.get(name), self.match.key(name))

    def history(self) -> list[Turn]:
        """Returns the earlier exchanges, which the record gives as pairs of question and answer, or as messages."""
        entries, key = self.match.entries("history"), self.match.key("history")
        if is_conversation(entries):
            return self.read(entries)
        turns = []
        for exchange in entries:
            if not isinstance(exchange, list | tuple) or len(exchange) != 2:
                raise RecordError(f"`{key}` must hold pairs of question and answer, not {excerpt(exchange)}")
            turns += [Turn("user", as_text(exchange[0], key)), Turn("assistant", as_text(exchange[1], key))]
        return turns

    def question(self, name: str) -> str:
        """Returns the text of the field `name`, joined with the record's `input`."""
        return "\n\n".join(part for part in (self.match.text(name), self.match.text("input")) if part.strip())

    def question_turns(self, messages: list[Any]) -> list[Turn]:
        """Returns the turns of a prompt that is a list of messages.

        It refuses an `input`, which has no place beside them.
        """
        if self.match.values.get("input"):
            key = self.match.key("input")
            raise RecordError(
                f"its `{key}` has no place beside a prompt that is a list of messages; "
                f"--ignore-field {key} reads the record without it"
            )
        return self.read(messages)

    def headings(self, name: str) -> str:
        """Returns the prompt for a model without a chat template, under Alpaca's headings."""
        match = self.match
        sections = {
            "": match.text("system"),
            "### Instruction:\n": match.text(name),
            "### Input:\n": match.text("input"),
        }
        return "".join(f"{title}{text}\n\n" for title, text in sections.items() if text.strip()) + "### Response:\n"

    def needs_template(self) -> bool:
        """Whether the record has a part that only a chat template can write."""
        return bool(self.match.entries("history") or self.match.entries("tools") or self._arguments())

    def chat(self, turns: list[Turn], context: int = 0) -> Chat:
        """Makes a chat of `turns` and the record's system text and tools. The first `context` turns are
        not trained on.
        """
        chat = self.context(turns)
        context += len(chat.turns) - len(turns)
        answers = [
            index
            for index, turn in enumerate(chat.turns)
            if index >= context and turn.role == "assistant" and turn.wanted is not False and not turn.is_blank
        ]
        if not answers:
            raise NothingToLearn("it has no answer to train on")
        return replace(chat, answers=answers)

    def context(self, turns: list[Turn]) -> Chat:
        """Makes the same chat without any answer to train on."""
        system = self.match.text("system")
        if system.strip() and not (turns and (turns[0].role, turns[0].content) == ("system", system)):
            turns = [Turn("system", system), *turns]
        arguments = self._arguments()
        tools = self.match.entries("tools") or as_list(arguments.get("tools", []), "tools")
        arguments.pop("tools", None)
        return Chat(turns, [], [parsed(tool) for tool in tools] or None, arguments)

    def _arguments(self) -> Json:
        """Returns what the record passes to the chat template."""
        match = self.match
        given = parsed(match.values.get("chat_template_kwargs", {})) or {}
        if not isinstance(given, dict):
            raise RecordError(f"`{match.key('chat_template_kwargs')}` must be an object, not {excerpt(given)}")
        arguments = {name: match.values[name] for name in TEMPLATE_ARGUMENTS if match.values.get(name, "") != ""}
        if "enable_thinking" in arguments:  # A table spells it as text, and any text is true to a template.
            value = arguments["enable_thinking"]
            if fold(value) not in TRUTHS:
                raise RecordError(f"`{match.key('enable_thinking')}` must be true or false, not {excerpt(value)}")
            arguments["enable_thinking"] = TRUTHS[fold(value)]
        # A table pads each object with the keys of all the others.
        return arguments | {
            name: value for name, value in given.items() if value is not None and fold(name) not in match.ignored
        }

    def _answer(self, name: str) -> str:
        text = self.match.text(name)
        if not text.strip():
            raise NothingToLearn("its answer is empty")
        return text

    def _sides(self, question: str, answer: str) -> tuple[list[Any] | None, list[Any] | None]:
        """Returns the messages of two fields, with None for one that is text.

        Text that spells a list of messages counts as messages only if both fields have such text.
        """
        values = [self.match.values[name] for name in (question, answer)]
        is_spelled = all(isinstance(value, str) and _CONVERSATION_CELL.match(value) for value in values)
        first, second = (
            self.messages(name) if is_spelled or not isinstance(value, str) else None
            for name, value in zip((question, answer), values, strict=True)
        )
        return first, second

    def _completion(self) -> Example:
        match = self.match
        prompt, completion = self._sides("prompt", "completion")
        if self.as_chat or prompt or completion:
            before = self.read(prompt) if prompt else [Turn("user", match.text("prompt"))]
            after = self.read(completion) if completion else [Turn("assistant", self._answer("completion"))]
            return self.chat(before + after, context=len(before))
        for name, key in match.keys.items():
            if name not in ("prompt", "completion") and str(match.values[name]).strip() not in ("", "[]", "{}"):
                raise RecordError(
                    f"`{key}` has no place in a plain prompt and completion; pass --as-chat, or --ignore-field {key}"
                )
        return Completion(match.text("prompt"), self._answer("completion"))

    def _instruction(self) -> Example:
        prompt, answer = self._sides("instruction", "output")
        if not (self.has_template or prompt or answer or self.needs_template()):
            return Completion(self.headings("instruction"), self._answer("output"))
        before = self.question_turns(prompt) if prompt else [Turn("user", self.question("instruction"))]
        after = self.read(answer) if answer else [Turn("assistant", self._answer("output"))]
        turns = [*self.history(), *before]
        # The answers of a history are trained on, as LLaMA-Factory does it. Those within a prompt are not.
        return self.chat(turns + after, context=len(turns) if prompt else 0)
