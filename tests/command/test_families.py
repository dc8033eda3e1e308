"""The delta rule, Mamba-2 and Gemma 4's constants in whole runs. MEGATRAIN_BACKEND=cuda runs the resumes on the GPU."""

import json

import pytest
from command_support import BACKEND, column

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DELTA = SIZES | {"model_type": "qwen3_5_text", "full_attention_interval": 2, "linear_num_key_heads": 1}
DELTA |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
SPARSE_DELTA = DELTA | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
SPARSE_DELTA |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
GEMMA = SIZES | {"model_type": "gemma4_unified_text", "global_head_dim": 32, "final_logit_softcapping": 30.0}
MAMBA = SIZES | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-", "mamba_num_heads": 4, "n_groups": 2}
MAMBA |= {"mamba_head_dim": 8, "ssm_state_size": 8}


def pretrained(megatrain, config):
    megatrain.write("shape/config.json", json.dumps(config))
    megatrain.train("--out", "base", model=["--model", "shape", "--from-scratch"], steps=0)
    return ["--model", "base/model"]


@pytest.mark.parametrize("options", [[], ["--matmul", "fp8"]], ids=["bf16", "fp8"])
def test_the_delta_rule_learns_text(megatrain, options):
    only_delta = DELTA | {"full_attention_interval": 3}
    losses = column(megatrain.train("--lr", 0.01, *options, model=pretrained(megatrain, only_delta), steps=60), "loss")
    assert losses[-1] < 0.7 < 5 < losses[0]  # By the last byte alone, it could not get below 1.


@pytest.mark.parametrize(
    ("config", "optimizer"),
    [(DELTA, "adafactor"), (SPARSE_DELTA, "adamw"), (GEMMA, "adamw-bf16"), (MAMBA, "muon")],
    ids=lambda x: x["model_type"] if isinstance(x, dict) else x,
)
def test_a_run_resumes_exactly_and_its_checkpoint_exports_its_model(megatrain, config, optimizer):
    megatrain.use_backend()
    model = pretrained(megatrain, config)
    options = ["--backend", BACKEND, "--deterministic", "--optimizer", optimizer, "--save-every", 3]
    megatrain.train(*options, "--out", "whole", model=model)
    megatrain.train(*options, "--stop-after", 1, model=model)
    megatrain(*megatrain.training(*options, "--resume", model=model))
    assert megatrain.outcome() == megatrain.outcome("whole")
    megatrain("export", "run", "--out", "saved/model")
    assert megatrain.weights("saved") == megatrain.weights()


@pytest.mark.parametrize("config", [SPARSE_DELTA, GEMMA], ids=lambda config: config["model_type"])
def test_placement_changes_no_result(megatrain, config):
    model = pretrained(megatrain, config)

    def numbers(*options):
        lines = megatrain.train("--dtype", "fp32", "--seq-len", 70, "--lr", 0.01, *options, model=model)
        return column(lines, "loss") + column(lines, "grad_norm")

    streamed = ["--pure-streaming", "--micro-batch", 1, "--waves", 2, "--save-level", 1, "--activations", "host"]
    assert numbers(*streamed) == pytest.approx(numbers("--resident-tiles", 4), rel=1e-4)
