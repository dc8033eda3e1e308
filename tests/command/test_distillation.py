"""--objective distill as users run it. tests/reference/test_distillation.py compares its numbers with PyTorch's."""

import json
import shutil

import pytest
from command_support import BACKEND, TEXT, column, save_llama
from python_support import NEEDS_MODULE, run_python
from word_tokenizer import save_word_tokenizer

WORDS = ["<eos>", "<a>", "<b>", "<c>", "ferry", "train", "nine", "ten"]


def with_teacher(megatrain, folder="teacher", **changes):
    save_llama(megatrain.folder / folder, **{"spread": 0.5} | changes)
    return ["--objective", "distill", "--teacher", folder]


def test_a_student_comes_closer_to_its_teacher_and_keeps_nothing_of_it(megatrain):
    teacher = with_teacher(megatrain)
    held_out = ["--eval-data", megatrain.write("held-out.txt", TEXT[::-1][:130])]
    metrics = megatrain.train(*teacher, *held_out, "--save-every", 6, steps=6)
    assert metrics[-1]["eval_loss"] < 0.9 * metrics[0]["initial_eval_loss"]
    evaluated = megatrain.evaluate("--model", "run", "--data", "held-out.txt", "--teacher", "teacher")
    assert evaluated["loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-3)

    megatrain.train("--save-every", 6, "--out", "plain", steps=6)
    assert (
        megatrain.tensors("run/model/model.safetensors").keys()
        == megatrain.tensors("plain/model/model.safetensors").keys()
    )
    sizes = [
        {name: len(content) for name, content in megatrain.files(f"{run}/checkpoints").items() if "safetensors" in name}
        for run in ("run", "plain")
    ]
    assert sizes[0] == sizes[1] != {}


def test_a_model_has_no_divergence_from_itself_until_its_teacher_is_rounded(megatrain):
    megatrain.train(steps=0)
    itself = ["--model", "run/model", "--teacher", "run", "--data", megatrain.write("short.txt", TEXT[:65])]
    assert megatrain.evaluate(*itself, "--teacher-format", "lossless")["loss"] == 0
    assert 0 < megatrain.evaluate(*itself, "--teacher-format", "nf4")["loss"] < 0.05


@pytest.mark.parametrize("kind", ["all weights", "adapters", "on-policy"])
def test_a_resumed_run_repeats_an_unbroken_one(megatrain, kind):
    prompts = megatrain.write("prompts.jsonl", "".join(json.dumps({"prompt": f"No. {n}"}) + "\n" for n in range(12)))
    options = {
        "all weights": ["--distill-beta", 0.5, "--optimizer", "muon"],
        "adapters": ["--lora", 2, "--teacher-format", "fp8"],
        "on-policy": ["--on-policy", "--max-new-tokens", 4, "--eval-split", 2],
    }[kind]
    options += [*with_teacher(megatrain), "--deterministic", "--backend", BACKEND]
    megatrain.use_backend()
    data = prompts if kind == "on-policy" else "text.txt"
    megatrain.train(*options, "--out", "whole", data=data)
    megatrain.train(*options, "--stop-after", 1, data=data)
    if kind == "on-policy":  # A killed run has logged answers beyond its last checkpoint.
        shutil.copy(megatrain.folder / "whole/completions.jsonl", megatrain.folder / "run")
    shutil.move(megatrain.folder / "teacher", megatrain.folder / "moved")
    megatrain("train", "--config", "run/options.toml", "--teacher", "moved", "--resume")
    assert megatrain.stderr == ""
    assert megatrain.outcome() == megatrain.outcome("whole")
    if kind == "on-policy":
        assert megatrain.files("run")["completions.jsonl"] == megatrain.files("whole")["completions.jsonl"]
        assert column(megatrain.metrics(), "completion_length") == [4, 4, 4]


def test_the_teacher_and_the_divergence_belong_to_a_runs_identity(megatrain):
    teacher = with_teacher(megatrain)
    megatrain.train(*teacher, "--stop-after", 1)
    resume = megatrain.training(*teacher, "--resume")
    for name, changes in {"other weights": {"spread": 0.4}, "other settings": {"rope_theta": 50}}.items():
        assert "--teacher was a model with" in megatrain.error(*resume, *with_teacher(megatrain, name, **changes))
    assert "--distill-beta was 0 and is now 1" in megatrain.error(*resume, "--distill-beta", 1)
    megatrain("train", "--config", "run/options.toml", "--resume")
    assert column(megatrain.metrics(), "step") == [1, 2, 3]


def test_a_teacher_must_have_the_students_tokens_but_not_its_padding(megatrain):
    student = save_llama(megatrain.folder / "student", vocabulary=8)
    save_word_tokenizer(megatrain, "student", WORDS)
    teacher = with_teacher(megatrain, vocabulary=32)
    assert "only the student has a tokenizer" in megatrain.refusal(*teacher, model=student)
    save_word_tokenizer(megatrain, "teacher", [*WORDS[:6], "ten", "nine"])
    assert "'nine' is 6 to the student and 7 to the teacher" in megatrain.refusal(*teacher, model=student)
    save_word_tokenizer(megatrain, "teacher", [*WORDS, "bus"])
    assert "only the teacher has the token 'bus'" in megatrain.refusal(*teacher, model=student)
    save_word_tokenizer(megatrain, "teacher", WORDS)
    megatrain.train(*teacher, model=student, data=megatrain.write("words.txt", "ferry nine train ten " * 20), steps=1)
    assert "over the 8 tokens that both have rows for" in megatrain.stdout


def test_what_cannot_be_distilled_is_refused(megatrain):
    teacher = with_teacher(megatrain)
    assert "add --teacher" in megatrain.refusal("--objective", "distill")
    assert "need --objective distill" in megatrain.refusal("--teacher", "teacher")
    assert "need --objective distill" in megatrain.refusal("--on-policy")
    assert "from 0 to 1" in megatrain.refusal(*teacher, "--distill-beta", 2)
    assert "give --seq-len 64 or less" in megatrain.refusal(*teacher, "--seq-len", 65)
    assert "vocabulary of 100" in megatrain.refusal(*with_teacher(megatrain, "short", vocabulary=100))

    megatrain.train("--save-every", 1, "--lora", 2, steps=1)
    replacing = megatrain.training("--objective", "distill", "--overwrite")
    assert "would replace its teacher" in megatrain.error(*replacing, "--teacher", "run")
    (checkpoint,) = (megatrain.folder / "run/checkpoints").iterdir()
    assert "is a checkpoint" in megatrain.error(*replacing, "--teacher", checkpoint, "--out", "other")
    assert "has only an adapter" in megatrain.error(*replacing, "--teacher", "run/adapter", "--out", "other")


def test_a_plan_counts_both_models_and_a_run_keeps_to_it(megatrain):
    both = ["--objective", "distill", "--teacher-preset", "tiny-moe", "--gpu-memory", "3MiB"]
    plan = megatrain.plan(*megatrain.training(*both)[1:])
    teacher = plan["frozen_model"]
    assert (plan["fits"], teacher["model"]) == (True, "tiny-moe")
    assert plan["params"] == megatrain.plan(*megatrain.training()[1:])["params"]
    assert sum(each["bytes"] for each in plan["host_allocations"]) == plan["host_bytes"]
    assert teacher["host_bytes"] >= 2 * teacher["params"]
    assert column(megatrain.train(*both, steps=1), "gpu_bytes") == [plan["gpu_bytes"]]
    assert plan["gpu_bytes"] <= 3 * 2**20


def test_a_preset_as_teacher_has_the_format_of_its_published_model(megatrain):
    taught = ["--objective", "distill", "--teacher-preset", "gpt-oss-20b", "--gpu", "h100"]
    teacher = megatrain.plan("--preset", "tiny", *taught)["frozen_model"]
    assert teacher["gpu_bytes"] + teacher["host_bytes"] < teacher["params"]  # Most weights have 4.25 bits.


@NEEDS_MODULE
def test_python_distills_in_a_run_and_in_a_loop_of_ones_own(megatrain):
    with_teacher(megatrain)
    program = """
        TAUGHT = dict(objective="distill", teacher="teacher")
        show(megatrain.train(**RUN, **TAUGHT, steps=2, quiet=True).metrics[-1]["loss"])
        with megatrain.Trainer(**TINY, **TAUGHT, quiet=True) as student, megatrain.Trainer(**TINY, quiet=True) as alone:
            show([sum(map(sum, each.log_probabilities(TEXTS))).item() for each in (student, alone)])
            show([student.step(TEXTS)["loss"] for _ in range(3)])
            show(raised(student.step, TEXTS, objective=lambda values: (0, [0] * len(values))))
        show(raised(megatrain.Trainer, **TINY, **TAUGHT, on_policy=True))
    """
    in_python, scores, losses, refusal, on_policy = run_python(megatrain, program)
    assert in_python == megatrain.train("--objective", "distill", "--teacher", "teacher", steps=2)[-1]["loss"]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert losses[2] < losses[0]
    assert "takes no objective" in refusal[1]
    assert "takes no --on-policy" in on_policy[1]
