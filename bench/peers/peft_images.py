#!/usr/bin/env python3
"""PEFT's fp32 adapters on the text model's linear layers of a bf16 Qwen3.5 with random weights and a frozen tower.

All is on the GPU, under autocast, and nothing is recomputed. Worker processes read the images ahead of the step, and
only the targets get logits. transformers takes the delta rule of flash-linear-attention if that is installed, and
OUT/delta_rule.txt says whether it was.
"""

import argparse
import importlib
import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessor
from transformers.image_utils import load_image

import workload

WORKERS = 4
Batch = dict[str, torch.Tensor]


class Collator:
    """Turns records into the model's inputs. All samples have the same length, so there is no padding."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._folder, self._seq_len = args.data.parent, args.seq_len
        self._tokenizer = AutoTokenizer.from_pretrained(args.model)
        self._processor = Qwen2VLImageProcessor.from_pretrained(args.model)

    def __call__(self, records: list[dict[str, str]]) -> Batch:
        batch = self._processor(
            [load_image(str(self._folder / each["image"])) for each in records], return_tensors="pt"
        )
        ids, is_target = [], []
        for record, grid in zip(records, batch["image_grid_thw"], strict=True):
            pads = "<|image_pad|>" * (int(grid.prod()) // self._processor.merge_size**2)
            prompt = self._tokenizer.encode(
                record["prompt"].replace("<image>", f"<|vision_start|>{pads}<|vision_end|>")
            )
            answer = self._tokenizer.encode(record["completion"] + self._tokenizer.eos_token)
            if len(prompt + answer) != self._seq_len:
                raise ValueError(f"a sample has {len(prompt + answer)} tokens, not {self._seq_len}")
            ids.append(prompt + answer)
            is_target.append([False] * len(prompt) + [True] * len(answer))
        tokens, shifted = torch.tensor(ids), torch.tensor(is_target)[:, 1:]
        rows, places = shifted.nonzero(as_tuple=True)
        return {
            "input_ids": tokens,
            "mm_token_type_ids": (tokens == self._tokenizer.convert_tokens_to_ids("<|image_pad|>")).int(),
            "pixel_values": batch["pixel_values"].bfloat16(),
            "image_grid_thw": batch["image_grid_thw"],
            "places": rows * self._seq_len + places,
            "targets": tokens[:, 1:][shifted],
        }


def delta_rule() -> str:
    """Names the code that transformers will use."""
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError:
        return "plain PyTorch, which is over twenty times as slow as flash-linear-attention"
    return f"flash-linear-attention {importlib.import_module('fla').__version__}"


def make_model(args: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    with torch.device(args.backend):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.bfloat16)
    model.requires_grad_(False)
    adapters = LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
    get_peft_model(model.model.language_model, adapters).print_trainable_parameters()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, required=True, help="a folder with a config, a tokenizer and an image processor")
    add("--data", type=Path, required=True, help="JSON lines with image, prompt and completion")
    add("--out", type=Path, required=True, help="the folder for metrics.jsonl")
    add("--lora", type=int, default=16, help="the rank")
    add("--seq-len", type=int, default=600, help="the tokens of each sample")
    add("--batch-size", type=int, default=27)
    add("--micro-batch", type=int, default=9, help="the samples that are trained on at once")
    add("--steps", type=int, default=7)
    add("--clip", type=float, default=1)
    add("--backend", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    micro_batch = math.gcd(args.micro_batch, args.batch_size)

    records: Any = [json.loads(line) for line in args.data.read_text().splitlines()]
    loader = torch.utils.data.DataLoader(
        records, micro_batch, collate_fn=Collator(args), num_workers=WORKERS, pin_memory=args.backend == "cuda"
    )
    micro_batches = iter(loader)
    model = make_model(args)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "delta_rule.txt").write_text(delta_rule())

    def loss_of(batch: Batch) -> torch.Tensor:
        inputs = {name: tensor.to(args.backend, non_blocking=True) for name, tensor in batch.items()}
        places, targets = inputs.pop("places"), inputs.pop("targets")
        hidden = model.model(**inputs, use_cache=False).last_hidden_state
        return torch.nn.functional.cross_entropy(model.lm_head(hidden.flatten(0, 1)[places]).float(), targets)

    batches = (list(itertools.islice(micro_batches, args.batch_size // micro_batch)) for _ in range(args.steps))
    with disable_input_dtype_casting(model):  # PEFT would copy each input to fp32, and autocast back to bf16.
        workload.time_batches(args, workload.autocast_step(args, model, loss_of), batches)


if __name__ == "__main__":
    main()
