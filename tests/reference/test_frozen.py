"""Partly frozen models, against PyTorch. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import pytest
import torch
from safetensors.torch import load_file

import command_line
from comparisons import check_bf16_training, check_fp32_training
from experiment import STREAMED, Case
from random_models import gpt2, llama, stream_rows, wide, write_model

CASES = {
    # We fuse these matrices. The frozen one counts in no norm, and does not decay.
    "q-beside-k": Case(llama("qwen2"), freeze=["*.q_proj.*", "*.v_proj.bias", "*.up_proj.*"], options=STREAMED),
    "embedding": Case(llama(), freeze=["model.embed_tokens.weight"], packed=True),
    "tied-embedding": Case(llama(tie_word_embeddings=True), freeze=["*embed_tokens*"], options=STREAMED),
    "lower-layers": Case(
        llama(num_hidden_layers=3),
        freeze=["*embed_tokens*", "*.layers.0.*", "*.layers.1.*"],
        clip=0.1,
        options=STREAMED,
    ),
    "middle-layer-unclipped": Case(llama(num_hidden_layers=3), freeze=["*.layers.1.*"], clip=0, options=STREAMED),
    "only-the-head": Case(llama(), freeze=["*"], unfreeze=["lm_head.weight"], clip=0.1),
    "only-a-tied-embedding": Case(llama(tie_word_embeddings=True), freeze=["*"], unfreeze=["*embed*"], clip=0.1),
    "only-norms": Case(llama("qwen3", head_dim=6), freeze=["*"], unfreeze=["*norm.weight"], clip=0.02),
    "gpt2-biases": Case(gpt2(), freeze=["*.weight"], unfreeze=["*.h.1.mlp.*"], clip=0.1, options=STREAMED),
    "adafactor": Case(
        llama(), freeze=["*.k_proj.*", "lm_head.*"], optimizer="adafactor", options={"resident_tiles": 2}
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fp32_training(name, tmp_path, report):
    check_fp32_training(tmp_path, CASES[name], report)


def test_bf16_training(tmp_path, report):
    case = Case(wide("qwen2", 64), stored=torch.bfloat16, freeze=["*embed*", "*.0.mlp.*", "*.q_proj.*"])
    check_bf16_training(tmp_path, case, report)


@pytest.mark.parametrize(("stored", "export"), [(torch.bfloat16, "bf16"), (torch.float32, "fp32")])
def test_frozen_tensors_export_bit_for_bit_from_a_bf16_run(stored, export, tmp_path):
    source = write_model(tmp_path / "source", llama(), stored)
    stream_rows(tmp_path / "data.tokens", 4, 16)
    options = {"data": tmp_path / "data.tokens", "seq_len": 16, "batch_size": 2, "lr": 0.05, "weight_decay": 0.3}
    run = command_line.train(tmp_path / "run", model=source, freeze=["*.q_proj.*", "*embed*"], export=export, **options)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, run.model))
    assert {name: tensor.dtype for name, tensor in after.items()} == dict.fromkeys(before, stored)
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "q_proj" in name or "embed" in name}
