#!/usr/bin/env python3
"""Times `megatrain generate`, and transformers' `generate` beside it, on presets with random weights.

Every answer runs to its full length, and is sampled at temperature 1 without a filter. OUT/results.json is rewritten
after every run, and keeps earlier runs.
"""

import argparse
import json
import random
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from run import execute, flags, setting
from runs import GPT_OSS_VOCABULARY, Options

Result = dict[str, Any]
GIB = 2**30


@dataclass(frozen=True)
class Run:
    name: str
    preset: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    goal: str = ""
    options: Options = field(default_factory=dict)
    vocabulary: int = 151_936
    is_peer: bool = False


BATCH = Run("batch", "qwen2.5-7b", 256, 256, 512, goal="2 x transformers; aim 19,000 tokens/s")
SINGLE = replace(BATCH, name="single", prompts=1, goal="150 tokens/s; aim 220")
RUNS = [
    BATCH,
    SINGLE,
    # Each of its steps takes a second, and all take the same, so a few show the rate.
    Run(
        "streamed",
        "gpt-oss-120b",
        prompts=512,
        prompt_tokens=128,
        new_tokens=8,
        goal="0.8 of what the link allows; aim 0.95",
        options={"frozen-format": "mxfp4", "gpu-memory": "24GiB"},
        vocabulary=GPT_OSS_VOCABULARY,
    ),
    replace(BATCH, name="batch-transformers", goal="", is_peer=True),
    replace(SINGLE, name="single-transformers", new_tokens=128, goal="", is_peer=True),
]


def write_prompts(path: Path, run: Run) -> None:
    """The tokens' frequencies fall as 1 / rank, as those of words do."""
    draw = random.Random(0).random
    with path.open("w") as file:
        for _ in range(run.prompts):
            tokens = [int(run.vocabulary ** draw()) - 1 for _ in range(run.prompt_tokens)]
            print(json.dumps({"input_ids": tokens}), file=file)


def measure(run: Run, args: argparse.Namespace) -> Result:
    prompts, summary, log = (args.out / f"{run.name}.{suffix}" for suffix in ("prompts.jsonl", "summary.json", "log"))
    write_prompts(prompts, run)
    log.write_text("")
    summary.unlink(missing_ok=True)
    job = {"preset": run.preset, "data": str(prompts), "max-new-tokens": str(run.new_tokens), "summary": str(summary)}
    job |= {"backend": args.backend}
    if run.is_peer:
        command = [sys.executable, str(Path(__file__).parent / "peers" / "generate.py"), *flags(job)]
    else:
        sampling = {"temperature": "1", "top-k": "0", "top-p": "1", "ignore-eos": ""}
        answers = {"out": str(args.out / f"{run.name}.answers.jsonl"), "overwrite": ""}
        command = [args.megatrain, "generate", *flags(job | sampling | answers | run.options | dict(args.set))]

    result: Result = {"command": command, "goal": run.goal}
    start = time.monotonic()
    try:
        execute(command, log, args.timeout)
        result |= json.loads(summary.read_text())
        if result["new_tokens"] != run.prompts * run.new_tokens:
            raise RuntimeError(f"it gave {result['new_tokens']} tokens, not {run.prompts * run.new_tokens}; see {log}")
    except (OSError, RuntimeError) as error:
        result["error"] = str(error)
    return result | {"wall_seconds": time.monotonic() - start}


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


def describe(name: str, results: dict[str, Result]) -> str:
    """Returns a run's speed and memory, beside those of its plan and of its peer."""
    result = results[name]
    if "error" in result:
        return f"{name}: {result['error']}"
    speed = result["new_tokens"] / result["seconds"]
    lines = [f"{name}: {speed:,.0f} new tokens/s with prefill ({result['wall_seconds']:.0f} s in all)"]
    if result["goal"]:
        lines.append(f"goal: {result['goal']}")
    peer = results.get(f"{name}-transformers", {})
    if "seconds" in peer and "error" not in peer:
        lines.append(f"{speed * peer['seconds'] / peer['new_tokens']:.2f} x transformers")
    lines.append(f"peak GPU memory: {result['peak_gpu_bytes'] / GIB:.2f} GiB")
    if "plan" in result:
        lines[-1] += f", planned {result['plan']['gpu_bytes'] / GIB:.2f}"
        lines += describe_phases(result)
    return "\n  ".join(lines)


def parse_arguments() -> tuple[argparse.Namespace, list[Run]]:
    by_name = {run.name: run for run in RUNS}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"runs, in order (default: all, which are {', '.join(by_name)})")
    add("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    add("--out", type=Path, default=Path("runs/generation"), help="for results and logs (default: %(default)s)")
    add("--backend", choices=["cuda", "cpu"], default="cuda")
    add("--set", type=setting, action="append", default=[], metavar="OPTION[=VALUE]", help="an option of the command")
    add("--timeout", type=float, help="seconds after which a run counts as failed")
    add("--preset", help="another model for every run")
    sizes = ("prompts", "prompt_tokens", "new_tokens", "vocabulary")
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
    # The peers go first, so that each of the command's runs can be compared with its peer at once.
    for run in sorted(runs, key=lambda run: not run.is_peer):
        results[run.name] = measure(run, args)
        saved.write_text(json.dumps(results, indent=1) + "\n")
        print(describe(run.name, results), flush=True)
    return int(any("error" in results[run.name] for run in runs))


if __name__ == "__main__":
    sys.exit(main())
