"""Distillation against its plain statement in PyTorch, which has both models' whole logits."""

import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import command_line
import peft_adapters
import pytorch_training
from command_line import Sample
from experiment import STREAMED, Case, Experiment
from family_configs import PUBLISHED
from quantized_models import ALL_PROJECTIONS, quantize
from random_models import VOCABULARY, gpt2, llama, random_tokens, wide, write_model

EXPERTS = llama("qwen3_moe", head_dim=14, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=19)
CAPPED = PUBLISHED["gemma4_text"]  # Its head is tied, and its logits have a cap.
SCALED = PUBLISHED["granite"]  # Its logits have a scale.


@dataclass(frozen=True)
class Lesson:
    student: Case
    teacher: dict
    beta: float = 0
    temperature: float = 1


LESSONS = {
    "forward": Lesson(Case(llama(), clip=0.1), gpt2(vocab_size=VOCABULARY + 9)),
    "reverse-waves": Lesson(Case(gpt2(vocab_size=VOCABULARY + 5), True, options=STREAMED | {"waves": 2}), CAPPED, 1),
    "mixed-capped": Lesson(Case(CAPPED, True, clip=0), SCALED | {"hidden_size": 72}, beta=0.3, temperature=2),
    "lora": Lesson(Case(llama(), True, adapter={"target_modules": ["q_proj", "lm_head"]}), EXPERTS, 1, 0.7),
    "experts": Lesson(Case(EXPERTS, router_loss=0.1), llama(hidden_size=84), beta=0.5),
}
if command_line.BACKEND == "cpu":
    LESSONS["ranks"] = Lesson(Case(llama(), True, options={"gpus": 2, "micro_batch": 1, "waves": 2}), gpt2(), 0.8)


def divergence(student, teacher, batch, beta=0, temperature=1):
    """The mean over the targets. Every sample has a row of its own, so nothing here knows of packing."""
    length = max(len(sample.tokens) for sample in batch)
    tokens = torch.tensor([sample.tokens + [0] * (length - len(sample.tokens)) for sample in batch])[:, :-1]
    targets = torch.tensor([sample.supervised + [False] * (length - len(sample.tokens)) for sample in batch])[:, 1:]
    with torch.no_grad():
        of_teacher = teacher(tokens, use_cache=False).logits[targets]
    of_student = student(tokens, use_cache=False).logits[targets]
    shared = min(of_student.shape[1], of_teacher.shape[1])
    s, t = ((logits[:, :shared].double() / temperature).softmax(1) for logits in (of_student, of_teacher))

    def kl(p, q):
        return (p * (p / q).log()).sum(1).mean()

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    mixture = beta * t + (1 - beta) * s
    return beta * kl(t, mixture) + (1 - beta) * kl(s, mixture)


def check_same_trajectory(experiment, ours, theirs, report):
    loss_error = np.abs(np.subtract(ours.losses, theirs.losses)).max()
    changes = experiment.change_errors(ours, theirs)
    report(f"loss {loss_error:.1e} of {min(theirs.losses):.1e}, worst tensor's change {max(changes.values()):.1e}")
    assert loss_error <= min(1e-4, 1e-3 * min(theirs.losses))  # A divergence can be far smaller than a cross-entropy.
    assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-3)
    assert {name: error for name, error in changes.items() if not error <= 0.01} == {}


def train_in_pytorch(experiment, batches, loss_of, precision="fp32"):
    rates, router_loss = experiment.rates, experiment.case.router_loss
    return pytorch_training.train(experiment.model, batches, rates, experiment.rule, precision, router_loss, loss_of)


@pytest.mark.parametrize("name", LESSONS)
def test_distillation(name, tmp_path, report):
    lesson = LESSONS[name]
    experiment = Experiment(tmp_path, lesson.student, steps=3, batch_size=3, seq_len=24, lr=1e-3)
    folder = write_model(tmp_path / "teacher", lesson.teacher)
    teacher = pytorch_training.load(folder)
    experiment.options |= {"objective": "distill", "teacher": folder}
    experiment.options |= {"distill_beta": lesson.beta, "distill_temperature": lesson.temperature}

    def loss_of(model, batch):
        return divergence(model, teacher, batch, lesson.beta, lesson.temperature)

    # Loading the export also shows that it has the student's tensors, and no others.
    ours, _ = experiment.ours("fp32")
    check_same_trajectory(experiment, ours, train_in_pytorch(experiment, experiment.batches, loss_of), report)


