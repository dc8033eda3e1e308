#!/usr/bin/env python3
"""Compares the time of a step by the command, by `megatrain.train` and by `Trainer.step`.

A step's time is that on the clock from the end of one step to the end of the next, so it has all that a front end does
in between. Each figure is the median after the warm-up. The package `megatrain` must be importable.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import megatrain
from tokens import draw_tokens, write_tokens

WARMUP = 2
CHAT_TOKENS = 1024
"""This is about the length of each chat."""


def median_interval(ends: list[float]) -> float:
    """`ends` has the moment at which each step ended."""
    return statistics.median(end - begin for begin, end in pairwise(ends[WARMUP - 1 :]))


def time_command(program: str, options: dict[str, Any]) -> float:
    """The command writes a line of metrics at the end of each step, and this watches that file grow."""
    words = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    metrics = options["out"] / "metrics.jsonl"
    ends: list[float] = []
    with subprocess.Popen([program, "train", *words], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            ends += [time.perf_counter()] * (lines - len(ends))
            time.sleep(0.0005)
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    return median_interval(ends)


def time_train(options: dict[str, Any]) -> float:
    ends: list[float] = []
    megatrain.train(on_step=lambda _: ends.append(time.perf_counter()), quiet=True, **options)
    return median_interval(ends)


def chat_tokenizer(folder: Path, tokens: int) -> Callable[[], object]:
    """Returns a function that renders and tokenizes chats of about so many tokens, as `Trainer.step` would."""
    trainer = megatrain.Trainer(model=folder, from_scratch=True, layers=1, backend="cpu", seq_len=2048, quiet=True)
    words = (__doc__ or "").split()

    def message(role: str, share: float, first: int) -> dict[str, str]:
        count = round(share * CHAT_TOKENS / 1.35)  # A word of this text has about 1.35 tokens.
        return {"role": role, "content": " ".join(words[(first + at) % len(words)] for at in range(count))}

    numbers = range(max(tokens // CHAT_TOKENS, 1))
    chats = [{"messages": [message("user", 0.3, number), message("assistant", 0.7, number)]} for number in numbers]
    return lambda: trainer.tokenize(chats)


def time_trainer(options: dict[str, Any], args: argparse.Namespace) -> dict[str, float]:
    """The kinds of records take turns, so that a drift of the machine falls on all alike."""
    row = args.seq_len + 1
    ids = array("I", draw_tokens(args.batch_size * row, args.vocabulary)).tolist()
    records = [{"input_ids": ids[first : first + row]} for first in range(0, len(ids), row)]
    tokenize_chats = args.tokenizer and chat_tokenizer(args.tokenizer, args.batch_size * args.seq_len)

    with megatrain.Trainer(quiet=True, **options) as trainer:
        tokenized = trainer.tokenize(records)

        def step_after_chats() -> None:
            """A preset has no tokenizer, so another model's does the work, and the step takes the usual tokens."""
            tokenize_chats()
            trainer.step(tokenized)

        kinds: dict[str, Callable[[], object]] = {
            "Trainer.step, tokenized ahead": lambda: trainer.step(tokenized),
            "Trainer.step, input_ids": lambda: trainer.step(records),
        }
        if tokenize_chats:
            kinds["Trainer.step, chats"] = step_after_chats
            tokenize_chats()
        for _ in range(WARMUP):
            trainer.step(records)
        seconds: dict[str, list[float]] = {name: [] for name in kinds}
        for _ in range(args.steps):
            for name, step in kinds.items():
                begin = time.perf_counter()
                step()
                seconds[name].append(time.perf_counter() - begin)
    return {name: statistics.median(times) for name, times in seconds.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--megatrain", default="megatrain", help="the command (default: %(default)s)")
    add("--preset", default="qwen2.5-3b", help="(default: %(default)s)")
    add("--vocabulary", type=int, default=151936, help="of the random tokens (default: %(default)s)")
    add("--backend", default="cuda", help="(default: %(default)s)")
    add("--seq-len", type=int, default=2048, help="(default: %(default)s)")
    add("--batch-size", type=int, default=8, help="(default: %(default)s)")
    add("--steps", type=int, default=10, help="steps that count (default: %(default)s)")
    add("--tokenizer", type=Path, help="a chat model's folder, which needs no weights; it adds steps on chats")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    shared = {name: getattr(args, name) for name in ("preset", "backend", "seq_len", "batch_size")} | {"export": "none"}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data = write_tokens(folder / "tokens.bin", args.vocabulary)
        run = shared | {"data": data, "steps": WARMUP + args.steps, "no_sample": True}
        by_command = time_command(args.megatrain, run | {"out": folder / "command"})

        def report(name: str, seconds: float) -> None:
            print(f"{name:30} {1000 * seconds:8.1f} ms {seconds / by_command - 1:+7.2%}", flush=True)

        report("the command", by_command)
        report("megatrain.train", time_train(run | {"out": folder / "train"}))
    for name, seconds in time_trainer(shared, args).items():
        report(name, seconds)


if __name__ == "__main__":
    main()
