"""The model that is taken away behaves as the one that the run evaluated."""

import pytest
from command_support import TEXT, save_llama, values_of

WEIGHTS = "run/model/model.safetensors"


def share_kept(start, trained, exported):
    """How much of the trained change the export has, by least squares over the matrices of the layers."""
    along = norm = 0
    for name in (name for name in start if "proj" in name):
        for before, wanted, found in zip(*(values_of(each[name]) for each in (start, trained, exported)), strict=True):
            along += (found - before) * (wanted - before)
            norm += (wanted - before) ** 2
    return along / norm


@pytest.mark.parametrize(
    "options",
    [["--lora", 4, "--lr", 1e-5], ["--dtype", "fp32", "--export", "bf16", "--lr", 2e-6]],
    ids=["a merge", "an fp32 run"],
)
def test_changes_far_below_the_last_place_of_bf16_are_kept(megatrain, options):
    megatrain("train", "--preset", "tiny", "--layers", 1, "--steps", 0, "--out", "start")
    megatrain.train(*options, "--save-every", 3, model=["--model", "start/model"])
    megatrain("export", "run", "--export", "fp32", "--out", "exact")
    start, trained = megatrain.tensors("start/model/model.safetensors"), megatrain.tensors("exact/model.safetensors")
    exported = megatrain.tensors(WEIGHTS)
    assert {kind for kind, _ in exported.values()} == {"BF16"}
    assert share_kept(start, trained, exported) == pytest.approx(1, abs=0.1)

    name = "model.layers.0.mlp.up_proj.weight"
    changed = [a != b for a, b in zip(values_of(start[name]), values_of(exported[name]), strict=True)]
    assert sum(changed) < len(changed) / 4  # So rounding to the nearest would have undone most changes.


@pytest.mark.parametrize("stored", ["F32", "F16"])
def test_a_full_bf16_run_exports_the_weights_that_it_computed_with(megatrain, stored):
    """An eighth of fp16 numbers lie halfway between two of bf16, and at a rate of 0 they stay there."""
    held_out = megatrain.write("held-out.txt", TEXT[::-1])
    model = save_llama(megatrain.folder / "base", stored=stored, spread=0.5)
    metrics = megatrain.train("--eval-data", held_out, "--lr", 0 if stored == "F16" else 0.01, model=model)
    assert megatrain.evaluate("--model", "run/model", "--data", held_out)["loss"] == metrics[-1]["eval_loss"]


@pytest.mark.parametrize("stored", ["F32", "F16"])
@pytest.mark.parametrize(
    "options", [["--lora", 2, "--lora-targets", "v_proj"], ["--freeze", "*", "--unfreeze", "*v_p*"]]
)
def test_a_tensor_that_was_not_trained_keeps_every_bit(megatrain, stored, options):
    model = save_llama(megatrain.folder / "base", stored=stored)
    megatrain.train(*options, "--save-every", 3, model=model)
    before, after = megatrain.tensors("base/model.safetensors"), megatrain.tensors(WEIGHTS)
    assert {name: after[name][0] for name in before if after[name] != before[name]} == {
        "model.layers.0.self_attn.v_proj.weight": "BF16"
    }
    megatrain("export", "run", "--out", "again/model")
    assert megatrain.weights("again") == megatrain.weights()
