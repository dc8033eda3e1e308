"""The job that the peers run, and the way it is timed.

It is transformers' Qwen2 or Qwen3-MoE, with PyTorch's fused attention and grouped products. The peers that offload have
one checkpoint a layer, and a loss in chunks, so that full logits do not force them into small micro-batches, each of
which streams the whole model.
"""

import argparse
import itertools
import json
import math
import os
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, Qwen2Config, Qwen3MoeConfig

SHAPES = {
    # Vocabulary, width, layers, heads, key/value heads, MLP width.
    "qwen2.5-3b": (151_936, 2048, 36, 16, 2, 11_008),
    "qwen2.5-7b": (152_064, 3584, 28, 28, 4, 18_944),
    "qwen2.5-14b": (152_064, 5120, 48, 40, 8, 13_824),
    "tiny": (256, 64, 2, 4, 2, 128),
}
MIXTURE = "qwen3-30b-a3b"
LEARNING_RATE = 1e-5
LOSS_CHUNK = 2048

Step = Callable[[list[Any]], list[torch.Tensor]]
"""It takes one step's micro-batches, and returns their losses."""


def parse_arguments(parser: argparse.ArgumentParser, micro_batch: int) -> argparse.Namespace:
    add = parser.add_argument
    add("--preset", choices=[*SHAPES, MIXTURE], default="qwen2.5-3b")
    add("--layers", type=int, default=48, help="of the mixture")
    add("--data", type=Path, required=True, help="an llm.c token file")
    add("--out", type=Path, required=True, help="the folder for metrics.jsonl")
    add("--seq-len", type=int, default=2048)
    add("--batch-size", type=int, default=32)
    add("--micro-batch", type=int, default=micro_batch)
    add("--steps", type=int, default=5)
    add("--clip", type=float, default=1)
    add("--backend", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    args.micro_batch = min(args.micro_batch, args.batch_size)
    if args.micro_batch < 1 or args.batch_size % args.micro_batch:
        parser.error(f"--micro-batch {args.micro_batch} does not divide --batch-size {args.batch_size}")
    return args


def config_of(preset: str) -> Qwen2Config:
    vocabulary, width, layers, heads, kv_heads, mlp_width = SHAPES[preset]
    return Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp_width,
        tie_word_embeddings=preset in ("qwen2.5-3b", "tiny"),
        use_cache=False,
        attn_implementation="sdpa",
    )


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of transformers' `from_config` for the preset."""
    if args.preset != MIXTURE:
        return {"config": config_of(args.preset)}
    # The class's defaults have the other sizes.
    config = Qwen3MoeConfig(num_hidden_layers=args.layers, head_dim=128, norm_topk_prob=True, use_cache=False)
    return {"config": config, "experts_implementation": "grouped_mm"}


def start_single_rank(backend: str) -> None:
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)


class ChunkedLoss(torch.autograd.Function):
    """Mean cross-entropy of hidden @ weight^T. Each chunk goes forward and at once backward: nothing is recomputed."""

    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight)
        for x, x_grad, y in zip(*(t.split(LOSS_CHUNK) for t in (hidden, hidden_grad, targets[:, None])), strict=True):
            log_p = torch.log_softmax(x @ weight.T, dim=1, dtype=torch.float32)
            chosen = log_p.gather(1, y)
            loss -= chosen.sum()
            grad = log_p.exp_().scatter_(1, y, chosen.expm1()).to(weight.dtype)
            torch.mm(grad, weight, out=x_grad)
            weight_grad.addmm_(grad.T, x)
        context.save_for_backward(hidden_grad, weight_grad)
        return loss / len(targets)

    @staticmethod
    def backward(context: Any, loss_grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        hidden_grad, weight_grad = context.saved_tensors
        scale = loss_grad / len(hidden_grad)
        return hidden_grad * scale, weight_grad * scale, None


class Head(torch.nn.Module):
    """A module of its own, so that the peers fetch a tied weight for it."""

    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return ChunkedLoss.apply(hidden.flatten(0, 1), self.weight, targets.flatten())


class LanguageModel(torch.nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        """Draws the weights on the device: on the host that would take longer than the benchmark."""
        super().__init__()
        torch.manual_seed(0)
        is_mixture = args.preset == MIXTURE
        with torch.device(args.backend):
            self.body = AutoModel.from_config(**model_arguments(args), attn_implementation="sdpa", dtype=torch.float32)
        self.body.gradient_checkpointing_enable({"use_reentrant": False})
        table = self.body.embed_tokens.weight
        self.head = Head(torch.nn.Parameter(0.02 * torch.randn_like(table)) if is_mixture else table)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(input_ids=windows[:, :-1]).last_hidden_state, windows[:, 1:])

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [p for p in self.parameters() if p.ndim >= 2], "weight_decay": 0.01},
            {"params": [p for p in self.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]


def read_windows(path: Path, seq_len: int) -> torch.Tensor:
    header = np.fromfile(path, dtype="<i4", count=3).tolist()
    token_type = {(20240520, 1): "<u2", (20240801, 7): "<u4"}.get(tuple(header[:2]))
    if token_type is None or header[2] <= seq_len:
        raise SystemExit(f"{path} is not an llm.c token file of more than {seq_len} tokens")
    tokens = np.fromfile(path, dtype=token_type, count=min(header[2], 2**24), offset=1024)
    return torch.from_numpy(tokens.astype(np.int64)).unfold(0, seq_len + 1, seq_len)


def autocast_step(args: argparse.Namespace, model: Any, loss_of: Callable[[Any], torch.Tensor]) -> Step:
    """Returns a step under autocast, with global clipping and fused AdamW on the device."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    def step(micro_batches: list[Any]) -> list[torch.Tensor]:
        losses = []
        for micro_batch in micro_batches:
            with torch.autocast(args.backend, torch.bfloat16):
                loss = loss_of(micro_batch)
            (loss / len(micro_batches)).backward()
            losses.append(loss.detach())
        if args.clip > 0:
            torch.nn.utils.clip_grad_norm_(trained, args.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return losses

    return step


def time_steps(args: argparse.Namespace, step: Step) -> None:
    """Times steps on the token file's windows."""
    windows = read_windows(args.data, args.seq_len)
    rows = ((number * args.batch_size + torch.arange(args.batch_size)) % len(windows) for number in itertools.count())
    time_batches(args, step, (list(windows[each].to(args.backend).split(args.micro_batch)) for each in rows))


def time_batches(args: argparse.Namespace, step: Step, batches: Iterator[list[Any]]) -> None:
    """Writes metrics.jsonl as megatrain does. A step's time includes the wait for its batch."""
    on_gpu = args.backend == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()  # Of the weights as they were drawn.
        torch.cuda.reset_peak_memory_stats()
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "metrics.jsonl").open("w") as metrics:
        for number in range(args.steps):
            start = time.perf_counter()
            losses = step(next(batches))
            loss = torch.stack(losses).mean().item()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            free, total = torch.cuda.mem_get_info() if on_gpu else (0, 0)
            line = {
                "step": number + 1,
                "loss": loss if math.isfinite(loss) else None,
                "tokens": args.batch_size * args.seq_len,
                "seconds": seconds,
                "gpu_bytes": total - free,
                "gpu_tensor_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
                "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            }
            for file in (metrics, None):
                print(json.dumps(line), file=file, flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
