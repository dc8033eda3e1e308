"""Small random models of every family, against transformers. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import pytest
import torch

from comparisons import check_bf16_training, check_evaluation, check_fp32_training
from experiment import STREAMED, Case
from random_models import gpt2, llama, wide

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 7, "num_hidden_layers": 3}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]

FP32_CASES = {
    "gpt2": Case(gpt2(), generates=True),
    "adamw-bf16": Case(llama(), optimizer="adamw-bf16", options=STREAMED),
    "adafactor": Case(llama(), optimizer="adafactor", options={"resident_tiles": 2}),
    "adafactor-tied-unclipped": Case(
        llama(tie_word_embeddings=True), clip=0, optimizer="adafactor", options={"resident_tiles": 1}
    ),
    "gpt2-untied-packed": Case(gpt2(tie_word_embeddings=False, n_inner=53), packed=True, options=STREAMED),
    "llama2-f16-sharded": Case(llama(num_key_value_heads=6), stored=torch.float16, shard_size="30KB"),
    "llama3-bf16-packed": Case(
        llama(rope_theta=500.0, rope_scaling={"rope_type": "llama3"} | LLAMA3),
        packed=True,
        stored=torch.bfloat16,
        generates=True,
    ),
    "llama-biases-linear": Case(
        llama(
            attention_bias=True,
            mlp_bias=True,
            head_dim=14,
            pad_token_id=1,
            rope_scaling={"type": "linear", "factor": 3.0},
        ),
        options=STREAMED,
    ),
    "smollm2-tied": Case(
        llama(tie_word_embeddings=True, rope_theta=100000, pad_token_id=0), options=STREAMED | {"waves": 2}
    ),
    "smollm2-unclipped": Case(llama(tie_word_embeddings=True), clip=0, options=STREAMED),
    "mistral-window-packed": Case(
        llama("mistral", sliding_window=5, num_key_value_heads=1), packed=True, generates=True
    ),
    "qwen2-window-yarn": Case(
        llama(
            "qwen2", **SLIDING, max_window_layers=1, rope_parameters={"rope_type": "yarn", "rope_theta": 90.0} | YARN
        ),
        generates=True,
    ),
    "qwen2.5-tied-packed": Case(
        llama("qwen2", tie_word_embeddings=True, sliding_window=4, max_window_layers=0), packed=True, options=STREAMED
    ),
    "qwen3-layer-types": Case(llama("qwen3", **SLIDING, layer_types=ALTERNATING, head_dim=18), generates=True),
    "qwen3-tied-packed": Case(llama("qwen3", head_dim=6, tie_word_embeddings=True, attention_bias=True), packed=True),
}


@pytest.mark.parametrize("name", FP32_CASES)
def test_fp32_training(name, tmp_path, report):
    check_fp32_training(tmp_path, FP32_CASES[name], report)


BF16_CASES = {
    "gpt2": Case(gpt2(n_embd=128, n_head=2, n_inner=200)),
    "llama3-packed": Case(wide("llama", 64, rope_scaling={"rope_type": "llama3"} | LLAMA3), packed=True),
    "mistral-window": Case(wide("mistral", 64, sliding_window=9), options=STREAMED),
    "qwen2-tied-window-packed": Case(
        wide("qwen2", 64, tie_word_embeddings=True, use_sliding_window=True, sliding_window=9, max_window_layers=1),
        packed=True,
        options=STREAMED,
    ),
    "qwen3": Case(wide("qwen3", 128)),
}


@pytest.mark.parametrize("name", BF16_CASES)
def test_bf16_training(name, tmp_path, report):
    check_bf16_training(tmp_path, BF16_CASES[name], report)


ROPES = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 2.5}),
    "llama3": ("llama3", LLAMA3),
    "yarn": ("yarn", YARN),
    "yarn-tuned": ("yarn", YARN | {"beta_fast": 3, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3}),
    "yarn-mscale": ("yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}),
}


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("name", ROPES)
def test_rope_in_both_spellings(name, spelling, tmp_path):
    kind, keys = ROPES[name]
    if spelling == "rope_parameters":
        config = llama(rope_parameters={"rope_type": kind, "rope_theta": 300.0} | keys)
    else:
        config = llama(rope_theta=300.0, rope_scaling={"rope_type" if kind == "llama3" else "type": kind} | keys)
    check_evaluation(tmp_path, config, near_miss=llama() if kind == "default" else llama(rope_theta=300.0))


@pytest.mark.parametrize(
    ("config", "mistake"),
    [
        (llama("mistral", sliding_window=6), {"sliding_window": 7}),
        (llama("mistral", sliding_window=None), {"sliding_window": 16}),
        (
            llama("mistral", sliding_window=6, num_hidden_layers=3, head_dim=10, layer_types=ALTERNATING),
            {"layer_types": ["sliding_attention"] * 3},
        ),
        (llama("qwen2", **SLIDING, max_window_layers=2), {"max_window_layers": 1}),
    ],
    ids=["includes-the-token", "null", "mistral-layer-types", "max-window-layers"],
)
def test_sliding_window(config, mistake, tmp_path):
    check_evaluation(tmp_path, config, near_miss=config | mistake)
