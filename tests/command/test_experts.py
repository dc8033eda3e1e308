"""Mixtures of experts in the command. MEGATRAIN_BACKEND=cuda runs the resume on the GPU."""

import pytest
from command_support import BACKEND

MIXTURE = ["--preset", "tiny-moe", "--layers", 2]


def test_a_small_mixture_learns_text(megatrain):
    lines = megatrain.train(model=MIXTURE, steps=40)
    assert "the load-balancing loss has the weight 0.001" in megatrain.stdout
    assert lines[-1]["loss"] < 1 < 5 < lines[0]["loss"]
    assert all(1 <= line["expert_load"] <= 2 and 1.5 < line["router_loss"] < 4 for line in lines)  # Two of four.


@pytest.mark.parametrize(
    "placement",
    [
        ["--pure-streaming", "--micro-batch", 1, "--save-level", 0, "--activations", "host"],
        ["--disk", "disk", "--disk-tiles", 3, "--resident-tiles", 1, "--micro-batch", 3, "--save-level", 2],
    ],
    ids=["host", "disk"],
)
def test_the_balancing_loss_and_the_load_do_not_depend_on_the_placement(megatrain, placement):
    def numbers(*options):
        lines = megatrain.train("--dtype", "fp32", "--router-loss", 2, *options, model=MIXTURE)
        return [line[name] for line in lines for name in ("loss", "grad_norm", "router_loss", "expert_load")]

    assert numbers(*placement) == pytest.approx(numbers("--resident-tiles", 4), rel=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-bf16", "adafactor"])
def test_a_mixture_resumes_exactly(megatrain, optimizer):
    megatrain.use_backend()
    options = ["--backend", BACKEND, "--deterministic", "--optimizer", optimizer, "--export", "fp32"]
    megatrain.train(*options, "--out", "whole", model=MIXTURE)
    megatrain.train(*options, "--stop-after", 1, model=MIXTURE)
    megatrain(*megatrain.training(*options, "--resume", model=MIXTURE))
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_a_deterministic_resume_keeps_its_ample_scratch(megatrain):
    for options in (["--stop-after", 1], ["--resume"]):
        output = megatrain(*megatrain.training("--deterministic", *options, model=MIXTURE))
        assert "ring depth 2, ample scratch" in output


def test_what_cannot_be_exact_or_exported_is_refused(megatrain):
    assert "takes no --waves" in megatrain.refusal("--waves", 2, model=MIXTURE)
    assert "--router-loss needs experts" in megatrain.refusal("--router-loss", 0.1)
    assert "whole or not at all" in megatrain.refusal("--lora", 2, "--lora-targets", "up_proj", model=MIXTURE)
    assert "within another tensor" in megatrain.refusal("--lora", 2, "--unfreeze", "*.experts.*", model=MIXTURE)


def test_the_plan_counts_the_parameters_that_a_token_passes(megatrain):
    plan = megatrain.plan("--preset", "tiny-moe")
    assert plan["params"] - plan["active_params"] == 4 * 2 * 3 * 128 * 192
