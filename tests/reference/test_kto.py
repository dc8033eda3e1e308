"""KTO against its plain statement in PyTorch, with a second model as the reference."""

import copy
import random

import numpy as np
import pytest
import torch

import command_line
import pytorch_training
from command_line import Sample
from experiment import STREAMED, Case, Experiment
from plain_objectives import answer_log_probabilities, kto_loss
from random_models import VOCABULARY, llama, random_tokens

BATCH, STEPS, SEQ_LEN = 5, 4, 37
SETTINGS = {"beta": 0.2, "desirable_weight": 1.3, "undesirable_weight": 0.6}
EXPERTS = llama("qwen3_moe", head_dim=14, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=19)
CASES = {
    "llama": Case(llama()),
    "lora-waves": Case(
        llama(), adapter={"target_modules": ["q_proj", "down_proj"]}, clip=0, options={"micro_batch": 1, "waves": 3}
    ),
    "experts": Case(EXPERTS, options=STREAMED),
}
if command_line.BACKEND == "cpu":
    CASES["ranks"] = Case(llama(), options={"gpus": 2, "micro_batch": 1, "waves": 2})


def random_records(count):
    """Each is a prompt, an answer and a label. Some are longer than a sequence, and most are desirable."""
    rng = random.Random(3)
    prompts = [random_tokens(rng, rng.randint(2, 12)) for _ in range(count)]
    return [(prompt, random_tokens(rng, rng.randint(1, 32)), rng.random() < 0.7) for prompt in prompts]


def write_records(path, records):
    samples = [Sample(p + a, [label] + [False] * (len(p) - 1) + [True] * len(a)) for p, a, label in records]
    return command_line.write_samples(path, samples, VOCABULARY, labels=True)


def loss_and_kl(model, reference, records):
    prompts, answers, labels = zip(*records, strict=True)

    def gains(some_answers):
        cut = [answer[: SEQ_LEN + 1 - len(prompt)] for prompt, answer in zip(prompts, some_answers, strict=True)]
        with torch.no_grad():
            before = answer_log_probabilities(reference, prompts, cut)
        now = answer_log_probabilities(model, prompts, cut)
        return torch.stack([one.sum() - other.sum() for one, other in zip(now, before, strict=True)])

    return kto_loss(gains(answers), gains(answers[-1:] + answers[:-1]), torch.tensor(labels), **SETTINGS)


@pytest.mark.parametrize("name", CASES)
def test_kto(name, tmp_path, report):
    experiment = Experiment(tmp_path, CASES[name], steps=STEPS, batch_size=BATCH, seq_len=SEQ_LEN, lr=1e-3)
    drawn = random_records(12)
    records, held_out = drawn[:8], drawn[8:]  # Answers come again in the run, beside other neighbours.
    write_records(tmp_path / "data.tokens", records)
    experiment.options |= {"objective": "kto", "eval_data": write_records(tmp_path / "held-out.tokens", held_out)}
    experiment.options |= {key.replace("beta", "kto_beta"): value for key, value in SETTINGS.items()}
    reference, kls = copy.deepcopy(experiment.model), []

    def loss_of(model, batch):
        loss, kl = loss_and_kl(model, reference, batch)
        kls.append(kl.item())
        return loss

    batches = [(records * 3)[first : first + BATCH] for first in range(0, STEPS * BATCH, BATCH)]
    theirs = pytorch_training.train(experiment.model, batches, experiment.rates, experiment.rule, loss_of=loss_of)
    ours, run = experiment.ours("fp32")

    loss_error = np.abs(np.subtract(ours.losses, theirs.losses)).max()
    changes = experiment.change_errors(ours, theirs)
    report(f"loss {loss_error:.1e}, worst tensor's change {max(changes.values()):.1e}")
    assert max(kls) > 0.05, "the estimate of the KL divergence must matter"
    assert [line["kl"] for line in run.metrics] == pytest.approx(kls, abs=1e-3)
    assert run.metrics[0]["kl"] == 0
    assert loss_error <= 1e-4
    assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-3)
    assert {name: error for name, error in changes.items() if not error <= 0.01} == {}
    with torch.no_grad():
        final, _ = loss_and_kl(experiment.result_of(run), reference, held_out)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(final.item(), abs=1e-4)
