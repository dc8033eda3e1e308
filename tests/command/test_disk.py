import os
import re

import pytest
from command_support import SMALL, TINY, column


def peak_memory(megatrain, *arguments):
    with megatrain.start(*arguments) as process:
        megatrain.stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, process.stderr.read()
    return 1024 * usage.ru_maxrss


def test_a_model_larger_than_host_memory_trains_as_it_does_in_ram(megatrain):
    # The budget has to cover the runtime's allowance too, so the model cannot be smaller.
    options = ["--layers", 168, "--seq-len", 4, "--batch-size", 1, "--save-level", 0, "--pure-streaming"]
    plan = megatrain.plan(*TINY, *SMALL, *options)
    budget = 13 * plan["params"]
    refusal = megatrain.refusal(*options[:-1], "--host-memory", budget)
    assert re.search("on disk, where no folder is given.*--disk", refusal, re.DOTALL)

    megatrain.train(*options, "--export", "fp32", "--out", "ram", steps=2)
    on_disk = [*options[:-1], "--export", "fp32", "--host-memory", budget, "--disk", "new/disk", "--threads", 2]
    assert peak_memory(megatrain, *megatrain.training(*on_disk, "--stop-after", 1, steps=2)) < budget
    # Loading, saving and exporting go through a buffer that is far smaller than the state.
    assert peak_memory(megatrain, "export", "run", "--out", "export", "--threads", 2) < budget / 2
    assert peak_memory(megatrain, *megatrain.training(*on_disk, "--resume", steps=2)) < budget
    for line in ("weights +.*on disk", "disk space +", "peak memory .*, disk [\\d.]+ MiB", "time .*, disk [\\d.]+%"):
        assert re.search(line, megatrain.stdout, re.DOTALL)
    assert megatrain.outcome() == megatrain.outcome("ram")
    assert os.listdir(megatrain.folder / "new/disk") == []


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-bf16", "adafactor"])
def test_a_run_resumes_on_disk_and_between_disk_and_ram(megatrain, optimizer):
    options = ["--optimizer", optimizer, "--export", "fp32", "--resume", "--resident-tiles", 1]
    disk = ["--disk", "disk", "--disk-tiles", 2]
    megatrain.train(*options, "--out", "whole", steps=5)
    for step, place in enumerate([disk, disk, [], disk], 1):
        megatrain.train(*options, *place, "--stop-after", step, steps=5)
        assert ("on disk" in megatrain.stdout) == bool(place)
    megatrain.train(*options, steps=5)
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_a_plan_shows_what_lies_on_disk(megatrain):
    options = ["--preset", "qwen2.5-7b", "--layers", 8, "--gpu-memory", "16GiB", "--host-memory", "24GiB"]
    plan = megatrain.plan(*options, "--disk-space", "1TB")
    assert plan["fits"]
    assert 0 < sum(column(plan["disk_allocations"], "bytes")) == plan["disk_bytes"] < plan["disk_budget"] == 10**12
    assert "disk" in column(plan["placements"], "weights")
    assert megatrain.plan(*TINY, "--disk", "absent")["disk_bytes"] == 0
    assert not (megatrain.folder / "absent").exists()


def test_a_disk_that_cannot_be_used_is_refused(megatrain):
    assert "add --disk DIR" in megatrain.refusal("--disk-space", "1GiB")
    assert "is not a folder; choose another --disk" in megatrain.refusal("--disk", "text.txt/disk")
    assert "of disk space" in megatrain.refusal("--disk", "disk", "--disk-tiles", 2, "--disk-space", "1MiB")
