"""GRPO against its plain statement in PyTorch, which learns from the answers that the command has logged."""

import copy
import json
import random
import runpy

import numpy as np
import pytest
import torch

import command_line
import pytorch_training
from experiment import STREAMED, Case, Experiment
from plain_objectives import advantages_of, answer_log_probabilities, grpo_loss
from random_models import llama, random_tokens

PROMPTS, GENERATIONS, STEPS, WEIGHTS = 3, 4, 5, [1.0, -0.4]
STOPS = {"eos_token_id": list(range(3, 131, 9))}  # With so many, the answers differ in length.
EXPERTS = llama("qwen3_moe", head_dim=14, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=19, **STOPS)
SEVERAL_UPDATES = {"updates_per_batch": 3, "clip_ratio": 0.1, "clip_ratio_high": 0.3, "temperature": 0.7}
WAVES = {"micro_batch": 1, "waves": 3}
CASES = {
    "defaults": (Case(llama(**STOPS), options=WAVES), {}),
    "frozen-copy": (Case(llama(**STOPS), clip=0, options=STREAMED), SEVERAL_UPDATES | {"kl_beta": 0.3}),
    "lora": (
        Case(llama(**STOPS), adapter={"target_modules": ["q_proj", "down_proj"]}, options=WAVES),
        SEVERAL_UPDATES | {"kl_beta": 0.3},
    ),
    "experts": (Case(EXPERTS, options=STREAMED), SEVERAL_UPDATES),
}
if command_line.BACKEND == "cpu":
    CASES["ranks"] = (Case(llama(**STOPS), options={"gpus": 2}), SEVERAL_UPDATES | {"kl_beta": 0.3})

# Some answers get one reward, some get none, and all answers to some prompts get the same.
REWARDS = """
def share_below(completion_ids, limit, **columns):
    pairs = zip(completion_ids, limit)
    return [sum(id < most for id in ids) / len(ids) if len(ids) % 5 else None for ids, most in pairs]

def length(completion_ids, limit, **columns):
    return [len(ids) / 8 if most and len(ids) != 5 else None for ids, most in zip(completion_ids, limit)]
"""


def logged_batches(folder, records, updates):
    """Returns for each step its prompts, their answers, and the advantages of those."""
    functions = runpy.run_path(folder.parent / "rewards.py")
    lines = [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]
    batches = []
    for number, step in enumerate(range(1, STEPS + 1, updates)):
        logged = [line for line in lines if line["step"] == step]
        asked = [records[(number * PROMPTS + i // GENERATIONS) % len(records)] for i in range(PROMPTS * GENERATIONS)]
        answers = [line["completion_ids"] for line in logged]
        limits = [record["limit"] for record in asked]
        rewards = list(zip(*(functions[name](answers, limits) for name in ("share_below", "length")), strict=True))
        assert [tuple(line["rewards"].values()) for line in logged] == rewards
        advantages = advantages_of(rewards, WEIGHTS, GENERATIONS)
        assert [line["advantage"] for line in logged] == pytest.approx(advantages.tolist(), abs=1e-5)
        batches += [
            {"prompts": [each["input_ids"] for each in asked], "answers": answers, "advantages": advantages}
        ] * updates
    return batches[:STEPS]


@pytest.mark.parametrize("name", CASES)
def test_grpo(name, tmp_path, report):
    case, settings = CASES[name]
    experiment = Experiment(tmp_path, case, steps=STEPS, batch_size=PROMPTS, seq_len=23, lr=1e-3)
    rng = random.Random(4)
    records = [{"input_ids": random_tokens(rng, rng.randint(1, 12)), "limit": 30 * (i % 4)} for i in range(7)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "rewards.py").write_text(REWARDS)
    experiment.options |= settings | {
        "objective": "grpo",
        "data": tmp_path / "prompts.jsonl",
        "reward": [f"{tmp_path}/rewards.py:{function}" for function in ("share_below", "length")],
        "reward_weights": WEIGHTS,
        "generations": GENERATIONS,
        "max_new_tokens": 12,
    }
    ours, run = experiment.ours("fp32")
    batches = logged_batches(run.model.parent, records, settings.get("updates_per_batch", 1))
    reference, kls, clipped_shares = copy.deepcopy(experiment.model), [], []

    def loss_of(model, batch):
        def log_probabilities(of):
            temperature = settings.get("temperature", 1)
            return torch.cat(answer_log_probabilities(of, batch["prompts"], batch["answers"], temperature))

        now = log_probabilities(model)
        with torch.no_grad():
            before = log_probabilities(reference)
        advantages = batch["advantages"].repeat_interleave(torch.tensor(list(map(len, batch["answers"]))))
        clips = settings.get("clip_ratio", 0.2), settings.get("clip_ratio_high", 0.2)
        old = batch.setdefault("old", now.detach())
        loss, kl, clipped_share = grpo_loss(now, old, before, advantages, *clips, settings.get("kl_beta", 0))
        kls.append(kl.item())
        clipped_shares.append(clipped_share.item())
        return loss

    theirs = pytorch_training.train(experiment.model, batches, experiment.rates, experiment.rule, loss_of=loss_of)

    loss_error = np.abs(np.subtract(ours.losses, theirs.losses)).max()
    changes = experiment.change_errors(ours, theirs)
    report(f"loss {loss_error:.1e}, worst tensor's change {max(changes.values()):.1e}")
    assert loss_error <= 1e-4
    assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-3)
    assert {name: error for name, error in changes.items() if not error <= 0.01} == {}
    assert any(0 in batch["advantages"] for batch in batches), "some answers must add nothing to the loss"
    if "kl_beta" in settings:
        assert [line["kl"] for line in run.metrics] == pytest.approx(kls, abs=1e-4)
        assert max(kls) > 1e-3, "the KL term must matter"
    if "updates_per_batch" in settings:
        assert [line["clipped_share"] for line in run.metrics] == pytest.approx(clipped_shares, abs=1e-6)
        assert max(clipped_shares) > 0.05, "the clip must bite"
