#!/usr/bin/env python3
"""Times `megatrain generate`, and transformers' `generate` beside it, on presets with random weights.

Every answer runs to its full length, and is sampled at temperature 1 without a filter. OUT/results.json is rewritten
after every run, and keeps earlier runs.
"""

import argparse
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from report import Result
from runs import GPT_OSS_VOCABULARY
from suite import GIB, NamedRun, Suite
from tokens import write_prompts


@dataclass(frozen=True, kw_only=True)
class Run(NamedRun):
    prompts: int
    prompt_tokens: int
    new_tokens: int
    vocabulary: int = 151_936


BATCH = Run(
    name="batch",
    preset="qwen2.5-7b",
    prompts=256,
    prompt_tokens=256,
    new_tokens=512,
    goal="2 x transformers; aim 19,000 tokens/s",
)
SINGLE = replace(BATCH, name="single", prompts=1, goal="150 tokens/s; aim 220")
RUNS = [
    BATCH,
    SINGLE,
    # Each of its steps takes a second, and all take the same, so a few show the rate.
    Run(
        name="streamed",
        preset="gpt-oss-120b",
        prompts=512,
        prompt_tokens=128,
        new_tokens=8,
        goal="0.8 of what the link allows; aim 0.95",
        options={"frozen-format": "mxfp4", "gpu-memory": "24GiB"},
        vocabulary=GPT_OSS_VOCABULARY,
    ),
    replace(BATCH, name="batch-transformers", goal="", peer="generate.py"),
    replace(SINGLE, name="single-transformers", new_tokens=128, goal="", peer="generate.py"),
]


def measure(run: Run, args: argparse.Namespace) -> Result:
    prompts, summary, answers = (
        args.out / f"{run.name}.{suffix}" for suffix in ("prompts.jsonl", "summary.json", "answers.jsonl")
    )
    write_prompts(prompts, run.vocabulary, run.prompts, run.prompt_tokens)
    summary.unlink(missing_ok=True)
    job = {"preset": run.preset, "data": str(prompts), "max-new-tokens": str(run.new_tokens), "summary": str(summary)}
    own = {"temperature": "1", "top-k": "0", "top-p": "1", "ignore-eos": "", "out": str(answers), "overwrite": ""}
    result = run.execute("generate", job, own, args)
    result |= json.loads(summary.read_text())
    if result["new_tokens"] != (expected := run.prompts * run.new_tokens):
        raise RuntimeError(f"it gave {result['new_tokens']} tokens, not {expected}; see {run.log(args)}")
    return result


def describe_phases(result: Result) -> list[str]:
    """Returns the speeds of the prefill and of the decoding, beside the predicted ones."""
    plan, prefill, decoding = result["plan"], result["prefill"], result["decoding"]
    lines = [
        f"plan: batch {plan['batch']}, {plan['staying_bytes'] / GIB:.2f} GiB of weights stay, "
        f"{plan['tokens_per_second']:,.0f} new tokens/s",
        f"prefill: {prefill['tokens'] / prefill['seconds']:,.0f} tokens/s, "
        f"predicted {plan['prefill_tokens_per_second']:,.0f}",
    ]
    if decoding["tokens"] == 0:
        return lines
    speed = decoding["tokens"] / decoding["seconds"]
    lines.append(f"decoding alone: {speed:,.0f} tokens/s, predicted {plan['batch'] / plan['step_seconds']:,.0f}")
    if plan["streamed_bytes"] > 0:
        allowed = plan["batch"] * plan["link_bandwidth"] / plan["streamed_bytes"]
        lines.append(
            f"that is {speed / allowed:.2f} of what the link allows, "
            f"with {plan['streamed_bytes'] / 1e9:.1f} GB a step at {plan['link_bandwidth'] / 1e9:.1f} GB/s"
        )
    return lines


def describe(name: str, results: dict[str, Result]) -> list[str]:
    """Returns a run's speed and memory, beside those of its plan and of its peer."""
    result = results[name]
    speed = result["new_tokens"] / result["seconds"]
    lines = [f"{speed:,.0f} new tokens/s with prefill"]
    if peer := results.get(f"{name}-transformers"):
        lines.append(f"{speed * peer['seconds'] / peer['new_tokens']:.2f} x transformers")
    lines.append(f"peak GPU memory: {result['peak_gpu_bytes'] / GIB:.2f} GiB")
    if "plan" in result:
        lines[-1] += f", planned {result['plan']['gpu_bytes'] / GIB:.2f}"
        lines += describe_phases(result)
    return lines


if __name__ == "__main__":
    suite = Suite(RUNS, ("prompts", "prompt_tokens", "new_tokens", "vocabulary"), measure, describe)
    sys.exit(suite.main(__doc__, Path("runs/generation")))
