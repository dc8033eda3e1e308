"""Writes the token file of docs/formats.md."""

import json
import os
import secrets
import shutil
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from .images.picture import PlacedPicture
from .report import PrepareError
from .tokenizer import Encoded

MAGIC = b"\x89MTTOK\r\n"
VERSION = 2
VERSION_WITH_PICTURES = 3
_HEADER = struct.Struct("<8sIIQQQQQQ")
_VIEW = struct.Struct("<7QqQ")
_MOST_LENGTH_BYTES = 32 << 20
"""A stream with more documents does not list their lengths, so that its notes stay within their limit."""


class TokenWriter:
    """Writes a token file in bounded memory.

    The tokens go straight to `file`. The mask, the samples' boundaries and the pictures follow them there, so until
    `finish` they wait in temporary files, which `make_temporary` gives.
    """

    def __init__(self, file: IO[bytes], make_temporary: Callable[[], IO[bytes]], vocabulary: int, path: Path) -> None:
        self.path = path
        """Where the file will appear. It may be changed within that folder."""
        self._file = file
        self._mask, self._bounds, self._views, self._references = (make_temporary() for _ in range(4))
        self._vocabulary = vocabulary
        self._type = "H" if vocabulary <= 1 << 16 else "I"
        self._bits: list[bool] = []
        self._tokens = 0
        self._samples = 0
        self._document_start = 0
        self._document_lengths = bytearray()
        file.write(bytes(_HEADER.size))
        self._bounds.write(struct.pack("<Q", 0))

    @property
    def has_pictures(self) -> bool:
        return self._views.tell() > 0

    def add(self, encoded: Encoded) -> None:
        """Appends tokens. Either all additions to a file have a mask, or none has."""
        for placed in encoded.pictures:
            self._add_picture(placed)
        self._file.write(array(self._type, encoded.ids))
        self._tokens += len(encoded.ids)
        if encoded.mask is not None:
            # A sample's first token is never a target, so its bit is free to be the label.
            self._bits += encoded.mask if encoded.label is None else [encoded.label, *encoded.mask[1:]]
            if len(self._bits) >= 1 << 16:
                self._write_bits(len(self._bits) // 8 * 8)
            if encoded.is_last:
                self._samples += 1
                self._bounds.write(struct.pack("<Q", self._tokens))
        elif encoded.is_last and self._tokens > self._document_start:
            if len(self._document_lengths) <= _MOST_LENGTH_BYTES:
                self._document_lengths += b"%d " % (self._tokens - self._document_start)
            self._document_start = self._tokens

    def _add_picture(self, placed: PlacedPicture) -> None:
        stored = placed.picture.stored
        self._references.write(os.fsencode(stored.path) + b"\0" + stored.reference.encode())
        source = int(placed.picture.digest, 16), stored.file_size, stored.file_mtime_ns, self._references.tell()
        for piece, (first, view) in enumerate(zip(placed.first_tokens, placed.picture.views, strict=True)):
            self._views.write(_VIEW.pack(self._tokens + first, view.tokens, view.height, view.width, piece, *source))

    def _write_bits(self, count: int) -> None:
        import numpy

        self._mask.write(numpy.packbits(numpy.array(self._bits[:count], dtype=bool), bitorder="little").tobytes())
        del self._bits[:count]

    def finish(self, notes: dict[str, Any]) -> None:
        """Appends the other sections, and then writes the header, which needs their sizes."""
        version = VERSION_WITH_PICTURES if self.has_pictures else VERSION
        pictures = self._views.tell() // _VIEW.size, self._references.tell()
        if self._samples:
            self._write_bits(len(self._bits))
            for section in (self._mask, self._bounds, self._views, self._references):
                self._file.write(bytes(-self._file.tell() % 8))
                section.seek(0)
                shutil.copyfileobj(section, self._file)
        elif len(self._document_lengths) <= _MOST_LENGTH_BYTES:
            notes = notes | {"document_lengths": self._document_lengths.decode().rstrip()}
        # A file's name, which a warning quotes, need not be Unicode.
        text = json.dumps(notes, ensure_ascii=False).encode(errors="replace")
        self._file.write(text)
        width = array(self._type).itemsize
        self._file.seek(0)
        counts = self._vocabulary, self._tokens, self._samples, len(text), *pictures
        self._file.write(_HEADER.pack(MAGIC, version, width, *counts))
        self._file.flush()
        os.fsync(self._file.fileno())


def check_replaceable(path: Path) -> None:
    """Refuses to replace anything but a token file, so that a slip such as `--out *.jsonl` loses no data."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return
    raise PrepareError(f"{path} exists and is not a token file; remove it, or choose another --out")


@contextmanager
def token_writer(
    path: Path, vocabulary: int, notes: Callable[[bool], dict[str, Any]], mode: int
) -> Iterator[TokenWriter]:
    """Gives a writer whose file appears at `path`, complete, when the block ends without an exception.

    Otherwise `path` stays as it was. `notes` is told whether the file has pictures.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".megatrain-{secrets.token_hex(8)}.partial")
    try:
        with (
            open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
            ExitStack() as stack,
        ):
            writer = TokenWriter(
                file, lambda: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), vocabulary, path
            )
            yield writer
            writer.finish(notes(writer.has_pictures))
        partial.replace(writer.path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise PrepareError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
