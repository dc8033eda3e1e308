"""Signals, kills, a second run in the same folder, and writes that fail."""

import fcntl
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_support import column, read_until

ENDLESS = ["--lr-schedule", "constant", "--warmup", 1]


def hangups(action):
    return lambda: signal.signal(signal.SIGHUP, action)


def file_size_limit(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_the_run(megatrain, number):
    with megatrain.start(*megatrain.training(*ENDLESS, steps=10**6), preexec_fn=hangups(signal.SIG_DFL)) as process:
        read_until(process.stdout, "step ")
        assert "in use by another run" in megatrain.error(*megatrain.training("--overwrite"))
        process.send_signal(number)
        read_until(process.stderr, "megatrain: stopping")
        process.stdout.close()  # Ctrl-C ends the whole pipeline.
        assert process.wait(60) == 128 + number
    steps = len(megatrain.metrics())
    assert megatrain.checkpoints() == [steps]
    megatrain.train(*ENDLESS, "--resume", steps=steps + 1)
    megatrain.train(*ENDLESS, "--out", "whole", steps=steps + 1)
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_a_second_signal_ends_at_once(megatrain):
    with megatrain.start(*megatrain.training("--batch-size", 512, "--seq-len", 256)) as process:
        read_until(process.stdout, "start-up")
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "megatrain: stopping")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM
    assert (megatrain.metrics(), megatrain.checkpoints()) == ([], [])


def test_an_ignored_hangup_stays_ignored_and_warnings_never_cut_a_save_short(megatrain):
    arguments = megatrain.training("--batch-size", 64, "--seq-len", 64, steps=10**6)
    with megatrain.start(*arguments, preexec_fn=hangups(signal.SIG_IGN)) as process:
        read_until(process.stdout, "start-up")
        process.send_signal(signal.SIGHUP)
        read_until(process.stdout, "step       2/")
        process.send_signal(signal.SIGUSR1)
        read_until(process.stderr, "megatrain: stopping")
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGUSR1
    assert megatrain.checkpoints() == [len(megatrain.metrics())]


def test_a_closed_pipe_ends_only_the_printing(megatrain):
    reader, writer = os.pipe()
    os.close(reader)
    megatrain(*megatrain.training("--warmup", 9), stdout=writer, stderr=writer)
    os.close(writer)
    megatrain.train("--warmup", 9, "--out", "read")
    assert megatrain.outcome() == megatrain.outcome("read")


def test_a_failed_export_leaves_a_checkpoint_and_the_line_that_exports_it(megatrain):
    megatrain.train("--out", "whole", "--export", "fp32")
    (megatrain.folder / "run").mkdir()
    with (megatrain.folder / "run/.model.export-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # It holds the run back after its last step.
        with megatrain.start(*megatrain.training("--export", "fp32")) as process:
            read_until(process.stderr, "megatrain: warning: waiting for another export")
            megatrain.write("run/model", "in the way")
            lock.close()
            message = process.stderr.read()
            assert process.wait(60) == 1
    assert "Step 3 is saved in run/checkpoints/step-00000003" in message
    megatrain.follow(message)
    assert megatrain.files("run/model-step-00000003") == megatrain.files("whole/model")
    assert (megatrain.folder / "run/model").read_text() == "in the way"


def test_where_no_checkpoint_can_be_saved_the_weights_are_tried(megatrain):
    megatrain.train("--stop-after", 2, "--out", "roomy")
    megatrain("export", "roomy", "--out", "roomy/model")
    size = len(megatrain.weights("roomy"))
    megatrain.run(*megatrain.training("--stop-after", 2), preexec_fn=file_size_limit(size))
    assert (megatrain.status, megatrain.stderr.splitlines()[-1]) == (1, "Its weights are in run/model-step-2")
    assert megatrain.files("run/model-step-2") == megatrain.files("roomy/model")

    megatrain.run(*megatrain.training("--overwrite"), preexec_fn=file_size_limit(size - 1))
    assert megatrain.status == 1
    assert re.search("No checkpoint of step 3 could be saved: .*File too large.\nNor could", megatrain.stderr)


def test_a_kill_before_the_first_checkpoint_needs_no_other_command_line(megatrain):
    arguments = megatrain.training("--resume", "--save-every", 10**5, steps=10**6)
    with megatrain.start(*arguments) as process:
        read_until(process.stdout, "step ")
    assert "starts afresh" in megatrain(*arguments, "--stop-after", 2)
    assert column(megatrain.metrics(), "step") == [1, 2]


def test_kills_at_seeded_moments_lose_nothing(megatrain):
    script = Path(__file__).parents[2] / "bench/kills.py"
    command = [sys.executable, script, "--megatrain", megatrain.program, "--kills", "6", "--out", megatrain.folder]
    done = subprocess.run(command, env=megatrain.environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 of 6 killed runs" in done.stdout


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-bf16", "adafactor"])
def test_the_planned_size_of_a_checkpoint_is_a_little_too_high(megatrain, optimizer):
    megatrain.train("--optimizer", optimizer, "--stop-after", 1)
    size = sum(file.stat().st_size for file in megatrain.folder.glob("run/checkpoints/*/*"))
    assert size <= megatrain.plan("--config", "run/options.toml")["checkpoint_bytes"] <= 1.2 * size


def test_a_failed_save_names_the_path_and_loses_neither_the_run_nor_the_old_checkpoint(megatrain):
    megatrain.train("--stop-after", 1)
    limit = megatrain.plan("--config", "run/options.toml")["checkpoint_bytes"] // 2
    megatrain.run(
        *megatrain.training("--resume", "--save-every", 1, "--keep", 1),
        preexec_fn=file_size_limit(limit),
    )
    assert megatrain.status == 1
    assert re.search("step 2 was not saved: cannot write .*state-00001.safetensors: File too large", megatrain.stderr)
    assert os.listdir(megatrain.folder / "run/checkpoints") == ["step-00000001"]
    megatrain.train("--out", "whole")
    assert megatrain.outcome() == megatrain.outcome("whole")
