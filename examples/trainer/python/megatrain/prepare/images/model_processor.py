"""Opens the image processor of a model's folder, and refuses one whose pixels a tower would not get right."""

import json
from dataclasses import dataclass

from ..loading import file_of
from ..messages import Json
from ..report import PrepareError
from ..tokenizer import Tokenizer
from .processors import PROCESSORS, Processor, Spelling


@dataclass(frozen=True)
class ModelProcessor:
    published: Processor
    """This has the folder's own settings."""
    bounded: Processor
    """This one is used."""
    description: Json
    """What a token file notes as its `image_processor`: see docs/formats.md."""
    token: int
    """The id of the image token."""


def open_processor(tokenizer: Tokenizer, most_pixels: int | None) -> ModelProcessor | None:
    """Returns the processor of the tokenizer's model, or None if that model takes no images."""
    model = tokenizer.model
    config = _json_of(model, "config.json")
    model_type = str(config.get("model_type"))
    if model_type not in PROCESSORS or not config.get("vision_config"):
        return None
    kind = PROCESSORS[model_type]
    given = _json_of(model, "processor_config.json").get("image_processor") or _json_of(
        model, "preprocessor_config.json"
    )
    if not given:
        raise PrepareError(f"{model} has no preprocessor_config.json, which images need; copy the model's own there")

    names = kind.usual_spelling._asdict()
    spelling = Spelling(*(str(getattr(tokenizer.pretrained, name, None) or usual) for name, usual in names.items()))
    ids = {text: id_ for id_, text in tokenizer.added.items()}
    if missing := [token for token in spelling if token not in ids]:
        raise PrepareError(f"the tokenizer of {model} lacks the token {missing[0]}, which images need")

    try:
        shape = kind.shape_of(config)
        published = kind(given, shape, spelling)
        _check(published, given, config["vision_config"])
        changed = published.bounded(most_pixels)
        settings = {key: given[key] for key in ("resample", *kind.keys) if given.get(key) is not None} | changed
        bounded = kind(settings, shape, spelling)
        bounded.cut(64, 64)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise PrepareError(f"the image processor of {model} cannot be used: {error}") from error
    description = {"type": model_type, "settings": settings, "shape": shape, "changed": changed}
    return ModelProcessor(published, bounded, description, ids[spelling.image_token])


def _json_of(model: str, name: str) -> Json:
    """Returns an empty object for a file that the model does not have."""
    file = file_of(model, name)
    try:
        content = json.loads(file.read_bytes()) if file else {}
    except (ValueError, RecursionError) as error:
        raise PrepareError(f"{file} is not valid JSON: {error}") from None
    return content if isinstance(content, dict) else {}


def _check(processor: Processor, given: Json, vision: Json) -> None:
    import numpy

    inner = processor.inner
    if given.get("do_pan_and_scan"):
        raise ValueError("pan and scan is not supported; set do_pan_and_scan to false")
    if not inner.do_resize:
        raise ValueError("a tower takes only certain sizes; set do_resize to true")
    for key, value in processor.expectations().items():
        if vision.get(key, value) != value:
            raise ValueError(f"it is made for the {key} {value}, but config.json has {vision[key]}")

    ends = numpy.array([[0.0], [255.0]]) * (inner.rescale_factor if inner.do_rescale else 1)
    if inner.do_normalize:
        ends = (ends - numpy.array(inner.image_mean)) / numpy.array(inner.image_std)
    if not numpy.allclose(ends.T, processor.pixel_range, rtol=0, atol=1e-6):
        low, high = processor.pixel_range
        raise ValueError(
            f"its rescale_factor, image_mean and image_std do not map a pixel to the range from {low} to {high}, "
            "which the family's towers have built in"
        )
