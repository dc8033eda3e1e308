"""When --backend auto takes the CPU, and when it refuses to."""

import subprocess

import pytest
from command_support import TINY

SHORT_RUN = ["train", *TINY, "--seq-len", 16, "--batch-size", 4, "--data", "text.txt", "--no-sample", "--out", "run"]
# So many steps take days on any CPU.
LONG_RUN = [*SHORT_RUN, "--steps", 1_000_000_000]


@pytest.fixture
def broken_driver(megatrain):
    """A driver that the command finds first, and that fails to start as after an update without a reboot."""
    megatrain.write("driver/driver.c", "int cuInit(unsigned flags) { return 803; }\n")
    folder = megatrain.folder / "driver"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.c"], cwd=folder, check=True)
    megatrain.environment["LD_LIBRARY_PATH"] = f"{folder}:{megatrain.environment.get('LD_LIBRARY_PATH', folder)}"
    del megatrain.environment["CUDA_VISIBLE_DEVICES"]


def test_a_run_of_more_than_an_hour_needs_the_cpu_to_be_named(megatrain):
    message = megatrain.error(*LONG_RUN)
    assert "on the CPU this run is predicted to take" in message
    assert "no GPU can be used: " in message
    assert "--backend cpu" in message
    assert not (megatrain.folder / "run").exists()
    megatrain(*LONG_RUN, "--backend", "cpu", "--stop-after", 1)
    assert len(megatrain.metrics("run")) == 1


def test_a_run_that_is_on_the_cpu_resumes_there_however_long_it_is(megatrain):
    megatrain(*LONG_RUN, "--backend", "cpu", "--stop-after", 1)
    with megatrain.start(*LONG_RUN, "--resume") as process:
        assert any(line.startswith("step") for line in process.stdout)


@pytest.mark.usefixtures("broken_driver")
def test_a_gpu_that_cannot_be_used_stops_even_a_short_run(megatrain):
    for line in ([*SHORT_RUN, "--steps", 1], ["eval", *TINY, "--data", "text.txt"]):
        message = megatrain.error(*line)
        assert "this machine has a GPU, but it cannot be used: " in message
        assert "--backend cpu" in message
        megatrain(*line, "--backend", "cpu")
    megatrain.environment["CUDA_VISIBLE_DEVICES"] = ""  # The user hides it on purpose.
    assert "no GPU is in use: " in megatrain(*SHORT_RUN, "--steps", 1, "--overwrite")


def test_a_long_evaluation_needs_the_cpu_to_be_named(megatrain):
    megatrain.write("long.txt", b"0123456789" * 1_000_000)
    message = megatrain.error("eval", "--preset", "gpt2", "--threads", 1, "--data", "long.txt")
    assert "on the CPU this run is predicted to take" in message
