"""An input file as text, whatever its compression, encoding and line ends."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

from . import limits, packages
from .report import Place, PrepareError

BLOCK_CHARS = 1 << 16
_HEAD_BYTES = 4096

TEXT_EXTENSIONS = (".txt", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
COLUMNAR_EXTENSIONS = (".parquet", ".arrow")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08]")
_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zst)$")

# Undecodable bytes become a lone surrogate, which no decoder yields otherwise. The error is raised once the text
# before it has been counted, and so gets the right line.
_UNDECODABLE = "\udcff"
codecs.register_error("megatrain-mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def extension_of(name: str) -> str:
    """Returns a name's extension in lower case, and passes over that of a compression."""
    return Path(_COMPRESSION.sub("", name.lower())).suffix


def _marked_encoding(head: bytes) -> str | None:
    """Returns the encoding that a byte-order mark names, or None. The other answers of `detect_encoding`
    are guesses.
    """
    encoding = json.detect_encoding(head)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None


class Source:
    """A file that can be read many times: each call of `blocks` or `lines` begins at its start.

    Line ends become LF, and byte-order marks are removed. `head` has the first bytes, after any decompression.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if path.exists() and not path.is_file():
            raise PrepareError(f"{path} is a pipe or a device; save its content to a file first")
        self.path = path
        self.extension = extension_of(path.name)
        self.size = path.stat().st_size
        self.fraction_read = 0.0
        with path.open("rb") as file:
            self.head = file.read(_HEAD_BYTES)
        # Plain text under a usual name needs none of the optional packages.
        is_plain = path.suffix.lower() in TEXT_EXTENSIONS and not self._is_binary()
        self._may_be_compressed = not is_plain and path.suffix.lower() not in COLUMNAR_EXTENSIONS
        if self._may_be_compressed:
            packages.require("xopen", "filetype")
            with self._open() as (_, stream):
                self.head = stream.read(_HEAD_BYTES)
            self._refuse_other_types()
        if not self.head:
            raise PrepareError(f"{path} is empty")
        if self.head.startswith(b"version https://git-lfs"):
            raise PrepareError(f"{path} is a Git LFS pointer; fetch the data with `git lfs pull`")
        self._encoding = _marked_encoding(self.head) or encoding or "utf-8"
        self._allows_nul = encoding is not None

    def _is_binary(self) -> bool:
        return _CONTROL_BYTE.search(self.head) is not None and not _marked_encoding(self.head)

    def _refuse_other_types(self) -> None:
        import filetype

        kind = filetype.guess(self.head)
        # A text may begin with the letters of a short signature, such as BM. Only two types look like text themselves.
        if kind and (self._is_binary() or kind.extension in ("pdf", "rtf")):
            raise PrepareError(
                f"{self.path} is a file of the type {kind.extension.upper()}, which is not read; unpack an archive, "
                "save a spreadsheet as CSV, and save a document as plain text"
            )

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Opens the file, and gives both the file itself and a stream of its decompressed content."""
        with self.path.open("rb") as file:
            try:
                if self._may_be_compressed:
                    from xopen import xopen

                    yield file, xopen(file, "rb", threads=0)
                else:
                    yield file, file
            except (PrepareError, MemoryError):
                raise
            except Exception as error:  # Each decompressor has errors of its own.
                raise PrepareError(f"{self.path} is truncated or damaged: {error}") from error

    @cached_property
    def start(self) -> str:
        """The first block of the text."""
        return next(self.blocks(), "")

    def blocks(self) -> Iterator[str]:
        """Yields the text in blocks of bounded size, and keeps `fraction_read` up to date."""
        line, previous = 1, "\n"
        with self._open() as (raw, stream), io.TextIOWrapper(stream, self._encoding, "megatrain-mark") as text:
            while block := text.read(BLOCK_CHARS):
                self._check(block, line)
                self.fraction_read = raw.tell() / self.size
                line += block.count("\n")
                # Files that were joined end to end have a mark at the start of each part.
                if block := re.sub("\n\ufeff+", "\n", previous + block)[1:]:
                    previous = block[-1]
                    yield block

    def lines(self) -> Iterator[str]:
        """Yields the lines, each with its line end."""
        pending: list[str] = []
        number, length = 1, 0
        for block in self.blocks():
            for index, part in enumerate(block.split("\n")):
                if index:
                    yield "".join([*pending, "\n"])
                    pending.clear()
                    number, length = number + 1, 0
                pending.append(part)
                length += len(part)
                if length > limits.RECORD_CHARS:
                    raise PrepareError(
                        f"{Place(self.path, number)}: longer than {limits.RECORD_CHARS:,} characters; split it"
                    )
        if last := "".join(pending):
            yield last

    def _check(self, block: str, first_line: int) -> None:
        """Refuses a block that is binary or could not be decoded, and names the line."""
        if not self._allows_nul and (at := block.find("\0")) >= 0:
            cause = (
                "a NUL character, so the file is binary, or UTF-16 without a byte-order mark; "
                "if it is text, pass its --encoding (such as utf-16-le)"
            )
        elif (at := block.find(_UNDECODABLE)) >= 0:
            name = self._encoding.upper().removesuffix("-SIG")
            cause = f"not valid {name}; save it as UTF-8, or pass --encoding (such as cp1252)"
        else:
            return
        line = first_line + block.count("\n", 0, at)
        raise PrepareError(f"{Place(self.path, line)}: {cause}")
