"""Mixtures of experts. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import command_line
import peft_adapters
import pytorch_training
from comparisons import check_bf16_training, check_evaluation, check_fp32_training, check_parameter_count
from experiment import STREAMED, Case
from random_models import llama, stream_rows, wide, write_model

EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}
QWEN = llama("qwen3_moe", head_dim=14, norm_topk_prob=True, **EXPERTS)
MIXTRAL = llama("mixtral", num_local_experts=3, sliding_window=9)
SOME_DENSE = llama("qwen3_moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1], **EXPERTS)
GPT_OSS = llama(
    "gpt_oss", head_dim=14, num_local_experts=5, num_experts_per_tok=2, sliding_window=9, intermediate_size=19
)
# As the published config.json spells it.
PUBLISHED = GPT_OSS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "experts_per_token": 2,
    "initial_context_length": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "truncate": False},
    "rope_theta": 150000,
    "swiglu_limit": 7.0,
}
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# Of gpt-oss's five experts, every token takes the second and the last, and the others stay empty.
ALL_ON_TWO = {"*router.bias": [0, 20, 0, 0, 20]}

CASES = {
    "qwen3-moe": Case(QWEN, generates=True),
    "qwen3-moe-balanced-packed": Case(QWEN, packed=True, router_loss=0.5, options=STREAMED),
    "qwen3-moe-some-dense": Case(SOME_DENSE, router_loss=0.5),
    "qwen3-moe-lora": Case(QWEN, lora={"lora": 3}, clip=0.05, options=STREAMED),
    "mixtral": Case(MIXTRAL, options=STREAMED | {"waves": 2, "save_level": 0}, generates=True),
    "mixtral-balanced": Case(MIXTRAL, router_loss=0.5, freeze=["*.experts.*"]),
    "gpt-oss": Case(GPT_OSS, options=STREAMED),
    "gpt-oss-balanced-packed": Case(PUBLISHED, packed=True, router_loss=0.5, freeze=["*.0.*.down_proj_bias"]),
    "gpt-oss-all-on-two": Case(GPT_OSS, fixed_values=ALL_ON_TWO),
    "gpt-oss-experts-lora": Case(
        GPT_OSS, adapter={"target_modules": ["q_proj"], "target_parameters": BOTH}, clip=0.05, generates=True
    ),
    "qwen3-moe-experts-lora": Case(
        QWEN,
        lora={"lora": 3, "lora_targets": ["gate_proj", "up_proj", "down_proj", "gate"]},
        clip=0.05,
        options=STREAMED,
    ),
    "mixtral-experts-lora": Case(MIXTRAL, adapter={"target_modules": [], "target_parameters": BOTH[:1]}, clip=0.05),
}


@pytest.mark.parametrize("name", CASES)
def test_fp32_training(name, tmp_path, report):
    experiment, run = check_fp32_training(tmp_path, CASES[name], report)
    expected = pytorch_training.balancing_loss(experiment.model, experiment.batches[0]).item()
    assert run.metrics[0]["router_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "keys"), [("qwen3_moe", {"moe_intermediate_size": 24}), ("gpt_oss", {"sliding_window": 9})]
)
def test_bf16_training(family, keys, tmp_path, report):
    # Every token takes every expert: near ties would else break differently on the two sides, and drown the rest.
    config = wide(family, 64, **keys | {"num_experts": 3, "num_experts_per_tok": 3})
    check_bf16_training(tmp_path, Case(config), report)


def test_bf16_training_of_adapters_with_all_tokens_on_two_experts(tmp_path, report):
    config = wide("gpt_oss", 64, num_local_experts=5, num_experts_per_tok=2, sliding_window=9)
    config["intermediate_size"] = 24
    adapter = {"target_modules": [], "target_parameters": BOTH, "r": 8}
    check_bf16_training(tmp_path, Case(config, adapter=adapter, fixed_values=ALL_ON_TWO), report)


def test_bf16_training_with_all_tokens_on_one_expert(tmp_path, report):
    config = wide("gpt_oss", 64, num_local_experts=5, num_experts_per_tok=1, sliding_window=9)
    config["intermediate_size"] = 24
    # A lone choice has the weight 1, so the router has no gradient.
    case = Case(config, fixed_values={"*router.bias": [0, 0, 0, 20, 0]}, freeze=["*.router.*"])
    check_bf16_training(tmp_path, case, report)


@pytest.mark.parametrize(
    ("config", "mistake"),
    [
        (llama("qwen3_moe", moe_intermediate_size=4), {"norm_topk_prob": True}),
        (llama("qwen3_moe", use_sliding_window=True, sliding_window=5, **EXPERTS), {"use_sliding_window": False}),
        (llama("mixtral"), {"rope_theta": 1e4}),
        (llama("gpt_oss", intermediate_size=4), {"rope_parameters": {"rope_type": "default"}}),
    ],
    ids=["qwen3-moe", "qwen3-moe-window", "mixtral", "gpt-oss"],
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


def test_gpt_oss_in_mxfp4_trains_as_its_dequantized_model_does(tmp_path):
    folder = write_model(tmp_path / "model", PUBLISHED, torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[name + "_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        # So large that the activation often clamps.
        lowest = 124 if "gate_up" in name else 117
        tensors[name + "_scales"] = torch.randint(
            lowest, lowest + 3, (experts, outputs, inputs // 32), dtype=torch.uint8
        )
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(PUBLISHED | {"quantization_config": {"quant_method": "mxfp4"}}))
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=Mxfp4Config(dequantize=True), experts_implementation="eager", device_map="cpu"
    ).float()
    batch = [window for (window,) in stream_rows(tmp_path / "data.tokens", 2, 31)]
    theirs = pytorch_training.train(model, [batch], [0], pytorch_training.AdamW(0.9, 0.9, 1e-8, 0, 0))

    options = {"model": folder, "data": tmp_path / "data.tokens", "seq_len": 31, "batch_size": 2, "dtype": "fp32"}
    run = command_line.train(tmp_path / "run", **options, steps=1, lr=0, export="bf16")
    assert run.metrics[0]["loss"] == pytest.approx(theirs.losses[0], abs=1e-4)
    assert run.metrics[0]["grad_norm"] == pytest.approx(theirs.grad_norms[0], rel=1e-3)
    torch.testing.assert_close(pytorch_training.load(run.model).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_adapter_on_experts_has_the_tensors_of_pefts_own(tmp_path):
    source = write_model(tmp_path / "source", GPT_OSS)
    ours = command_line.train(tmp_path / "run", model=source, lora=3, lora_targets=BOTH, steps=0).adapter
    theirs = peft_adapters.write(tmp_path / "theirs", source, target_modules=[], target_parameters=BOTH)
    assert {name: tensor.shape for name, tensor in peft_adapters.tensors_in(ours).items()} == {
        name: tensor.shape for name, tensor in peft_adapters.tensors_in(theirs).items()
    }


def test_the_presets_have_as_many_parameters_as_in_transformers():
    check_parameter_count("qwen3-30b-a3b", "qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128})
    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "moe_intermediate_size": 1536}
    check_parameter_count("qwen3-235b-a22b", "qwen3_moe", sizes | {"head_dim": 128})
    check_parameter_count("gpt-oss-20b", "gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32})
    check_parameter_count("gpt-oss-120b", "gpt_oss", {})
