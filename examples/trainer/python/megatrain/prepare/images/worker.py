"""Answers the command's requests for the pixels of pictures. The command runs several such processes at once."""

import json
import os
from functools import cache
from typing import Any

from ..messages import Json
from ..serving import Attached
from . import decoding, storage
from .picture import PictureError
from .processors import Processor, described, view_bytes


def load_picture(picture: Json) -> Any:
    """Returns the PIL image that is named by the bytes of its `path`, its `reference` and its `digest`."""
    path, reference = os.fsdecode(bytes(picture["path"])), picture["reference"]
    return decoding.load(storage.read(path, reference, picture["digest"]), storage.name_of(path, reference))


@cache
def _processor(description: str) -> Processor:
    return described(json.loads(description))


def answer_with_pixels(request: Json) -> Attached:
    """The request names a picture, the `processor` of its token file, and the height and width of its `views`."""
    views = view_bytes(_processor(json.dumps(request["processor"])), load_picture(request))
    if [list(size) for size, _ in views] != request["views"]:
        name = storage.name_of(os.fsdecode(bytes(request["path"])), request["reference"])
        raise PictureError(f"{name} now gets other sizes than its token file has; tokenize the data again")
    return Attached([pixels for _, pixels in views])
