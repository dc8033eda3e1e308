"""The families' image processors: how each sizes a picture, what it writes for it, and its pixels as bytes.

Hugging Face's own processors do the resizing. They are called without rescaling and normalising, which is a tower's
first step, and what they return is turned back into a picture.
"""

import math
from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from .. import packages
from ..messages import Json
from ..report import PrepareError
from .picture import View

QWEN_DEFAULT_PIXELS = 1 << 20
"""Qwen's published bound is 16 times this, under which a photograph from a phone would take 12,000 tokens."""


class Spelling(NamedTuple):
    """The tokens of a family that stand for an image. Their names are those that a tokenizer may give them."""

    image_token: str
    boi_token: str = ""
    eoi_token: str = ""


class Cut(NamedTuple):
    views: list[View]
    text: str
    """What the whole processor puts in the place of the `placeholder`, with one image token for each view."""


class Processor(ABC):
    """`settings` have the keys of preprocessor_config.json. `shape` has what the model's config.json adds to those."""

    classes: ClassVar[tuple[str, str]]
    """The model in transformers that has the processor, and the start of the processor's name."""
    keys: ClassVar[tuple[str, ...]]
    """The settings that bear on the pixels, beside `resample`."""
    usual_spelling: ClassVar[Spelling]
    pixel_range: ClassVar[tuple[float, float]] = (-1, 1)
    """What the processor must make of 0 and of 255."""

    def __init__(self, settings: Json, shape: Json, spelling: Spelling | None = None) -> None:
        packages.require("transformers", "PIL")
        model, name = self.classes
        try:
            self._module = import_module(f"transformers.models.{model}.image_processing_pil_{model}")
        except ImportError as error:
            raise PrepareError(f"images need a later transformers ({error}); pip install -U transformers") from error
        self.inner = getattr(self._module, f"{name}ImageProcessorPil")(**settings)
        """The processor of transformers."""
        self.shape = shape
        self.spelling = spelling or self.usual_spelling

    @property
    def placeholder(self) -> str:
        """The token that the whole processor replaces."""
        return self.spelling.image_token

    @property
    def mark(self) -> str:
        """What the family's chat template writes for an image."""
        return self.placeholder

    @staticmethod
    def shape_of(config: Json) -> Json:
        return {}

    @abstractmethod
    def expectations(self) -> dict[str, Any]:
        """Returns what the processor takes some keys of the model's `vision_config` to be."""

    @abstractmethod
    def bounded(self, most_pixels: int | None) -> Json:
        """Returns the settings to change, so that an image has no more pixels than that, or as few as it can have."""

    @abstractmethod
    def cut(self, height: int, width: int) -> Cut:
        """Returns the views of a picture, without resizing it. It raises ValueError if the processor would."""

    @abstractmethod
    def pixels(self, image: Any) -> list[Any]:
        """Returns an array of [height, width, 3] for each view of a PIL image."""

    def _resized(self, image: Any, **settings: Any) -> Any:
        return self.inner(images=[image], do_rescale=False, do_normalize=False, **settings)


