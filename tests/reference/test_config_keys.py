"""Keys of config.json that are rare, or that transformers reads in a way of its own."""

import json

import pytest
import torch
from safetensors.torch import load_file

import command_line
import pytorch_training
from comparisons import check_evaluation, check_fp32_training
from experiment import Case
from family_configs import DEFAULTS, FULL, PUBLISHED, SLIDING, YARN
from random_models import llama, stream_rows, write_model

ORIGINAL = "original_max_position_embeddings"
GEMMA_3 = llama("gemma3_text", head_dim=14, sliding_window=7, sliding_window_pattern=2, query_pre_attn_scalar=4)
BARE_YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 50.0}


def with_global_rope(config, section):
    local = {"rope_type": "default", "rope_theta": 40.0}
    return config | {"rope_parameters": {FULL: section, SLIDING: local}}


def layer_rope_cases():
    for name, config in {"gemma3": GEMMA_3, "olmo3": DEFAULTS["olmo3"], "gemma4": DEFAULTS["gemma4_text"]}.items():
        yield pytest.param(
            with_global_rope(config, BARE_YARN | {ORIGINAL: 128}) | {ORIGINAL: 8},
            with_global_rope(config, BARE_YARN | {ORIGINAL: 8}),
            id=f"{name}-passes-over-the-top-levels-length",
        )
    yield pytest.param(
        with_global_rope(GEMMA_3, BARE_YARN | {"truncate": False}),
        with_global_rope(GEMMA_3, BARE_YARN | {"beta_slow": 2.0}),
        id="a-layer-types-truncate-is-passed-over",
    )
    yield pytest.param(
        with_global_rope(GEMMA_3, BARE_YARN | {ORIGINAL: 8}) | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
        with_global_rope(GEMMA_3, BARE_YARN | {"factor": 4.0}),
        id="rope-scaling-is-laid-over-the-section",
    )


@pytest.mark.parametrize(("config", "near_miss"), list(layer_rope_cases()))
def test_a_rope_for_each_type_of_layer(config, near_miss, tmp_path):
    check_evaluation(tmp_path, config, near_miss)


def test_ministral_3s_queries_grow_by_the_top_levels_original_length(tmp_path):
    rope = YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.5}
    config = PUBLISHED["ministral3"] | {"rope_parameters": rope}
    check_evaluation(tmp_path, config | {ORIGINAL: 8}, near_miss=config)


def test_a_null_share_turns_all_of_a_qwen3_5_head(tmp_path):
    config = DEFAULTS["qwen3_5_text"]
    check_evaluation(tmp_path, config | {"partial_rotary_factor": None}, near_miss=config)


def test_gpt_oss_trains_with_its_own_activation_constants(tmp_path, report, monkeypatch):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    # Newer versions of transformers read these two from the config, and older ones have them as constants.
    def initialize(self, config, original=GptOssExperts.__init__):
        original(self, config)
        self.alpha, self.limit = config.swiglu_alpha, config.swiglu_limit

    monkeypatch.setattr(GptOssExperts, "__init__", initialize)
    config = llama("gpt_oss", head_dim=10, sliding_window=7, num_local_experts=4, num_experts_per_tok=2)
    check_fp32_training(tmp_path, Case(config | {"swiglu_alpha": 0.9, "swiglu_limit": 0.8}), report)


@pytest.mark.parametrize("tied", [True, False])
def test_a_mistral3_folder_without_the_key_is_tied_if_it_has_no_head(tied, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"head_dim": 4, "image_size": 8, "patch_size": 4}
    config = {"model_type": "mistral3", "text_config": llama("mistral"), "vision_config": vision}
    source = write_model(tmp_path / "source", config | {"tie_word_embeddings": tied})
    (source / "config.json").write_text(json.dumps(config))
    batch = [window for (window,) in stream_rows(tmp_path / "data.tokens", 3, 31)]
    options = {"model": source, "data": tmp_path / "data.tokens", "seq_len": 31, "batch_size": 3, "dtype": "fp32"}
    run = command_line.train(tmp_path / "run", steps=1, **options)
    expected = pytorch_training.mean_loss(pytorch_training.load(source), batch).item()
    assert run.metrics[0]["loss"] == pytest.approx(expected, abs=1e-4)

    assert load_file(run.model / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    exported = pytorch_training.load(run.model)
    assert torch.equal(exported.lm_head.weight, exported.get_input_embeddings().weight) == tied
    assert exported.config.tie_word_embeddings == tied
