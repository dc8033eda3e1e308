"""Training on images, in every family that takes them. MEGATRAIN_BACKEND=cuda runs it on the GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import pytorch_training
from comparisons import check_bf16_training, check_frozen, check_same_steps
from experiment import STREAMED, Case
from family_configs import FULL, LINEAR, PUBLISHED, SLIDING
from hybrid_configs import GEMMA, QWEN_VL, QWEN_VL_MOE
from image_experiment import TOWER, ImageExperiment, mean_loss
from processor_files import VOCABULARY, token_keys
from random_models import llama, wide


def with_tower(model_type, text, vision, **keys):
    text = text | {"vocab_size": VOCABULARY}
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | token_keys(model_type) | keys


VIT = {"hidden_size": 24, "intermediate_size": 35, "patch_size": 2}
QWEN = VIT | {"depth": 2, "num_heads": 2, "num_position_embeddings": 25, "out_hidden_size": 60}
QWEN_TEXT = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
DEEPSTACK = QWEN | {"deepstack_visual_indexes": [1, 0], "rope_parameters": {"rope_theta": 30}}
SIGLIP = VIT | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12, "layer_norm_eps": 3e-3}
# An image has more tokens than the sliding window.
GEMMA_3 = llama("gemma3_text", head_dim=14, sliding_window=7, sliding_window_pattern=2, query_pre_attn_scalar=9)
GEMMA_4 = VIT | {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
GEMMA_4 |= {"position_embedding_size": 90, "standardize": True, "rms_norm_eps": 3e-3}
GEMMA_4_TEXT = PUBLISHED["gemma4_text"] | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}

FAMILIES = {
    "qwen3_5": with_tower("qwen3_5", PUBLISHED["qwen3_5_text"] | QWEN_TEXT, QWEN),
    "qwen3_vl": with_tower("qwen3_vl", QWEN_VL | {"num_hidden_layers": 3}, DEEPSTACK, tie_word_embeddings=True),
    "gemma3": with_tower("gemma3", GEMMA_3, SIGLIP | {"vision_use_head": False}, mm_tokens_per_image=9),
    "gemma4": with_tower("gemma4", GEMMA_4_TEXT, GEMMA_4),
    "idefics3": with_tower("idefics3", llama(), SIGLIP, scale_factor=3, pad_token_id=None),
}
WAYS = {
    "frozen": {"options": STREAMED, "generates": True},
    "trained": {"unfreeze": ["tower"], "packed": True, "options": {"pure_streaming": True}},
    "lora": {"adapter": {}, "clip": 0.02, "packed": True},  # PEFT puts an adapter on every linear layer.
}
CASES = {f"{family}-{way}": Case(config, **keys) for family, config in FAMILIES.items() for way, keys in WAYS.items()}
CASES |= {
    "qwen3_5_moe-projector": Case(
        with_tower("qwen3_5_moe", PUBLISHED["qwen3_5_moe_text"] | QWEN_TEXT, QWEN), unfreeze=["projector"], packed=True
    ),
    "qwen3_vl_moe-trained": Case(
        with_tower("qwen3_vl_moe", QWEN_VL_MOE | {"num_hidden_layers": 3}, DEEPSTACK),
        unfreeze=["tower"],
        options=STREAMED,
    ),
}
# Some of those cases also try a variant of their family.
VARIANTS = {
    # The last feature is added behind the text's last layer.
    "qwen3_vl-frozen": {"config": with_tower("qwen3_vl", QWEN_VL, DEEPSTACK)},
    # SigLIP has a head, which is not used.
    "gemma3-frozen": {"config": FAMILIES["gemma3"] | {"vision_config": SIGLIP}},
    # The text has experts, and is causal throughout.
    "gemma4-frozen": {"config": with_tower("gemma4", GEMMA | {"use_bidirectional_attention": None}, GEMMA_4)},
    # The command makes the adapter.
    "gemma4-lora": {"adapter": None, "lora": {"lora": 3, "lora_targets": ["all-linear", "tower"]}},
    # As in SmolVLM2, the patches do not cover an image's last pixels.
    "idefics3-lora": {
        "config": FAMILIES["idefics3"] | {"model_type": "smolvlm", "vision_config": SIGLIP | {"image_size": 13}}
    },
}
CASES |= {name: replace(CASES[name], **changes) for name, changes in VARIANTS.items()}


@pytest.fixture(autouse=True)
def shared_token_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def experiment_on(folder, case):
    return ImageExperiment(folder, case, steps=4, batch_size=3, seq_len=64, lr=3e-3)


@pytest.mark.parametrize("name", CASES)
def test_fp32_training(name, tmp_path, report):
    experiment = experiment_on(tmp_path, CASES[name])
    trained = [
        tensor for tensor, weight in pytorch_training.parameters_of(experiment.model).items() if weight.requires_grad
    ]
    assert any(re.match(TOWER, tensor) for tensor in trained) != name.endswith("frozen")
    run = check_same_steps(experiment, report)

    exported = experiment.merged_result_of(run)
    check_frozen(experiment, exported)
    if experiment.case.has_adapter:
        with torch.no_grad():
            merged, adapted = (
                mean_loss(model, experiment.batches[0]) for model in (exported, experiment.result_of(run))
            )
        assert merged.item() == pytest.approx(adapted.item(), abs=1e-5)


def test_packed_equals_unpacked(tmp_path):
    experiment = experiment_on(tmp_path, CASES["qwen3_5-trained"])
    packed, _ = experiment.ours("fp32")
    for option in ("seq_len", "batch_size"):
        del experiment.options[option]
    unpacked, _ = experiment.ours("fp32", **experiment.shape_of_batch(packed=False))
    np.testing.assert_allclose(packed.losses, unpacked.losses, rtol=0, atol=1e-5)
    np.testing.assert_allclose(packed.grad_norms, unpacked.grad_norms, rtol=1e-4)
    assert max(experiment.change_errors(packed, unpacked).values()) <= 0.01


def test_bf16_training(tmp_path, report):
    """The tower has heads of 72, as the published ones do."""
    rope = {"rope_theta": 300, "rope_scaling": {"mrope_section": [12, 10, 10], "rope_type": "default"}}
    tower = QWEN | {"hidden_size": 144, "out_hidden_size": 136, "depth": 1, "deepstack_visual_indexes": [0]}
    config = with_tower("qwen3_vl", wide("qwen3_vl_text", 64, **rope), tower)
    check_bf16_training(tmp_path, Case(config, unfreeze=["tower"], packed=True), report, ImageExperiment)
