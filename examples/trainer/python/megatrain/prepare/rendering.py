"""Turns a record into the text that is tokenized, with the spans of it that are trained on."""

import datetime
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from . import limits
from .chat import ChatRenderer
from .images.placing import NOTHING_LISTED, take_listed
from .images.reader import PictureReader
from .labels import last_round
from .pairs import PairReader
from .records import Chat, Completion, Document, RecordReader, has_blank_part
from .report import Notes, Place, PrepareError, RecordError, excerpt
from .schema import Schema, is_conversation
from .template import Template
from .tokenized import read_tokens
from .tokenizer import Encoded, Rendered, Tokenizer
from .unused import account_for_unused


@dataclass(frozen=True)
class ChatOptions:
    """The command line's options for chats."""

    chat_template: str | None = None
    template_date: datetime.date | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    real_markers: bool = False
    as_chat: bool = False


class Renderer:
    """Renders records of any kind. It remembers which tokens have ended their answers."""

    def __init__(
        self, tokenizer: Tokenizer, schema: Schema, options: ChatOptions, notes: Notes, pictures: PictureReader
    ) -> None:
        self._pictures = pictures
        self._tokenizer = tokenizer
        self._schema = schema
        self._options = options
        self._notes = notes
        self.template = Template(tokenizer, options.chat_template, options.template_date, options.template_kwargs)
        self.chats: ChatRenderer | None = None
        """This is made only when the first chat comes, because a template that is never used need not be usable."""
        self._pairs = PairReader()
        self._has_completions = False

    @property
    def stops(self) -> set[str]:
        """The tokens that have ended an answer."""
        return (self.chats.stops if self.chats else set()) | (
            {self._tokenizer.eos_text} if self._has_completions else set()
        )

    def render(self, place: Place, record: Any, has_label: bool = False) -> tuple[str, list[Rendered] | list[Encoded]]:
        """Returns the record's kind, and with it its document, its samples, or the two sides of its pair.

        A chat that `has_label` gives one sample, as a side of a pair does.
        """
        if is_conversation(record):
            record = {"messages": record}
        elif isinstance(record, str):
            record = {"text": record}
        elif not isinstance(record, dict):
            raise RecordError(f"a record must be an object, not {excerpt(record)}")
        match = self._schema.match(record)
        note = partial(self._notes.add, place=place)
        listed = NOTHING_LISTED if match.kind in ("text", "tokens") else take_listed(match, self._schema, note)
        account_for_unused(match, note)
        if match.kind == "tokens":
            return match.kind, read_tokens(match, self._tokenizer.vocabulary)
        is_chat_model = bool(self.template.sources or self.template.encoder)
        reader = RecordReader(match, is_chat_model, self._options.as_chat, note)
        examples = self._pairs.read(reader, place) if match.kind == "preference" else [reader.example()]
        marked = [
            (each, []) if isinstance(each, Document) else self._pictures.marked(each, listed) for each in examples
        ]
        examples = [example for example, _ in marked]
        if any(map(has_blank_part, examples)):
            note("a prompt or a message is empty")
        texts = [self._plain_text(example) for example in examples if not isinstance(example, Chat)]
        if chats := [example for example in examples if isinstance(example, Chat)]:
            self.chats = self.chats or ChatRenderer(
                self._tokenizer, self.template, self._options.real_markers, self._pictures
            )
            if has_label and match.kind != "prompt-completion":
                chats = list(map(last_round, chats))
            is_judged = has_label or match.kind == "preference"
            texts = self.chats.render_pair(chats, note) if is_judged else self.chats.render(chats[0], note)
        for text in texts:
            check_text(text.text)
        # Each side of a pair has images of its own, and the samples of a chat share the chat's.
        images = [own for _, own in marked] * (len(texts) // len(marked))
        return match.kind, self._pictures.begin(texts, images, place, note)

    def _plain_text(self, example: Document | Completion) -> Rendered:
        if isinstance(example, Document):
            return Rendered(example.text)
        if self._tokenizer.eos is None:
            raise PrepareError("the tokenizer has no EOS to end answers with; set eos_token in tokenizer_config.json")
        self._has_completions = True
        text = example.prompt + example.completion
        return Rendered(text, [(len(example.prompt), len(text))])


def check_text(text: str) -> None:
    """Refuses a text that the tokenizer cannot take."""
    if len(text) > limits.RECORD_CHARS:
        raise RecordError(f"its text is longer than {limits.RECORD_CHARS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f"{error.object[error.start]!r} is half of a character, such as a cut emoji") from None
