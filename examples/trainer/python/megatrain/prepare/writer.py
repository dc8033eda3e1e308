"""Writes the token file of docs/formats.md."""

import json
import os
import secrets
import shutil
import struct
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .report import PrepareError
from .tokenizer import Encoded

MAGIC = b"\x89MTTOK\r\n"
VERSION = 2
_HEADER = struct.Struct("<8sIIQQQQ16x")
_MOST_LENGTH_BYTES = 32 << 20
"""A stream with more documents does not list their lengths, so that its notes stay within their limit."""


class TokenWriter:
    """Writes a token file in bounded memory.

    The tokens go straight to `file`. The mask and the samples' boundaries follow them there, so until `finish` they
    wait in the temporary files `mask` and `bounds`.
    """

    def __init__(self, file: IO[bytes], mask: IO[bytes], bounds: IO[bytes], vocabulary: int, path: Path) -> None:
        self.path = path
        """Where the file will appear. It may be changed within that folder."""
        self._file = file
        self._mask = mask
        self._bounds = bounds
        self._vocabulary = vocabulary
        self._type = "H" if vocabulary <= 1 << 16 else "I"
        self._bits: list[bool] = []
        self._tokens = 0
        self._samples = 0
        self._document_start = 0
        self._document_lengths = bytearray()
        file.write(bytes(_HEADER.size))
        bounds.write(struct.pack("<Q", 0))

    def add(self, encoded: Encoded) -> None:
        """Appends tokens. Either all additions to a file have a mask, or none has."""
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

    def _write_bits(self, count: int) -> None:
        import numpy

        self._mask.write(numpy.packbits(numpy.array(self._bits[:count], dtype=bool), bitorder="little").tobytes())
        del self._bits[:count]

    def finish(self, notes: dict[str, Any]) -> None:
        """Appends the mask, the boundaries and the notes, and then writes the header, which needs their sizes."""
        if self._samples:
            self._write_bits(len(self._bits))
            for section in (self._mask, self._bounds):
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
        self._file.write(_HEADER.pack(MAGIC, VERSION, width, self._vocabulary, self._tokens, self._samples, len(text)))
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
def token_writer(path: Path, vocabulary: int, notes: Callable[[], dict[str, Any]], mode: int) -> Iterator[TokenWriter]:
    """Gives a writer whose file appears at `path`, complete, when the block ends without an exception.

    Otherwise `path` stays as it was.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".megatrain-{secrets.token_hex(8)}.partial")
    try:
        with (
            open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
            tempfile.TemporaryFile(dir=path.parent) as mask,
            tempfile.TemporaryFile(dir=path.parent) as bounds,
        ):
            writer = TokenWriter(file, mask, bounds, vocabulary, path)
            yield writer
            writer.finish(notes())
        partial.replace(writer.path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise PrepareError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
