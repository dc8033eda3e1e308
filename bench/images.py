#!/usr/bin/env python3
"""Times steps of LoRA on samples that each have an image, and those of transformers with PEFT beside them.

The model has random weights and a frozen tower. Both sides read the same JPEG files in worker processes, and a step's
time includes any wait for those. OUT/results.json is rewritten after every run, and keeps earlier runs.
"""

import argparse
import json
import random
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from report import Result
from run import execute, summarize
from runs import ADAPTERS, QWEN35_VOCABULARY
from suite import NamedRun, Suite, describe_memory
from tokens import draw_tokens

WARM_UP = 2
PATCH, MERGE = 16, 2
SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>"]
"""These end the tokenizer's vocabulary."""
ADDED_TOKENS = 3
"""A sample's text also has the two tokens around its image, and the one that ends it."""

TINY_TEXT = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 32}
TINY_HEADS = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
TINY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
CONFIGS: dict[str, dict[str, Any]] = {
    # The defaults of transformers have this model's other sizes.
    "qwen3.5-9b": {
        "text_config": {"vocab_size": QWEN35_VOCABULARY},
        "vision_config": {"out_hidden_size": 4096},
        "image_token_id": 248_056,
    },
    "tiny": {"text_config": TINY_TEXT | TINY_HEADS, "vision_config": TINY_TOWER, "image_token_id": 300},
}


@dataclass(frozen=True, kw_only=True)
class Run(NamedRun):
    preset: str = "qwen3.5-9b"
    samples: int = 27
    """So many samples make a step."""
    width: int = 640
    height: int = 480
    text_tokens: int = 300
    """Half of them are the answer, which is trained on."""
    steps: int = 5
    """So many steps are timed, after the warm-up."""

    @property
    def sample_tokens(self) -> int:
        return round(self.width / (PATCH * MERGE)) * round(self.height / (PATCH * MERGE)) + self.text_tokens


RUNS = [
    Run(name="lora", goal="1.2 x transformers with PEFT; aim 1.6 x", options=ADAPTERS),
    Run(name="lora-peft", options=ADAPTERS, peer="peft_images.py"),
]


def write_model(folder: Path, config: dict[str, Any]) -> int:
    """Writes a model without weights, whose tokenizer spells a token as its number. Returns how many those are."""
    words = config["image_token_id"] + 1 - len(SPECIAL)
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(words)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": PATCH, "merge_size": MERGE}
    files = {
        "config.json": config | {"model_type": "qwen3_5"},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0]},
        "preprocessor_config.json": processor | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return int(words)


def write_samples(folder: Path, run: Run, words: int) -> Path:
    """Each image is smoothed noise, which makes a JPEG file about as large as a photograph's."""
    count, length = (WARM_UP + run.steps) * run.samples, run.text_tokens - ADDED_TOKENS
    texts = struct.iter_unpack(f"<{length}I", draw_tokens(count * length, words))
    question = run.text_tokens // 2 - 2
    coarse = (run.width // 8, run.height // 8)
    folder.mkdir(exist_ok=True)
    with (folder / "samples.jsonl").open("w") as file:
        for number, text in enumerate(texts):
            noise = Image.frombytes("RGB", coarse, random.Random(number).randbytes(3 * coarse[0] * coarse[1]))
            noise.resize((run.width, run.height)).save(folder / f"{number}.jpg", quality=90)
            prompt, answer = ("".join(f" {token}" for token in part) for part in (text[:question], text[question:]))
            print(json.dumps({"image": f"{number}.jpg", "prompt": "<image>" + prompt, "completion": answer}), file=file)
    return folder / "samples.jsonl"


def measure(run: Run, args: argparse.Namespace) -> Result:
    if run.preset not in CONFIGS:
        raise RuntimeError(f"--preset must be one of {', '.join(CONFIGS)}")
    model, folder = args.out / "model", args.out / run.name
    data = write_samples(args.out / "data", run, write_model(model, CONFIGS[run.preset]))
    job = {"model": str(model), "data": str(data), "out": str(folder), "steps": str(WARM_UP + run.steps)}
    job |= {"seq-len": str(run.sample_tokens), "batch-size": str(run.samples)}
    own = {"export": "none", "overwrite": "", "no-sample": ""}
    if run.preset == "tiny":  # No tiny preset has a tower.
        own["from-scratch"] = ""
    elif not run.peer:  # A preset has no tokenizer and no processor, so it takes a token file.
        tokens = str(data.with_suffix(".tok"))
        prepare = [f"{args.megatrain}-prepare", "--model", job.pop("model"), str(data), "--out", tokens]
        execute(prepare, run.log(args), args.timeout)
        job |= {"preset": run.preset, "data": tokens}
    result = run.execute("train", job, own, args) | summarize(folder / "metrics.jsonl", WARM_UP)
    # megatrain does not count a sample's last token, which is no input.
    if not 0 <= run.samples * run.sample_tokens - result["tokens"] <= run.samples:
        raise RuntimeError(f"a step had {result['tokens']:,} tokens, not {run.samples} x {run.sample_tokens}")
    if run.peer:
        result["delta_rule"] = (folder / "delta_rule.txt").read_text()
    return result | {"tokens_per_s": run.samples * run.sample_tokens / result["seconds"]}


def describe(name: str, results: dict[str, Result]) -> list[str]:
    """Returns a run's speed and memory, beside those of its plan and of its peer."""
    result = results[name]
    lines = [f"{result['tokens_per_s']:,.0f} tokens/s"]
    if peer := results.get(f"{name}-peft"):
        lines.append(f"{result['tokens_per_s'] / peer['tokens_per_s']:.2f} x transformers with PEFT")
    lines.append(f"a step takes {result['seconds']:.3f} s")
    if "predicted_s" in result:
        lines[-1] += f": computing {result['compute_s']:.3f}; predicted {result['predicted_s']:.3f} s"
    if "delta_rule" in result:
        lines.append(f"the delta rule: {result['delta_rule']}")
    return lines + describe_memory(result)


if __name__ == "__main__":
    suite = Suite(RUNS, ("samples", "width", "height", "text_tokens", "steps"), measure, describe)
    sys.exit(suite.main(__doc__, Path("runs/images")))
