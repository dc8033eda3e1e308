"""The objective of examples/simpo.py, whose slopes are written out, against SimPO under PyTorch's autograd."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import command_line
import pytorch_training
from comparisons import check_same_trajectory
from experiment import Case, Experiment
from pytorch_training import Trajectory
from random_models import llama
from test_dpo import random_pairs

BETA, GAMMA, PAIRS, STEPS, SEQ_LEN = 2.0, 1.0, 3, 3, 44
PACKAGES = command_line.PROGRAM.resolve().parents[1] / "share/megatrain"
# It runs in a Python without PyTorch.
PROGRAM = """
import json, sys
import megatrain
from simpo import simpo

options, batches, out = json.load(sys.stdin)
with megatrain.Trainer(quiet=True, **options) as trainer:
    json.dump([trainer.step(batch, objective=simpo) for batch in batches], sys.stdout)
    trainer.export(out)
assert "torch" not in sys.modules
"""


def record_of(sample):
    labels = [token if is_target else -100 for token, is_target in zip(sample.tokens, sample.supervised, strict=True)]
    return {"input_ids": sample.tokens, "labels": labels}


def simpo_loss(model, pairs):
    rewards = [[-BETA * pytorch_training.mean_loss(model, [side]) for side in pair] for pair in pairs]
    margins = torch.stack([chosen - rejected - GAMMA for chosen, rejected in rewards])
    return -torch.nn.functional.logsigmoid(margins).mean()


@pytest.mark.skipif(not any(PACKAGES.glob("megatrain/_native*.so")), reason="this build has no module for Python")
@pytest.mark.parametrize("plan", [{}, {"pure_streaming": True, "micro_batch": 1, "waves": 3}], ids=["whole", "waves"])
def test_simpo(plan, tmp_path, report):
    experiment = Experiment(tmp_path, Case(llama()), steps=STEPS, batch_size=PAIRS, seq_len=SEQ_LEN, lr=1e-3)
    pairs = list(random_pairs(PAIRS * STEPS))
    batches = [pairs[first : first + PAIRS] for first in range(0, len(pairs), PAIRS)]
    theirs = pytorch_training.train(experiment.model, batches, experiment.rates, experiment.rule, loss_of=simpo_loss)

    options = {"model": str(experiment.source), "backend": command_line.BACKEND, "dtype": "fp32", "lr": 1e-3}
    options |= {"seq_len": SEQ_LEN, "batch_size": 2 * PAIRS} | asdict(experiment.rule) | plan
    records = [[record_of(side) for pair in batch for side in pair] for batch in batches]
    search_path = os.pathsep.join([str(PACKAGES), str(Path(__file__).parents[2] / "examples")])
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=json.dumps([options, records, str(tmp_path / "tuned")]),
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    losses, grad_norms = ([line[key] for line in json.loads(done.stdout)] for key in ("loss", "grad_norm"))
    ours = Trajectory(losses, grad_norms, pytorch_training.weights_of(pytorch_training.load(tmp_path / "tuned")))

    check_same_trajectory(experiment, ours, theirs, report)
