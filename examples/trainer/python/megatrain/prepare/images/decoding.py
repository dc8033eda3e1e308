"""Turns the bytes of an image file into pixels, with the same result as transformers' `load_image`."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from .. import limits, packages
from .picture import PictureError

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")
"""Pillow knows further formats, but some of those start other programs."""
_SIDEWAYS = (5, 6, 7, 8)
"""These orientations of EXIF exchange the height and the width."""


class Checked(NamedTuple):
    height: int
    width: int
    warnings: list[str]


def check(content: Any, name: str) -> Checked:
    """Raises unless the whole picture can be decoded, and returns its size once it is upright."""
    from PIL import ExifTags

    with _opened(content, name) as image:
        width, height = image.size
        is_jpeg = image.format in ("JPEG", "MPO") and image is not content
        if is_jpeg:
            image.draft(None, (1, 1))  # This still reads every block, but computes only an eighth of each side.
        upright = _upright(image)
        if not is_jpeg:
            width, height = upright.size
        elif image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            width, height = height, width
        is_clipped = image.mode.startswith(("I", "F")) and image.convert("F").getextrema()[1] > 255
    clipping = "an image has more than 8 bits of grey, and all values above 255 become white, as in transformers"
    return Checked(height, width, [clipping] if is_clipped else [])


def load(content: Any, name: str) -> Any:
    """Returns the picture as an upright PIL image in RGB."""
    with _opened(content, name) as image:
        return _upright(image)


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")


@contextmanager
def _opened(content: Any, name: str) -> Iterator[Any]:
    """Opens a file's bytes, or those of a `data:` URI, and decodes nothing yet. `content` may be a PIL image too."""
    packages.require("PIL")
    from PIL import Image

    too_large = f"more than {limits.IMAGE_PIXELS:,} pixels; save a smaller copy"
    try:
        if isinstance(content, bytes):
            if content.startswith(b"data:"):
                content = base64.b64decode(content.partition(b",")[2])
            Image.init()
            image = Image.open(io.BytesIO(content), formats=[each for each in _FORMATS if each in Image.OPEN])
        else:
            image = content
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise PictureError(f"{name} is {image.width:,} x {image.height:,}, which is {too_large}")
        if not image.width * image.height:
            raise PictureError(f"{name} has no pixels")
        yield image
    except (PictureError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise PictureError(f"{name} has {too_large}") from None
    except Image.UnidentifiedImageError:
        raise PictureError(f"{name} {_what_else(content)}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise PictureError(f"{name} is truncated or damaged: {error}") from error


def _what_else(content: bytes) -> str:
    """Says what a file is that Pillow does not open."""
    packages.require("filetype")
    import filetype

    if content.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; fetch the image with `git lfs pull`"
    kind = filetype.guess(content[:4096]) if content else None
    if kind is None:
        return "is no image, or is damaged" if content else "is empty"
    medium = kind.mime.partition("/")[0]
    if medium in ("video", "audio"):
        return f"is {medium} ({kind.extension.upper()}), and {medium} is not supported"
    return f"is a file of the type {kind.extension.upper()} that cannot be read; save it as JPEG or PNG"
