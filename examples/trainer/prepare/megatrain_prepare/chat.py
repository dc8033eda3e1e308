"""Renders a chat with a template, and accounts for all that the chat held.

The text is that of the whole chat, rendered once, with two exceptions where a template writes a finished chat
otherwise than the model meets it: it removes the last answer's reasoning, or writes the system's text or the tools
only into a prompt.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from typing import Any

from .anchors import Anchored, Layout, holds
from .answers import AnswerFinder
from .dialect import Dialect
from .messages import Json
from .records import Chat
from .report import Note, RecordError, excerpt
from .template import DEFAULT_DATE, WAY_OUT, Template
from .tokenizer import AS_TEXT, Rendered, Span, Tokenizer, any_of

_HIDDEN = f"h{secrets.token_hex(8)}h"
"""Within a tag, it keeps the template from seeing one."""
_LINKS = {("tool", "tool_call_id"), ("tool", "name")}
"""Keys that tie a result to its call. They say nothing that the order of the messages does not."""


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _with_real_markers(text: str, spans: list[Span]) -> tuple[str, list[Span]]:
    marks = [match.start() for match in re.finditer(AS_TEXT, text)]

    def moved(at: int) -> int:
        return at - len(AS_TEXT) * bisect_left(marks, at)

    return text.replace(AS_TEXT, ""), [(moved(start), moved(end)) for start, end in spans]


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, template: Template, real_markers: bool) -> None:
        """Raises if the template suits no chat. With `real_markers`, a message can spell a marker's token."""
        self._template = template
        self._dialect = Dialect(template, tokenizer)
        self._finder = AnswerFinder(self._dialect)
        self._real_markers = real_markers
        self.stops: set[str] = set()
        """The markers that have ended an answer so far, and on which generation must stop."""

    @cached_property
    def markers(self) -> re.Pattern[str]:
        return any_of(self._dialect.turn_markers)

    def render(self, chat: Chat, note: Note) -> Rendered:
        messages, tools = self._guarded([self._dialect.messages(chat.turns), chat.tools], note)
        anchored = Anchored(messages, self._dialect.reasoning_key, self._dialect.tags)
        if self._dialect.strips_think and "</think>" in (messages[-1]["content"] or "") and _ends_trained(chat):
            note("the chat template removes the last answer's reasoning, which was kept, as the model writes it")
            for last in (messages[-1], anchored.messages[-1]):
                last["content"] = last["content"].replace("think>", f"think{_HIDDEN}>")

        def attempt(window: list[Json], prompt: bool) -> str:
            return self._template.attempt(window, tools, prompt)

        layout = self._layout(messages, anchored, tools)
        missing = self._missing_context(chat, messages, tools, layout.text)
        self._account(chat, anchored, layout, note)
        self._note_unread_keys(chat, messages, tools, layout.text, note)
        text, spans = layout.text, self._finder.spans(chat, anchored, layout, attempt)
        if missing:
            # The prompt for the last question, followed by all that answers it.
            first = 1 + max((i for i, turn in enumerate(chat.turns[:-1]) if turn.role == "user"), default=-1)
            prompt = self._layout(messages[:first], anchored, tools, prompt=True) if first in spans else None
            if prompt is None or self._missing_context(chat, messages[:first], tools, prompt.text, prompt=True):
                raise RecordError(f"the chat template leaves out {missing}; {WAY_OUT}")
            start = spans[first][0]
            head = prompt.text.removesuffix(" ") if text[start] == " " else prompt.text
            shift = len(head) - start
            later = {turn: (begin + shift, end + shift) for turn, (begin, end) in spans.items() if turn >= first}
            text, spans = head + text[start:], self._finder.spans(chat, anchored, prompt, attempt) | later
        if lost := [turn for turn in chat.answers if turn not in spans]:
            raise RecordError(f"the chat template leaves out {chat.turns[lost[0]]}; {WAY_OUT}")

        ends = self._dialect.call_ends - self._dialect.inner_ends
        self.stops.update(marker for marker in ends for _, end in spans.values() if text.endswith(marker, 0, end))
        if self._template.used_default_date:
            note(f"the chat template asks for today's date, and got {DEFAULT_DATE}; --template-date gives another")
        if self._real_markers:
            return Rendered(*_with_real_markers(text, list(spans.values())), framed=False)
        return Rendered(text, list(spans.values()), framed=False)

    def _guarded(self, value: Any, note: Note) -> Any:
        """With the markers that its texts spell made harmless, so that every one in a rendering is the template's."""

        def guard(match: re.Match[str]) -> str:
            fate = "became that token" if self._real_markers else "stays text; --real-markers makes it the token"
            note(f"a message spells the marker {match[0]}, which {fate}")
            return match[0][0] + AS_TEXT + match[0][1:]

        return _map_texts(value, lambda text: self.markers.sub(guard, text))

    def _text(self, messages: list[Json], tools: Any, prompt: bool = False) -> str:
        return self._template.apply(messages, tools, prompt).replace(_HIDDEN, "")

    def _layout(self, messages: list[Json], anchored: Anchored, tools: Any, prompt: bool = False) -> Layout:
        text = self._text(messages, tools, prompt)
        layout = Layout(self._text(anchored.messages[: len(messages)], tools, prompt))
        if layout.text != text:
            raise RecordError(f"cannot tell where the chat template puts the messages, as it rewrites one; {WAY_OUT}")
        return layout

    def _differs(self, text: str, messages: list[Json], tools: Any, prompt: bool = False) -> bool:
        return self._template.attempt(messages, tools, prompt).replace(_HIDDEN, "") != text

    def _missing_context(
        self, chat: Chat, messages: list[Json], tools: Any, text: str, prompt: bool = False
    ) -> str | None:
        systems = [i for i, message in enumerate(messages) if message["role"] == "system" and message["content"]]
        for index in systems:
            if not holds(text, messages[index]["content"]):
                return str(chat.turns[index])
        if tools and not self._differs(text, messages, None, prompt):
            return "the `tools`"
        return None

    def _account(self, chat: Chat, anchored: Anchored, layout: Layout, note: Note) -> None:
        """Refuses a chat of which the model would miss what it needs, and notes any other loss."""
        if not self._dialect.writes_calls and any(turn.calls for turn in chat.turns):
            what = "the `tools`" if chat.tools and "tools" not in "".join(self._template.sources.values()) else None
            raise RecordError(f"the chat template leaves out {what or 'a tool call or its arguments'}; {WAY_OUT}")
        causes = []
        if not self._dialect.knows_reasoning:
            causes += ["reasoning, for which it has no place" for turn in chat.turns if turn.reasoning]
        lost = (piece for number, piece in enumerate(anchored.pieces) if not layout.shows(number, piece))
        for index, kind in dict.fromkeys((piece.turn, piece.kind) for piece in lost):
            turn = chat.turns[index]
            if kind == "call" or turn.role != "assistant":
                raise RecordError(
                    f"the chat template leaves out {'a tool call of ' * (kind == 'call')}{turn}; {WAY_OUT}"
                )
            if kind == "text":
                causes.append("its text beside a tool call" if turn.calls else "some of its text")
            elif turn is chat.turns[-1] and _ends_trained(chat):
                raise RecordError(f"the chat template removes the reasoning of the last answer; {WAY_OUT}")
            else:
                causes.append("the reasoning of an earlier turn")
        for cause in causes:
            note(f"the chat template leaves out part of an answer: {cause}")

    def _note_unread_keys(self, chat: Chat, messages: list[Json], tools: Any, text: str, note: Note) -> None:
        """A key is unread if the chat renders alike without it."""
        keys = sorted({(turn.role, key) for turn in chat.turns for key in turn.others} - _LINKS)
        for role, key in keys:
            without = [{k: v for k, v in m.items() if (m["role"], k) != (role, key)} for m in messages]
            if not self._differs(text, without, tools):
                note(f"a key of a message is not used: {excerpt(key)}")


def _ends_trained(chat: Chat) -> bool:
    return chat.answers[-1] == len(chat.turns) - 1
