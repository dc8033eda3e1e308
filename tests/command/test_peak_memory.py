"""The process keeps to its plan, while it loads, saves and exports too."""

import math
import subprocess
import sys

from command_support import PROGRAM, SMALL, save_llama

MIB = 2**20
RUNTIME = 384 * MIB  # The plan's allowance on the CPU backend, for all but the engine's buffers.
# A child inherits the peak of the process that starts it, so a small one stands in between.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_bytes(megatrain, *arguments):
    command = [sys.executable, "-S", "-c", MEASURE, PROGRAM, *map(str, arguments), "--threads", "1"]
    done = subprocess.run(command, cwd=megatrain.folder, env=megatrain.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return 1024 * int(done.stdout)


def test_the_peak_is_the_plans_and_files_pass_through_bounded_buffers(megatrain):
    # Nearly all of it is one tensor of 68 MiB in fp32: a copy of it would show, as would a power of two.
    model = save_llama(megatrain.folder / "shape", vocab_size=1_114_112)
    options = ["--seq-len", 2, "--batch-size", 1, "--pure-streaming"]
    buffers = megatrain.plan(*model, *SMALL, *options)["host_bytes"] - RUNTIME
    assert buffers > 14 * 16 * 1_114_112

    def train(*more, model):
        return peak_bytes(megatrain, *megatrain.training(*options, *more, model=model, steps=2))

    # The program and its libraries, whose size depends on the build; and the buffers of four threads.
    constant = train("--export", "none", "--out", "least", model=save_llama(megatrain.folder / "small")) + 48 * MIB
    saving = ["--from-scratch", "--save-every", 1, "--keep", 1]
    peaks = {
        "save": train(*saving, "--stop-after", 1, model=model),
        "resume and export": train(*saving, "--resume", "--export", "fp32", model=model),
        "load": train("--export", "none", "--out", "again", model=["--model", "run/model"]),
    }
    for name, peak in peaks.items():
        assert 0.95 * buffers <= peak <= min(buffers + constant, 1.05 * (buffers + RUNTIME)), name
    assert peak_bytes(megatrain, "export", "run", "--out", "exported") <= constant


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(megatrain):
    model = save_llama(megatrain.folder / "model", spread=math.nan)
    assert "is infinite or NaN" in megatrain.error(*megatrain.training("--out", "other", model=model))
    assert "where the budget allows 100.0 KiB" in megatrain.refusal("--host-memory", "100KiB", model=model)
