"""DPO in the command; tests/reference has its numbers. MEGATRAIN_BACKEND=cuda runs plans and resumes on the GPU."""

import math
import shutil
from pathlib import Path

import pytest
from command_support import BACKEND, column, sample_tokens, save_llama

DPO = ["--objective", "dpo", "--lr", 1e-3, "--backend", BACKEND]


@pytest.fixture
def pairs(megatrain):
    megatrain.use_backend()
    masks = [[False] * 3 + [True] * (2 + 5 * side % 13) for side in range(20)]
    return megatrain.write("pairs.tokens", sample_tokens(masks, pairs=True))


@pytest.mark.parametrize(
    "plan",
    [
        [],
        ["--micro-batch", 1, "--waves", 3],
        ["--pure-streaming", "--save-level", 0],
        ["--matmul", "fp8"],
        ["--lora", 2],
    ],
    ids=lambda plan: " ".join(map(str, plan)),
)
def test_the_first_loss_is_ln_2_under_every_plan(megatrain, pairs, plan):
    first, *_, last = megatrain.train(*DPO, *plan, "--eval-split", 2, data=pairs)
    assert [first["loss"], first["initial_eval_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-12)
    assert (first["reward_margin"], first["reward_accuracy"]) == (0, 0)
    assert last["reward_margin"] > 0
    assert last["eval_reward_accuracy"] in (0, 0.5, 1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_after_a_resume_the_reference_is_still_the_starting_model(megatrain, pairs, optimizer):
    options = [*DPO, "--deterministic", "--optimizer", optimizer, "--eval-split", 2, "--export", "fp32"]
    megatrain.train(*options, "--out", "whole", data=pairs, steps=4)
    megatrain.train(*options, "--stop-after", 1, data=pairs, steps=4)
    assert "scored" not in megatrain(*megatrain.training(*options, "--resume", "--stop-after", 2, data=pairs, steps=4))
    (megatrain.folder / "run/reference.json").unlink()
    assert "scored" in megatrain(*megatrain.training(*options, "--resume", data=pairs, steps=4))
    assert megatrain.outcome() == megatrain.outcome("whole")
    assert column(megatrain.metrics(), "reward_margin") == column(megatrain.metrics("whole"), "reward_margin")


def test_a_stored_run_keeps_its_reference(megatrain, pairs):
    """The fixture never changes."""
    shutil.copytree(Path(__file__).with_name("fixtures") / "run-dpo-1", megatrain.folder / "run")
    options = [*DPO, "--optimizer", "muon", "--lora", 2, "--lora-targets", "v_proj", "--lr", 0.05, "--dtype", "fp32"]
    (line,) = megatrain.train(*options, "--resume", data=pairs, model=save_llama(megatrain.folder / "source"))
    assert "scored" not in megatrain.stdout
    assert (line["step"], line["reward_margin"]) == (3, pytest.approx(0.0038306, abs=1e-5))


def test_a_run_that_is_made_longer_scores_its_new_pairs_with_the_starting_model(megatrain, pairs):
    options = [*DPO, "--deterministic", "--lr-schedule", "constant", "--warmup", 0, "--micro-batch", 1]
    megatrain.train(*options, "--out", "whole", data=pairs)
    megatrain.train(*options, "--save-every", 1, data=pairs, steps=1)
    megatrain(*megatrain.training(*options, "--resume", data=pairs))
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_data_and_objective_must_suit_each_other(megatrain, pairs):
    assert "add --objective dpo" in megatrain.refusal(data=pairs)
    assert "holds no preference pairs" in megatrain.refusal(*DPO)
    assert "none of the 10 pairs" in megatrain.refusal(*DPO, "--seq-len", 2, data=pairs)
    megatrain.write("run/reference.json", "mine")
    assert "did not write run/reference.json" in megatrain.error(*megatrain.training(*DPO, data=pairs))
