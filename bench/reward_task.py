#!/usr/bin/env python3
"""Tunes SmolLM2-135M-Instruct with GRPO on a task made by a rule, and prints its reward on the held-out prompts.

Each prompt is a sum of two numbers from 0 to 19, as in "12 + 7 =", and no two prompts are the same. An answer has four
tokens, and earns 1 if it begins with the right number. With --kto, the model learns from one labelled answer to each
prompt instead. Half of those are the sum, and the others are off by 1 to 3.
Further arguments go to `megatrain train`.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
from pathlib import Path
from typing import Any

COMMON = "--model HuggingFaceTB/SmolLM2-135M-Instruct --dtype fp32 --eval-split 32 --overwrite --export none"
GRPO = "--objective grpo --max-new-tokens 4 --batch-size 4 --steps 30 --eval-every 10"
KTO = "--objective kto --batch-size 16 --eval-every 8"


def right_sum(completions: list[str], answer: list[int], **_columns: object) -> list[bool]:
    return [bool(re.match(rf" *{total}(?![.,/]?\d)", text)) for text, total in zip(completions, answer, strict=True)]


def make_records(has_labels: bool) -> list[dict[str, Any]]:
    draw = random.Random(0)
    records: list[dict[str, Any]] = []
    for one, other in itertools.product(range(20), repeat=2):
        error = draw.choice([-3, -2, -1, 1, 2, 3]) * draw.randrange(2)
        labelled = {"completion": f" {one + other + error}", "label": error == 0}
        records.append({"prompt": f"{one} + {other} ="} | (labelled if has_labels else {"answer": one + other}))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/reward-task"), help="(default: %(default)s)")
    parser.add_argument("--kto", action="store_true", help="learn from labels")
    args, more = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    data = args.out / "sums.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in make_records(args.kto)))
    objective = KTO.split() if args.kto else [*GRPO.split(), "--reward", f"{__file__}:right_sum"]
    files = ["--data", str(data), "--out", str(args.out / "run")]
    subprocess.run([args.megatrain, "train", *COMMON.split(), *objective, *files, *more], check=True)
    for line in map(json.loads, (args.out / "run/metrics.jsonl").read_text().splitlines()):
        if scores := {name: value for name, value in line.items() if "eval_" in name}:
            print(json.dumps({"step": line["step"]} | scores))


if __name__ == "__main__":
    main()
