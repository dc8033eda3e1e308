"""Gemma 3, alone and as the text model of a vision-language folder. MEGATRAIN_BACKEND=cuda runs it on the GPU."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import command_line
import pytorch_training
from comparisons import check_bf16_training, check_evaluation, check_fp32_training, check_parameter_count
from experiment import STREAMED, Case, Experiment
from random_models import llama, wide

LAYERS = {"num_hidden_layers": 3, "sliding_window": 7, "query_pre_attn_scalar": 9}
# As the published folders spell it, and as transformers 5 does.
FIRST_SPELLING = {
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 40.0,
    "rope_theta": 900.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
SECOND_SPELLING = {
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
    },
}
TEXT = llama("gemma3_text", head_dim=14, **LAYERS, **FIRST_SPELLING)
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
WITH_VISION = Case(
    {"model_type": "gemma3", "text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 1},
    unused=["*vision_tower*", "*multi_modal_projector*"],
)

CASES = {
    "text": Case(TEXT, generates=True),
    "untied-packed": Case(
        llama("gemma3_text", head_dim=6, tie_word_embeddings=False, **LAYERS, **SECOND_SPELLING),
        packed=True,
        options=STREAMED,
    ),
    "lora": Case(TEXT, adapter={}, clip=0.05, options=STREAMED),
    "frozen-norms": Case(TEXT, freeze=["*norm.weight", "*.k_proj.*"]),
    "vision-sharded": replace(WITH_VISION, shard_size="100KB"),
    "vision-new-lora": replace(WITH_VISION, lora={"lora": 3}, clip=0.05),
    "vision-lora": replace(WITH_VISION, adapter={"target_modules": ["gate_proj", "o_proj"]}, clip=0.05),
}


@pytest.mark.parametrize("name", CASES)
def test_fp32_training(name, tmp_path, report):
    check_fp32_training(tmp_path, CASES[name], report)


def test_bf16_training(tmp_path, report):
    check_bf16_training(
        tmp_path, Case(wide("gemma3_text", 128, **LAYERS | {"query_pre_attn_scalar": 168}, **FIRST_SPELLING)), report
    )


@pytest.mark.parametrize(
    "mistake",
    [{"query_pre_attn_scalar": 14}, {"rope_local_base_freq": 900.0}, {"rope_scaling": None}, {"sliding_window": 8}],
    ids=lambda mistake: next(iter(mistake)),
)
def test_evaluation(mistake, tmp_path):
    check_evaluation(tmp_path, TEXT, near_miss=TEXT | mistake)


def test_keys_that_are_left_out_have_the_defaults_of_transformers(tmp_path):
    config = llama("gemma3_text", num_hidden_layers=6, sliding_window=7)
    check_evaluation(tmp_path, config, near_miss=config | {"sliding_window_pattern": 5})


@pytest.mark.parametrize("lora", [None, {"lora": 2}], ids=["whole", "merged"])
def test_all_but_the_text_model_reaches_the_export_unchanged(lora, tmp_path):
    experiment = Experiment(tmp_path, replace(WITH_VISION, lora=lora), steps=2, batch_size=2, seq_len=16, lr=1e-2)
    files = {"preprocessor_config.json": '{"size": 8}\n', "processor_config.json": '{"image_seq_length": 1}\n'}
    for name, text in files.items():
        (experiment.source / name).write_text(text)
    run = command_line.train(tmp_path / "run", **experiment.options, export="bf16")

    assert {name: (run.model / name).read_text() for name in files} == files
    assert json.loads((run.model / "config.json").read_text())["vision_config"] == VISION
    before, after = (load_file(folder / "model.safetensors") for folder in (experiment.source, run.model))
    assert after.keys() == before.keys()
    others = [name for name in before if "language_model" not in name]
    assert len(others) > 10
    torch.testing.assert_close(*({name: side[name] for name in others} for side in (after, before)), rtol=0, atol=0)
    assert type(pytorch_training.load(run.model)).__name__ == "Gemma3ForConditionalGeneration"


def test_the_preset_has_as_many_parameters_as_in_transformers():
    sizes = {"hidden_size": 5376, "num_hidden_layers": 62, "intermediate_size": 21504, "head_dim": 128}
    check_parameter_count("gemma3-27b", "gemma3_text", sizes | {"num_attention_heads": 32, "num_key_value_heads": 16})
