"""Finds the values of a Parquet file's binary columns, so that one of them can be read without its row group.

pyarrow reads no less than a row group's column, which may hold gigabytes of images. That column is a list of *pages*,
each of which is compressed alone and has its values side by side. Snappy, which most files use, even compresses each
64 KiB of a page alone. So a value's reference names the shortest range of the file that can be unpacked by itself.
The format is described at https://parquet.apache.org/docs/file-format/.
"""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any

import pyarrow

from ..arrow_reader import binary_values, open_parquet, rows_at_once
from ..report import Note

Where = dict[str, Any]

_CODECS = {"UNCOMPRESSED": None, "LZ4": "lz4_raw"}
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
_SNAPPY_BLOCK = 1 << 16
_SLOW_BYTES = 64 << 20
_UNREADABLE = (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, RecursionError)


class PageIndex:
    """Knows the values of one row group at a time, by their digests."""

    def __init__(self, path: Path, digest_of: Callable[[bytes | memoryview], str]) -> None:
        self._path = path
        self._digest_of = digest_of
        with open_parquet(path) as file:
            self._metadata = file.metadata
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._group_ends = list(accumulate(group.num_rows for group in groups))
        self._group = -1
        self._values: dict[str, Where] = {}

    def find(self, content: bytes, row: int, note: Note) -> Where:
        """Returns where a value of a row lies. One in a rare encoding is left to `search_row_group`."""
        group = bisect_right(self._group_ends, row)
        if group != self._group:
            self._group, self._values = group, {self._digest_of(value): where for value, where in self._read(group)}
        where = self._values.get(self._digest_of(content), {"row_group": group})
        whole_group = self._metadata.row_group(group).total_byte_size if "row_group" in where else 0
        if where.get("size", whole_group) > _SLOW_BYTES + len(content):
            note(
                f"reading one image takes unpacking more than {_SLOW_BYTES >> 20} MiB of Parquet, which may slow "
                "training; save the file with Snappy or no compression, or with smaller row groups"
            )
        return where

    def _read(self, group: int) -> Iterator[tuple[memoryview, Where]]:
        with self._path.open("rb") as file:
            for number in range(self._metadata.num_columns):
                chunk = self._metadata.row_group(group).column(number)
                if chunk.physical_type == "BYTE_ARRAY":
                    with suppress(*_UNREADABLE):
                        yield from _column_values(file, chunk, self._metadata.schema.column(number))


def unpack(packed: bytes, where: Where) -> bytes:
    """Returns the value within a compressed range of the file. It returns no bytes if that range has been changed."""
    with suppress(*_UNREADABLE):
        return _decompress(packed, where["size"], where["codec"])[where["start"] : where["end"]]
    return b""


def search_row_group(path: Path, group: int, is_wanted: Callable[[bytes], bool]) -> bytes:
    """Has pyarrow read a row group up to the wanted value. It returns no bytes if there is none."""
    with suppress(*_UNREADABLE), open_parquet(path) as file:
        for batch in file.iter_batches(rows_at_once(file), row_groups=[group], use_threads=False):
            if found := next(filter(is_wanted, binary_values(batch.to_pylist())), None):
                return found
    return b""


def _column_values(file: IO[bytes], chunk: Any, column: Any) -> Iterator[tuple[memoryview, Where]]:
    """Yields the values of a row group's column. A page that only points into the dictionary has none."""
    codec = _CODECS.get(chunk.compression, chunk.compression.lower())
    at = chunk.dictionary_page_offset or chunk.data_page_offset
    end = at + chunk.total_compressed_size
    while at < end:
        file.seek(at)
        header = _thrift_struct(file)  # The numbers below are those of its fields in parquet.thrift.
        kind, size, offset = header[1], header[2], file.tell()
        if not 0 <= header[3] <= end - offset:
            raise ValueError("a page is larger than its column")
        at = offset + header[3]
        # A data page begins with its levels of nesting and of nulls. Version 2 leaves those uncompressed.
        page_codec, lists_of_levels = codec, 0
        if kind == _DATA_PAGE and header[5][2] == _PLAIN:
            lists_of_levels = (column.max_repetition_level > 0) + (column.max_definition_level > 0)
        elif kind == _DATA_PAGE_V2 and header[8][4] == _PLAIN:
            levels = header[8][5] + header[8][6]
            offset, size = offset + levels, size - levels
            page_codec = codec if header[8].get(7, True) else None
        elif kind != _DICTIONARY_PAGE:
            continue
        file.seek(offset)
        yield from _page_values(file.read(at - offset), offset, size, page_codec, lists_of_levels)


