"""Reads the pictures of records on several threads, and puts their tokens into the samples."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from ..messages import Json
from ..records import Chat, Completion
from ..report import Note, Place, RecordError
from ..tokenizer import AS_TEXT, Encoded, Rendered, Tokenizer, any_of
from . import decoding, storage
from .marks import LITERAL, as_literal, as_one_text
from .model_processor import ModelProcessor, open_processor
from .picture import Picture, PictureError, PlacedPicture, Stored, View
from .placing import Listed, images_of, place_in_chat, place_in_text
from .processors import Processor, view_bytes

Item = TypeVar("Item")

_THREADS = min(os.cpu_count() or 1, 8)
_REMEMBERED_FILES = 4096
"""Many data sets ask several questions about one image."""


@dataclass(frozen=True)
class ImageOptions:
    most_pixels: int | None = None
    keeps_pixels: bool = False
    """Whether the records are in memory. No worker could read their pictures again, so they are resized at once."""


def read_ahead(items: Iterable[Item], has_images: Callable[[Item], bool]) -> Iterator[Item]:
    """Yields the items in order. It holds one with images back, so that the next ones' pictures are read beside its."""
    waiting: deque[Item] = deque()
    for item in items:
        waiting.append(item)
        while waiting and (len(waiting) > 2 * _THREADS or not has_images(waiting[0])):
            yield waiting.popleft()
    yield from waiting


