#!/usr/bin/env python3
"""Tunes SmolLM2-135M-Instruct with GRPO on a task made by a rule, and prints its reward on the held-out prompts.

There is a prompt for each number from 100 to 499, as in "The number 137 is an". An answer has two tokens, and earns 1
if its first word is the right one of "even" and "odd". With --kto, the model learns from one labelled answer to each
prompt instead. That is "even", "odd" or "example", drawn at random, and it is desirable only if it is right.
Further arguments go to `megatrain train`.
"""

import argparse
import json
import random
import re
import subprocess
from pathlib import Path
from typing import Any

COMMON = "--model HuggingFaceTB/SmolLM2-135M-Instruct --eval-split 64 --eval-every 12 --overwrite"
GRPO = "--objective grpo --max-new-tokens 2"
KTO = "--objective kto"


def right_word(completions: list[str], answer: list[str], **_columns: object) -> list[bool]:
    return [bool(re.match(rf" {word}\b", text)) for text, word in zip(completions, answer, strict=True)]


def make_records(has_labels: bool) -> list[dict[str, Any]]:
    draw = random.Random(0)
    records: list[dict[str, Any]] = []
    for number in range(100, 500):
        right, drawn = "odd" if number % 2 else "even", draw.choice(["even", "odd", "example"])
        labelled = {"completion": f" {drawn}", "label": drawn == right}
        records.append({"prompt": f"The number {number} is an"} | (labelled if has_labels else {"answer": right}))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/reward-task"), help="(default: %(default)s)")
    parser.add_argument("--kto", action="store_true", help="learn from labels")
    args, more = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    data = args.out / "numbers.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in make_records(args.kto)))
    objective = KTO.split() if args.kto else [*GRPO.split(), "--reward", f"{__file__}:right_word"]
    files = ["--data", str(data), "--out", str(args.out / "run")]
    subprocess.run([args.megatrain, "train", *COMMON.split(), *objective, *files, *more], check=True)
    for line in map(json.loads, (args.out / "run/metrics.jsonl").read_text().splitlines()):
        if scores := {name: value for name, value in line.items() if "eval_" in name}:
            print(json.dumps({"step": line["step"]} | scores))


if __name__ == "__main__":
    main()