def test_distillation_in_bf16(tmp_path, report):
    """On a GPU, the two models then take the fused kernels in turn, in the same memory."""
    case = Case(wide("llama", 64), packed=True, stored=torch.bfloat16, options=STREAMED)
    experiment = Experiment(tmp_path, case, steps=3, batch_size=3, seq_len=24, lr=1e-3)
    folder = write_model(tmp_path / "teacher", wide("qwen3", 128), torch.bfloat16)
    experiment.options |= {"objective": "distill", "teacher": folder}
    ours, _ = experiment.ours("bf16")

    def theirs(precision):
        teacher = pytorch_training.load(folder)
        if precision == "bf16":
            for weight in teacher.parameters():
                weight.data = weight.data.bfloat16()

        def loss_of(model, batch):
            return divergence(model, teacher, batch)

        return train_in_pytorch(experiment, experiment.batches, loss_of, precision)

    exact, rounded = theirs("fp32"), theirs("bf16")
    our_error, their_error = (np.mean(list(experiment.change_errors(each, exact).values())) for each in (ours, rounded))
    loss_error = np.abs(np.divide(ours.losses, exact.losses) - 1).max()
    report(f"relative loss {loss_error:.1e}, mean tensor's change {our_error:.1e} (transformers {their_error:.1e})")
    assert their_error < 0.2, "in a chaotic model, any result would pass"
    assert our_error <= 1.5 * their_error
    assert loss_error <= 0.01


def test_on_policy_distillation(tmp_path, report):
    """PyTorch learns from the answers that the run has logged. The student's table has far more padding."""
    experiment = Experiment(
        tmp_path, Case(llama(vocab_size=2 * VOCABULARY)), steps=3, batch_size=3, seq_len=24, lr=1e-3
    )
    folder = write_model(tmp_path / "teacher", gpt2())
    teacher = pytorch_training.load(folder)
    prompts = [random_tokens(random.Random(length), length) for length in range(2, 11)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts))
    experiment.options |= {"data": tmp_path / "prompts.jsonl", "max_new_tokens": 6}
    experiment.options |= {"objective": "distill", "teacher": folder, "on_policy": True}
    ours, run = experiment.ours("fp32")

    logged = [json.loads(line) for line in run.model.with_name("completions.jsonl").read_text().splitlines()]
    answers = [line["completion_ids"] for line in logged]
    samples = [Sample(p + a, [False] * len(p) + [True] * len(a)) for p, a in zip(prompts, answers, strict=True)]
    assert max(map(max, answers)) < VOCABULARY
    batches = [samples[:3], samples[3:6], samples[6:]]
    theirs = train_in_pytorch(experiment, batches, lambda model, batch: divergence(model, teacher, batch, beta=1))
    check_same_trajectory(experiment, ours, theirs, report)


def test_evaluation_with_teachers_of_other_kinds(tmp_path):
    experiment = Experiment(tmp_path, Case(gpt2(), packed=True), steps=1, batch_size=4, seq_len=24, lr=0)

    def check(teacher, folder, dtype="fp32", tolerance=1e-4):
        result = command_line.evaluate(
            model=experiment.source, data=tmp_path / "data.tokens", teacher=folder, dtype=dtype
        )
        with torch.no_grad():
            expected = divergence(experiment.model, teacher, experiment.batches[0]).item()
        assert result["loss"] == pytest.approx(expected, rel=tolerance)
        assert "perplexity" not in result

    # This teacher is published in 8 bits.
    folder = write_model(tmp_path / "teacher", llama(hidden_size=96, intermediate_size=64))
    published = quantize(folder, "compressed-fp8-row", ALL_PROJECTIONS).quantized
    check(pytorch_training.load(folder), published)
    check(pytorch_training.load(folder), published, "bf16", tolerance=0.01)

    # This one has an adapter beside its weights, which changes its head too.
    adapter = peft_adapters.write(tmp_path / "adapter", folder, target_modules=["v_proj", "lm_head"])
    adapted = peft_adapters.load(folder, adapter)
    for file in adapter.glob("adapter_*"):
        file.rename(folder / file.name)
    check(adapted, folder)
