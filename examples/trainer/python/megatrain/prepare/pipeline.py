"""Takes input files to tokens: it reads records, recognises their kind, renders them and tokenizes them, a batch at a
time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from .formats import detect_format, read_records
from .images.picture import PictureError
from .images.reader import ImageOptions, PictureReader, read_ahead
from .labels import check_label, split_label
from .pairs import share_prompt
from .rendering import ChatOptions, Renderer
from .report import Notes, Place, PrepareError, RecordError, counted
from .schema import Schema
from .source import Source
from .table_reader import CsvOptions
from .tokenizer import Encoded, Rendered, Tokenizer
from .unused import NothingToLearn

_BATCH_CHARS = 1 << 19

TEXT, SAMPLES, PAIRS, LABELLED = "plain text", "a sample with a mask", "a pair", "a sample with a label"
"""The forms of data. A token file holds one of them."""

Item = tuple[Place, str, list[Rendered] | list[Encoded], bool | None]
"""A record's place, its kind, the texts of its samples or the tokens that they came with, and its label."""


@dataclass(frozen=True)
class Options:
    """How files are read and rendered, as the command line asks."""

    schema: Schema = field(default_factory=Schema)
    file_format: str | None = None
    encoding: str | None = None
    csv: CsvOptions = field(default_factory=CsvOptions)
    chat: ChatOptions = field(default_factory=ChatOptions)
    images: ImageOptions = field(default_factory=ImageOptions)
    skip_invalid: bool = False
    keeps_labels: bool = False


@dataclass
class Tally:
    """Counts what some files held, for the report."""

    formats: set[str] = field(default_factory=set)
    kinds: Counter[str] = field(default_factory=Counter)
    skipped: int = 0
    tokens: int = 0
    trained: int = 0
    longest: int = 0
    images: int = 0
    image_tokens: int = 0

    def __str__(self) -> str:
        parts = [counted(count, f"{kind} record") for kind, count in self.kinds.items()]
        if self.skipped:
            parts.append(f"{self.skipped:,} skipped")
        parts.append(f"{self.tokens:,} tokens")
        if self.longest:
            parts += [f"{self.trained:,} of them trained on", f"longest sample {self.longest:,}"]
        if self.images:
            parts.append(f"{counted(self.images, 'image')} in {self.image_tokens:,} of the tokens")
        return f"({', '.join(sorted(self.formats))}): {', '.join(parts)}"


