#!/usr/bin/env python3
"""Times a step of distillation beside its two parts: the teacher's evaluation, and the student's plain step.

All three have the same batch and the same budget of GPU memory, and each runs in a process of its own. A time is the
median after one batch of warm-up. Further arguments go to all three commands.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from report import Result
from run import execute, summarize
from tokens import write_tokens

GIB = 2**30
WARM_UP = 1


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--megatrain", default="build/bin/megatrain", help="the command")
    add("--out", type=Path, default=Path("runs/distillation"), help="for results and logs")
    add("--student", default="qwen3-8b", help="a preset")
    add("--teacher", default="qwen3-32b", help="a preset")
    add("--lora", type=int, default=16, help="the rank of the student's adapters, or 0 to train all weights")
    add("--backend", default="cuda", help="where to compute")
    add("--gpu-memory", default="24GiB", help="the budget")
    add("--seq-len", type=int, default=2048, help="tokens in a sequence")
    add("--batch-size", type=int, default=16, help="sequences in a step")
    add("--vocabulary", type=int, default=151936, help="of the random tokens")
    add("--steps", type=int, default=2, help="batches that count")
    return parser.parse_known_args()


def time_training(name: str, options: list[str], args: argparse.Namespace) -> Result:
    log = args.out / f"{name}.log"
    log.write_text("")
    steps = WARM_UP + args.steps
    data = write_tokens(args.out / "tokens.bin", args.vocabulary, steps * args.batch_size * args.seq_len + 1)
    job = ["--preset", args.student, "--data", str(data), "--steps", str(steps)]
    job += ["--lora", str(args.lora)] if args.lora else []
    job += ["--out", str(args.out / name), "--overwrite", "--export", "none", "--no-sample"]
    execute([args.megatrain, "train", *job, *options], log, timeout=None)
    return summarize(args.out / name / "metrics.jsonl", WARM_UP)


def time_evaluation(options: list[str], args: argparse.Namespace) -> Result:
    """Each file is one batch, and the command prints a line as soon as it has evaluated a file."""
    tokens = args.batch_size * args.seq_len + 1
    count = WARM_UP + args.steps
    files = [str(write_tokens(args.out / f"batch-{number}.bin", args.vocabulary, tokens)) for number in range(count)]
    command = [args.megatrain, "eval", "--preset", args.teacher, "--data", *files, *options]
    log = args.out / "teacher.log"
    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
        ends = [time.monotonic() for line in process.stdout or () if "file" in json.loads(line)]
    if process.returncode != 0:
        raise RuntimeError(f"the teacher's evaluation ended with status {process.returncode}; see {log}")
    seconds = [end - begin for begin, end in itertools.pairwise(ends[WARM_UP - 1 :])]
    return {"seconds": statistics.median(seconds), "step_seconds": seconds}


def table(results: dict[str, Result]) -> str:
    distillation = results["distillation"]
    ratio = distillation["seconds"] / (results["teacher's evaluation"]["seconds"] + results["plain step"]["seconds"])
    lines = ["| | seconds |", "|---|--:|", *(f"| {name} | {each['seconds']:.3f} |" for name, each in results.items())]
    lines += ["", f"Distillation takes {ratio:.3f} times as long as its parts."]
    lines += [f"It was predicted to take {distillation['predicted_s']:.3f} seconds."]
    for tier, name in (("gpu", "GPU"), ("host", "host")):
        peak, planned = (distillation[key] / GIB for key in (f"{tier}_bytes", f"planned_{tier}_bytes"))
        lines.append(f"Its peak on the {name} is {peak:.2f} GiB, of {planned:.2f} planned.")
    return "\n".join(lines)


def main() -> None:
    args, more = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    shared = ["--backend", args.backend, "--gpu-memory", args.gpu_memory]
    shared += ["--seq-len", str(args.seq_len), "--batch-size", str(args.batch_size), *more]
    taught = ["--objective", "distill", "--teacher-preset", args.teacher]
    parts: dict[str, Callable[[], Result]] = {
        "distillation": lambda: time_training("distillation", [*shared, *taught], args),
        "teacher's evaluation": lambda: time_evaluation(shared, args),
        "plain step": lambda: time_training("plain", shared, args),
    }
    results: dict[str, Result] = {}
    for name, measure in parts.items():
        start = time.monotonic()
        results[name] = measure() | {"whole_seconds": time.monotonic() - start}
        # A part that fails or is stopped then costs none of the earlier results.
        (args.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"{name}: {results[name]['seconds']:.3f} s", file=sys.stderr)
    print(table(results))


if __name__ == "__main__":
    main()