class PictureReader:
    """An example goes through `marked`, its texts through `begin` and `spell_out`, and their tokens through `place`."""

    def __init__(self, tokenizer: Tokenizer | None, options: ImageOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._embeddings: storage.Embeddings | None = None
        self._remembered = lru_cache(0 if options.keeps_pixels else _REMEMBERED_FILES)(self._begin_file)

    @cached_property
    def _opened(self) -> ModelProcessor | None:
        return open_processor(self._tokenizer, self._options.most_pixels) if self._tokenizer else None

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS, "megatrain-images")

    @property
    def _model(self) -> ModelProcessor:
        assert self._opened is not None
        return self._opened

    @property
    def processor(self) -> Processor:
        return self._model.bounded

    @cached_property
    def tokens(self) -> re.Pattern[str]:
        """Matches the family's tokens for images."""
        return any_of(self.processor.spelling)

    def file_notes(self) -> Json:
        return {"image_processor": self._model.description}

    def _require_processor(self, key: str) -> None:
        """Refuses a record with images, under `key`, if the model takes none.

        An answer about an image that the model is not shown would teach it to make things up.
        """
        if self._opened is None:
            raise RecordError(
                f"it has {key!r}, but the model takes no images: those of Qwen3.5, Qwen3-VL, Gemma 3, Gemma 4 and "
                f"SmolVLM do; --ignore-field {key} reads the record without it"
            )

    def marked(self, example: Chat | Completion, listed: Listed) -> tuple[Chat | Completion, list[Any]]:
        """Returns an example with a mark for each of its images, and those images in order."""
        if not listed.images and not (isinstance(example, Chat) and images_of(example)):
            return example, []
        self._require_processor(listed.key)
        mark = self.processor.mark
        if isinstance(example, Chat):
            chat = place_in_chat(example, listed.images, mark)
            return chat, images_of(chat)
        texts = place_in_text(example.prompt, listed.images, mark), example.completion
        return Completion(*(as_one_text(as_literal(text, self.tokens), mark) for text in texts)), listed.images

    def begin(self, texts: list[Rendered], images: list[list[Any]], place: Place, note: Note) -> list[Rendered]:
        """Begins to read the `images` of each of a record's texts. One that ends early has only the first ones."""
        if not any(images):
            return texts
        distinct = {id(image): image for own in images for image in own}
        begun = {key: self._begin(image, place, note) for key, image in distinct.items()}
        counts = [text.text.count(self.processor.placeholder) for text in texts]
        return [
            replace(text, images=tuple(begun[id(image)] for image in own[:count]))
            for text, own, count in zip(texts, images, counts, strict=True)
        ]

    def spell_out(self, item: Rendered) -> Rendered:
        """Waits for a text's pictures, and returns it with what the processor writes for each."""
        if not item.images:
            return item
        placeholder = self.processor.placeholder
        texts = [image.result().text for image in item.images]
        places = [match.start() for match in re.finditer(re.escape(placeholder), item.text)]

        def moved(at: int) -> int:
            return at + sum(len(text) - len(placeholder) for text, own in zip(texts, places, strict=True) if own < at)

        first, *rest = item.text.replace(LITERAL, AS_TEXT).split(placeholder)
        text = first + "".join(map(str.__add__, texts, rest))
        return replace(item, text=text, spans=item.spans and [(moved(start), moved(end)) for start, end in item.spans])

    def place(self, item: Rendered, encoded: Encoded) -> Encoded:
        """Returns the tokens of a text that has been spelled out, with each view's image token repeated."""
        if not item.images:
            return encoded
        token = self._model.token
        pictures = [image.result() for image in item.images]
        places = [at for at, id_ in enumerate(encoded.ids) if id_ == token]
        if len(places) != sum(len(picture.views) for picture in pictures):
            raise RecordError(f"its text spells {self.processor.spelling.image_token}, which only an image may have")
        ids, mask = list(encoded.ids), encoded.mask and list(encoded.mask)
        placed = [PlacedPicture(picture, []) for picture in pictures]
        views = [(each, view) for each in placed for view in each.picture.views]
        for at, (each, view) in zip(places, views, strict=True):
            first = at + len(ids) - len(encoded.ids)
            each.first_tokens.append(first)
            ids[first : first + 1] = [token] * view.tokens
            if mask:
                mask[first : first + 1] = [False] * view.tokens
        return replace(encoded, ids=ids, mask=mask, pictures=placed)

    def _begin(self, given: Any, place: Place, note: Note) -> "Future[Picture]":
        image = storage.path_or_content(given)
        if isinstance(image, str):
            return self._remembered(storage.stored_file(image, place.path, given))
        stored = Stored("")
        if not self._options.keeps_pixels:
            if self._embeddings is None or self._embeddings.path != place.path:
                self._embeddings = storage.Embeddings(place.path)
            stored = self._embeddings.find(image, place, note)
        elif storage.is_pil_image(image):
            image = decoding.load(image, "its image")  # Several records may share it, and threads cannot.
        return self._threads.submit(self._read, "its image", stored, image)

    def _begin_file(self, stored: Stored) -> "Future[Picture]":
        where = stored.path, stored.reference
        return self._threads.submit(lambda: self._read(storage.name_of(*where), stored, storage.read(*where)))

    def _read(self, name: str, stored: Stored, content: Any) -> Picture:
        height, width, warnings = decoding.check(content, name)
        try:
            views, text = self.processor.cut(height, width)
        except ValueError as error:
            raise PictureError(f"the model's processor refuses {name}, of {width:,} x {height:,}: {error}") from None
        warnings += self._size_warnings(views, self._model.published.cut(height, width).views)
        if not self._options.keeps_pixels:
            return Picture(height, width, views, text, stored, storage.digest_of(content), warnings)
        pixels = [each for _, each in view_bytes(self.processor, decoding.load(content, name))]
        return Picture(height, width, views, text, stored, "", warnings, pixels)

    def _size_warnings(self, views: list[View], unbounded: list[View]) -> list[str]:
        most = self._options.most_pixels
        if most is None and views != unbounded:
            bound = self.processor.inner.size["longest_edge"]
            return [f"an image is shrunk to at most {bound:,} pixels, which is the default; --max-pixels allows more"]
        if most is not None and views[0].height * views[0].width > most:
            return [f"an image keeps more pixels than --max-pixels {most}, as the model's processor allows no fewer"]
        return []
