"""Held-out splits, exports on the way, schedules, mixes, and the length of a run in its plan."""

import math

import pytest
from command_support import TEXT, TINY, column, sample_tokens


def test_a_split_is_evaluated_before_the_first_step_and_not_trained_on(megatrain):
    data = megatrain.write("samples.tokens", sample_tokens([[False] + [True] * 16] * 20))
    lines = megatrain.train("--eval-split", 0.2, "--epochs", 2, "--lr", 0.01, data=data, steps=None)
    assert (len(lines), "eval data     64 tokens" in megatrain.stdout) == (8, True)
    assert ["initial_eval_loss" in line for line in lines] == [True] + [False] * 7
    assert lines[0]["initial_eval_loss"] == pytest.approx(math.log(256), abs=0.1)
    last = megatrain.train("--eval-split", 0.2, "--lr", 0.003, "--out", "longer", data=data, steps=60)[-1]
    assert last["loss"] < last["eval_loss"] - 0.5  # The samples are random, so only seen ones are learnt.
    assert "leaves none" in megatrain.error(*megatrain.training("--eval-split", 20, "--overwrite", data=data))


def test_the_best_weights_and_those_of_every_nth_step_are_kept_across_a_resume(megatrain):
    # The loss of the text read backwards falls while its letters are learnt, and rises once their order is.
    held_out = megatrain.write("held-out.txt", TEXT[128::-1])
    options = ["--eval-data", held_out, "--eval-every", 2, "--keep-best", "--export-every", 2, "--lr", 0.003]
    options += ["--deterministic", "--lr-schedule", "constant"]
    megatrain.train(*options, "--stop-after", 26, steps=30)
    megatrain(*megatrain.training(*options, "--resume", steps=30))
    loss, step = min((line["eval_loss"], line["step"]) for line in megatrain.metrics() if "eval_loss" in line)
    assert 2 < step < 26
    assert f"run/best, of step {step} with eval loss {loss:.4f}\n" in megatrain.stdout
    assert megatrain.files("run/best") == megatrain.files(f"run/exports/step-{step:08}")
    assert megatrain.files("run/model") == megatrain.files("run/exports/step-00000030")
    assert len(list(megatrain.folder.glob("run/exports/*"))) == 15
    assert megatrain.evaluate("--model", "run/best", "--data", held_out)["loss"] == loss


@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_says_when_its_best_weights_are_worse_than_the_starting_ones(megatrain, resumed):
    options = ["--eval-data", megatrain.write("unlike.txt", b"#$%&" * 40), "--keep-best", "--lr", 0.01]
    if resumed:
        megatrain.train(*options, "--stop-after", 1)
        options.append("--resume")
    megatrain(*megatrain.training(*options))
    assert f"the starting model was better, at {megatrain.metrics()[0]['initial_eval_loss']:.4f}" in megatrain.stdout


def test_with_adapters_those_are_what_is_exported_on_the_way(megatrain):
    megatrain.train("--lora", 2, "--export-every", 3, "--keep-best", "--eval-split", 2)
    assert megatrain.files("run/best") == megatrain.files("run/exports/step-00000003") == megatrain.files("run/adapter")


def test_wsd_ends_at_the_least_rate_and_epochs_may_be_a_fraction(megatrain):
    data = megatrain.write("forty.txt", TEXT[: 40 * 16 + 1])
    options = ["--lr-schedule", "wsd", "--decay-steps", 3, "--warmup", 2, "--lr", 0.01, "--min-lr", 0.002]
    lines = megatrain.train(*options, "--epochs", 0.7, data=data, steps=None)
    assert column(lines, "lr") == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.01, 0.008, 0.004])
    assert megatrain.stderr == ""


def test_a_folder_or_a_glob_has_one_weight(megatrain):
    for name in ("set/a.tokens", "set/b.tokens"):
        megatrain.write(name, sample_tokens([[False] * 16 + [True]] * 9))
    text = megatrain.write("short.txt", TEXT[: 2 * 16 + 1])
    for name in ("set", "set/*.tokens"):
        (line,) = megatrain.train("--data", name, "--data-weights", 3, 1, "--batch-size", 20, data=text, steps=1)
        assert line["targets"] == 15 * 16 + 5
    assert megatrain.plan("--config", "run/options.toml")["steps"] == 1


def test_the_plan_gives_the_steps_and_the_time_if_it_can_read_the_data(megatrain):
    options = megatrain.training("--epochs", 2, "--eval-split", 7, steps=None)[1:]
    plan = megatrain.plan(*options)
    assert plan["steps"] == 66
    assert plan["predicted_total_seconds"] == pytest.approx(66 * plan["predicted_step_seconds"])
    assert "total         66 steps in about " in megatrain("plan", *options)
    assert megatrain.plan(*TINY, "--data", "missing.txt")["steps"] is None
    assert "missing.txt" in megatrain.stderr
