#!/usr/bin/env python3
"""Distills SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, and prints the held-out KL divergence.

The data is short chats about two numbers, made by a rule. No two chats have the same two numbers. Further arguments go
to `megatrain train`.
"""

import argparse
import itertools
import json
import random
import subprocess
from pathlib import Path

CHATS = 184
MODELS = "--model HuggingFaceTB/SmolLM2-135M-Instruct --teacher HuggingFaceTB/SmolLM2-360M-Instruct"
OPTIONS = "--objective distill --eval-split 24 --eval-every 10"


def questions_and_answers(a: int, b: int) -> list[tuple[str, str]]:
    return [
        (f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}."),
        (f"Which is larger, {a} or {b}?", f"The larger number is {max(a, b)}."),
        (f"I have {a} apples and buy {b} more. How many is that?", f"You now have {a + b} apples."),
        (f"How far apart are {a} and {b}?", f"They are {abs(a - b)} apart."),
    ]


def write_chats(path: Path) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for pair in draw.sample(list(itertools.combinations(range(10, 50), 2)), CHATS):
            question, answer = draw.choice(questions_and_answers(*draw.sample(pair, 2)))
            turns = {"system": "Be brief.", "user": question, "assistant": answer}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"messages": messages}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/small-student"), help="(default: %(default)s)")
    args, more = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    write_chats(args.out / "chats.jsonl")
    files = ["--data", args.out / "chats.jsonl", "--out", args.out / "run", "--overwrite"]
    subprocess.run([args.megatrain, "train", *MODELS.split(), *OPTIONS.split(), *files, *more], check=True)
    for line in map(json.loads, (args.out / "run/metrics.jsonl").read_text().splitlines()):
        if "initial_eval_loss" in line:
            print(json.dumps({"step": 0, "eval_loss": line["initial_eval_loss"]}))
        if "eval_loss" in line:
            print(json.dumps({"step": line["step"], "eval_loss": line["eval_loss"]}))


if __name__ == "__main__":
    main()
