"""The images of records that a program holds in memory: paths, PIL images, and the image columns of `datasets`."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .prepare.arrow_reader import binary_values, column_types, plain_row, read_arrow
from .prepare.images import decoding, storage
from .prepare.images.picture import PlacedPicture
from .prepare.messages import IMAGE_KEYS, IMAGE_PARTS, type_of_part
from .prepare.report import RecordError
from .prepare.schema import fold
from .prepare.source import Source

NativeImage = tuple[int, int, int, bytes]
"""A view as the extension module takes it: its height, its width, its first token and its pixels."""

_RENAMING = "--field=images="


def image_fields(options: Iterable[str]) -> set[str]:
    """Returns the names of the fields that have a record's images, given the words of a command line."""
    renamed = (fold(word.removeprefix(_RENAMING)) for word in options if word.startswith(_RENAMING))
    return {"images", "image", *renamed}


def map_images(record: Any, change: Callable[[Any], Any], fields: Collection[str]) -> Any:
    """Returns a copy of a record with `change` applied to each image: those of its `fields`, and those of its parts."""

    def changed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(changed, value))
        return None if value is None else change(os.fspath(value) if isinstance(value, os.PathLike) else value)

    def in_part(part: Any) -> Any:
        if not isinstance(part, Mapping) or type_of_part(part) not in IMAGE_PARTS:
            return part
        return {key: changed(value) if fold(key) in IMAGE_KEYS else value for key, value in part.items()}

    def in_message(message: Any) -> Any:
        if not isinstance(message, Mapping):
            return message
        keys = [key for key in message if fold(key) in ("content", "value") and isinstance(message[key], list | tuple)]
        return {**message, **{key: list(map(in_part, message[key])) for key in keys}}

    def in_field(value: Any) -> Any:
        is_chat = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
        return list(map(in_message, value)) if is_chat else in_message(value)

    if not isinstance(record, Mapping):
        return in_field(record)
    return {key: changed(value) if fold(key) in fields else in_field(value) for key, value in record.items()}


def native_images(pictures: list[PlacedPicture]) -> list[NativeImage]:
    return [
        (view.height, view.width, first, pixels)
        for picture, first_tokens in pictures
        for view, first, pixels in zip(picture.views, first_tokens, picture.pixels, strict=True)
    ]


def has_image_column(records: Any) -> bool:
    """Whether the records are a Dataset that would decode its images, and that has no transform which needs them."""
    is_plain = hasattr(records, "cache_files") and records.format["type"] is None
    return is_plain and "Image(" in repr(records.features)


def undecoded(dataset: Any) -> Iterator[Any]:
    """Yields the rows of a Dataset with each image as it is stored: as a file's bytes, or as its path."""
    for table in dataset.with_format("arrow").iter(16):
        yield from (plain_row(cells, column_types(table)) for cells in table.to_pylist())


class ImageFiles:
    """Gives each image of some records a place on the disk. It copies only those that have none yet."""

    def __init__(self, folder: Path, records: Any) -> None:
        """The copies go into `folder`, beside the file of the records."""
        self._folder = folder
        self.copies: set[str] = set()
        files = records.cache_files if has_image_column(records) else []
        self._unseen = (each for file in files for each in _ranges(Path(file["filename"]).absolute()))
        self._seen: dict[str, dict[str, Any]] = {}

    def __call__(self, image: Any) -> Any:
        """Returns what the file has in the place of an image. What is no image stays, for the reader to judge."""
        try:
            source = storage.path_or_content(image)
        except RecordError:
            return image
        if isinstance(source, str):
            path = os.path.join(os.getcwd(), source)
            return {**image, "path": path} if isinstance(image, dict) else path
        if isinstance(source, bytes):
            return self._range_of(source) or self._copy(source, "")
        # An image that has not been decoded cannot have been edited either.
        if getattr(source, "tile", None) and source.tell() == 0 and os.path.isfile(source.filename):
            return os.path.abspath(os.fsdecode(source.filename))
        png = io.BytesIO()
        decoding.load(source, "its image").save(png, "PNG", compress_level=1, icc_profile=None)
        return self._copy(png.getvalue(), ".png")

    def _range_of(self, content: bytes) -> dict[str, Any] | None:
        """Returns where the Dataset's own files have these bytes. It reads those only as far as it must."""
        digest = storage.digest_of(content)
        while digest not in self._seen and (found := next(self._unseen, None)):
            self._seen.setdefault(*found)
        return self._seen.get(digest)

    def _copy(self, content: bytes, suffix: str) -> str:
        name = storage.digest_of(content) + suffix
        if name not in self.copies:
            (self._folder / name).write_bytes(content)
            self.copies.add(name)
        return name


def _ranges(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the digest of each binary value in an Arrow file, and the image that refers to it."""
    embeddings = storage.Embeddings(file)
    for _, row in read_arrow(Source(file)):
        for content in binary_values(row):
            where = {"path": str(file), "offset": embeddings.search(content), "length": len(content)}
            yield storage.digest_of(content), where
