"""From a record to the text that is tokenized, with the parts of it that are trained on."""

import datetime
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from . import limits
from .chat import ChatRenderer
from .messages import read_turns
from .pairs import make_pair
from .records import Chat, Completion, Example, has_blank_part, make_example, note_unused
from .report import Note, Notes, Place, PrepareError, RecordError, excerpt
from .schema import Schema, is_conversation
from .template import Template
from .tokenized import read_tokens
from .tokenizer import Encoded, Rendered, Tokenizer


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None
    template_date: datetime.date | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    real_markers: bool = False
    as_chat: bool = False


class Renderer:
    def __init__(self, tokenizer: Tokenizer, schema: Schema, options: ChatOptions, notes: Notes) -> None:
        self._tokenizer = tokenizer
        self._schema = schema
        self._options = options
        self._notes = notes
        self.template = Template(tokenizer, options.chat_template, options.template_date)
        self.chats: ChatRenderer | None = None
        """Made for the first chat: a template that is never used need not be usable."""
        self._has_completions = False

    @property
    def stops(self) -> set[str]:
        """The tokens that have ended an answer."""
        return (self.chats.stops if self.chats else set()) | (
            {self._tokenizer.eos_text} if self._has_completions else set()
        )

    def render(self, place: Place, record: Any) -> tuple[str, list[Rendered] | list[Encoded]]:
        if is_conversation(record):
            record = {"messages": record}
        elif isinstance(record, str):
            record = {"text": record}
        elif not isinstance(record, dict):
            raise RecordError(f"a record must be an object, not {excerpt(record)}")
        match = self._schema.match(record)
        note = partial(self._notes.add, place=place)
        note_unused(match, note)
        if match.kind == "tokens":
            return match.kind, [read_tokens(match.values, self._tokenizer.vocabulary)]
        if match.kind == "preference":
            read = partial(read_turns, ignored=match.ignored, note=note)
            return match.kind, [
                self._text_of(side, note) for side in make_pair(match.values, self._options.as_chat, read)
            ]
        example = make_example(match, bool(self.template.sources), self._options.as_chat, note)
        return match.kind, [self._text_of(example, note)]

    def _text_of(self, example: Example, note: Note) -> Rendered:
        if has_blank_part(example):
            note("a prompt or a message is empty")
        if isinstance(example, Chat):
            self.chats = self.chats or ChatRenderer(self._tokenizer, self.template, self._options.real_markers)
            rendered = self.chats.render(example, note)
        elif isinstance(example, Completion):
            if self._tokenizer.eos is None:
                raise PrepareError(
                    "the tokenizer has no EOS to end answers with; set eos_token in tokenizer_config.json"
                )
            self._has_completions = True
            text = example.prompt + example.completion
            rendered = Rendered(text, [(len(example.prompt), len(text))])
        else:
            rendered = Rendered(example.text)
        if len(rendered.text) > limits.RECORD_CHARS:
            raise RecordError(f"its text is longer than {limits.RECORD_CHARS:,} characters")
        try:
            rendered.text.encode()
        except UnicodeEncodeError as error:
            raise RecordError(f"{error.object[error.start]!r} is half of a character, such as a cut emoji") from None
        return rendered
