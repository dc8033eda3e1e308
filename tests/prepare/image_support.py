"""Folders of models that take images, and the pixels that a token file's pictures come to."""

import json
from itertools import groupby

import numpy

from megatrain.prepare.images.worker import answer_with_pixels
from processor_files import picture, save_processor_files, token_keys

CONFIGS = {
    "qwen3_5": {"vision_config": {"patch_size": 4, "spatial_merge_size": 2}},
    "qwen3_vl": {"vision_config": {"patch_size": 3, "spatial_merge_size": 2}},
    "gemma3": {"vision_config": {"patch_size": 4, "image_size": 16}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": {"patch_size": 2, "pooling_kernel_size": 3}},
    "idefics3": {"vision_config": {"patch_size": 4, "image_size": 16}, "scale_factor": 2},
}
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def use_family(prepare, model_type="qwen3_5", vision=None, **settings):
    """Gives the session a model of this family, and the pictures a.png, b.png and c.png beside its data."""
    prepare.model = prepare.folder / model_type
    prepare.model.mkdir(exist_ok=True)
    config = {"model_type": model_type, **CONFIGS[model_type], **token_keys(model_type)}
    config["vision_config"] = config["vision_config"] | (vision or {})
    (prepare.model / "config.json").write_text(json.dumps(config))
    save_processor_files(prepare.model, **settings)
    for name, size in {"a": (37, 50), "b": (61, 19), "c": (3, 5)}.items():
        picture(*size).save(prepare.folder / f"{name}.png")


def requests_of(result):
    """Returns what the command would ask a worker for each picture of a token file."""
    requests = []
    for (_, _, height, width, piece, digest), reference in zip(result.views, result.references, strict=True):
        if piece == 0:
            request = {"path": list(reference[0]), "reference": reference[1].decode(), "digest": f"{digest:016x}"}
            requests.append(request | {"views": [], "processor": result.notes["image_processor"]})
        requests[-1]["views"].append([height, width])
    return requests


def pixels_of(result):
    """Returns an array of [height, width, 3] for each view."""
    return [
        numpy.frombuffer(pixels, numpy.uint8).reshape(*size, 3)
        for request in requests_of(result)
        for size, pixels in zip(request["views"], answer_with_pixels(request).pieces, strict=True)
    ]


def runs_of(ids, token):
    """Returns the start and the length of each run of a token."""
    runs = (list(run) for is_token, run in groupby(range(len(ids)), key=lambda at: ids[at] == token) if is_token)
    return [(run[0], len(run)) for run in runs]
