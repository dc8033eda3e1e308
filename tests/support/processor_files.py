"""Tiny tokenizers, chat templates and image processors for the families that take images, and pictures to give them.

    config = {..., **token_keys("qwen3_vl")}    # and a vocabulary of at least VOCABULARY
    save_processor_files(folder)                # beside the config.json of that config
    picture(37, 50).save(folder / "a.png")

Each template writes images as its family's published one does. Nothing here imports transformers.
"""

import json
import random
from dataclasses import dataclass, field

from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
_MERGES = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]  # Line ends join, as they do around the images of a real model.
_FIRST_SPECIAL = 256 + len(_MERGES)
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _content(image, text="part.text", whole="m.content"):
    return (
        f"{{% if m.content is string %}}{{{{ {whole} }}}}{{% else %}}{{% for part in m.content %}}"
        f"{{% if part.type == 'image' %}}{{{{ '{image}' }}}}{{% else %}}{{{{ {text} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}"
    )


def _gemma_template(start, end, image):
    return (
        f"{{{{ bos_token }}}}{{% for m in messages %}}{start}{{{{ 'model' if m.role == 'assistant' else m.role }}}}\n"
        f"{_content(image, 'part.text | trim', 'm.content | trim')}{end}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}model\n{{% endif %}}"
    )


@dataclass(frozen=True)
class Family:
    template: str
    named: dict
    """The tokens that tokenizer_config.json names."""
    keys: dict
    """The tokens whose ids config.json gives."""
    others: list = field(default_factory=list)

    @property
    def special(self):
        return list(dict.fromkeys([*self.named.values(), *self.keys.values(), *self.others]))


_QWEN = Family(
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    + _content("<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    | {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    ["<|im_start|>"],
)
_GEMMA = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_vl": _QWEN,
    "gemma3": Family(
        _gemma_template("<start_of_turn>", "<end_of_turn>", "<start_of_image>"),
        _GEMMA | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"}
        | {"image_token_index": "<image_soft_token>"},
        ["<start_of_turn>", "<end_of_turn>"],
    ),
    "gemma4": Family(
        _gemma_template("<|turn>", "<turn|>", "\\n\\n<|image|>\\n\\n"),
        _GEMMA | {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
        {"boi_token_id": "<|image>", "eoi_token_id": "<image|>", "image_token_id": "<|image|>"}
        | {"video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
        ["<|turn>", "<turn|>"],
    ),
    # As SmolVLM's first template did, this one takes every message as parts, and drops a plain text.
    "idefics3": Family(
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
        + "{{ ':' if m.content[0].type == 'image' else ': ' }}"
        + _content("<image>", whole="''")
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
        {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
        {"image_token_id": "<image>"},
        ["<fake_token_around_image>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    ),
}


def _family(model_type):
    return FAMILIES[model_type.removesuffix("_moe").replace("smolvlm", "idefics3")]


def token_keys(model_type):
    """Returns the keys of config.json that give the ids of the family's tokens for images."""
    family = _family(model_type)
    return {key: _FIRST_SPECIAL + family.special.index(token) for key, token in family.keys.items()}


def _image_processor(config):
    """Returns preprocessor_config.json and processor_config.json. Images stay as small as the family allows."""
    model_type, vision = config["model_type"], config["vision_config"]
    patch = vision["patch_size"]
    if model_type == "gemma3":
        size = {"height": vision["image_size"], "width": vision["image_size"]}
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": size, **_HALVES}
        return images, {"processor_class": "Gemma3Processor", "image_seq_length": config["mm_tokens_per_image"]}
    if model_type == "gemma4":
        images = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": patch, "max_soft_tokens": 70}
        images["pooling_kernel_size"] = vision.get("pooling_kernel_size", 3)
        return images, {"processor_class": "Gemma4Processor"}
    if model_type in ("idefics3", "smolvlm"):
        side = vision["image_size"]
        images = {"image_processor_type": "Idefics3ImageProcessor", **_HALVES}
        images |= {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
        tokens = (side // patch // config.get("scale_factor", 2)) ** 2
        return images, {"processor_class": "Idefics3Processor", "image_seq_len": tokens}
    merge = vision.get("spatial_merge_size", 2)
    area = (patch * merge) ** 2
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch, "merge_size": merge, **_HALVES}
    images |= {"temporal_patch_size": vision.get("temporal_patch_size", 2)}
    images |= {"size": {"shortest_edge": 2 * area, "longest_edge": 24 * area}}
    return images, {"processor_class": "Qwen3VLProcessor"}


def save_processor_files(folder, **settings):
    """Adds a tokenizer of bytes, a chat template and a processor to a folder that has a config.json.

    `settings` replace keys of preprocessor_config.json.
    """
    config = json.loads((folder / "config.json").read_text())
    family = _family(config["model_type"])
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    tokenizer = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in family.special])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(family.template)

    images, processor = _image_processor(config)
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **family.named},
        "preprocessor_config.json": images | settings,
        "processor_config.json": processor,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def picture(height, width, seed=0):
    """Returns a picture of random colours."""
    return Image.frombytes("RGB", (width, height), random.Random(f"{seed} {height}").randbytes(height * width * 3))
