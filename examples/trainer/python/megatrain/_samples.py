"""Turns the records of a `Trainer`'s call into samples, with the code that megatrain-prepare uses for a file."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy

from ._generation import Answerer
from ._keywords import Record
from ._record_images import NativeImage, image_fields, native_images
from ._records import as_in_a_file
from .errors import Error, UsageError
from .prepare.cli import parse_options
from .prepare.pipeline import PAIRS, Pipeline
from .prepare.report import Notes, Place, PrepareError, RecordError
from .prepare.tokenized import read_tokens
from .prepare.tokenizer import Encoded, Tokenizer

_NO_TARGET = -1

Sequences = list[Encoded]
"""The samples that stand for one record, or for one side of a pair. A chat may need several."""


@dataclass(repr=False)
class Samples:
    """The records of one call, as the extension module takes them."""

    maker: "SampleMaker | None" = None
    tokens: list[tuple[bytes, bytes, list[NativeImage]]] = field(default_factory=list)
    """The inputs, the targets and the images of each sample."""
    sizes: list[int] = field(default_factory=list)
    """The number of targets of each record, or of each side of a pair."""
    empty: list[Place] = field(default_factory=list)
    """The records that have no target, or a side without one."""
    pairs: list[Place] = field(default_factory=list)
    notes: str = ""
    """What a token file of these records would note, as JSON."""


class SampleMaker:
    """Owns the model's tokenizer, which it loads when it is made. It warns of each cause once. Threads take turns."""

    def __init__(self, facts: dict[str, Any], warn: Callable[[str], None]) -> None:
        """`facts` are the fields of `TrainerFacts` in binding/session.hpp."""
        self._facts = facts
        self._warn = warn
        self._image_fields = image_fields(facts["prepare_arguments"])
        folder = facts["tokenizer_folder"]
        try:
            options = parse_options(facts["prepare_arguments"])
            self._options = replace(options, images=replace(options.images, keeps_pixels=True))
            tokenizer = Tokenizer(folder) if folder else None
            self._pipeline = Pipeline(tokenizer, self._options) if tokenizer else None
            self.answerer = Answerer(tokenizer, self._options, facts["vocabulary"], self._image_fields, warn)
            """This serves `Trainer.generate`, with the same tokenizer."""
        except PrepareError as error:
            raise Error(str(error)) from None
        self._notes = self._pipeline.notes if self._pipeline else Notes()
        self._warnings_shown = 0
        self._lock = threading.RLock()

    def make(self, records: Iterable[Record] | Samples) -> Samples:
        """Samples that it has made already pass as they are."""
        if not isinstance(records, Samples):
            with self._lock:
                return self._make(records)
        if records.maker is not self:
            raise UsageError("these records were tokenized by another trainer, whose tokens or length may differ")
        return records

    def _make(self, records: Iterable[Record]) -> Samples:
        placed = [
            (Place(Path("records"), number, "record"), record)
            for number, record in enumerate(as_in_a_file(records, "records", self._image_fields), 1)
        ]
        if not placed:
            raise Error("there are no records")
        samples = Samples(self)
        try:
            sides = self._encode(placed, samples)
            for place, _ in placed:
                sizes = [sum(self._add(place, each, samples) for each in side) for side in sides.get(place, [[]])]
                samples.sizes += sizes
                if not all(sizes):
                    samples.empty.append(place)
        except PrepareError as error:
            raise Error(str(error)) from None
        finally:
            self._show_new_warnings()
        return samples

    def _encode(self, placed: list[tuple[Place, Any]], samples: Samples) -> dict[Place, list[Sequences]]:
        """Returns the one or two sides of each record that has any, and sets the `pairs` and `notes` of `samples`."""
        sides: dict[Place, list[Sequences]] = {}
        if self._pipeline is None:
            sides = {place: [self._without_tokenizer(place, record)] for place, record in placed}
            for place, (side,) in sides.items():
                if all(len(each.ids) < 2 for each in side):
                    self._notes.add("skipped a record: it has no token to train on", place)
            are_bytes = all(each.mask is None for (side,) in sides.values() for each in side)
            notes = {"added_tokens": {}, "stop_tokens": [], "chat_templates": {}, "byte_level": are_bytes}
            samples.notes = json.dumps(notes)
            return sides

        for place, encoded in _joined(self._pipeline.encode_records(placed)):
            if self._pipeline.form != PAIRS:
                sides.setdefault(place, [[]])[0].append(encoded)
                continue
            if place not in sides:
                samples.pairs.append(place)
            sides.setdefault(place, []).append([encoded])
        has_pictures = any(each.pictures for record in sides.values() for side in record for each in side)
        samples.notes = json.dumps(self._pipeline.file_notes(has_pictures))
        return sides

    def _without_tokenizer(self, place: Place, record: Any) -> Sequences:
        """Reads a record for a model such as a preset, to which the bytes of a text are its tokens."""
        fields = {"text": record} if isinstance(record, str) else record
        try:
            match = self._options.schema.match(fields) if isinstance(fields, dict) else None
            if match and match.kind == "tokens":
                return read_tokens(match, self._facts["vocabulary"])
            if match and match.kind == "text" and isinstance(match.values["text"], str):
                return [Encoded(list(match.values["text"].encode()))]
        except (RecordError, UnicodeError) as error:
            raise PrepareError(f"{place}: {error}") from None
        raise PrepareError(f"{place}: the model has no tokenizer, so a record must have `input_ids` or a `text`")

    def _add(self, place: Place, encoded: Encoded, samples: Samples) -> int:
        """Adds what fits the sequence length, and returns its number of targets.

        As in a run, a long text goes on in further sequences, and a sample is cut only if the user chose the length.
        A cut that would fall within an image comes before that image.
        """
        seq_len = self._facts["seq_len"]
        ids = numpy.array(encoded.ids, numpy.int32)
        inputs, targets = ids[:-1], ids[1:]
        if encoded.mask is not None:
            is_trained = numpy.frombuffer(bytes(encoded.mask), bool)
            targets = numpy.where(is_trained[1:], targets, numpy.int32(_NO_TARGET))
            if any(encoded.mask[seq_len + 1 :]):
                needs = f"it has {len(encoded.ids):,} tokens and needs seq_len={len(inputs)}"
                if not self._facts["cuts_samples"]:
                    raise PrepareError(f"{place}: {needs}; give the trainer that, or seq_len={seq_len} to cut it")
                self._notes.add(f"seq_len={seq_len} truncates a sample", place, needs)
            end = min([seq_len, *(each.first_tokens[0] for each in encoded.pictures if each.end > seq_len)])
            inputs, targets = inputs[:end], targets[:end]
        images = native_images([each for each in encoded.pictures if each.end <= len(inputs)])
        count = int(numpy.count_nonzero(targets != _NO_TARGET))
        for first in range(0, len(inputs) if count else 0, seq_len):
            window = slice(first, first + seq_len)
            samples.tokens.append((inputs[window].tobytes(), targets[window].tobytes(), images))
        return count

    def _show_new_warnings(self) -> None:
        lines = self._notes.lines()
        for line in lines[self._warnings_shown :]:
            self._warn(line)
        self._warnings_shown = len(lines)


def _joined(parts: Iterable[tuple[Place, Encoded]]) -> Iterator[tuple[Place, Encoded]]:
    """Joins the parts in which a very long document or sample comes."""
    ids: list[int] = []
    mask: list[bool] = []
    for place, part in parts:
        ids += part.ids
        mask += part.mask or []
        if part.is_last:
            yield place, Encoded(ids, None if part.mask is None else mask, pictures=part.pictures)
            ids, mask = [], []
