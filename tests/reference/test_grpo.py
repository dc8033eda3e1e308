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
from comparisons import check_same_trajectory
from experiment import STREAMED, Case, Experiment
from plain_objectives import advantages_of, answer_log_probabilities, grpo_loss
from random_models import llama, random_tokens, wide

PROMPTS, GENERATIONS, STEPS, WEIGHTS = 3, 4, 5, [1.0, -0.4]
STOPS = {"eos_token_id": list(range(3, 131, 9))}  # With so many, the answers differ in length.
EXPERTS = llama("qwen3_moe", head_dim=14, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=19, **STOPS)
SEVERAL_UPDATES = {"updates_per_batch": 3, "clip_ratio": 0.03, "clip_ratio_high": 0.06, "temperature": 0.7}
WITH_REFERENCE = SEVERAL_UPDATES | {"kl_beta": 0.3}
WAVES = {"micro_batch": 1, "waves": 3}
ADAPTER = {"target_modules": ["q_proj", "down_proj"]}
CASES = {
    "defaults": (Case(llama(**STOPS), options=WAVES), {}),
    "frozen-copy": (Case(llama(**STOPS), clip=0, options=STREAMED), WITH_REFERENCE),
    "lora": (Case(llama(**STOPS), adapter=ADAPTER, options=WAVES), WITH_REFERENCE),
    "experts": (Case(EXPERTS, options=STREAMED), SEVERAL_UPDATES),
}
if command_line.BACKEND == "cpu":
    CASES["ranks"] = (Case(llama(**STOPS), options={"gpus": 2}), WITH_REFERENCE)
    CASES["lora-ranks"] = (Case(llama(**STOPS), adapter=ADAPTER, options={"gpus": 2}), WITH_REFERENCE)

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


def run_grpo(folder, case, settings, dtype):
    """Returns the experiment, the command's trajectory and run, and the batches that it has learnt from."""
    experiment = Experiment(folder, case, steps=STEPS, batch_size=PROMPTS, seq_len=23, lr=1e-3)
    rng = random.Random(4)
    records = [{"input_ids": random_tokens(rng, rng.randint(1, 12)), "limit": 30 * (i % 4)} for i in range(7)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "rewards.py").write_text(REWARDS)
    experiment.options |= settings | {
        "objective": "grpo",
        "data": folder / "prompts.jsonl",
        "reward": [f"{folder}/rewards.py:{function}" for function in ("share_below", "length")],
        "reward_weights": WEIGHTS,
        "generations": GENERATIONS,
        "max_new_tokens": 12,
    }
    ours, run = experiment.ours(dtype)
    return experiment, ours, run, logged_batches(run.model.parent, records, settings.get("updates_per_batch", 1))


def train_plainly(experiment, batches, settings, precision="fp32"):
    """Returns PyTorch's trajectory, with each step's KL and clipped share."""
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

    own = copy.deepcopy(batches)  # The steps that share a batch still do.
    trajectory = pytorch_training.train(
        experiment.model, own, experiment.rates, experiment.rule, precision, loss_of=loss_of
    )
    return trajectory, kls, clipped_shares


@pytest.mark.parametrize("name", CASES)
def test_grpo(name, tmp_path, report):
    case, settings = CASES[name]
    experiment, ours, run, batches = run_grpo(tmp_path, case, settings, "fp32")
    theirs, kls, clipped_shares = train_plainly(experiment, batches, settings)

    check_same_trajectory(experiment, ours, theirs, report)
    assert any(0 in batch["advantages"] for batch in batches), "some answers must add nothing to the loss"
    if "kl_beta" in settings:
        assert [line["kl"] for line in run.metrics] == pytest.approx(kls, abs=1e-4)
        assert max(kls) > 1e-3, "the KL term must matter"
    if "updates_per_batch" in settings:
        assert [line["clipped_share"] for line in run.metrics] == pytest.approx(clipped_shares, abs=1e-6)
        assert max(clipped_shares) > 0.05, "the clip must bite"


def test_grpo_in_bf16(tmp_path, report):
    """On a GPU this takes the fused kernels, with a temperature and with weights of both signs."""
    settings = {"temperature": 0.7}
    case = Case(wide("llama", 64, **STOPS), stored=torch.bfloat16)
    experiment, ours, _, batches = run_grpo(tmp_path, case, settings, "bf16")
    exact, rounded = (train_plainly(experiment, batches, settings, precision)[0] for precision in ("fp32", "bf16"))
    our_error, their_error = (np.mean(list(experiment.change_errors(each, exact).values())) for each in (ours, rounded))
    report(f"mean tensor's change {our_error:.1e} (transformers {their_error:.1e})")
    assert their_error < 0.2, "in a chaotic model, any result would pass"
    assert our_error <= 2 * their_error
    assert ours.grad_norms == pytest.approx(exact.grad_norms, rel=0.02)
