"""Writes one sample of a chat, and checks that the template has left out nothing that the chat held.

The sample's text is that of the whole chat. But a template may write a finished chat otherwise than the model meets it
while it generates. Then the text is a prompt for generation, followed by the answers from there on.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .anchors import Anchored, Layout, holds
from .answers import Answer, AnswerFinder
from .dialect import Dialect
from .messages import TEXT_BESIDE_CALL, Json
from .records import Chat
from .report import Note, RecordError, excerpt
from .template import WAY_OUT
from .thinking import CHANNEL, EMPTY_BLOCK
from .tokenizer import Span

_HIDDEN = f"h{secrets.token_hex(8)}h"
"""This is put into a tag to hide it from the template, and is removed from the rendering again."""
_BEFORE_HIDDEN_BLOCK = re.compile(rf"{EMPTY_BLOCK}(?=<think{_HIDDEN}>)")
_LINKS = {("tool", "tool_call_id"), ("tool", "name")}
"""Keys that tie a result to its call. They say nothing that the order of the messages does not."""
_TOOLS = "the `tools`"
_TOOLS_WAY_OUT = "describe them in the system's text, as DeepSeek's models expect, and pass --ignore-field tools; or "
_SYSTEM_FLAG = re.compile(r"/(no_think|think|system_override)\b")
"""SmolLM3's template acts on these words of the system's text, and removes them."""


@dataclass(frozen=True)
class Sample:
    text: str
    spans: list[Span]
    """The characters to train on."""
    deferred: list[int]
    """The answers that do not stand in the text as the model would write them, and so need another sample."""


def _left_out(what: object, first_way_out: str = "") -> RecordError:
    return RecordError(f"the chat template leaves out {what}; {first_way_out}{WAY_OUT}")


def _holds_system(text: str, content: str) -> bool:
    return holds(text, content) or holds(text, _SYSTEM_FLAG.sub("", content))


def require_context(chat: Chat, messages: list[Json], render: Callable[[list[Any] | None], str]) -> str:
    """Returns a prompt's text, and raises if that lacks the system's text or the tools. `render` takes the tools."""
    text = render(chat.tools)
    for turn, message in zip(chat.turns, messages, strict=True):
        if turn.role == "system" and not _holds_system(text, message["content"]):
            raise _left_out(turn)
    if chat.tools and text == render(None):
        raise _left_out(_TOOLS, _TOOLS_WAY_OUT)
    return text


def _spans(answers: dict[int, Answer]) -> list[tuple[int, Span]]:
    return [(turn, span) for turn, answer in answers.items() for span in answer.spans]


class SampleWriter:
    """Takes one chat through the template. `messages` has one entry for each of the chat's turns."""

    def __init__(self, chat: Chat, messages: list[Json], dialect: Dialect, finder: AnswerFinder, note: Note) -> None:
        self._chat = chat
        self._messages = messages
        self._dialect = dialect
        self._finder = finder
        self._note = note
        self._anchored = Anchored(messages, dialect.reasoning_key, dialect.tags, dialect.names_calls_by_id)
        self._last = chat.answers[-1]
        self._ends_trained = self._last == len(messages) - 1
        if self._ends_trained:
            self._keep_reasoning(messages[-1])
            self._keep_reasoning(self._anchored.messages[-1])

    def _keep_reasoning(self, last: Json) -> None:
        """Hides the tags of the last answer's reasoning from a template that would remove it.

        The model does write that reasoning, so it must be trained on.
        """
        key = self._dialect.reasoning_key or ""
        if self._dialect.strips_channel and last.get(key) and "tool_calls" not in last:
            opening, closing = (f"{tag[0]}{_HIDDEN}{tag[1:]}" for tag in CHANNEL)
            last["content"] = f"{opening}{last.pop(key)}\n{closing}{last['content']}"
        elif self._dialect.emptied_block and last.get(key):
            opening, closing = (end.replace("think>", f"think{_HIDDEN}>") for end in self._dialect.emptied_block)
            last["content"] = f"{opening}{last.pop(key).strip()}{closing}{last['content'] or ''}"
        elif self._dialect.strips_think and "</think>" in (last["content"] or ""):
            last["content"] = last["content"].replace("think>", f"think{_HIDDEN}>")

    def _revealed(self, text: str) -> str:
        """Restores the hidden tags of a rendering. Their block takes the place of the template's empty one."""
        if self._dialect.emptied_block:
            text = _BEFORE_HIDDEN_BLOCK.sub("", text)
        return text.replace(_HIDDEN, "")

    def write(self, may_defer: bool) -> Sample:
        """Writes the sample. Without `may_defer`, it trains on all the answers, or raises."""
        # 1. Render the whole chat, and see what the template has made of each answer.
        whole = self._layout(len(self._messages))
        asked, prompt = self._prompt_with_context(whole)
        shortened = self._shortened(whole, len(self._messages))
        self._note_unread_keys(whole)
        answers = self._finder.find(self._chat, self._anchored, whole, self._attempt)
        if self._last in shortened:
            if self._ends_trained:
                raise RecordError(f"the chat template removes {shortened[self._last]} of the last answer; {WAY_OUT}")
            return Sample(whole.text, [], self._chat.answers)
        if lost := [turn for turn in self._chat.answers if turn not in answers and turn not in shortened]:
            raise _left_out(self._chat.turns[lost[0]])

        # 2. The prompt for the last answer may hold more than the whole chat does: a prefill, or the reasoning that
        # led to the calls before it. Where it does, it takes the place of the text up to that answer.
        if prompt is None and (answers[self._last].prefill or self._round_of(self._last) & shortened.keys()):
            asked, prompt = self._last, self._layout(self._last, prompt=True)
        text, spans = whole.text, _spans(answers)
        if prompt is not None:
            start = answers[asked].spans[0][0]
            head = self._closed(prompt.text, answers[asked].prefill)
            head = head.removesuffix(" ") if text[start] == " " else head
            shift = len(head) - start
            earlier = self._finder.find(self._chat, self._anchored, prompt, self._attempt)
            spans = _spans(earlier) + [(turn, (a + shift, b + shift)) for turn, (a, b) in spans if turn >= asked]
            text = head + text[start:]
            shortened = self._shortened(prompt, asked) | {t: what for t, what in shortened.items() if t > asked}
            answers = earlier

        # 3. Earlier answers that differ from what the model would write are left to another sample.
        if shortened and not may_defer:
            turn, what = min(shortened.items())
            raise _left_out(f"{what} of {self._chat.turns[turn]}, which a pair's side must have whole")
        prefilled = [turn for turn, answer in answers.items() if answer.prefill and turn != self._last]
        altered = [*shortened, *prefilled, *self._before_context(text, spans)]
        until = self._deferred_until(altered) if may_defer else -1
        deferred = [turn for turn in self._chat.answers if turn <= until]
        return Sample(text, sorted(span for turn, span in spans if turn > until), deferred)

    def _before_context(self, text: str, spans: list[tuple[int, Span]]) -> list[int]:
        """Returns the answers to earlier questions if the template writes the system's text or the tools only after
        them.
        """
        last_round = self._round_of(self._last)
        earlier = [(turn, start) for turn, (start, _) in spans if turn not in last_round]
        if not earlier:
            return []
        head = text[: earlier[0][1]]
        first = self._messages[0]
        lacks_system = first["role"] == "system" and not _holds_system(head, first["content"])
        lacks_tools = self._chat.tools and self._attempt(self._messages, with_tools=False).startswith(head)
        return [turn for turn, _ in earlier] if lacks_system or lacks_tools else []

    def _round_of(self, answer: int) -> set[int]:
        """Returns an answer's round: the turns between the question before it and the question after it."""
        questions = [index for index, turn in enumerate(self._chat.turns) if turn.role == "user"]
        first = max((index + 1 for index in questions if index < answer), default=0)
        return set(range(first, min((index for index in questions if index > answer), default=len(self._messages))))

    def _deferred_until(self, altered: list[int]) -> int:
        """Returns the last turn to leave to another sample, or -1 for none.

        The answers that follow an altered one in its round saw it as the model wrote it, so they are deferred with it,
        unless that round is the last.
        """
        if not altered:
            return -1
        turns = self._round_of(max(altered))
        return max(altered) if self._last in turns else max(turns)

    def _closed(self, prompt: str, prefill: str) -> str:
        """Closes a block of reasoning that the prompt has opened, for an answer that has no reasoning."""
        end = self._dialect.reasoning_end
        return prompt + end if prefill and end.strip() not in prefill else prompt

    def _attempt(self, messages: list[Json], prompt: bool = False, with_tools: bool = True) -> str:
        """Renders messages with this chat's tools and arguments. A refusal gives an empty text."""
        tools = self._chat.tools if with_tools else None
        return self._revealed(self._dialect.chats.attempt(messages, tools, prompt, self._chat.arguments))

    def _layout(self, count: int, prompt: bool = False) -> Layout:
        """Renders the first `count` turns with anchors, and checks that the anchors have changed nothing else."""
        text = self._dialect.chats.apply(self._messages[:count], self._chat.tools, prompt, self._chat.arguments)
        layout = Layout(self._attempt(self._anchored.messages[:count], prompt))
        if layout.text != self._revealed(text):
            raise RecordError(f"cannot tell where the chat template puts the messages, as it rewrites one; {WAY_OUT}")
        return layout

    def _prompt_with_context(self, whole: Layout) -> tuple[int, Layout | None]:
        """Looks for a system text or tools that `whole` lacks, but that the prompt for the last question has.

        If there are any, it returns that prompt's number of turns and its layout. Otherwise it returns 0 and None.
        """
        missing = self._missing_context(len(self._messages), whole.text)
        if missing is None:
            return 0, None
        asked = 1 + max((index for index, turn in enumerate(self._chat.turns) if turn.role == "user"), default=0)
        prompt = self._layout(asked, prompt=True) if asked in self._chat.answers else None
        if prompt is None or self._missing_context(asked, prompt.text, prompt=True):
            raise _left_out(missing, _TOOLS_WAY_OUT if missing == _TOOLS else "")
        return asked, prompt

    def _missing_context(self, count: int, text: str, prompt: bool = False) -> str | None:
        """Names the system text or the tools if `text`, the rendering of `count` turns, lacks them."""
        for turn, message in zip(self._chat.turns, self._messages, strict=True):
            if turn.role == "system" and not _holds_system(text, message["content"]):
                return str(turn)
        if self._chat.tools and text == self._attempt(self._messages[:count], prompt, with_tools=False):
            return _TOOLS
        return None

    def _shortened(self, layout: Layout, count: int) -> dict[int, str]:
        """Returns what each answer to train on has lost in a layout of `count` turns.

        It raises if another kind of message has lost anything.
        """
        turns, trained = self._chat.turns, set(self._chat.answers)
        if not self._dialect.writes_calls and any(turn.calls for turn in turns):
            raise _left_out("a tool call, or its arguments")
        shortened = {}
        for number, piece in enumerate(self._anchored.pieces):
            if piece.turn >= count or layout.shows(number, piece):
                continue
            turn = turns[piece.turn]
            if piece.kind == "call":
                raise _left_out(f"a tool call of {turn}")
            if turn.role != "assistant":
                raise _left_out(turn)
            if piece.turn not in trained:
                continue
            if piece.kind == "text" and turn.calls and not self._dialect.writes_text_beside_call:
                raise RecordError(
                    f"the chat template has no place for the text beside the call of {turn}; "
                    f"--ignore-field {TEXT_BESIDE_CALL} trains on the calls alone, or {WAY_OUT}"
                )
            shortened[piece.turn] = "the reasoning" if piece.kind == "reasoning" else "some of the text"
        return shortened

    def _note_unread_keys(self, whole: Layout) -> None:
        """Warns of each key of the messages without which the chat renders just the same."""
        for role, key in sorted({(turn.role, key) for turn in self._chat.turns for key in turn.others} - _LINKS):
            without = [{k: v for k, v in m.items() if (m["role"], k) != (role, key)} for m in self._messages]
            if self._attempt(without) == whole.text:
                self._note(f"a key of a message is not used: {excerpt(key)}")
