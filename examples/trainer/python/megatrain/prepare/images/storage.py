"""Finds where a picture's bytes lie, and reads them from there again.

A picture is a file of its own, or is embedded in a data file. An embedded one is never copied. Its reference gives the
range of that file which holds it, so that reading one picture costs the same wherever it lies.
"""

import hashlib
import json
import mmap
import os
import re
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .. import limits
from ..report import Note, Place, RecordError, excerpt
from .picture import PictureError, Stored

_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def digest_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def is_pil_image(value: object) -> bool:
    """This needs no import of Pillow."""
    return any(kind.__module__ == "PIL.Image" and kind.__name__ == "Image" for kind in type(value).__mro__)


def path_or_content(image: Any) -> Any:
    """Returns the path that a record gives as an image, as text. For an embedded one it returns the bytes or the PIL
    image.
    """
    if isinstance(image, dict):  # That is the layout of `datasets`, or of OpenAI's `image_url`.
        image = next((image[key] for key in ("bytes", "path", "url") if image.get(key) is not None), image)
    if isinstance(image, bytes) or is_pil_image(image):
        return image
    if not isinstance(image, str) or not image.strip() or "\0" in image:
        raise RecordError(f"an image must be a path, or a value of an image column of `datasets`, not {excerpt(image)}")
    if image.startswith("data:"):
        return image.encode(errors="replace")
    if image.startswith("file://"):
        return unquote(image.removeprefix("file://"))
    if _URL.match(image):
        raise RecordError(
            f"its image {excerpt(image)} is a URL, and nothing is fetched; download it, and give its path"
        )
    return image


def stored_file(name: str, data_file: Path, image: Any) -> Stored:
    """Returns the file that an `image` in `data_file` names, or the range of it that its `offset` and `length` give."""
    path = data_file.absolute().parent / name
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be opened ({error})"
        hint = "" if os.path.isabs(name) else f"; {excerpt(name)} is taken relative to {data_file.absolute().parent}"
        raise PictureError(f"the image {path} {cause}{hint}") from None
    if not stat.S_ISREG(status.st_mode):
        raise PictureError(f"the image {path} is a folder, a pipe or a device")
    reference = ""
    if isinstance(image, dict) and "offset" in image:
        where = {key: image.get(key) for key in ("offset", "length")}
        if not all(isinstance(count, int) and 0 <= count <= status.st_size for count in where.values()):
            raise PictureError(f"the `offset` and the `length` of its image do not lie within {path}")
        reference = _reference(f"byte {where['offset']}", where)
    return Stored(str(path), reference, status.st_size, status.st_mtime_ns)


def read(path: str, reference: str, digest: str = "") -> bytes:
    """Returns a picture's bytes. With a `digest`, it raises unless they still have that."""
    where = json.loads(reference or "{}")
    name = name_of(path, reference)
    try:
        content = _read(path, where, digest)
    except OSError as error:
        raise PictureError(f"{name} cannot be read: {error.strerror or error}") from error
    if len(content) > limits.IMAGE_BYTES:
        raise PictureError(f"{name} has more than {limits.IMAGE_BYTES:,} bytes")
    if digest and digest_of(content) != digest:
        raise PictureError(f"{name} has changed since the data was tokenized; restore it, or tokenize the data again")
    return content


def name_of(path: str, reference: str) -> str:
    return f"the image in {path}, {json.loads(reference)['at']}" if reference else f"the image {path}"


def _reference(at: str, where: dict[str, Any]) -> str:
    return json.dumps({"at": at, **where}, separators=(",", ":"))


def _read(path: str, where: dict[str, Any], digest: str) -> bytes:
    if "row_group" in where:
        from .parquet_pages import search_row_group

        return search_row_group(Path(path), where["row_group"], lambda content: digest_of(content) == digest)
    # Whatever has taken the file's place, such as a pipe, must not block this process.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        file.seek(where.get("offset", 0))
        content = file.read(where.get("length", min(os.fstat(file.fileno()).st_size, limits.IMAGE_BYTES + 1)))
    if "codec" in where:
        from .parquet_pages import unpack

        return unpack(content, where)
    return content


class Embeddings:
    """Finds the pictures that one data file embeds. It is quickest if they are asked for in the file's order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = path.stat()
        self._cursor = 0
        self._pages = None
        with path.open("rb") as file:
            if file.read(4) == b"PAR1":
                from .parquet_pages import PageIndex

                self._pages = PageIndex(path, digest_of)

    def find(self, content: bytes, place: Place, note: Note) -> Stored:
        if self._pages:
            where = self._pages.find(content, place.number - 1, note)
        else:
            where = {"offset": self.search(content), "length": len(content)}
        reference = _reference(f"{place.unit} {place.number}", where)
        return Stored(str(self.path.absolute()), reference, self._status.st_size, self._status.st_mtime_ns)

    def search(self, content: bytes) -> int:
        """Returns where the bytes stand, as they do in Arrow and in JSON. It looks ever further from the last find."""
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
            reach = 1 << 16
            while True:
                first, last = max(self._cursor - reach, 0), self._cursor + reach + len(content)
                if (offset := whole.find(content, first, last)) >= 0:
                    self._cursor = offset + len(content)
                    return offset
                if first == 0 and last >= len(whole):
                    raise RecordError(
                        "its image is embedded in a file that is compressed or spells it with escapes, and so cannot "
                        "be read alone; unpack the file, or save the images as files or as Parquet"
                    )
                reach *= 4
