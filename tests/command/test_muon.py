"""Muon's state in the command; tests/reference has its numbers. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import pytest
from command_support import BACKEND

# Only the matrices are trained, since AdamW's last bit depends on who updates.
MUON = ["--optimizer", "muon", "--freeze", "*", "--unfreeze", "*_proj.weight", "--micro-batch", 1, "--save-level", 0]
MUON += ["--deterministic", "--export", "fp32", "--backend", BACKEND]


@pytest.mark.parametrize("clip", [0, 1])
def test_the_fp32_master_has_the_same_bits_in_every_tier_and_after_a_resume(megatrain, clip):
    megatrain.use_backend()
    options = [*MUON, "--clip", clip]
    megatrain.train(*options, "--resident-tiles", 4, "--out", "resident")
    megatrain.train(*options, "--resident-tiles", 0, "--disk", "disk", "--disk-tiles", 4, "--stop-after", 2)
    megatrain(*megatrain.training(*options, "--resident-tiles", 0, "--resume"))
    assert megatrain.outcome() == megatrain.outcome("resident")
    assert any(megatrain.weights()[-4000::4]), "an fp32 master has bits below those of bf16"


def test_ranks_divide_its_state(megatrain):
    options = [*MUON, "--backend", "cpu", "--batch-size", 1, "--clip", 0, "--waves", 1]  # So no sum has another order.
    megatrain.train(*options, "--out", "alone")
    megatrain.train(*options, "--gpus", 3, "--resident-tiles", 1, "--disk", "disk", "--disk-tiles", 1)
    assert megatrain.weights() == megatrain.weights("alone")


def test_a_matrix_takes_four_bytes_less_than_under_adamw(megatrain):
    def sizes(optimizer):
        plan = megatrain.plan(
            "--preset", "qwen2.5-7b", "--gpu", "h100", "--resident-tiles", 0, "--optimizer", optimizer
        )
        state = next(each["bytes"] for each in plan["host_allocations"] if each["name"] == "optimizer state")
        return state, plan["checkpoint_bytes"]

    matrices = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18944)
    assert [a - m for a, m in zip(sizes("adamw"), sizes("muon"), strict=True)] == pytest.approx(
        [4 * matrices] * 2, rel=1e-3
    )
