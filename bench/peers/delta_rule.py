#!/usr/bin/env python3
"""The gated delta rule of flash-linear-attention and of transformers, on the shapes of megatrain-bench-kernels.

The former's first run takes a minute or two to compile and tune its kernels.
"""

import inspect
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

TOKENS, KEY_HEADS, VALUE_HEADS, SIZE = 16384, 16, 32, 128


def in_pytorch(q: Any, k: Any, *others: Any) -> Any:
    """Unwrapped, since transformers would else pass the call on to the other peer."""
    q, k = (x.repeat_interleave(VALUE_HEADS // KEY_HEADS, dim=2) for x in (q, k))
    return inspect.unwrap(torch_chunk_gated_delta_rule)(q, k, *others)


def report(name: str, call: Callable[[], Any]) -> None:
    """The median of three calls after two."""
    events = [torch.Event("cuda", enable_timing=True) for _ in range(6)]
    try:
        for event in events[1:]:
            call()
            event.record()
    except RuntimeError as error:
        print(f"| {name} | | failed: {error} |", flush=True)
        return
    torch.cuda.synchronize()
    ms = statistics.median(events[i].elapsed_time(events[i + 1]) for i in (2, 3, 4))
    print(f"| {name} | {ms:.3f} | {TOKENS / ms / 1e3:.2f} M tokens/s |", flush=True)


def measure(peer: str, rule: Callable[..., Any], sequences: int) -> None:
    def draw(*shape: int) -> Any:
        return 2 * torch.rand(sequences, TOKENS // sequences, *shape, device="cuda") - 1

    q, k = ((0.15 * draw(KEY_HEADS, SIZE)).bfloat16() for _ in range(2))
    v, out_grad = (draw(VALUE_HEADS, SIZE).bfloat16() for _ in range(2))
    inputs = [x.requires_grad_() for x in (q, k, v, -0.1 * draw(VALUE_HEADS).abs(), draw(VALUE_HEADS).abs())]
    name = f"{peer}, {sequences} x {TOKENS // sequences}"
    report(f"{name}, forward", partial(rule, *inputs))
    report(f"{name}, backward", partial(torch.autograd.grad, rule(*inputs)[0], inputs, out_grad, retain_graph=True))


def main() -> None:
    print("| | ms | rate |\n|---|--:|--:|")
    measure("transformers", in_pytorch, 8)
    for sequences in (8, 1):
        measure("flash-linear-attention", chunk_gated_delta_rule, sequences)


if __name__ == "__main__":
    main()
