"""Encoded frozen matrices on disk, among ranks and in checkpoints. tests/reference compares their values."""

import re
from pathlib import Path

import pytest
from command_support import TINY, column
from ranks_support import EXACT

MXFP4 = ["--model", Path(__file__).with_name("fixtures") / "defaults-0.1/gpt-oss-lora/base"]
MODELS = pytest.mark.parametrize("model", [MXFP4, [*TINY, "--frozen-format", "nf4"]], ids=["published", "rounded"])
OPTIONS = ["--lora", 2, "--lr", 0.01, *EXACT]


@MODELS
def test_a_run_on_disk_is_the_run_in_ram(megatrain, model):
    megatrain.train(*OPTIONS, "--out", "ram", model=model)
    megatrain.train(*OPTIONS, "--disk", "disk", "--resident-tiles", 0, "--disk-tiles", 3, model=model)
    assert re.search("^frozen format .*(mxfp4|nf4).*on disk", megatrain.stdout, re.DOTALL | re.MULTILINE)
    assert megatrain.outcome() == megatrain.outcome("ram")


@MODELS
def test_two_ranks_train_and_export_as_one_does(megatrain, model):
    options = [*OPTIONS, "--lora-targets", "q_proj", "--batch-size", 2, "--save-every", 3]
    alone = megatrain.train(*options, "--out", "alone", model=model)
    shared = megatrain.train(*options, "--gpus", 2, model=model)
    assert column(shared, "loss") == pytest.approx(column(alone, "loss"), abs=1e-4)
    assert column(shared, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-3)

    # This reads the frozen weights anew, and checks them against the fingerprint that the ranks took.
    megatrain("export", "run/checkpoints/step-00000003", "--out", "again")
    ours, again, theirs = (
        megatrain.tensors(f"{out}/model.safetensors") for out in ("run/model", "again", "alone/model")
    )
    assert ours == again
    assert {name for name in theirs if ours[name] != theirs[name]} <= {name for name in theirs if "q_proj" in name}


def test_a_checkpoint_is_evaluated_only_with_the_values_that_it_was_trained_on(megatrain):
    megatrain.train(*OPTIONS, "--frozen-format", "int4", "--save-every", 3)
    evaluation = ["eval", "--model", "run/checkpoints/step-00000003", "--data", "text.txt"]
    assert "--frozen-format was int4 and is now bf16" in megatrain.error(*evaluation, "--frozen-format", "bf16")
