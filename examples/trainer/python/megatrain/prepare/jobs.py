"""Turns lists of files into token files, with one tokenizer for all of them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from .pipeline import LABELLED, PAIRS, Options, Pipeline, Tally
from .report import Place, PrepareError, counted, say
from .show import show
from .source import Source
from .tokenizer import Encoded, Tokenizer
from .writer import TokenWriter, token_writer

FEW_FILES = 16
"""Up to this many files are reported one by one, and none may be empty. More files are taken as one collection."""


@dataclass(frozen=True)
class Job:
    """Files that are tokenized together."""

    files: list[Path]
    out: Path | None
    """The token file to write. Without one, the files are read only as far as --show needs them."""
    is_cached: bool = False
    """Whether `out` is in the command's cache. It is then private, and text, samples and pairs each get a file."""


def read_groups(path: Path) -> list[list[str]]:
    """Reads a list that the command has passed in a file, because it could be too long for a command line.

    A NUL ends each word, and another NUL ends each group of words.
    """
    groups = path.read_bytes().split(b"\0\0")[:-1]
    return [list(map(os.fsdecode, group.split(b"\0"))) for group in groups]


class Worker:
    """Runs jobs one after the other, so that the tokenizer is loaded only once."""

    def __init__(self, model: str, options: Options, show_count: int) -> None:
        self._tokenizer = Tokenizer(model)
        self._fingerprint = cache(self._tokenizer.fingerprint)
        self._options = options
        self._show_count = show_count
        self._stops: set[str] = {self._tokenizer.eos_text}

    def run(self, job: Job) -> None:
        pipeline = Pipeline(self._tokenizer, self._options, allows_mixing=job.is_cached)
        try:
            self._write(job, pipeline)
        finally:
            for line in pipeline.notes.lines():
                say(f"warning: {line}")
        for marker in sorted(pipeline.renderer.stops - self._stops):
            self._stops.add(marker)
            say(
                f"answers end with {marker}, which is not the tokenizer's EOS; "
                f"a model that megatrain trains on them will stop generation on {marker} too"
            )
        if job.out and not job.is_cached:
            say(f"wrote {job.out}")

    def _write(self, job: Job, pipeline: Pipeline) -> None:
        """Shows the first samples if asked to, and writes one token file for each form of data that occurs."""
        to_show = self._show_count
        begins = True  # Whether the next tokens begin a sample, and do not go on with a long one.
        writers: dict[str, TokenWriter] = {}
        with ExitStack() as stack:
            for place, encoded in self._encode(job.files, pipeline):
                if to_show and begins:
                    chats = pipeline.renderer.chats
                    show(place, encoded, self._tokenizer, chats.markers if chats else None)
                    to_show -= 1
                begins = encoded.is_last
                if job.out:
                    if pipeline.form not in writers:
                        notes = partial(self._notes, pipeline, pipeline.form, is_first=not writers)
                        mode = 0o600 if job.is_cached else 0o666
                        writer = token_writer(job.out, self._tokenizer.vocabulary, notes, mode)
                        writers[pipeline.form] = stack.enter_context(writer)
                    writers[pipeline.form].add(encoded)
                elif not to_show:
                    break
            if len(writers) > 1:
                for number, each in enumerate(writers.values(), 1):
                    each.path = each.path.with_suffix(f".{number}of{len(writers)}.tokens")

    def _notes(self, pipeline: Pipeline, form: str, has_pictures: bool, is_first: bool) -> dict[str, Any]:
        """Returns what a token file stores beside its tokens: see docs/formats.md."""
        notes = {"vocabulary": self._fingerprint(), **pipeline.file_notes(has_pictures)}
        notes["warnings"] = pipeline.notes.lines() if is_first else []
        return notes | {PAIRS: {"pairs": True}, LABELLED: {"labels": True}}.get(form, {})

    def _encode(self, files: list[Path], pipeline: Pipeline) -> Iterator[tuple[Place, Encoded]]:
        """Yields the tokens of all files under a progress bar, and reports what each file, or the collection, held."""
        from tqdm import tqdm

        collections = [[file] for file in files] if len(files) <= FEW_FILES else [files]
        total = sum(file.stat().st_size for file in files)
        done = 0
        with tqdm(total=total, desc="tokenizing", unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
            for collection in collections:
                tally = Tally()
                for file in collection:
                    source = Source(file, self._options.encoding)
                    for item in pipeline.encode(source, tally):
                        bar.update(done + int(source.fraction_read * source.size) - bar.n)
                        yield item
                    done += source.size
                name = str(collection[0])
                if len(collection) > 1:
                    name += f" and {counted(len(collection) - 1, 'more file')}"
                if not tally.tokens:
                    skipped = f"all {tally.skipped:,} records were skipped"
                    cause = skipped if tally.skipped else "it holds no text or records"
                    raise PrepareError(f"{name} has nothing to train on: {cause}")
                say(f"{name} {tally}")
        if self._options.chat.chat_template and not pipeline.renderer.chats:
            pipeline.notes.add("--chat-template has no effect, as no record is a chat; see --as-chat", files[0])
