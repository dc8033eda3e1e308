#!/usr/bin/env python3
"""TRL's GRPOTrainer without vLLM, with PEFT's adapters on the linear layers of a bf16 Qwen2 with random weights.

It generates all answers of a step at once, and recomputes nothing in training. A first step on short prompts and
answers warms the libraries up, and is not reported.
"""

import argparse
import json
import math
import os
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # TRL would otherwise report its use.

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import workload

WARM_UP_TOKENS = 8


def numbers_tokenizer(vocabulary: int) -> Any:
    """Spells each token as its number."""
    tokenizer = Tokenizer(
        models.WordLevel({str(number): number for number in range(vocabulary - 1)} | {"end": vocabulary - 1}, "end")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end", pad_token="end")


class Timer(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Gives the steps after the warm-up their full length, and writes their metrics."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.trainer: Any = None
        self._args = args
        self._lines: list[dict[str, Any]] = []
        self._line: dict[str, Any] = {}
        self._start = 0.0

    def spread(self, completion_ids: list[list[int]], **_columns: object) -> list[float]:
        """Is the reward of bench/rewards.py. TRL calls it as soon as it has the answers."""
        self._line = {"generation_s": time.perf_counter() - self._start, "targets": sum(map(len, completion_ids))}
        torch.backends.cuda.enable_cudnn_sdp(True)
        return [sum(ids) / len(ids) for ids in completion_ids]

    def on_step_begin(self, _config: Any, state: Any, _control: Any, **_more: Any) -> None:
        length = self._args.max_new_tokens if state.global_step > 0 else WARM_UP_TOKENS
        self.trainer.generation_config.update(min_new_tokens=length, max_new_tokens=length)
        # cuDNN's attention is the fastest for training, but would be planned anew for each generated token.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._start = time.perf_counter()

    def on_step_end(self, *_arguments: Any, **_more: Any) -> None:
        free, total = 0, 0
        if self._args.backend == "cuda":
            torch.cuda.synchronize()
            free, total = torch.cuda.mem_get_info()
        self._line |= {"seconds": time.perf_counter() - self._start, "gpu_bytes": total - free}

    def on_log(self, _config: Any, state: Any, _control: Any, logs: dict[str, Any], **_more: Any) -> None:
        if state.global_step > 1 and "grad_norm" in logs:
            self._lines.append(self._line | {"grad_norm": logs["grad_norm"]})
            (self._args.out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in self._lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--preset", choices=workload.SHAPES, default="qwen2.5-7b")
    add("--data", type=Path, required=True, help="JSON lines with input_ids")
    add("--out", type=Path, required=True, help="the folder for metrics.jsonl")
    add("--lora", type=int, default=16, help="the rank")
    add("--batch-size", type=int, default=32, help="the prompts of a step")
    add("--generations", type=int, default=8, help="the answers to each")
    add("--micro-batch", type=int, default=4, help="the answers that are trained on at once")
    add("--max-new-tokens", type=int, default=512)
    add("--steps", type=int, default=1)
    add("--backend", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    answers = args.batch_size * args.generations
    micro_batch = math.gcd(args.micro_batch, answers)

    torch.manual_seed(0)
    with torch.device(args.backend):
        model = AutoModelForCausalLM.from_config(workload.config_of(args.preset), dtype=torch.bfloat16)
    prompts = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    prompts = [prompt[:WARM_UP_TOKENS] for prompt in prompts[: args.batch_size]] + prompts
    config = GRPOConfig(
        output_dir=str(args.out),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=answers // micro_batch,
        num_generations=args.generations,
        max_completion_length=args.max_new_tokens,
        generation_kwargs={"use_cache": True},
        max_steps=args.steps + 1,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=args.backend == "cuda",
        use_cpu=args.backend == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    timer = Timer(args)
    timer.trainer = GRPOTrainer(
        model,
        reward_funcs=timer.spread,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": " ".join(map(str, prompt))} for prompt in prompts]),
        processing_class=numbers_tokenizer(model.config.vocab_size),
        peft_config=LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear"),
        callbacks=[timer],
    )
    timer.trainer.train()


if __name__ == "__main__":
    main()
