#!/usr/bin/env python3
"""Measures what each --frozen-format costs in accuracy, and what it saves in bytes.

`megatrain eval` gives SmolLM2's loss with its matrices held in each format. The text is a page of the first release's
manual, which the model has never seen, and which git keeps unchanged. The result is a Markdown table. Further
arguments go to `megatrain eval`.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = "8326259:docs/checkpoints.md"
FORMATS = ["bf16", "lossless", "fp8", "int4", "nf4", "mxfp4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megatrain", default="build/bin/megatrain", help="the command (default: %(default)s)")
    parser.add_argument("--model", default=MODEL, help="(default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/formats"), help="(default: %(default)s)")
    args, more = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    text = args.out / "page.txt"
    text.write_bytes(subprocess.check_output(["git", "show", PAGE], cwd=Path(__file__).parent))

    print("| `--frozen-format` | loss | tokens | bytes of the matrices, over bf16 |\n|---|--:|--:|--:|")
    for name in FORMATS:
        command = [args.megatrain, "eval", "--model", args.model, "--data", text, "--seq-len", "512", "--keep-tail"]
        run = subprocess.run([*command, "--frozen-format", name, *more], check=True, capture_output=True, text=True)
        result = json.loads(run.stdout)
        # The line about frozen weights says what share of their bf16 size they take. Plain ones get no line.
        percent = re.search(r"([\d.]+)% of their size in bf16", run.stderr)
        share = float(percent[1]) / 100 if percent else 1
        print(f"| `{name}` | {result['loss']:.4f} | {result['tokens']} | {share:.3f} |", flush=True)


if __name__ == "__main__":
    main()
