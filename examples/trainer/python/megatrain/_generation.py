"""Turns the records of `Trainer.generate` into prompts, and its completions into records."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ._keywords import Record
from ._record_images import NativeImage, native_images
from ._records import as_in_a_file
from .errors import Error
from .prepare.completions import decode_completion
from .prepare.pipeline import Options
from .prepare.prompt_server import with_free_names
from .prepare.prompts import PromptMaker
from .prepare.report import Place, PrepareError
from .prepare.tokenizer import Tokenizer

_FIELDS = ("completion", "completion_ids", "logprobs", "finish_reason")


class Answerer:
    """Does for one trainer what megatrain-prepare does for `megatrain generate`. It warns of each cause once."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        options: Options,
        vocabulary: int,
        image_fields: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._maker = PromptMaker(tokenizer, options, vocabulary)
        self._image_fields = image_fields
        self._warn = warn
        self._warnings_shown = 0

    def answer(
        self,
        records: Iterable[Record],
        options: Mapping[str, object],
        generate: Callable[[str, list[list[NativeImage]]], str],
    ) -> list[dict[str, Any]]:
        """`generate` is the extension module's call, which `HostTrainer::generate` in binding/session.hpp describes."""
        numbered = enumerate(as_in_a_file(records, "records", self._image_fields), 1)
        try:
            prompts = list(self._maker.make((Place(Path("records"), at, "record"), record) for at, record in numbered))
        except PrepareError as error:
            raise Error(str(error)) from None
        finally:
            self._show_new_warnings()
        if not prompts:
            return []

        request = {
            "prompts": [
                {
                    "tokens": prompt.ids,
                    "place": str(prompt.place),
                    "image_tokens": [view.tokens for each in prompt.pictures for view in each.picture.views],
                }
                for prompt in prompts
            ],
            "notes": self._maker.token_notes(),
            "options": {name.replace("_", "-"): str(value) for name, value in options.items() if value is not None},
        }
        images = [native_images(prompt.pictures) for prompt in prompts]
        answers = []
        for completion in json.loads(generate(json.dumps(request), images)):
            prompt = prompts[completion.pop("prompt")]
            ids = completion["completion_ids"]
            spoken = ids[:-1] if completion["finish_reason"] == "stop" else ids
            text = decode_completion(self._tokenizer, [] if prompt.is_chat else prompt.ids, spoken)
            answers.append({**with_free_names(prompt.record, _FIELDS), "completion": text, **completion})
        return answers

    def _show_new_warnings(self) -> None:
        for line in self._maker.notes.lines()[self._warnings_shown :]:
            self._warn(line)
            self._warnings_shown += 1
