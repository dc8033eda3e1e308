#!/usr/bin/env python3
"""Times whole steps of GRPO, and TRL's beside them, on a preset with random weights.

A preset has no stop token, so every answer runs to its full length. The reward tells all answers apart, so none is left
out of the update. The speed is that of new tokens over whole steps: generating, rewarding and training.
OUT/results.json is rewritten after every run, and keeps earlier runs.
"""

import argparse
import json
import random
import statistics
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from run import execute, flags, setting
from runs import Options

Result = dict[str, Any]
GIB = 2**30
PROMPT_VOCABULARY = 151_936


@dataclass(frozen=True)
class Run:
    name: str
    goal: str = ""
    options: Options = field(default_factory=dict)
    preset: str = "qwen2.5-7b"
    prompts: int = 32
    generations: int = 8
    prompt_tokens: int = 256
    new_tokens: int = 512
    steps: int = 2
    """The first is a warm-up, unless it is the only one. Only a later step waits for the updates of the one before."""
    is_peer: bool = False


RUNS = [
    Run("all-weights", "4,000 new tokens/s; aim 6,000", {"gpu-memory": "79GiB"}),
    Run("small", "1,200 new tokens/s; aim 2,000", {"gpu-memory": "79GiB"}, prompts=8, generations=2, steps=3),
    Run("lora", "2 x TRL; aim 3 x", {"gpu-memory": "79GiB", "lora": "16"}),
    # The peer warms up by itself, on short answers.
    Run("lora-trl", options={"lora": "16"}, steps=1, is_peer=True),
]


def spread(completion_ids: list[list[int]], **_columns: object) -> list[float]:
    """Is the runs' reward. It is all but never the same for two answers."""
    return [sum(ids) / len(ids) for ids in completion_ids]


def write_prompts(path: Path, run: Run) -> None:
    """The tokens' frequencies fall as 1 / rank, as those of words do."""
    vocabulary = 256 if run.preset.startswith("tiny") else PROMPT_VOCABULARY
    draw = random.Random(0).random
    with path.open("w") as file:
        for _ in range(run.prompts * run.steps):
            tokens = [int(vocabulary ** draw()) - 1 for _ in range(run.prompt_tokens)]
            print(json.dumps({"input_ids": tokens}), file=file)


def summarize(metrics: Path, run: Run) -> Result:
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    new_tokens = run.prompts * run.generations * run.new_tokens
    if any(step["targets"] != new_tokens or step.get("equal_share") or not step["grad_norm"] for step in steps):
        raise RuntimeError(f"a step did not learn from all of {new_tokens:,} new tokens; see {metrics}")
    timed = steps[1:] or steps
    names = [name for name in timed[0] if name == "seconds" or name.endswith("_s")]
    result: Result = {name: statistics.median(step[name] for step in timed) for name in names}
    result |= {name: max(step[name] for step in steps) for name in timed[0] if name.endswith("_bytes")}
    return result | {"new_tokens_per_s": new_tokens / result["seconds"], "all_seconds": [s["seconds"] for s in steps]}


def measure(run: Run, args: argparse.Namespace) -> Result:
    folder, prompts, log = (args.out / f"{run.name}{suffix}" for suffix in ("", ".prompts.jsonl", ".log"))
    write_prompts(prompts, run)
    log.write_text("")
    sizes = {"batch-size": run.prompts, "generations": run.generations, "max-new-tokens": run.new_tokens}
    job = {"preset": run.preset, "data": str(prompts), "out": str(folder), "backend": args.backend}
    job |= {name: str(value) for name, value in sizes.items()} | {"steps": str(run.steps)} | run.options
    if run.is_peer:
        command = [sys.executable, str(Path(__file__).parent / "peers" / "trl_grpo.py"), *flags(job)]
    else:
        job |= {"objective": "grpo", "reward": f"{Path(__file__).resolve()}:spread", "lr": "1e-6", "warmup": "0"}
        command = [args.megatrain, "train", *flags(job | {"export": "none", "overwrite": ""} | dict(args.set))]

    result: Result = {"command": command, "goal": run.goal}
    start = time.monotonic()
    try:
        execute(command, log, args.timeout)
        result |= summarize(folder / "metrics.jsonl", run)
    except (OSError, RuntimeError) as error:
        result["error"] = str(error)
    return result | {"wall_seconds": time.monotonic() - start}


def describe(name: str, results: dict[str, Result]) -> str:
    """Returns a run's speed, where its time went, and its memory beside that of its plan."""
    result = results[name]
    if "error" in result:
        return f"{name}: {result['error']}"
    lines = [f"{name}: {result['new_tokens_per_s']:,.0f} new tokens/s ({result['wall_seconds']:.0f} s in all)"]
    if result["goal"]:
        lines.append(f"goal: {result['goal']}")
    if "new_tokens_per_s" in (peer := results.get(f"{name}-trl", {})):
        lines.append(f"{result['new_tokens_per_s'] / peer['new_tokens_per_s']:.2f} x TRL")
    parts = {"generating": "generation_s", "computing the update": "compute_s", "waiting in it": "gpu_wait_s"}
    times = [f"{what} {result[key]:.2f}" for what, key in parts.items() if key in result]
    lines.append(f"a step takes {result['seconds']:.2f} s: {', '.join(times)}")
    lines.append(f"peak GPU memory: {result['gpu_bytes'] / GIB:.2f} GiB")
    if "planned_gpu_bytes" in result:
        lines[-2] += f"; predicted {result['predicted_s']:.2f} s"
        lines[-1] += f", planned {result['planned_gpu_bytes'] / GIB:.2f}"
        lines.append(f"host: {result['host_bytes'] / GIB:.2f} GiB, planned {result['planned_host_bytes'] / GIB:.2f}")
    return "\n  ".join(lines)


def parse_arguments() -> tuple[argparse.Namespace, list[Run]]:
    by_name = {run.name: run for run in RUNS}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"runs, in order (default: all, which are {', '.join(by_name)})")
    add("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    add("--out", type=Path, default=Path("runs/rewards"), help="for results and logs (default: %(default)s)")
    add("--backend", choices=["cuda", "cpu"], default="cuda")
    add("--set", type=setting, action="append", default=[], metavar="OPTION[=VALUE]", help="an option of the command")
    add("--timeout", type=float, help="seconds after which a run counts as failed")
    add("--preset", help="another model for every run")
    sizes = ("prompts", "generations", "prompt_tokens", "new_tokens", "steps")
    for size in sizes:
        add("--" + size.replace("_", "-"), type=int, help="another number for every run")
    args = parser.parse_args()
    for name in args.names:
        if name not in by_name:
            parser.error(f"no run is called {name}; there are {', '.join(by_name)}")
    changes = {name: value for name in ("preset", *sizes) if (value := getattr(args, name)) is not None}
    return args, [replace(by_name[name], **changes) for name in args.names or by_name]


def main() -> int:
    args, runs = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    saved = args.out / "results.json"
    results: dict[str, Result] = json.loads(saved.read_text()) if saved.exists() else {}
    # The peer goes first, so that the command's run can be compared with it at once.
    for run in sorted(runs, key=lambda run: not run.is_peer):
        results[run.name] = measure(run, args)
        saved.write_text(json.dumps(results, indent=1) + "\n")
        print(describe(run.name, results), flush=True)
    return int(any("error" in results[run.name] for run in runs))


if __name__ == "__main__":
    sys.exit(main())