class Qwen(Processor):
    classes = ("qwen2_vl", "Qwen2VL")
    keys = ("size", "min_pixels", "max_pixels", "patch_size", "merge_size")
    usual_spelling = Spelling("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")

    def __init__(self, settings: Json, shape: Json, spelling: Spelling | None = None) -> None:
        # The processor writes `max_pixels` into the `size` that it gets, or else into that of its class.
        size = dict(settings.get("size") or {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280})
        super().__init__(settings | {"size": size}, shape, spelling)

    @property
    def mark(self) -> str:
        return self.spelling.boi_token + self.placeholder + self.spelling.eoi_token

    def expectations(self) -> dict[str, Any]:
        return {"patch_size": self.inner.patch_size, "spatial_merge_size": self.inner.merge_size}

    def bounded(self, most_pixels: int | None) -> Json:
        least, own = self.inner.size["shortest_edge"], self.inner.size["longest_edge"]
        most = most_pixels or min(max(QWEN_DEFAULT_PIXELS, least), own)
        if most == own:
            return {}
        least = least if least <= most else max(most // 4, 1)  # Rounding a small image up must not pass the bound.
        return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}

    def cut(self, height: int, width: int) -> Cut:
        size, side = self.inner.size, self.inner.patch_size * self.inner.merge_size
        height, width = self._module.smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        return Cut([View(height, width, height * width // side**2)], self.spelling.image_token)

    def pixels(self, image: Any) -> list[Any]:
        result = self._resized(image, temporal_patch_size=1)  # The other frames would be copies.
        _, rows, columns = result["image_grid_thw"][0]
        patch, merge = self.inner.patch_size, self.inner.merge_size
        patches = result["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, 3, patch, patch)
        return [patches.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)]


class Gemma3(Processor):
    classes = ("gemma3", "Gemma3")
    keys = ("size",)
    usual_spelling = Spelling("<image_soft_token>", "<start_of_image>", "<end_of_image>")

    @property
    def placeholder(self) -> str:
        return self.spelling.boi_token

    @staticmethod
    def shape_of(config: Json) -> Json:
        return {"tokens": config.get("mm_tokens_per_image", 256)}

    def expectations(self) -> dict[str, Any]:
        height, width = self.inner.size["height"], self.inner.size["width"]
        return {"image_size": height if height == width else [height, width]}

    def bounded(self, most_pixels: int | None) -> Json:
        return {}

    def cut(self, height: int, width: int) -> Cut:
        image, start, end = self.spelling
        view = View(self.inner.size["height"], self.inner.size["width"], self.shape["tokens"])
        return Cut([view], f"\n\n{start}{image}{end}\n\n")

    def pixels(self, image: Any) -> list[Any]:
        return [self._resized(image)["pixel_values"][0].transpose(1, 2, 0)]


class Gemma4(Processor):
    classes = ("gemma4", "Gemma4")
    keys = ("patch_size", "pooling_kernel_size", "max_soft_tokens")
    usual_spelling = Spelling("<|image|>", "<|image>", "<image|>")
    pixel_range = (0, 1)
    _BUDGETS = (70, 140, 280, 560, 1120)
    """The processor takes only these as the most tokens of an image."""

    def expectations(self) -> dict[str, Any]:
        return {"patch_size": self.inner.patch_size, "pooling_kernel_size": self.inner.pooling_kernel_size}

    def bounded(self, most_pixels: int | None) -> Json:
        if most_pixels is None:
            return {}
        area = (self.inner.patch_size * self.inner.pooling_kernel_size) ** 2
        budget = max((each for each in self._BUDGETS if each * area <= most_pixels), default=self._BUDGETS[0])
        return {"max_soft_tokens": budget} if budget < self.inner.max_soft_tokens else {}

    def cut(self, height: int, width: int) -> Cut:
        patch, merge = self.inner.patch_size, self.inner.pooling_kernel_size
        patches = self.inner.max_soft_tokens * merge**2
        height, width = self._module.get_aspect_ratio_preserving_size(height, width, patch, patches, merge)
        image, start, end = self.spelling
        return Cut([View(height, width, height * width // (patch * merge) ** 2)], start + image + end)

    def pixels(self, image: Any) -> list[Any]:
        result = self._resized(image)
        columns, rows = result["image_position_ids"][0].max(axis=0) + 1
        patch = self.inner.patch_size
        patches = result["pixel_values"][0][: rows * columns].reshape(rows, columns, patch, patch, 3)
        return [patches.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)]


class SmolVlm(Processor):
    classes = ("idefics3", "Idefics3")
    keys = ("size", "max_image_size", "do_image_splitting")
    usual_spelling = Spelling("<image>", "<fake_token_around_image>", "<fake_token_around_image>")

    @staticmethod
    def shape_of(config: Json) -> Json:
        return {"token_size": config["vision_config"].get("patch_size", 32) * config.get("scale_factor", 2)}

    def expectations(self) -> dict[str, Any]:
        return {"image_size": self._side}

    def bounded(self, most_pixels: int | None) -> Json:
        if most_pixels is None or not self.inner.do_image_splitting:
            return {}
        longest = math.isqrt(most_pixels) // self._side * self._side
        if longest <= self._side:
            return {"do_image_splitting": False}
        return {"size": {"longest_edge": longest}} if longest < self.inner.size["longest_edge"] else {}

    def cut(self, height: int, width: int) -> Cut:
        _, rows, columns = self.inner.get_number_of_image_patches(height, width, {})
        image, around, _ = self.spelling
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{image}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + ("\n" if lines else "") + f"{around}<global-img>{image}{around}"
        view = View(self._seen, self._seen, (self._seen // self.shape["token_size"]) ** 2)
        return Cut([view] * (rows * columns + 1), text)

    def pixels(self, image: Any) -> list[Any]:
        views = self._resized(image, do_pad=False)["pixel_values"][0]
        return [view[:, : self._seen, : self._seen].transpose(1, 2, 0) for view in views]

    @property
    def _side(self) -> int:
        return int(self.inner.max_image_size["longest_edge"])

    @property
    def _seen(self) -> int:
        """The tower sees no pixels behind its last whole patch, as with 384 pixels and patches of 14."""
        return int(self._side - self._side % self.shape["token_size"])


PROCESSORS: dict[str, type[Processor]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
}
"""The processor for each `model_type` of a config.json."""


def described(description: Json) -> Processor:
    """Returns the processor that a token file's `image_processor` describes."""
    return PROCESSORS[description["type"]](description["settings"], description["shape"])


def view_bytes(processor: Processor, image: Any) -> list[tuple[tuple[int, int], bytes]]:
    """Returns the height and width of each view of a PIL image, and its pixels as the engine takes them."""
    return [(array.shape[:2], array.astype("uint8").tobytes()) for array in processor.pixels(image)]
