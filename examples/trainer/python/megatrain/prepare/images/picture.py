"""What is known of a picture once it has been read."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..report import RecordError


class PictureError(RecordError):
    """A picture's file is missing or cannot be used. Mending it needs no change to the data file."""


@dataclass(frozen=True)
class Stored:
    """Where a picture's bytes lie."""

    path: str
    """The absolute path of the image file, or of the data file that embeds the picture."""
    reference: str = ""
    """JSON that `storage.read` takes to find the bytes within that file. It is empty for a whole file."""
    file_size: int = 0
    file_mtime_ns: int = 0


class View(NamedTuple):
    height: int
    width: int
    tokens: int


@dataclass(frozen=True)
class Picture:
    height: int
    width: int
    views: list[View]
    text: str
    """What the model's processor writes for it, but with a single image token for each view."""
    stored: Stored
    digest: str
    warnings: list[str]
    pixels: list[bytes] = field(default_factory=list, repr=False)
    """The pixels of each view. Only the pictures of records in memory have them."""


class PlacedPicture(NamedTuple):
    picture: Picture
    first_tokens: list[int]
    """Where each of its views begins among the tokens of a sample."""

    @property
    def end(self) -> int:
        """The place behind its last image token."""
        return self.first_tokens[-1] + self.picture.views[-1].tokens
