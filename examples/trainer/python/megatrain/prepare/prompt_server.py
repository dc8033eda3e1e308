"""Answers the requests of the command's `PromptTokenizer` (training/generation/prompt_tokenizer.hpp)."""

import base64
import json
import math
import os
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from .completions import decode_answer, decode_completion
from .images.picture import PlacedPicture
from .json_reader import DECODER, Number
from .messages import Json
from .pipeline import Options
from .prompts import Prompt, PromptMaker
from .report import Place
from .tokenizer import Tokenizer

_PROMPTS_IN_ONE_ANSWER = 1024


class _OnlyPlace(Place):
    """The place of a record that stands alone, and so needs no number."""

    def __str__(self) -> str:
        return str(self.path)


def spell_json(value: Any) -> str:
    """Returns a record's value as JSON. Numbers keep their spelling, and what only Parquet has becomes text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{spell_json(str(key))}: {spell_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(spell_json, value)) + "]"
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    elif hasattr(value, "isoformat"):
        value = value.isoformat()
    # Half of a character, such as a cut emoji, stays the escape that it was in the file.
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def with_free_names(record: Json, reserved: Collection[str]) -> Json:
    """Returns the record with `original_` before each name that the caller needs for fields of its own."""

    def renamed(name: str) -> str:
        if name not in reserved:
            return name
        while name in record:
            name = f"original_{name}"
        return name

    return {renamed(name): value for name, value in record.items()}


def _without_pixels(value: Any) -> Any:
    """Returns a record with null for each embedded image, since the command keeps all records in memory."""
    if isinstance(value, dict):
        return {key: _without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_pixels, value))
    return None if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/")) else value


def _picture_fields(placed: PlacedPicture) -> Json:
    picture, first_tokens = placed
    return {
        "path": list(os.fsencode(picture.stored.path)),
        "reference": picture.stored.reference,
        "digest": picture.digest,
        "views": [
            {"first_token": first, **view._asdict()} for first, view in zip(first_tokens, picture.views, strict=True)
        ],
    }


class PromptServer:
    """Each request names one of the public methods under `do`, and its other fields are that method's arguments."""

    def __init__(self, model: str | None, options: Options, vocabulary: int) -> None:
        """Without a `model`, the bytes of a text are its tokens."""
        self._model = model
        self._options = options
        self._vocabulary = vocabulary
        self._unsent: Iterator[Prompt] = iter(())
        self._reserved: Collection[str] = ()
        self._warnings_sent = 0

    def __call__(self, request: Json) -> Any:
        return getattr(self, request.pop("do"))(**request)

    # These two load at the first request, so that a failure becomes its answer.

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self._model) if self._model else None

    @cached_property
    def _maker(self) -> PromptMaker:
        return PromptMaker(self._tokenizer, self._options, self._vocabulary)

    def is_chat_model(self) -> bool:
        return self._maker.is_chat_model

    def read(self, files: list[list[int]], reserved: list[str]) -> Json:
        """Begins to answer with the prompts of files. A path need not be UTF-8, so each comes as its bytes."""
        self._unsent = self._maker.read([Path(os.fsdecode(bytes(file))) for file in files])
        self._reserved = reserved
        return self.more()

    def encode(self, records: list[str], name: str) -> Json:
        """Begins to answer with the prompts of records, each of which is JSON. Messages call them `name`."""
        kind = _OnlyPlace if len(records) == 1 else Place
        places = (kind(Path(name), number, "record") for number in range(1, len(records) + 1))
        self._unsent = self._maker.make(zip(places, map(DECODER.decode, records), strict=True))
        self._reserved = ()
        return self.more()

    def more(self) -> Json:
        """Answers with the next prompts. The last answer also has the notes and the new warnings."""
        prompts = list(map(self._fields, islice(self._unsent, _PROMPTS_IN_ONE_ANSWER)))
        if len(prompts) == _PROMPTS_IN_ONE_ANSWER:
            return {"prompts": prompts}
        warnings = self._maker.notes.lines()[self._warnings_sent :]
        self._warnings_sent += len(warnings)
        return {"prompts": prompts, "notes": self._maker.token_notes(), "warnings": warnings}

    def _fields(self, prompt: Prompt) -> Json:
        record = _without_pixels(prompt.record) if prompt.pictures else prompt.record
        return {
            "tokens": prompt.ids,
            "record": spell_json(with_free_names(record, self._reserved)),
            "given": spell_json(prompt.given),
            "place": str(prompt.place),
            "is_chat": prompt.is_chat,
            **({"pictures": list(map(_picture_fields, prompt.pictures))} if prompt.pictures else {}),
        }

    def decode(self, completions: list[tuple[list[int], list[int]]], keeps_markers: bool) -> list[str]:
        """Each completion comes as the last tokens before it, and its own."""
        return [decode_completion(self._tokenizer, before, ids, keeps_markers) for before, ids in completions]

    def decode_answer(self, tokens: list[int]) -> str:
        return decode_answer(self._tokenizer, tokens)
