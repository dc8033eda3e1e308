#!/usr/bin/env python3
"""Measures how much of a LoRA run's training its merged bf16 export keeps.

SmolLM2 is tuned by DPO with `--lora 16` and otherwise default options, on the pairs of preferences.py. transformers
then gives the mean held-out margin of the adapter, of the merged export, and of a merge that is rounded to the nearest
bf16. The run is stopped and resumed once, and its export must equal that of `megatrain export` on its adapter.
Further arguments go to `megatrain train`.
"""

import argparse
import filecmp
import json
import subprocess
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from preferences import write_pairs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_PAIRS = 100
HELD_OUT_PAIRS = 40
BETA = 0.1


def load(name: str | Path) -> Any:
    """Products are in fp32, so that the margins differ by the weights alone."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def mean_preference(model: Any, tokenizer: Any, pairs: list[dict[str, str]]) -> float:
    """The mean, over the pairs, of the chosen answer's log-probability less that of the rejected one."""

    def log_probability(prompt: str, answer: str) -> float:
        question = [{"role": "user", "content": prompt}]
        start = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        tokens = tokenizer(start + answer + tokenizer.eos_token, return_tensors="pt").input_ids
        targets = tokens[0, len(tokenizer(start).input_ids) :]
        logits = model(tokens[:, :-1], logits_to_keep=len(targets)).logits[0]
        return float(logits.log_softmax(-1).gather(1, targets[:, None]).sum())

    gaps = [log_probability(p["prompt"], p["chosen"]) - log_probability(p["prompt"], p["rejected"]) for p in pairs]
    return sum(gaps) / len(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/merges"), help="(default: %(default)s)")
    args, more = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_pairs(args.out / "pairs.jsonl")
    lines = (args.out / "pairs.jsonl").read_text().splitlines(keepends=True)
    (args.out / "pairs.jsonl").write_text("".join(lines[:TRAINING_PAIRS]))
    held_out = [json.loads(line) for line in lines[-HELD_OUT_PAIRS:]]

    run = args.out / "run"
    train = [args.megatrain, "train", "--model", MODEL, "--data", args.out / "pairs.jsonl", "--as-chat"]
    train += ["--objective", "dpo", "--lora", "16", "--out", run, *more]
    subprocess.run([*train, "--overwrite", "--stop-after", "10"], check=True)
    subprocess.run([*train, "--resume"], check=True)
    merge = ["export", "--model", MODEL, "--adapter", run / "adapter", "--out", args.out / "again", "--overwrite"]
    subprocess.run([args.megatrain, *merge], check=True)
    same = filecmp.cmp(run / "model/model.safetensors", args.out / "again/model.safetensors", shallow=False)

    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = load(MODEL)
    reference = mean_preference(model, tokenizer, held_out)

    def margin(tuned: Any) -> float:
        return BETA * (mean_preference(tuned, tokenizer, held_out) - reference)

    adapted = PeftModel.from_pretrained(model, run / "adapter")
    margins = {"adapter": margin(adapted), "export": margin(load(run / "model"))}
    nearest = adapted.merge_and_unload()
    for weight in nearest.parameters():
        weight.data = weight.data.bfloat16().float()
    print(json.dumps(margins | {"rounded_to_nearest": margin(nearest), "same_file": same}))


if __name__ == "__main__":
    main()