class Pipeline:
    """Encodes the files of one job, and gathers their warnings and the notes for their token file."""

    def __init__(self, tokenizer: Tokenizer, options: Options, allows_mixing: bool = False) -> None:
        """With `allows_mixing`, each file may have another form of data."""
        self.notes = Notes()
        self._pictures = PictureReader(tokenizer, options.images)
        self.renderer = Renderer(tokenizer, options.schema, options.chat, self.notes, self._pictures)
        self.form = TEXT
        """The form of the tokens that `encode` yielded last."""
        self._tokenizer = tokenizer
        self._options = options
        self._allows_mixing = allows_mixing
        self._in_pair = False
        self._added: set[int] = set()
        self._first: tuple[Place, str] | None = None
        self._tally = Tally()
        self._has_skipped_picture = False

    def encode(self, source: Source, tally: Tally) -> Iterator[tuple[Place, Encoded]]:
        """Yields samples, documents or the pieces of a plain text, and counts them in `tally`."""
        options = self._options
        file_format = options.file_format or detect_format(source, options.schema, options.csv.delimiter)
        tally.formats.add(file_format)
        self._tally = tally
        self._in_pair = False
        if self._allows_mixing:
            self._first = None
        length = 0  # The tokens so far of a sample that comes in parts.
        if file_format == "text":
            parts = self._text(source)
        else:
            parts = self._records(read_records(source, file_format, options.schema, options.csv))
        for place, encoded in parts:
            self._check(place, encoded)
            tally.tokens += len(encoded.ids)
            tally.images += len(encoded.pictures)
            tally.image_tokens += sum(view.tokens for each in encoded.pictures for view in each.picture.views)
            if encoded.mask is not None:
                # A sample's first token is never a target.
                tally.trained += sum(encoded.mask[0 if length else 1 :])
                length += len(encoded.ids)
                tally.longest = max(tally.longest, length)
                if encoded.is_last:
                    length = 0
            yield place, encoded

    def encode_records(self, records: Iterable[tuple[Place, Any]]) -> Iterator[tuple[Place, Encoded]]:
        """Does the same for records that are in memory. Each may have another form, and `file_notes` starts afresh."""
        self._added = set()
        for place, encoded in self._records(records):
            self._first = None
            self._check(place, encoded)
            yield place, encoded

    def file_notes(self, has_pictures: bool = False) -> dict[str, Any]:
        """Returns those notes of a token file that follow from its records: see docs/formats.md."""
        added = self._tokenizer.added
        return {
            "added_tokens": {added[id_]: id_ for id_ in sorted(self._added)},
            "stop_tokens": [id_ for id_ in sorted(self._added) if added[id_] in self.renderer.stops],
            "chat_templates": self.renderer.template.sources if self.renderer.chats else {},
            **(self._pictures.file_notes() if has_pictures else {}),
            **({"skipped_pictures": True} if self._has_skipped_picture else {}),
        }

    def _check(self, place: Place, encoded: Encoded) -> None:
        """Sets `form`, refuses a mixture of forms, and notes what the tokenizer has lost."""
        if self._in_pair:
            self.form = PAIRS
        elif encoded.label is not None:
            self.form = LABELLED
        else:
            self.form = TEXT if encoded.mask is None else SAMPLES
        self._first = self._first or (place, self.form)
        if self.form != self._first[1]:
            raise PrepareError(
                f"{place} is {self.form}, but {self._first[0]} is {self._first[1]}. A token file holds one or "
                "the other: prepare them apart and give both results to megatrain, or pass --kind"
            )
        if self._tokenizer.unknown is not None and self._tokenizer.unknown in encoded.ids:
            self.notes.add("some text became the tokenizer's unknown token", place)
        for loss in encoded.losses:
            self.notes.add("the tokenizer changes some text, so its tokens decode to something else", place, loss)
        for warning in (warning for each in encoded.pictures for warning in each.picture.warnings):
            self.notes.add(warning, place)
        self._added |= encoded.marker_ids(self._tokenizer.added)

    def _text(self, source: Source) -> Iterator[tuple[Place, Encoded]]:
        """Yields a plain text as one document, in parts. A blank text yields nothing."""
        if not source.start.strip() and not any(block.strip() for block in source.blocks()):
            return
        for number, encoded in enumerate(self._long(source.path, Rendered(""), source.blocks()), 1):
            yield Place(source.path, number, "part"), encoded

    def _long(self, where: object, item: Rendered, blocks: Iterable[str] | None = None) -> Iterator[Encoded]:
        try:
            yield from self._tokenizer.encode_long(item, blocks)
        except RecordError as error:
            raise PrepareError(f"{where}: {error}, so it seems not to be text") from error

    def _records(self, records: Iterable[tuple[Place, Any]]) -> Iterator[tuple[Place, Encoded]]:
        """Yields the tokens of each record. The short texts of a batch are tokenized together, which uses all cores."""
        first_kind = ""
        for batch in _batches(self._with_pictures(self._render_all(records))):
            texts = [text for _, _, item, _ in batch for text in item if isinstance(text, Rendered)]
            short = self._tokenizer.encode([text for text in texts if len(text.text) <= _BATCH_CHARS])
            for place, kind, item, label in batch:
                if (
                    label is None
                    and len(item) == 1
                    and isinstance(item[0], Rendered)
                    and len(item[0].text) > _BATCH_CHARS
                    and not item[0].images
                ):
                    parts: Iterable[Encoded] = self._long(place, item[0])
                else:
                    whole = [self._whole(place, sample, short) for sample in item]
                    # Nothing comes before a sample's first token, so it is never a target.
                    parts = usable = [each for each in whole if each.mask is None or any(each.mask[1:])]
                    if not usable or (kind == "preference" and len(usable) < len(whole)):
                        self._skip("it has no token to train on", place)
                        continue
                    if kind == "preference":
                        share_prompt(*whole)
                    if label is not None:
                        parts = [replace(each, label=label) for each in usable]
                self._tally.kinds[kind] += 1
                self._in_pair = kind == "preference"
                first_kind = first_kind or kind
                if kind != first_kind:
                    cause = f"a record was read as {kind}, but the file's first as {first_kind}; see --kind"
                    self.notes.add(cause, place)
                yield from ((place, part) for part in parts)

    def _whole(self, place: Place, text: Rendered | Encoded, short: Iterator[Encoded]) -> Encoded:
        """Returns all tokens of one sample. `short` yields those of the batch's short texts, in order."""
        if isinstance(text, Encoded):
            return text
        if len(text.text) <= _BATCH_CHARS:
            encoded = next(short)
        else:
            parts = list(self._long(place, text))
            encoded = Encoded(
                [id_ for part in parts for id_ in part.ids],
                [flag for part in parts for flag in part.mask or []],
                [loss for part in parts for loss in part.losses],
            )
        try:
            return self._pictures.place(text, encoded)
        except RecordError as error:
            raise PrepareError(f"{place}: {error}") from error

    def _skip(self, cause: str, place: Place) -> None:
        self._tally.skipped += 1
        self.notes.add(f"skipped a record: {cause}", place)

    def _render(self, place: Place, record: Any) -> Item:
        if not self._options.keeps_labels:
            return place, *self.renderer.render(place, record), None
        label, record = split_label(record, self._options.schema)
        kind, texts = self.renderer.render(place, record, has_label=label is not None)
        check_label(label, kind)
        return place, kind, texts, label

    def _render_all(self, records: Iterable[tuple[Place, Any]]) -> Iterator[Item]:
        for place, record in records:
            with self._skipping(place):
                yield self._render(place, record)

    def _with_pictures(self, items: Iterable[Item]) -> Iterator[Item]:
        """Waits for the pictures of each record, and spells them out in its texts."""
        for place, kind, texts, label in read_ahead(items, lambda item: _has_images(item[2])):
            with self._skipping(place):
                if _has_images(texts):
                    texts = [self._pictures.spell_out(text) for text in texts if isinstance(text, Rendered)]
                yield place, kind, texts, label

    @contextmanager
    def _skipping(self, place: Place) -> Iterator[None]:
        """Skips a record that has nothing to learn, and under --skip-invalid also one that is invalid."""
        try:
            yield
        except NothingToLearn as cause:
            self._skip(str(cause), place)
        except RecordError as error:
            if not self._options.skip_invalid:
                raise PrepareError(f"{place}: {error} (--skip-invalid passes over such records)") from error
            self._has_skipped_picture |= isinstance(error, PictureError)
            self._skip(str(error), place)


def _has_images(texts: list[Rendered] | list[Encoded]) -> bool:
    return any(isinstance(text, Rendered) and text.images for text in texts)


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Groups items into batches of a bounded number and size."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += sum(len(each.ids if isinstance(each, Encoded) else each.text) for each in item[2])
        if size >= _BATCH_CHARS or len(batch) == 1024:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
