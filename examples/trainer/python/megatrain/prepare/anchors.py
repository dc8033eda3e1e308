"""Finds where a template puts each message, by rendering the chat with a pair of anchors around every text in it.

This takes one rendering however long the chat is, needs no {% generation %} tags, and is not misled by a question
that quotes its answer. Anchors are letters and digits, which survive quoting, and lie inside the white space and the
tags that a template may trim or split at, so that it treats the text as it would without them.
"""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Literal

from .images.marks import ANY_MARK
from .messages import Json
from .tokenizer import Span

_MARK = f"a{secrets.token_hex(8)}a"
_ANCHOR = re.compile(rf"{_MARK}(\d+)([be])")

Kind = Literal["text", "reasoning", "call"]


@dataclass(frozen=True)
class Piece:
    """One stretch of text that has a pair of anchors around it. A turn may have several pieces."""

    turn: int
    kind: Kind
    text: str


def holds(rendered: str, content: str) -> bool:
    """Whether `content` appears in `rendered`, allowing for a template that trims it, respaces it or
    quotes it as JSON.
    """
    return (
        content.strip() in rendered
        or any(json.dumps(content.strip(), ensure_ascii=ascii_)[1:-1] in rendered for ascii_ in (False, True))
        or "".join(content.split()) in "".join(rendered.split())
    )


class Anchored:
    """A copy of a chat's messages, with anchors around each piece. The anchors carry the piece's index in `pieces`.

    System messages get no anchors, because templates search and rewrite them freely.
    """

    def __init__(self, messages: list[Json], reasoning_key: str | None, tags: re.Pattern[str], by_id: bool) -> None:
        """With `by_id`, the template writes a call's id, and not its name."""
        self._tags = tags
        self._by_id = by_id
        self.pieces: list[Piece] = []
        self.messages = [dict(message) for message in messages]
        for turn, message in enumerate(self.messages):
            is_answer = message["role"] == "assistant"
            if is_answer and reasoning_key and isinstance(message.get(reasoning_key), str):
                message[reasoning_key] = self._wrap_all(message[reasoning_key], turn, "reasoning")
            if message["content"] and message["role"] != "system":
                thought, end, text = message["content"].rpartition("</think>")
                thought = self._wrap_all(thought, turn, "reasoning" if is_answer else "text")
                message["content"] = thought + end + self._wrap_all(text, turn, "text")
            if "tool_calls" in message:
                message["tool_calls"] = [self._wrap_name(call, turn) for call in message["tool_calls"]]

    def _wrap(self, text: str, turn: int, kind: Kind) -> str:
        """Puts anchors around a text, inside any white space at its ends. A blank text gets none.

        The stretches between a message's images are parts to the template, so each is wrapped alone.
        """
        if len(parts := ANY_MARK.split(text)) > 1:
            parts[::2] = [self._wrap(part, turn, kind) for part in parts[::2]]
            return "".join(parts)
        if not (core := text.strip()):
            return text
        anchor = f"{_MARK}{len(self.pieces)}"
        self.pieces.append(Piece(turn, kind, core))
        return text.replace(core, f"{anchor}b{core}{anchor}e", 1)

    def _wrap_all(self, text: str, turn: int, kind: Kind) -> str:
        """Wraps each stretch between the template's tags, so that the template still finds those tags."""
        parts = self._tags.split(text)
        if kind == "text" and not any(part.strip() for part in parts[::2]):
            return self._wrap(text, turn, kind)
        parts[::2] = [self._wrap(part, turn, kind) for part in parts[::2]]
        return "".join(parts)

    def _wrap_name(self, call: Json, turn: int) -> Json:
        """Wraps the name of a tool call, which is enough to find the call."""
        if self._by_id:
            return {**call, "id": self._wrap(call["id"], turn, "call")}
        if "function" in call:
            return {**call, "function": self._wrap_name(call["function"], turn)}
        return {**call, "name": self._wrap(call["name"], turn, "call")}


class Layout:
    """Where a template has put each piece.

    It is made from the rendering of anchored messages, and `text` is that rendering without its anchors.
    """

    def __init__(self, rendered: str) -> None:
        self.spans: dict[int, Span] = {}
        """Where each piece first stands, in the order of the text. One that has lost an anchor has an empty span."""
        self.repeated: set[int] = set()
        """The pieces that the template has written more than once."""
        # The split gives three parts for each anchor: the text before it, its piece's number, and "b" or "e".
        parts = _ANCHOR.split(rendered)
        self.text = "".join(parts[::3])
        at = 0
        open_pieces = set()
        for before, number, side in zip(parts[::3], map(int, parts[1::3]), parts[2::3], strict=False):
            at += len(before)
            if number not in self.spans:
                self.spans[number] = (at, at)
                open_pieces.add(number)
            elif side == "b":
                self.repeated.add(number)
            elif number in open_pieces:
                self.spans[number] = (self.spans[number][0], at)
                open_pieces.remove(number)

    def shows(self, number: int, piece: Piece) -> bool:
        """Whether the rendering has the whole text of a piece, at that piece's place."""
        start, end = self.spans.get(number, (0, 0))
        return holds(self.text[start:end], piece.text)