def _page_values(
    packed: bytes, offset: int, size: int, codec: str | None, lists_of_levels: int
) -> Iterator[tuple[memoryview, Where]]:
    """Each list of levels and each value begins with its length, in four bytes."""
    page, cuts = _unpacked(packed, size, codec)
    end = 0
    while end < size:
        start = end + 4
        end = start + int.from_bytes(page[end:start], "little")
        if lists_of_levels:
            lists_of_levels -= 1
        elif codec is None:
            yield page[start:end], {"offset": offset + start, "length": end - start}
        elif start < end <= size:
            first, last = cuts[bisect_left(cuts, (start + 1,)) - 1], cuts[bisect_left(cuts, (end,))]
            where = {"offset": offset + first[1], "length": last[1] - first[1], "codec": codec}
            yield (
                page[start:end],
                where | {"size": last[0] - first[0], "start": start - first[0], "end": end - first[0]},
            )


def _unpacked(packed: bytes, size: int, codec: str | None) -> tuple[memoryview, list[tuple[int, int]]]:
    """Returns a page's content, and the places at which it can be cut: each in the content, and in `packed`."""
    if codec is None:
        return memoryview(packed), []
    cuts = [(0, 0), (size, len(packed))]
    if codec == "snappy":
        cuts = _snappy_cuts(packed)
        with suppress(*_UNREADABLE):  # The format allows a block to refer to the one before it.
            page = bytearray()
            for (start, first), (end, last) in pairwise(cuts):
                page += _decompress(packed[first:last], end - start, codec)
            return memoryview(page), cuts
        cuts = [cuts[0], cuts[-1]]
    return memoryview(_decompress(packed[cuts[0][1] :], size, codec)), cuts


def _decompress(packed: bytes, size: int, codec: str) -> bytes:
    """Snappy's data comes without the size that it begins with, since that may be a piece of a page."""
    if codec == "snappy":
        sevens = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
        packed = bytes([*(each | 0x80 for each in sevens[:-1]), sevens[-1]]) + packed
    return bytes(pyarrow.decompress(packed, size, codec, asbytes=True))


def _snappy_cuts(packed: bytes) -> list[tuple[int, int]]:
    """Walks Snappy's elements, each a literal or a copy, and returns where blocks begin and where the last one ends."""
    head = io.BytesIO(packed[:10])
    size = _varint(head)
    done, at = 0, head.tell()
    cuts = []
    while done < size:
        if done % _SNAPPY_BLOCK == 0:
            cuts.append((done, at))
        kind, length = packed[at] & 3, (packed[at] >> 2) + 1
        if kind == 0:
            extra = max(length - 60, 0)
            if extra:
                length = int.from_bytes(packed[at + 1 : at + 1 + extra], "little") + 1
            at += 1 + extra + length
        else:
            length = 4 + (length - 1) % 8 if kind == 1 else length
            at += (2, 3, 5)[kind - 1]
        done += length
    return [*cuts, (size, len(packed))]


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


def _thrift_struct(file: IO[bytes]) -> dict[int, Any]:
    """Reads a struct in Thrift's compact protocol, as far as a page's header uses that. Its strings are passed over."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := file.read(1)[0]:
        kind = byte & 0xF
        number = number + (byte >> 4) if byte >> 4 else _varint(file) >> 1
        if kind in (1, 2):
            fields[number] = kind == 1
        elif kind in (4, 5, 6):
            zigzag = _varint(file)
            fields[number] = zigzag >> 1 ^ -(zigzag & 1)
        elif kind == 8:
            file.seek(_varint(file), io.SEEK_CUR)
        elif kind == 12:
            fields[number] = _thrift_struct(file)
        else:
            raise ValueError("a page's header has a field of an unknown type")
    return fields
