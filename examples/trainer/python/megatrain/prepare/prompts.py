"""Turns records into the tokens of prompts, which a model is to continue or to answer.

A prompt is the part of a record that comes before its answer, rendered as it would be for training.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from .chat import ChatRenderer
from .formats import detect_format, read_records
from .images import marks
from .images.picture import PlacedPicture
from .images.placing import NOTHING_LISTED, take_listed
from .images.reader import PictureReader, read_ahead
from .messages import Json, Turn
from .pipeline import Options
from .records import Chat, Completion, RecordReader
from .rendering import check_text
from .report import Note, Notes, Place, PrepareError, RecordError, excerpt
from .schema import Match, is_conversation
from .source import Source
from .template import Template
from .tokenized import read_prompt_tokens
from .tokenizer import Encoded, Rendered, Tokenizer
from .unused import refuse_media


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    record: Json
    """All fields of the record, under the names that the file gives them."""
    given: str | list[Json] | None
    """The text, or the messages of a chat. It is None if the record came as tokens."""
    place: Place
    pictures: list[PlacedPicture] = field(default_factory=list)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.given, list)


@dataclass(frozen=True)
class _Draft:
    """A prompt whose pictures may still be being read. Its `content` is its text, or the tokens that it came with."""

    content: Rendered | list[int]
    record: Json
    given: str | list[Json] | None
    place: Place

    def has_images(self) -> bool:
        return isinstance(self.content, Rendered) and bool(self.content.images)


class PromptMaker:
    """Reads the prompts of one model. Its `notes` count the warnings."""

    def __init__(self, tokenizer: Tokenizer | None, options: Options, vocabulary: int) -> None:
        """Without a `tokenizer`, the bytes of a text are its tokens. `vocabulary` is the size of the model's."""
        self.notes = Notes()
        self._tokenizer = tokenizer
        self._options = options
        self._schema = options.schema.for_prompts()
        self._vocabulary = vocabulary
        self._markers: set[int] = set()
        self._has_chats = False
        self._has_pictures = False
        self._pictures = PictureReader(tokenizer, options.images)
        chat = options.chat
        self._template = (
            Template(tokenizer, chat.chat_template, chat.template_date, chat.template_kwargs) if tokenizer else None
        )

    @property
    def is_chat_model(self) -> bool:
        return bool(self._template and (self._template.sources or self._template.encoder))

    def read(self, files: Iterable[Path]) -> Iterator[Prompt]:
        """Yields the prompts of files, in order. In a plain text, each line that is not blank is one."""
        options = self._options
        for file in files:
            source = Source(file, options.encoding)
            file_format = options.file_format or detect_format(source, self._schema, options.csv.delimiter)
            if file_format == "text":
                lines = enumerate(source.lines(), 1)
                records = ((Place(file, number), line.removesuffix("\n")) for number, line in lines if line.strip())
                yield from self.make(records)
            else:
                yield from self.make(read_records(source, file_format, self._schema, options.csv))

    def make(self, records: Iterable[tuple[Place, Any]]) -> Iterator[Prompt]:
        """Yields the prompt of each record. A bare text is a question if the model has a chat template."""
        for draft in read_ahead(self._drafts(records), _Draft.has_images):
            with self._skipping(draft.place):
                yield self._finished(draft)

    def token_notes(self) -> dict[str, Any]:
        """Returns what a token file would note of the prompts so far: see docs/formats.md.

        The stop tokens are all on which an answer to those prompts may end.
        """
        if self._tokenizer is None or self._template is None:
            return {"added_tokens": {}, "stop_tokens": [], "chat_templates": {}}
        added = self._tokenizer.added
        stops = {id_ for id_, text in added.items() if self._has_chats and text in self._chats.all_stops}
        if self._tokenizer.eos is not None:
            stops.add(self._tokenizer.eos)
        return {
            "added_tokens": {added[id_]: id_ for id_ in sorted(self._markers | stops) if id_ in added},
            "stop_tokens": sorted(stops),
            "chat_templates": self._template.sources if self._has_chats else {},
            **(self._pictures.file_notes() if self._has_pictures else {}),
        }

    @cached_property
    def _chats(self) -> ChatRenderer:
        """This is made only when the first chat comes, because a template that is never used need not be usable."""
        if self._tokenizer is None or self._template is None:
            raise RecordError("it is a chat, but the model has no tokenizer; give it a text `prompt`, or `input_ids`")
        return ChatRenderer(self._tokenizer, self._template, self._options.chat.real_markers, self._pictures)

    @contextmanager
    def _skipping(self, place: Place) -> Iterator[None]:
        try:
            yield
        except RecordError as error:
            if not self._options.skip_invalid:
                raise PrepareError(f"{place}: {error}") from error
            self.notes.add(f"skipped a record: {error}", place)

    def _drafts(self, records: Iterable[tuple[Place, Any]]) -> Iterator[_Draft]:
        for place, record in records:
            with self._skipping(place):
                yield self._draft(place, record)

    def _draft(self, place: Place, record: Any) -> _Draft:
        as_chat = self._options.chat.as_chat
        schema = self._schema
        if isinstance(record, str) or is_conversation(record):
            as_chat = as_chat or self.is_chat_model
            record = {"prompt" if isinstance(record, str) else "messages": record}
            schema = Options().schema.for_prompts()  # --field and --kind are about fields that the data has named.
        elif not isinstance(record, dict):
            raise RecordError(f"a record must be an object, not {excerpt(record)}")
        match = schema.match(record)
        note = partial(self.notes.add, place=place)
        listed = NOTHING_LISTED if match.kind == "tokens" else take_listed(match, schema, note)
        refuse_media(match.unused)
        if match.kind == "tokens":
            return _Draft(read_prompt_tokens(match, self._vocabulary), record, None, place)

        example = self._example(RecordReader(match, self.is_chat_model, as_chat, note), note)
        marked, images = self._pictures.marked(Completion(example, "") if isinstance(example, str) else example, listed)
        given: str | list[Json]
        if isinstance(marked, Chat):
            text, given = self._chats.render_prompt(marked, note), list(map(_as_message, marked.turns))
            self._has_chats = True
        else:
            text, given = Rendered(marked.prompt), str(example)
        check_text(text.text)
        return _Draft(self._pictures.begin([text], [images], place, note)[0], record, given, place)

    def _example(self, reader: RecordReader, note: Note) -> str | Chat:
        """Returns the text to continue, or the chat to answer."""
        match = reader.match
        if match.kind == "text":
            return match.text("text")
        if match.kind in ("messages", "sharegpt"):
            turns = reader.read(match.entries("messages" if match.kind == "messages" else "conversations"))
        elif match.kind == "prompt-completion":
            if messages := reader.messages("prompt"):
                turns = reader.read(messages)
            elif reader.as_chat or _has_chat_fields(match):
                turns = [Turn("user", match.text("prompt"))]
            else:
                return match.text("prompt")
        elif messages := reader.messages("instruction"):
            turns = [*reader.history(), *reader.question_turns(messages)]
        elif reader.has_template or reader.needs_template():
            turns = [*reader.history(), Turn("user", reader.question("instruction"))]
        else:
            return reader.headings("instruction")

        # The model writes the last answer itself. So data for fine-tuning serves as prompts too.
        while turns and turns[-1].role == "assistant":
            turns.pop()
        if all(turn.role == "system" for turn in turns):
            raise RecordError("it has no message to answer")
        if turns[-1].is_blank:
            note("a prompt's last message is empty")
        return reader.context(turns)

    def _encode(self, rendered: Rendered, note: Note) -> Encoded:
        if self._tokenizer is None:
            return Encoded(list(rendered.text.encode()))
        encoded = self._pictures.place(rendered, self._tokenizer.encode_prompt(self._pictures.spell_out(rendered)))
        if self._tokenizer.unknown is not None and self._tokenizer.unknown in encoded.ids:
            note("some text became the tokenizer's unknown token")
        if encoded.losses:
            note("the tokenizer changes some text, so its tokens decode to something else")
        for warning in (warning for each in encoded.pictures for warning in each.picture.warnings):
            note(warning)
        return encoded

    def _finished(self, draft: _Draft) -> Prompt:
        note = partial(self.notes.add, place=draft.place)
        encoded = self._encode(draft.content, note) if isinstance(draft.content, Rendered) else Encoded(draft.content)
        ids = encoded.ids
        if not ids:
            raise RecordError("its prompt is empty, and the model needs at least one token to go on from")
        if max(ids) >= self._vocabulary:
            raise RecordError(f"its token {max(ids)} is outside the model's vocabulary of {self._vocabulary:,}")
        if self._tokenizer:
            self._markers |= encoded.marker_ids(self._tokenizer.added)
        self._has_pictures |= bool(encoded.pictures)
        return Prompt(ids, draft.record, draft.given, draft.place, encoded.pictures)


def _has_chat_fields(match: Match) -> bool:
    """Whether a text `prompt` has a system text, tools or a template's arguments beside it."""
    return any(str(value).strip() not in ("", "[]", "{}") for name, value in match.values.items() if name != "prompt")


def _as_message(turn: Turn) -> Json:
    message = {
        "role": turn.role,
        "content": marks.as_parts(turn.content) if turn.images else turn.content,
        **turn.others,
    }
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = turn.calls
    return message
