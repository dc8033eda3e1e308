"""DPO against its plain statement in PyTorch, with a second model as the reference."""

import copy
import math
import random

import numpy as np
import pytest
import torch

import command_line
import pytorch_training
from command_line import Sample
from experiment import STREAMED, Case, Experiment
from random_models import VOCABULARY, gpt2, llama, random_tokens

BETA, PAIRS, STEPS, SEQ_LEN = 0.2, 5, 4, 37
EXPERTS = llama("qwen3_moe", head_dim=14, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=19)
CASES = {
    "llama": Case(llama()),
    "gpt2-waves": Case(gpt2(), options=STREAMED | {"waves": 2}),
    "pairs-across-waves": Case(llama(), clip=0, options={"micro_batch": 1, "waves": 3, "hold": "yes"}),
    "lora": Case(llama(), adapter={"target_modules": ["q_proj", "down_proj"]}, clip=0.05),
    "experts": Case(EXPERTS, options=STREAMED),
}
if command_line.BACKEND == "cpu":
    CASES["ranks"] = Case(llama(), options={"gpus": 3})
    CASES["ranks-waves"] = Case(llama(), options={"gpus": 2, "micro_batch": 2, "waves": 2})


def random_pairs(count):
    """Some sides are longer than a sequence."""
    rng = random.Random(3)
    for _ in range(count):
        prompt = random_tokens(rng, rng.randint(1, 12))
        answers = [random_tokens(rng, rng.randint(2, 32)) for _ in range(2)]
        yield [Sample(prompt + answer, [False] * len(prompt) + [True] * len(answer)) for answer in answers]


def margins(model, reference, pairs):
    def log_probability(of, side):
        cut = Sample(side.tokens[: SEQ_LEN + 1], side.supervised[: SEQ_LEN + 1])
        return -pytorch_training.mean_loss(of, [cut]) * sum(cut.supervised)

    def reward(side):
        with torch.no_grad():
            before = log_probability(reference, side)
        return BETA * (log_probability(model, side) - before)

    return torch.stack([reward(chosen) - reward(rejected) for chosen, rejected in pairs])


@pytest.mark.parametrize("name", CASES)
def test_dpo(name, tmp_path, report):
    experiment = Experiment(tmp_path, CASES[name], steps=STEPS, batch_size=PAIRS, seq_len=SEQ_LEN, lr=1e-3)
    drawn = list(random_pairs(3 * PAIRS))
    pairs, held_out = drawn[: 2 * PAIRS], drawn[2 * PAIRS :]  # The run has two epochs, so that pairs come again.
    for file, some in (("data.tokens", pairs), ("held-out.tokens", held_out)):
        command_line.write_samples(tmp_path / file, [side for pair in some for side in pair], VOCABULARY, pairs=True)
    experiment.options |= {"objective": "dpo", "dpo_beta": BETA, "eval_data": tmp_path / "held-out.tokens"}
    reference, seen = copy.deepcopy(experiment.model), []

    def loss_of(model, batch):
        seen.append(margins(model, reference, batch))
        return -torch.nn.functional.logsigmoid(seen[-1]).mean()

    batches = [pairs[:PAIRS], pairs[PAIRS:]] * 2
    theirs = pytorch_training.train(experiment.model, batches, experiment.rates, experiment.rule, loss_of=loss_of)
    ours, run = experiment.ours("fp32")

    loss_error = np.abs(np.subtract(ours.losses, theirs.losses)).max()
    margin_error = max(abs(line["reward_margin"] - z.mean().item()) for line, z in zip(run.metrics, seen, strict=True))
    changes = experiment.change_errors(ours, theirs)
    report(f"loss {loss_error:.1e}, margin {margin_error:.1e}, worst tensor's change {max(changes.values()):.1e}")
    assert max(loss_error, margin_error) <= 1e-4
    assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-3)
    assert {name: error for name, error in changes.items() if not error <= 0.01} == {}
    assert ours.losses[0] == pytest.approx(math.log(2), abs=1e-12)
    accuracies = [(z > 0).float().mean().item() for z in seen]
    assert [line["reward_accuracy"] for line in run.metrics] == pytest.approx(accuracies)
    with torch.no_grad():
        final = margins(experiment.result_of(run), reference, held_out)
    assert run.metrics[-1]["eval_reward_margin"] == pytest.approx(final.mean().item(), abs=1e-4)
