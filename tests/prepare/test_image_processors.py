"""The tokens and the pixels of records with images, compared with those of transformers' whole processors."""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import transformers
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from helpers import chat, jsonl, said
from image_support import CONFIGS, IMAGE, pixels_of, runs_of, text, use_family
from megatrain.prepare.cli import parse_options
from megatrain.prepare.prompt_server import PromptServer
from processor_files import picture

MESSAGES = [
    said("user", [IMAGE, text(" Which is larger?\n"), text(" Look: "), IMAGE]),
    said("assistant", [text("The first.")]),
    said("user", [IMAGE]),
    said("assistant", [text("A dot.")]),
]
FILES = ["a.png", "b.png", "c.png"]
ASKED = chat([IMAGE, text("What?")], [text("Noise.")])
NAMES = {"qwen3_5": "Qwen3VL", "qwen3_vl": "Qwen3VL", "gemma3": "Gemma3", "gemma4": "Gemma4", "idefics3": "Idefics3"}


def whole_processor(model, model_type):
    """Returns the family's processor with its PIL image processor. Those for video need torchvision, and are unused."""
    name = NAMES[model_type]
    images_name, module = ("Qwen2VL", "qwen2_vl") if name == "Qwen3VL" else (name, model_type)
    pil = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    if name == "Gemma4":  # Its module takes two names from the image processor that needs torchvision.
        sys.modules.setdefault("transformers.models.gemma4.image_processing_gemma4", pil)
    images = getattr(pil, f"{images_name}ImageProcessorPil").from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    arguments = {"image_processor": images, "tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    arguments |= json.loads(Path(transformers.utils.cached_file(model, "processor_config.json")).read_text())
    del arguments["processor_class"]
    if name in ("Qwen3VL", "Gemma4"):
        arguments["video_processor"] = SimpleNamespace()
    if name == "Gemma4":
        arguments["feature_extractor"] = SimpleNamespace()
        tokenizer.boa_token = tokenizer.eoa_token = "<|audio|>"
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(transformers, f"{name}Processor")(**arguments)


def expected_of(processor, folder, messages, files, prompt=False, **settings):
    rendered = processor.apply_chat_template(messages, add_generation_prompt=prompt, tokenize=False)
    images = [load_image(str(folder / file)) for file in files]
    return processor(text=[rendered], images=[images], add_special_tokens=False, **settings)


def laid_out(views, processor, settings):
    """Has the processor normalise the views and lay them out, without resizing them."""
    settings = settings | {"do_resize": False}
    if "Idefics3" in type(processor).__name__:
        settings |= {"do_image_splitting": False}
    return processor.image_processor(images=list(map(Image.fromarray, views)), **settings)["pixel_values"]


def check(prepare, processor, messages, files, *options, **settings):
    result = prepare(jsonl({"messages": messages, "images": files}), *options)
    expected = expected_of(processor, prepare.folder, messages, files, **settings)
    assert result.ids == list(expected["input_ids"][0])
    numpy.testing.assert_array_equal(laid_out(pixels_of(result), processor, settings), expected["pixel_values"])
    token = processor.image_token_ids[0]
    assert [view[:2] for view in result.views] == runs_of(result.ids, token)
    assert not any(is_target for is_target, id_ in zip(result.mask, result.ids, strict=True) if id_ == token)
    assert token not in result.notes["added_tokens"].values()
    return result


@pytest.mark.parametrize("family", CONFIGS)
def test_tokens_and_pixels_are_those_of_the_whole_processor(prepare, family):
    use_family(prepare, family)
    processor = whole_processor(prepare.model, family)
    result = check(prepare, processor, MESSAGES, FILES)
    assert [answer.strip().partition("<")[0] for answer in result.trained(processor.tokenizer)] == [
        "The first.",
        "A dot.",
    ]

    server = PromptServer(str(prepare.model), parse_options([]), 1000)
    answer = server.read([list(bytes(prepare.folder / "data.jsonl"))], [])
    (prompt,) = answer["prompts"]
    assert prompt["tokens"] == list(expected_of(processor, prepare.folder, MESSAGES[:3], FILES, True)["input_ids"][0])
    views = [tuple(view.values()) for each in prompt["pictures"] for view in each["views"]]
    assert views == [(first, height, width, tokens) for first, tokens, height, width, *_ in result.views]
    assert answer["notes"]["image_processor"] == result.notes["image_processor"]


@pytest.mark.parametrize(
    ("family", "own", "most", "settings"),
    [
        ("qwen3_5", {}, 400, {"min_pixels": 128, "max_pixels": 400}),
        ("qwen3_5", {}, 10**6, {"min_pixels": 128, "max_pixels": 10**6}),
        ("gemma4", {"max_soft_tokens": 280}, 36 * 279, {"max_soft_tokens": 140}),
        ("idefics3", {"size": {"longest_edge": 64}}, 32 * 32, {"size": {"longest_edge": 32}}),
        ("idefics3", {}, 16 * 16, {"do_image_splitting": False}),
    ],
)
def test_max_pixels_bounds_an_image_as_the_family_can(prepare, family, own, most, settings):
    use_family(prepare, family, **own)
    check(prepare, whole_processor(prepare.model, family), MESSAGES, FILES, "--max-pixels", most, **settings)
    assert "warning" not in prepare.stderr


def test_a_bound_that_the_family_cannot_keep_is_reported(prepare):
    use_family(prepare, "gemma3")
    prepare(jsonl(ASKED | {"image": "a.png"}), "--max-pixels", 100)
    assert "keeps more pixels than --max-pixels 100" in prepare.stderr


def test_a_photograph_from_a_phone_is_shrunk_for_qwen(prepare):
    published = {"shortest_edge": 65536, "longest_edge": 16777216}
    use_family(prepare, vision={"patch_size": 16}, size=published)
    Image.new("RGB", (4032, 3024)).save(prepare.folder / "phone.jpg")
    data = jsonl(ASKED | {"image": "phone.jpg"})
    assert prepare(data).views[0][1:4] == (972, 864, 1152)
    assert "1 image in 972 of the tokens" in prepare.stderr
    assert "shrunk to at most 1,048,576 pixels" in prepare.notes["warnings"][0]
    assert prepare(data, "--max-pixels", 1 << 24).views[0][1] == 11844


def test_a_view_ends_with_the_last_whole_token(prepare):
    use_family(prepare, "idefics3", vision={"image_size": 19})
    processor = whole_processor(prepare.model, "idefics3")
    expected = expected_of(
        processor, prepare.folder, ASKED["messages"], ["a.png"], do_rescale=False, do_normalize=False
    )
    views = pixels_of(prepare(jsonl(ASKED | {"image": "a.png"})))
    numpy.testing.assert_array_equal(views, expected["pixel_values"][0][:, :, :16, :16].transpose(0, 2, 3, 1))


def test_photographs_as_people_have_them(prepare):
    use_family(prepare)
    noise = picture(21, 45)
    deep = Image.fromarray(numpy.arange(21 * 45, dtype=numpy.uint16).reshape(21, 45))
    clear = Image.merge("RGBA", [*noise.split(), picture(21, 45, 1).convert("L")])
    files = {"cmyk.jpg": noise.convert("CMYK"), "grey.jpg": noise.convert("L"), "deep.png": deep, "clear.png": clear}
    files |= {"palette.gif": clear, "bits.bmp": noise.convert("1"), "plain.webp": noise, "line.png": picture(1, 3)}
    for name, image in files.items():
        image.save(prepare.folder / name)
    for name, orientation in {"6.jpg": 6, "3.jpg": 3, "5.jpg": 5, "8.webp": 8, "6.png": 6, "6.tiff": 6}.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        noise.save(prepare.folder / name, exif=exif)
        files[name] = noise
    messages = chat([IMAGE] * len(files), [text("Noise.")])["messages"]
    result = check(prepare, whole_processor(prepare.model, "qwen3_5"), messages, list(files))
    assert [height > width for _, _, height, width, *_ in result.views[-6:]] == [True, False, True, True, True, True]
    assert "all values above 255 become white" in prepare.stderr


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3_5", {"image_mean": [0.48, 0.46, 0.41]}, "to the range from -1 to 1"),
        ("gemma3", {"do_normalize": False}, "to the range from -1 to 1"),
        ("gemma4", {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}, "to the range from 0 to 1"),
        ("gemma3", {"do_pan_and_scan": True}, "pan and scan"),
        ("idefics3", {"do_resize": False}, "do_resize"),
        ("qwen3_vl", {"patch_size": 14}, "patch_size 14, but config.json has 3"),
    ],
)
def test_a_processor_that_the_tower_would_not_follow_is_refused(prepare, family, settings, cause):
    use_family(prepare, family, **settings)
    assert cause in prepare.error(jsonl(ASKED | {"image": "a.png"}), "--skip-invalid")


@pytest.mark.download
def test_the_published_smolvlm(prepare):
    use_family(prepare)
    prepare.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = whole_processor(prepare.model, "idefics3")
    picture(90, 400).save(prepare.folder / "wide.png")
    result = check(prepare, processor, ASKED["messages"], ["wide.png"])
    assert (len(result.views), result.trained(processor.tokenizer)) == (5, [" Noise.<end_of_utterance>"])
    result = check(
        prepare, processor, ASKED["messages"], ["wide.png"], "--max-pixels", 512**2, do_image_splitting=False
    )
    assert [view[1:4] for view in result.views] == [(64, 512, 512)]
