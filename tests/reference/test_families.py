"""Qwen3.5, Gemma 4, Phi, OLMo, Granite, SmolLM3 and Ministral 3. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import command_line
import pytorch_training
from comparisons import check_bf16_training, check_evaluation, check_fp32_training, check_parameter_count
from experiment import STREAMED, Case, Experiment
from family_configs import DEFAULTS, DELTA, FULL, LINEAR, PUBLISHED, YARN
from random_models import llama, packed_rows, write_model


@pytest.mark.parametrize("family", DEFAULTS)
def test_adapters_from_the_defaults(family, tmp_path, report):
    check_fp32_training(tmp_path, Case(DEFAULTS[family], lora={"lora": 3}, clip=0.02), report)


@pytest.mark.parametrize("family", PUBLISHED)
def test_all_weights_from_published_keys(family, tmp_path, report):
    # Transformers picks LongRoPE's factors for a whole batch, so there all samples must be of one length.
    router_loss = 0.5 * ("moe" in family)
    case = Case(PUBLISHED[family], packed=family != "phi3", router_loss=router_loss, options=STREAMED, generates=True)
    check_fp32_training(tmp_path, case, report)


WIDE = {"hidden_size": 136, "num_attention_heads": 4, "intermediate_size": 200}
WIDE_DELTA = {key: 16 if key.endswith("dim") else size for key, size in DELTA.items()}
BF16_CONFIGS = {
    "qwen3_5": PUBLISHED["qwen3_5_text"] | WIDE | WIDE_DELTA | {"head_dim": 256},
    "gemma4": PUBLISHED["gemma4_text"] | WIDE | {"head_dim": 64, "global_head_dim": 128},
}


@pytest.mark.parametrize("name", BF16_CONFIGS)
def test_bf16_training(name, tmp_path, report):
    check_bf16_training(tmp_path, Case(BF16_CONFIGS[name], packed=True), report)


@pytest.mark.parametrize(
    ("family", "keys", "mistake"),
    [
        ("qwen3_5_text", {"full_attention_interval": 2, "linear_conv_kernel_dim": 2}, {"partial_rotary_factor": 0.5}),
        ("qwen3_5_text", {"rope_parameters": YARN | {"rope_theta": 50}}, {"rope_parameters": {"rope_theta": 50}}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5}, {"no_rope_layer_interval": 2}),
        ("olmo3", {"rope_theta": 100.0, "attention_bias": True}, {"rope_theta": 200.0}),
        ("ministral3", {"sliding_window": 5}, {"sliding_window": 6}),
        ("granite", {"attention_bias": True, "mlp_bias": True}, {"logits_scaling": 1.1}),
    ],
)
def test_rarer_keys(family, keys, mistake, tmp_path):
    check_evaluation(tmp_path, DEFAULTS[family] | keys, near_miss=DEFAULTS[family] | keys | mistake)


def test_gemma_4_as_transformers_saves_it(tmp_path):
    saved = json.loads(AutoConfig.for_model(**PUBLISHED["gemma4_text"]).to_json_string())
    assert "global_head_dim" not in saved
    check_evaluation(tmp_path, saved, near_miss=saved | {"final_logit_softcapping": 4.0})


def test_longrope_goes_by_each_samples_own_length(tmp_path):
    source = write_model(tmp_path / "source", PUBLISHED["phi3"])
    samples = [sample for row in packed_rows(tmp_path / "data.tokens", 9, 37) for sample in row]
    assert {len(sample.tokens) - 1 > 16 for sample in samples} == {False, True}
    model = pytorch_training.load(source)
    total = sum(pytorch_training.mean_loss(model, [sample]).item() * sum(sample.supervised) for sample in samples)
    result = command_line.evaluate(model=source, data=tmp_path / "data.tokens", seq_len=37, dtype="fp32")
    assert result["loss"] == pytest.approx(total / result["tokens"], abs=1e-5)


QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 60, "num_position_embeddings": 4}
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
GEMMA_VISION = VISION | {"num_key_value_heads": 2, "patch_size": 2, "position_embedding_size": 4}
WRAPPED = {
    "qwen3_5": ("qwen3_5", PUBLISHED["qwen3_5_text"], QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", PUBLISHED["qwen3_5_moe_text"], QWEN_VISION),
    "gemma4": ("gemma4", PUBLISHED["gemma4_text"], GEMMA_VISION),
    "ministral3": ("mistral3", PUBLISHED["ministral3"], VISION | {"image_size": 8, "patch_size": 4}),
    "mistral": ("mistral3", llama("mistral"), VISION | {"image_size": 8, "patch_size": 4}),
}


@pytest.mark.parametrize(("name", "lora"), [*((name, None) for name in WRAPPED), ("qwen3_5_moe", {"lora": 3})])
def test_a_vision_language_folder_trains_its_text_model_and_exports_whole(name, lora, tmp_path, report):
    model_type, text, vision = WRAPPED[name]
    config = {"model_type": model_type, "text_config": text, "vision_config": vision}
    config["tie_word_embeddings"] = name in ("gemma4", "ministral3")
    case = Case(config, lora=lora, clip=0.02, unused=["*vis*", "*multi_modal_projector*"])
    _, run = check_fp32_training(tmp_path, case, report)
    assert type(pytorch_training.load(run.model)).__name__.endswith("ForConditionalGeneration")


def test_the_tensors_for_predicting_several_tokens_are_carried_along(tmp_path):
    experiment = Experiment(tmp_path, Case(PUBLISHED["qwen3_5_text"]), steps=1, batch_size=2, seq_len=16, lr=1e-2)
    file = experiment.source / "model.safetensors"
    extra = torch.arange(6.0).view(2, 3)
    save_file(load_file(file) | {"mtp.fc.weight": extra}, file, {"format": "pt"})
    _, run = experiment.ours("fp32", save_every=1)
    for folder in (run.model, command_line.export(run.model.parent, out=tmp_path / "from-checkpoint")):
        assert torch.equal(load_file(folder / "model.safetensors")["mtp.fc.weight"], extra)


@pytest.mark.parametrize(
    ("preset", "model_type", "keys"),
    [
        ("qwen3.5-9b", "qwen3_5_text", {}),
        ("qwen3.5-35b-a3b", "qwen3_5_moe_text", {}),
        (
            "qwen3.5-397b-a17b",
            "qwen3_5_moe_text",
            {"hidden_size": 4096, "num_attention_heads": 32, "linear_num_value_heads": 64, "num_experts": 512}
            | {"num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
            | {"num_hidden_layers": 60, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 15},
        ),
        (
            "qwen3.5-27b",
            "qwen3_5_text",
            {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48}
            | {"num_hidden_layers": 64, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 16},
        ),
    ],
)
def test_presets_have_as_many_parameters_as_in_transformers(preset, model_type, keys):
    check_parameter_count(preset, model_type, keys)
