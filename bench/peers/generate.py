#!/usr/bin/env python3
"""transformers' `generate` on a bf16 Qwen2 with random weights, with its default cache and PyTorch's fused attention.

All prompts form one batch, and have the same length. The time starts after a short call that warms the libraries up.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import workload

WARM_UP_TOKENS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=workload.SHAPES, default="qwen2.5-7b")
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with input_ids")
    parser.add_argument("--summary", type=Path, required=True, help="the file for the results")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()

    # PyTorch's other fused kernels take any length at once, whereas cuDNN's would be planned anew for each.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    with torch.device(args.backend):
        model = AutoModelForCausalLM.from_config(workload.config_of(args.preset), dtype=torch.bfloat16).eval()
        prompts = torch.tensor([json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()])

    def generate(new_tokens: int) -> int:
        """Returns the number of new tokens, once they are on the host."""
        answers = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=new_tokens,
            do_sample=True,
            top_k=0,
            use_cache=True,
            eos_token_id=None,
            pad_token_id=0,
        )
        return int(answers.cpu().numel() - prompts.numel())

    generate(WARM_UP_TOKENS)
    start = time.perf_counter()
    new_tokens = generate(args.max_new_tokens)
    seconds = time.perf_counter() - start
    free, total = torch.cuda.mem_get_info() if args.backend == "cuda" else (0, 0)
    summary = {"new_tokens": new_tokens, "seconds": seconds, "peak_gpu_bytes": total - free}
    args.summary.write_text(json.dumps(summary) + "\n")


if __name__ == "__main__":
    main()
