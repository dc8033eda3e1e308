"""Several ranks on this machine. With MEGATRAIN_BACKEND=cuda, the test of NCCL runs too, with two ranks on one GPU."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_support import SMALL, TEXT, TINY, column, flip_byte, read_until, sample_tokens, save_llama
from ranks_support import (
    ENDLESS,
    EXACT,
    NEEDS_GPU,
    check_refused_difference,
    check_same_run,
    mpirun,
    ranks_of,
    share_one_gpu,
    train_alone,
)
from test_adapter_folders import marked_tokens, overwrite_rows

MIXTURE = ["--preset", "tiny-moe", "--layers", 2]
RUNS = {
    "dense": (TINY, ["--batch-size", 5, "--pure-streaming", "--clip", 0.1]),
    "mixture": (MIXTURE, ["--router-loss", 2, "--clip", 0, "--disk", "disk", "--disk-tiles", 2]),
    "lora": (TINY, ["--batch-size", 3, "--lora", 4]),
    "adafactor": (TINY, ["--optimizer", "adafactor", "--resident-tiles", 1, "--save-every", 2, "--trace", "trace"]),
}


@pytest.mark.parametrize(("ranks", "name"), [(2, "dense"), (3, "mixture"), (4, "lora"), (3, "adafactor")])
def test_ranks_give_the_result_of_one_and_one_of_them_reports(megatrain, ranks, name):
    model, options = RUNS[name]
    options = [*options, *EXACT, "--eval-data", megatrain.write("held-out.txt", TEXT[:120])]
    train_alone(megatrain, *options, model=model)
    megatrain.train(*options, "--gpus", ranks, model=model)
    assert (megatrain.stdout.count("\nstep 3/3 "), megatrain.stderr) == (1, "")
    check_same_run(megatrain)


@NEEDS_GPU
@pytest.mark.parametrize("name", RUNS)
def test_two_nccl_ranks_give_the_result_of_one(megatrain, name):
    two_ranks = share_one_gpu(megatrain)
    model, options = RUNS[name]
    options = [*options, "--backend", "cuda", "--gpu-memory", "8GiB", "--export", "fp32", "--overwrite"]

    def train_on_two(*more):
        done = mpirun(megatrain, *two_ranks(*megatrain.training(*options, *more, model=model, steps=8)))
        assert done.returncode == 0, done.stderr

    def bf16_errors(out):
        pairs = list(zip(megatrain.metrics(out), megatrain.metrics("alone"), strict=True))
        return [
            math.dist(*([line[key] for line in side] for side in zip(*pairs, strict=True)))
            for key in ("loss", "grad_norm")
        ]

    train_alone(megatrain, *options, *EXACT, model=model, steps=8)
    train_on_two(*EXACT)
    check_same_run(megatrain)
    # As in the reference suite, bf16 may be twice as far from fp32 as its peer is.
    megatrain.train(*options, "--out", "bf16", model=model, steps=8)
    train_on_two()
    assert all(two <= 2 * one for two, one in zip(bf16_errors("run"), bf16_errors("bf16"), strict=True))


def test_the_loss_divides_by_the_targets_of_all_ranks_and_eval_counts_each_once(megatrain):
    # Rows of 14, 1 and 3 targets, so that the fourth rank has none.
    masks = [[False] * (15 - targets) + [True] * targets for targets in (14, 1, 3)]
    data = megatrain.write("samples.tokens", sample_tokens(masks))
    options = [*EXACT, "--batch-size", 3]
    train_alone(megatrain, *options, data=data)
    assert column(megatrain.train(*options, "--gpus", 4, "--save-every", 3, data=data), "targets") == [18] * 3
    check_same_run(megatrain)
    alone, together = (megatrain.evaluate("--model", "run", "--data", data, *EXACT, "--gpus", n) for n in (1, 2))
    assert together == pytest.approx(alone, rel=1e-5)
    assert together["tokens"] == 18


def test_a_run_of_two_ranks_resumes_exactly_on_two_and_closely_on_one_and_three(megatrain):
    train_alone(megatrain, *EXACT)
    megatrain.train(*EXACT, "--gpus", 2, "--save-every", 1, "--out", "whole")
    for ranks in (2, 1, 3):
        shutil.rmtree(megatrain.folder / "run", ignore_errors=True)
        shutil.copytree(megatrain.folder / "whole", megatrain.folder / "run", ignore=shutil.ignore_patterns("model"))
        flip_byte(megatrain.folder / "run/checkpoints/step-00000003/state-00001.safetensors", -9)
        assert "after step 2 of 3" in megatrain(*megatrain.training(*EXACT, "--gpus", ranks, "--resume"))
        assert megatrain.stderr.count("is damaged") == 1
        assert ("the number of ranks was 2" in megatrain.stderr) == (ranks != 2)
        assert ranks != 2 or megatrain.outcome() == megatrain.outcome("whole")
        check_same_run(megatrain)


def test_all_ranks_train_the_token_rows_that_rank_0_finds_in_the_data(megatrain):
    parts = {"model": save_llama(megatrain.folder / "base", eos_token_id=0), "data": marked_tokens(megatrain)}
    overwrite_rows(megatrain, 2, [0] * 32)
    options = [*EXACT, "--lora", 2, "--export", "fp32"]
    train_alone(megatrain, *options, **parts)
    megatrain.train(*options, "--gpus", 2, **parts)
    assert json.loads(megatrain.files("run/adapter")["adapter_config.json"])["trainable_token_indices"] == [2, 3]
    check_same_run(megatrain)


def test_all_ranks_skip_and_end_together_when_the_gradient_is_not_finite(megatrain):
    message = megatrain.error(
        *megatrain.training("--gpus", 2, "--lr", 1e38, "--warmup", 0, "--save-every", 99, steps=20)
    )
    assert (megatrain.status, megatrain.stderr.count("megatrain: error")) == (4, 1)
    assert "not finite in 5 steps" in message
    assert megatrain.checkpoints() == [len(megatrain.metrics())]


def test_ranks_share_the_memory_and_the_cores_of_their_machine(megatrain):
    alone = megatrain.plan(*megatrain.training()[1:])["host_bytes"]
    assert "host memory" in megatrain.refusal("--gpus", 2, "--host-memory", int(1.5 * alone))
    assert (megatrain.status, megatrain.stderr.count("megatrain: error")) == (3, 1)
    with megatrain.start(*megatrain.training("--gpus", 2, "--threads", 6, steps=10**6)) as process:
        read_until(process.stdout, "backend       CPU, bf16, 3 threads")
        read_until(process.stdout, "step ")
        first, second = map(os.sched_getaffinity, ranks_of(process))
    assert first | second == os.sched_getaffinity(0)
    assert not first & second or len(first | second) == 1


@pytest.mark.parametrize(
    ("rank", "number"), [(None, signal.SIGINT), (1, signal.SIGINT), (0, signal.SIGTERM), (1, signal.SIGTERM)]
)
def test_a_signal_saves_once_for_all(megatrain, rank, number):
    with megatrain.start(*megatrain.training(*ENDLESS, "--gpus", 2, steps=10**6)) as process:
        read_until(process.stdout, "step ")
        os.kill(process.pid if rank is None else ranks_of(process)[rank], number)
        process.stdout.close()  # Ctrl-C ends the whole pipeline.
        assert process.stderr.read().count("megatrain: stopping") == 1
        assert process.wait(60) == 128 + number
    assert megatrain.checkpoints() == [len(megatrain.metrics())]


def test_no_save_is_promised_once_a_rank_is_dead(megatrain):
    megatrain.environment["OMPI_MCA_odls_base_sigkill_timeout"] = "1"  # Rank 0 has time to answer mpirun's SIGTERM.
    with megatrain.start(*megatrain.training(*ENDLESS, "--gpus", 2, steps=10**6)) as process:
        read_until(process.stdout, "step ")
        os.kill(ranks_of(process)[1], signal.SIGKILL)
        errors = process.stderr.read()
        assert process.wait(60) == 1
    assert "a rank was ended by signal 9" in errors
    assert "megatrain: stopping" not in errors


def test_kills_of_random_ranks_end_all_and_lose_nothing(megatrain):
    script = Path(__file__).parents[2] / "bench/kills.py"
    command = [sys.executable, script, "--megatrain", megatrain.program, "--kills", "2", "--ranks", "2"]
    done = subprocess.run(
        [*command, "--out", megatrain.folder], env=megatrain.environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 of 2 killed runs" in done.stdout
    assert "a rank was ended by signal 9" in done.stderr


def test_the_command_joins_mpirun_and_a_rank_that_fails_alone_gives_the_cause(megatrain):
    line = [megatrain.program, *megatrain.training(model=save_llama(megatrain.folder / "model"))]
    done = mpirun(megatrain, line, [*line, "--model", "missing"])
    assert done.returncode == 1
    assert re.search("megatrain: error: rank 1: .*missing", done.stderr)
    done = mpirun(megatrain, line, line)
    assert (done.returncode, done.stdout.count("step 3/3"), "\x1b" in done.stdout) == (0, 1, False)
    assert "ranks         2; each takes 2 sequences" in done.stdout


@pytest.mark.parametrize("difference", ["weights", "adapter", "config", "options"])
def test_ranks_that_open_different_models_are_refused(megatrain, difference):
    other = megatrain.folder / "other"
    save_llama(megatrain.folder / "model")
    save_llama(other / "model", **({"rope_theta": 500} if difference == "config" else {}))
    model = ["--model", "model"]
    if difference == "weights":
        flip_byte(other / "model/model.safetensors", -2000)
    if difference == "adapter":
        megatrain.train("--lora", 2, "--out", "first", model=model, steps=1)
        shutil.copytree(megatrain.folder / "first/adapter", other / "first/adapter")
        flip_byte(other / "first/adapter/adapter_model.safetensors", -2)
        model += ["--adapter", "first/adapter"]
    trait = {"weights": "--model", "adapter": "adapter", "config": "rope", "options": "--freeze"}[difference]
    more = ["--freeze", "*norm*"] if difference == "options" else []
    check_refused_difference(megatrain, trait, *megatrain.training(model=model), more=more)
    assert not (megatrain.folder / "run").exists()


def test_ranks_that_find_different_checkpoints_are_refused(megatrain):
    options = ["--save-every", 1, *ENDLESS]
    megatrain.train(*options, steps=1)
    megatrain.train(*options, "--out", "other/run", data=megatrain.write("else.txt", TEXT[::-1]), steps=1)
    check_refused_difference(megatrain, "step-00000001", *megatrain.training(*options, "--resume", "--allow-changes"))
    checkpoint = "run/checkpoints/step-00000001"
    check_refused_difference(megatrain, checkpoint, "eval", *SMALL, "--model", checkpoint, "--data", "text.txt")


def test_bad_input_is_told_once(megatrain):
    assert "missing.txt" in megatrain.refusal("--gpus", 3, data="missing.txt")
    assert (megatrain.status, megatrain.stderr.count("\n")) == (1, 1)


def test_the_plan_counts_the_links_and_one_copy_of_the_state(megatrain):
    def plan(*options):
        return megatrain.plan(
            "--preset",
            "qwen2.5-7b",
            "--gpu",
            "h100",
            "--pure-streaming",
            "--threads",
            64,
            "--host-memory",
            "1TB",
            "--batch-size",
            8,
            *options,
        )

    def state(result):
        return sum(
            each["bytes"]
            for each in result["host_allocations"]
            if each["name"] != "runtime" and "ring" not in each["name"]
        )

    one, pcie, nvlink = plan(), plan("--gpus", 4), plan("--gpus", 4, "--interconnect", "nvlink")
    network = plan("--gpus", 2, "--machines", 2, "--interconnect", "nvlink", "--network", 10)
    seconds = [each["predicted_step_seconds"] for each in (nvlink, pcie, network)]
    assert one["predicted_step_seconds"] / 5 < seconds[0] < seconds[1] < seconds[2]
    assert state(one) > 12 * one["params"]
    assert [state(pcie), 2 * state(network)] == pytest.approx([state(one)] * 2, rel=0.01)
    assert "has no NVLink" in megatrain.error("plan", *TINY, "--gpu", "rtx4090", "--interconnect", "nvlink")
