"""Renders a chat with a template, and accounts for all that the chat held.

The text is that of the whole chat, with two exceptions where a template writes a finished chat otherwise than the
model meets it: it removes the last answer's reasoning, or writes the system's text or the tools only into a prompt.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable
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


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, template: Template, real_markers: bool) -> None:
        """Raises if the template suits no chat. With `real_markers`, a message can spell a marker's token."""
        self._template = template
        self._dialect = Dialect(template, tokenizer)
        self._finder = AnswerFinder(self._dialect)
        self._real_markers = real_markers
        self.markers = any_of(self._dialect.turn_markers)
        self.stops: set[str] = set()
        """The markers that have ended an answer so far, and on which generation must stop."""

    def render(self, chat: Chat, note: Note) -> Rendered:
        def guard(match: re.Match[str]) -> str:
            fate = "became that token" if self._real_markers else "stays text; --real-markers makes it the token"
            note(f"a message spells the marker {match[0]}, which {fate}")
            return match[0][0] + AS_TEXT + match[0][1:]

        # From here on, every marker in a rendering is the template's own.
        content = [self._dialect.messages(chat.turns), chat.tools]
        messages, tools = _map_texts(content, lambda text: self.markers.sub(guard, text))
        text, spans = _Rendering(chat, messages, tools, self._template, self._dialect, note).finish(self._finder)

        self.stops.update(stop for stop in self._dialect.stops for _, end in spans if text.endswith(stop, 0, end))
        if self._template.uses_default_date:
            note(f"the chat template asks for today's date, and got {DEFAULT_DATE}; --template-date gives another")
        if self._real_markers:
            marks = [match.start() for match in re.finditer(AS_TEXT, text)]
            spans = [(_without(marks, start), _without(marks, end)) for start, end in spans]
            text = text.replace(AS_TEXT, "")
        return Rendered(text, spans, framed=False)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without(marks: list[int], position: int) -> int:
    return position - len(AS_TEXT) * bisect_left(marks, position)


def _left_out(what: object) -> RecordError:
    return RecordError(f"the chat template leaves out {what}; {WAY_OUT}")


class _Rendering:
    """One chat on its way through the template. `messages` has one entry for each of its turns."""

    def __init__(
        self, chat: Chat, messages: list[Json], tools: Any, template: Template, dialect: Dialect, note: Note
    ) -> None:
        self._chat, self._messages, self._tools = chat, messages, tools
        self._template, self._dialect, self._note = template, dialect, note
        self._anchored = Anchored(messages, dialect.reasoning_key, dialect.tags)
        self._ends_trained = chat.answers[-1] == len(messages) - 1
        if dialect.strips_think and self._ends_trained and "</think>" in (messages[-1]["content"] or ""):
            note("the chat template removes the last answer's reasoning, which was kept, as the model writes it")
            for last in (messages[-1], self._anchored.messages[-1]):
                last["content"] = last["content"].replace("think>", f"think{_HIDDEN}>")

    def finish(self, finder: AnswerFinder) -> tuple[str, list[Span]]:
        """The text, and the characters to train on."""
        whole = self._layout(len(self._messages))
        asked, prompt = self._last_prompt(whole)
        self._account_for_pieces(whole)
        self._note_unread_keys(whole.text)
        text, spans = whole.text, finder.spans(self._chat, self._anchored, whole, self._attempt)
        if lost := [turn for turn in self._chat.answers if turn not in spans]:
            raise _left_out(self._chat.turns[lost[0]])
        if prompt is None:
            return text, list(spans.values())
        start = spans[asked][0]
        head = prompt.text.removesuffix(" ") if text[start] == " " else prompt.text
        shift = len(head) - start
        earlier = finder.spans(self._chat, self._anchored, prompt, self._attempt).values()
        later = ((begin + shift, end + shift) for turn, (begin, end) in spans.items() if turn >= asked)
        return head + text[start:], [*earlier, *later]

    def _attempt(self, messages: list[Json], prompt: bool = False, with_tools: bool = True) -> str:
        return self._template.attempt(messages, self._tools if with_tools else None, prompt).replace(_HIDDEN, "")

    def _layout(self, count: int, prompt: bool = False) -> Layout:
        text = self._template.apply(self._messages[:count], self._tools, prompt).replace(_HIDDEN, "")
        layout = Layout(self._attempt(self._anchored.messages[:count], prompt))
        if layout.text != text:
            raise RecordError(f"cannot tell where the chat template puts the messages, as it rewrites one; {WAY_OUT}")
        return layout

    def _last_prompt(self, whole: Layout) -> tuple[int, Layout | None]:
        """If `whole` lacks some context that the prompt for the last question has: its length in turns, and it."""
        missing = self._missing_context(len(self._messages), whole.text)
        if missing is None:
            return 0, None
        asked = 1 + max((index for index, turn in enumerate(self._chat.turns) if turn.role == "user"), default=0)
        prompt = self._layout(asked, prompt=True) if asked in self._chat.answers else None
        if prompt is None or self._missing_context(asked, prompt.text, prompt=True):
            raise _left_out(missing)
        return asked, prompt

    def _missing_context(self, count: int, text: str, prompt: bool = False) -> str | None:
        for turn, message in zip(self._chat.turns, self._messages, strict=True):
            if turn.role == "system" and not holds(text, message["content"]):
                return str(turn)
        if self._tools and text == self._attempt(self._messages[:count], prompt, with_tools=False):
            return "the `tools`"
        return None

    def _account_for_pieces(self, layout: Layout) -> None:
        """Refuses a chat of which the model would miss what it needs, and notes any other loss."""
        turns = self._chat.turns
        if not self._dialect.writes_calls and any(turn.calls for turn in turns):
            raise _left_out("a tool call, or its arguments")
        causes = []
        if not self._dialect.knows_reasoning:
            causes += ["its reasoning, for which the template has no place" for turn in turns if turn.reasoning]
        lost = (piece for number, piece in enumerate(self._anchored.pieces) if not layout.shows(number, piece))
        for index, kind in dict.fromkeys((piece.turn, piece.kind) for piece in lost):
            if kind == "call":
                raise _left_out(f"a tool call of {turns[index]}")
            if turns[index].role != "assistant":
                raise _left_out(turns[index])
            if kind == "text":
                causes.append("its text beside a tool call" if turns[index].calls else "some of its text")
            elif self._ends_trained and index == len(turns) - 1:
                raise RecordError(f"the chat template removes the reasoning of the last answer; {WAY_OUT}")
            else:
                causes.append("the reasoning of an earlier turn")
        for cause in causes:
            self._note(f"the chat template leaves out part of an answer: {cause}")

    def _note_unread_keys(self, text: str) -> None:
        """A key is unread if the chat renders alike without it."""
        for role, key in sorted({(turn.role, key) for turn in self._chat.turns for key in turn.others} - _LINKS):
            without = [{k: v for k, v in m.items() if (m["role"], k) != (role, key)} for m in self._messages]
            if self._attempt(without) == text:
                self._note(f"a key of a message is not used: {excerpt(key)}")
