"""Mixtures of experts. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import pytest
from safetensors.torch import save_file

import command_line
import pytorch_training
from comparisons import check_bf16_training, check_evaluation, check_fp32_training, check_parameter_count
from experiment import STREAMED, Case
from random_models import llama, stream_rows, wide, write_model

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
QWEN = llama("qwen3_moe", head_dim=14, norm_topk_prob=True, **EXPERTS)
MIXTRAL = llama("mixtral", num_local_experts=3, sliding_window=9)
SOME_DENSE = llama("qwen3_moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1], **EXPERTS)

CASES = {
    "qwen3-moe": Case(QWEN),
    "qwen3-moe-balanced-packed": Case(QWEN, packed=True, router_loss=0.5, options=STREAMED),
    "qwen3-moe-some-dense": Case(SOME_DENSE, router_loss=0.5),
    "qwen3-moe-lora": Case(QWEN, lora={"lora": 3}, clip=0.05, options=STREAMED),
    "mixtral": Case(MIXTRAL, options=STREAMED | {"waves": 2, "save_level": 0}),
    "mixtral-balanced": Case(MIXTRAL, router_loss=0.5, freeze=["*.experts.*"]),
}


@pytest.mark.parametrize("name", CASES)
def test_fp32_training(name, tmp_path, report):
    experiment, run = check_fp32_training(tmp_path, CASES[name], report)
    expected = pytorch_training.balancing_loss(experiment.model, experiment.batches[0]).item()
    assert run.metrics[0]["router_loss"] == pytest.approx(expected, rel=1e-5)


def test_bf16_training(tmp_path, report):
    # Every token takes every expert: near ties would else break differently on the two sides, and drown the rest.
    config = wide("qwen3_moe", 64, **EXPERTS | {"num_experts": 3, "num_experts_per_tok": 3})
    check_bf16_training(tmp_path, Case(config), report)


@pytest.mark.parametrize(
    ("config", "mistake"),
    [
        (llama("qwen3_moe", moe_intermediate_size=4), {"norm_topk_prob": True}),
        (llama("qwen3_moe", use_sliding_window=True, sliding_window=5, **EXPERTS), {"use_sliding_window": False}),
        (llama("mixtral"), {"rope_theta": 1e4}),
    ],
    ids=["qwen3-moe", "qwen3-moe-window", "mixtral"],
)
def test_keys_that_are_left_out_have_the_defaults_of_transformers(config, mistake, tmp_path):
    check_evaluation(tmp_path, config, near_miss=config | mistake)


@pytest.mark.parametrize("config", [QWEN, MIXTRAL], ids=["qwen3-moe", "mixtral"])
def test_fused_experts_are_read_as_single_ones_are(config, tmp_path):
    stream_rows(tmp_path / "data.tokens", 2, 31)
    options = {"data": tmp_path / "data.tokens", "seq_len": 31, "batch_size": 2, "dtype": "fp32"}
    folder = write_model(tmp_path / "model", config)
    single = command_line.evaluate(model=folder, **options)
    fused = {name: weight.clone() for name, weight in pytorch_training.load(folder).state_dict().items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in fused
    save_file(fused, folder / "model.safetensors")
    assert command_line.evaluate(model=folder, **options) == single


def test_the_presets_have_as_many_parameters_as_in_transformers():
    check_parameter_count("qwen3-30b-a3b", "qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128})
    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "moe_intermediate_size": 1536}
    check_parameter_count("qwen3-235b-a22b", "qwen3_moe", sizes | {"head_dim": 128})
