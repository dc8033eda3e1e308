"""Records that a program holds in memory, such as a list of dicts or a `datasets.Dataset`.

A run reads files, and a resume must find them again. So records are written as JSONL to the cache, in a folder that is
named after their content. They then give the very run that the same file would give the command. Images that
are only in memory are written beside it.
"""

import datetime
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._record_images import ImageFiles, has_image_column, map_images, undecoded
from .errors import Error, UsageError
from .prepare.report import RecordError

_KEPT_SECONDS = 30 * 24 * 3600
"""Files of records that no run has been given for so long are removed."""


def _plain(value: Any) -> object:
    """Converts what the encoder of JSON does not know: arrays and tensors, other mappings, and dates."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise TypeError(f"it has a {type(value).__name__}, which is neither a text, a number, a list nor a dict")


def _numbered(records: Any, name: str) -> Iterator[tuple[int, Any]]:
    # Each of these can be iterated too, but would give its keys or its letters.
    if isinstance(records, Mapping | str | bytes) or hasattr(records, "columns") or not isinstance(records, Iterable):
        raise UsageError(
            f"{name} must be a list of records or a Dataset, and not a {type(records).__name__}. Put a single record "
            "in a list; take one split of a DatasetDict; use dataset.select() in place of a slice; call "
            'to_dict("records") on a DataFrame'
        )
    return enumerate(undecoded(records) if has_image_column(records) else records, 1)


def _line_of(record: object, name: str, number: int) -> str:
    try:
        return json.dumps(record, default=_plain)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name}, record {number}: {error}") from None


def _lines(records: Any, name: str, files: ImageFiles, image_fields: Collection[str]) -> Iterator[bytes]:
    """Yields each record as one line of JSON. `name` is what messages call the records."""
    for number, record in _numbered(records, name):
        try:
            yield _line_of(map_images(record, files, image_fields), name, number).encode() + b"\n"
        except RecordError as error:
            raise Error(f"{name}, record {number}: {error}") from None


def _has_only_integers(record: object) -> bool:
    return type(record) is dict and all(
        type(key) is str and type(value) is list and set(map(type, value)) <= {int} for key, value in record.items()
    )


def as_in_a_file(records: Any, name: str, image_fields: Collection[str]) -> Iterator[Any]:
    """Yields each record as it would be read from a file of JSON, so that it means exactly the same.

    A record of tokens would come back unchanged, while the GPU waits, so it is only copied. Images stay
    the objects that they are.
    """
    images: list[Any] = []

    def put_aside(image: Any) -> int:
        images.append(image)
        return len(images) - 1

    for number, record in _numbered(records, name):
        if _has_only_integers(record):
            yield {key: value.copy() for key, value in record.items()}
        else:
            images.clear()
            read = json.loads(_line_of(map_images(record, put_aside, image_fields), name, number))
            yield map_images(read, images.__getitem__, image_fields) if images else read


def _is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def sources(data: object) -> list[object]:
    """Splits what was given as data into its sources. Each is a name, or a collection of records."""
    if (
        isinstance(data, list | tuple)
        and data
        and all(_is_name(each) or hasattr(each, "column_names") for each in data)
    ):
        return list(data)
    return [data]


def as_files(data: object, name: str, image_fields: Collection[str]) -> list[object]:
    """Returns the values for the option `name`. Names stay as they are, and records become a file."""
    return [source if _is_name(source) else _store(source, name, image_fields) for source in sources(data)]


def _cache_folder() -> Path:
    """It lies in the cache of tokens, and is as private as that."""
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    tokens = (root if root.is_absolute() else Path.home() / ".cache") / "megatrain"
    tokens.mkdir(mode=0o700, parents=True, exist_ok=True)
    (tokens / "records").mkdir(mode=0o700, exist_ok=True)
    return tokens / "records"


def _store(records: object, name: str, image_fields: Collection[str]) -> Path:
    try:
        cache = _cache_folder()
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=cache) as unfinished:
            written = Path(unfinished, f"{name}.jsonl")
            images = ImageFiles(Path(unfinished), records)
            with written.open("wb") as file:
                for line in _lines(records, name, images, image_fields):
                    digest.update(line)
                    file.write(line)
            if written.stat().st_size == 0:
                raise UsageError(f"{name} has no records")
            folder = cache / digest.hexdigest()[:32]
            folder.mkdir(exist_ok=True)
            for copy in images.copies:
                if not (folder / copy).exists():  # A newer time would make the cache of tokens miss.
                    Path(unfinished, copy).replace(folder / copy)
            path = written.replace(folder / written.name)  # This also notes that the folder is used now.
    except OSError as error:
        raise Error(f"cannot store the records of {name}: {error}; XDG_CACHE_HOME names the place") from error
    for other in cache.iterdir():
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)
    return path
