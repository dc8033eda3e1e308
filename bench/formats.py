#!/usr/bin/env python3
"""Measures what each --frozen-format costs in accuracy, and what it saves in bytes.

`megatrain eval` gives SmolLM2's loss on a page of this manual, which the model has never seen, with its matrices held
in each format. The result is a Markdown table. Further arguments go to `megatrain eval`.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).resolve().parents[1] / "docs" / "architecture.md"
FORMATS = ["bf16", "lossless", "fp8", "int4", "nf4", "mxfp4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="(default: %(default)s)")
    parser.add_argument("--data", type=Path, default=TEXT, help="(default: docs/architecture.md)")
    args, more = parser.parse_known_args()

    print("| `--frozen-format` | loss | tokens | bytes of the matrices, over bf16 |\n|---|--:|--:|--:|")
    for name in FORMATS:
        command = [args.megatrain, "eval", "--model", args.model, "--data", args.data, "--seq-len", "512"]
        run = subprocess.run([*command, "--frozen-format", name, *more], check=True, capture_output=True, text=True)
        result = json.loads(run.stdout)
        # The line about frozen weights says what share of their bf16 size they take. Plain ones get no line.
        percent = re.search(r"([\d.]+)% of their size in bf16", run.stderr)
        share = float(percent[1]) / 100 if percent else 1
        print(f"| `{name}` | {result['loss']:.4f} | {result['tokens']} | {share:.3f} |", flush=True)


if __name__ == "__main__":
    main()
