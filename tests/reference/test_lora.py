"""Adapters, against PEFT. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import json

import pytest
import torch
from safetensors.torch import load_file

import command_line
import peft_adapters
import pytorch_training
from comparisons import check_bf16_training, check_fp32_training, check_same_logits
from experiment import STREAMED, Case, Experiment
from random_models import gpt2, llama, wide, write_model

# PEFT warns of what these tests do on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|ensure_weight_tying)")

TIED = llama(tie_word_embeddings=True)


def adapted(config, adapter=None, **fields):
    """Adapters have smaller gradients than whole models, so they are clipped harder."""
    return Case(config, adapter=None if "lora" in fields else adapter or {}, **{"clip": 0.05} | fields)


CASES = {
    "gpt2": adapted(gpt2()),
    "gpt2-attention-packed": adapted(gpt2(n_inner=53), {"target_modules": ["c_attn", "attn.c_proj"]}, packed=True),
    "llama-tied-streamed": adapted(TIED, options=STREAMED | {"waves": 2}),
    "llama-biases-recomputed": adapted(llama(attention_bias=True, mlp_bias=True), options={"save_level": 0}),
    "mistral-bf16-sharded": adapted(llama("mistral", sliding_window=5), stored=torch.bfloat16, shard_size="30KB"),
    "qwen2-packed": adapted(llama("qwen2"), packed=True, options=STREAMED),
    "qwen3-rslora": adapted(llama("qwen3", head_dim=18), {"r": 5, "use_rslora": True}),
    "q-and-v": adapted(llama(), {"target_modules": ["q_proj", "v_proj"]}, options=STREAMED),
    "k-and-up-unclipped": adapted(llama(), {"target_modules": ["k_proj", "up_proj"], "lora_alpha": 30}, clip=0),
    "upper-layer": adapted(llama(num_hidden_layers=3), {"target_modules": r".*\.1\.self_attn\.[qv]_proj"}),
    "head": adapted(llama(), {"target_modules": ["o_proj", "lm_head"]}, options=STREAMED),
    "only-the-head": adapted(llama(), {"target_modules": ["lm_head"]}),
    "unfrozen-norms": adapted(llama(), unfreeze=["*norm.weight"]),
    "unfrozen-under-an-adapter": adapted(llama("qwen2"), unfreeze=["*.q_proj.bias", "*.0.mlp.up_proj.weight"]),
    "modules-to-save": adapted(llama(), {"modules_to_save": ["lm_head", "input_layernorm"]}, options=STREAMED),
    "patterns": adapted(llama(), {"rank_pattern": {"k_proj": 5}, "alpha_pattern": {"up_proj": 9}}),
    "token-rows": adapted(llama(), {"trainable_token_indices": {"embed_tokens": [4, 0], "lm_head": [1, 4]}}),
    "token-rows-tied": adapted(TIED, {"trainable_token_indices": [4, 0]}, options=STREAMED),
    "new": adapted(TIED, lora={"lora": 4}),
    "new-unfrozen-embedding": adapted(
        llama(),
        lora={"lora": 2, "lora_alpha": 7, "lora_targets": ["gate_proj", "down_proj"]},
        unfreeze=["*embed_tokens*", "lm_head.*"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fp32_training(name, tmp_path, report):
    check_fp32_training(tmp_path, CASES[name], report)


BF16_CASES = {
    "gpt2": adapted(gpt2(n_embd=128, n_head=2, n_inner=200), {"r": 8}, stored=torch.bfloat16),
    "qwen3-packed": adapted(wide("qwen3", 128), {"r": 16}, stored=torch.bfloat16, packed=True, options=STREAMED),
}


@pytest.mark.parametrize("name", BF16_CASES)
def test_bf16_training(name, tmp_path, report):
    check_bf16_training(tmp_path, BF16_CASES[name], report)


@pytest.mark.parametrize("config", [gpt2(), llama()], ids=lambda config: config["model_type"])
def test_a_new_adapter_is_like_one_of_peft(config, tmp_path):
    source = write_model(tmp_path / "source", config)
    ours = command_line.train(tmp_path / "run", model=source, lora=16, steps=0).adapter
    theirs = peft_adapters.write(tmp_path / "theirs", source, r=16, lora_alpha=32)
    tensors = peft_adapters.tensors_in(ours)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()} == {
        name: (tensor.shape, torch.float32) for name, tensor in peft_adapters.tensors_in(theirs).items()
    }
    our_keys, their_keys = (json.loads((folder / "adapter_config.json").read_text()) for folder in (ours, theirs))
    for key in ("peft_type", "task_type", "r", "lora_alpha", "fan_in_fan_out"):
        assert our_keys[key] == their_keys[key], key

    assert not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)
    # Each A is a draw of its own, uniform within 1 / sqrt(inputs).
    draws = [tensor * tensor.shape[1] ** 0.5 for name, tensor in tensors.items() if "lora_A" in name]
    assert len({draw[0, 0].item() for draw in draws}) == len(draws)
    for draw in draws:
        assert 0.95 < draw.abs().max() <= 1 + 1e-6
        assert draw.square().mean().item() == pytest.approx(1 / 3, abs=0.05)
        assert draw.mean().item() == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("name", ["gpt2", "qwen3-rslora", "head", "modules-to-save"])
def test_an_adapter_of_peft_is_evaluated_and_merged(name, tmp_path):
    experiment = Experiment(tmp_path, CASES[name], steps=1, batch_size=3, seq_len=37, lr=0)
    (batch,) = experiment.batches
    expected = pytorch_training.mean_loss(experiment.model, batch).item()
    without = pytorch_training.mean_loss(pytorch_training.load(experiment.source), batch).item()
    assert abs(without - expected) > 1e-3, "the adapter must matter"
    given = {key: experiment.options[key] for key in ("model", "adapter")}
    result = command_line.evaluate(**given, data=experiment.options["data"], seq_len=37, batch_size=2, dtype="fp32")
    assert result["loss"] == pytest.approx(expected, abs=1e-4)
    merged = command_line.export(**given, out=tmp_path / "merged", export="fp32")
    check_same_logits(pytorch_training.load(merged), experiment.model, batch)


def test_a_bf16_merge_takes_one_of_the_two_neighbours_and_is_right_on_average(tmp_path):
    source = write_model(tmp_path / "source", llama(), torch.bfloat16)
    adapter = peft_adapters.write(tmp_path / "adapter", source)
    merged = command_line.export(model=source, adapter=adapter, out=tmp_path / "merged", export="bf16")
    model = peft_adapters.load(source, adapter)
    for parameter in model.parameters():  # A bf16 run computes with its adapters in bf16 too, ties away from zero.
        parameter.data = ((parameter.data.view(torch.int32) + 0x8000) & ~0xFFFF).view(torch.float32)
    expected = pytorch_training.weights_of(model.merge_and_unload())
    tensors = load_file(merged / "model.safetensors")
    assert tensors.keys() == expected.keys()
    exact, found = (torch.cat([each[name].float().flatten() for name in tensors]) for each in (expected, tensors))
    gap = torch.exp2(exact.abs().log2().floor() - 7)
    errors = ((found - exact) / gap)[exact.abs() > 1e-3]  # Near zero, the order of an fp32 sum matters.
    assert errors.abs().max() < 1.01
    assert errors.mean().abs() < 0.01


def test_a_checkpoint_exports_what_its_run_does(tmp_path):
    experiment = Experiment(tmp_path, CASES["unfrozen-norms"], steps=2, batch_size=2, seq_len=16, lr=1e-2)
    run = command_line.train(tmp_path / "run", **experiment.options, save_every=2, export="fp32")
    merged = command_line.export(tmp_path / "run", out=tmp_path / "merged", export="fp32")
    alone = command_line.export(tmp_path / "run", out=tmp_path / "alone", no_merge=True)
    assert not (alone / "model.safetensors").exists()
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (merged, run.model)), **exact)
    torch.testing.assert_close(*map(peft_adapters.tensors_in, (alone, run.adapter)), **exact)
    check_same_logits(
        pytorch_training.load(merged), peft_adapters.load(experiment.source, alone), experiment.batches[0]
    )


def test_a_tied_embedding_trained_beside_adapters_stays_the_head_in_peft(tmp_path):
    case = adapted(TIED, unfreeze=["*embed_tokens*"])
    experiment = Experiment(tmp_path, case, steps=3, batch_size=2, seq_len=16, lr=1e-2)
    ours, run = experiment.ours("fp32")
    assert ours.losses == pytest.approx(experiment.theirs().losses, abs=1e-4)
    check_same_logits(pytorch_training.load(run.model), experiment.result_of(run), experiment.batches[0])
