"""The build's choice of GPUs, with stand-ins for nvidia-smi and nvcc."""

import os
import subprocess
from pathlib import Path

import pytest

MODULE = Path(__file__).parents[2] / "cmake/architectures.cmake"


@pytest.mark.parametrize(
    ("cards", "chosen", "told"),
    [
        ("echo 8.6; echo 12.0; echo 8.6", "86;120", ""),
        ("echo 13.1", "120", "does not know your GPU (sm_131), which therefore gets the PTX of sm_120"),
        ("echo 8.9", "86", "-DCMAKE_CUDA_ARCHITECTURES=89"),
        ("echo 6.1; echo 8.0", "80", "no longer compiles for your GPU (sm_61)"),
        ("echo 6.1", "90", "MEGATRAIN_CUDA=OFF"),
        ("echo NVML library version: 580.9; exit 18", "90", "set CMAKE_CUDA_ARCHITECTURES"),
    ],
)
def test_the_architectures_are_ones_that_nvcc_knows(tmp_path, cards, chosen, told):
    for name, script in {"nvidia-smi": cards, "nvcc": "printf 'compute_%s\\n' 75 80 86 120 90 100"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    script = tmp_path / "choose.cmake"
    script.write_text(f'include("{MODULE}")\nmegatrain_find_architectures(found nvcc)\nmessage("<${{found}}>")')
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["cmake", "-P", script], env=environment, capture_output=True, text=True, check=True)
    *messages, result = (done.stdout + done.stderr).split()
    assert result == f"<{chosen}>"
    assert told in " ".join(messages)
    assert bool(messages) == bool(told)
