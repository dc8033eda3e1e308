#!/usr/bin/env python3
"""Times whole steps of GRPO, and TRL's beside them, on a preset with random weights.

A preset has no stop token, so every answer runs to its full length. The reward tells all answers apart, so none is left
out of the update. The speed is that of new tokens over whole steps: generating, rewarding and training.
OUT/results.json is rewritten after every run, and keeps earlier runs.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from report import Result
from runs import ADAPTERS
from suite import NamedRun, Suite, describe_memory
from tokens import write_prompts

PROMPT_VOCABULARY = 151_936


@dataclass(frozen=True, kw_only=True)
class Run(NamedRun):
    preset: str = "qwen2.5-7b"
    prompts: int = 32
    generations: int = 8
    prompt_tokens: int = 256
    new_tokens: int = 512
    steps: int = 2
    """The first is a warm-up, unless it is the only one. Only a later step waits for the updates of the one before."""


IN_79_GIB = {"gpu-memory": "79GiB"}
RUNS = [
    Run(name="all-weights", goal="4,000 new tokens/s; aim 6,000", options=IN_79_GIB),
    Run(name="small", goal="1,200 new tokens/s; aim 2,000", options=IN_79_GIB, prompts=8, generations=2, steps=3),
    Run(name="lora", goal="2 x TRL; aim 3 x", options=IN_79_GIB | ADAPTERS),
    # The peer warms up by itself, on short answers.
    Run(name="lora-trl", options=ADAPTERS, steps=1, peer="trl_grpo.py"),
]


def spread(completion_ids: list[list[int]], **_columns: object) -> list[float]:
    """Is the runs' reward. It is all but never the same for two answers."""
    return [sum(ids) / len(ids) for ids in completion_ids]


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
    folder, prompts = args.out / run.name, args.out / f"{run.name}.prompts.jsonl"
    vocabulary = 256 if run.preset.startswith("tiny") else PROMPT_VOCABULARY
    write_prompts(prompts, vocabulary, run.prompts * run.steps, run.prompt_tokens)
    sizes = {"batch-size": run.prompts, "generations": run.generations, "max-new-tokens": run.new_tokens}
    job = {"preset": run.preset, "data": str(prompts), "out": str(folder), "steps": str(run.steps)}
    job |= {name: str(value) for name, value in sizes.items()}
    own = {"objective": "grpo", "reward": f"{Path(__file__).resolve()}:spread", "lr": "1e-6", "warmup": "0"}
    own |= {"export": "none", "overwrite": ""}
    return run.execute("train", job, own, args) | summarize(folder / "metrics.jsonl", run)


def describe(name: str, results: dict[str, Result]) -> list[str]:
    """Returns a run's speed, where its time went, and its memory beside that of its plan."""
    result = results[name]
    lines = [f"{result['new_tokens_per_s']:,.0f} new tokens/s"]
    if peer := results.get(f"{name}-trl"):
        lines.append(f"{result['new_tokens_per_s'] / peer['new_tokens_per_s']:.2f} x TRL")
    parts = {"generating": "generation_s", "computing the update": "compute_s", "waiting in it": "gpu_wait_s"}
    times = [f"{what} {result[key]:.2f}" for what, key in parts.items() if key in result]
    lines.append(f"a step takes {result['seconds']:.2f} s: {', '.join(times)}")
    if "predicted_s" in result:
        lines[-1] += f"; predicted {result['predicted_s']:.2f} s"
    return lines + describe_memory(result)


if __name__ == "__main__":
    suite = Suite(RUNS, ("prompts", "generations", "prompt_tokens", "new_tokens", "steps"), measure, describe)
    sys.exit(suite.main(__doc__, Path("runs/rewards")))
