"""A rank that stops answering ends all, and nothing else does."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from command_support import read_until, save_llama
from ranks_support import ENDLESS, NEEDS_GPU, children, put_script_on_path, ranks_of, share_one_gpu, start_mpirun

TIMEOUT = 1


def process_state(pid):
    """`T` if it is stopped, and `Z` if it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def check_a_stopped_rank_ends_all(process, ranks, stopped):
    os.kill(ranks[stopped], signal.SIGSTOP)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.count("megatrain: error: ")) == (1, 1), errors
    assert f"megatrain: error: rank {stopped}, on " in errors
    wait_until(lambda: all(process_state(rank) == "Z" for rank in ranks))
    return errors


@pytest.mark.parametrize(("ranks", "stopped"), [(2, 0), (3, 1)])
def test_a_stopped_rank_ends_all_and_is_named(megatrain, ranks, stopped):
    megatrain.environment["MEGATRAIN_RANK_TIMEOUT"] = str(TIMEOUT)
    with megatrain.start(*megatrain.training(*ENDLESS, "--gpus", ranks, steps=10**6)) as process:
        read_until(process.stdout, "step ")
        assert "has not answered for 1 s" in check_a_stopped_rank_ends_all(process, ranks_of(process), stopped)


@NEEDS_GPU
def test_a_stopped_nccl_rank_ends_the_other_within_a_minute(megatrain):
    two_ranks = share_one_gpu(megatrain)
    training = megatrain.training(*ENDLESS, "--backend", "cuda", "--gpu-memory", "8GiB", steps=10**6)
    with start_mpirun(megatrain, *two_ranks(*training)) as process:
        read_until(process.stdout, "step ")
        assert "has not answered for 30 s" in check_a_stopped_rank_ends_all(process, children(process.pid), 1)


def test_a_rank_that_is_busy_for_long_and_a_suspended_job_are_not_silent(megatrain):
    megatrain.environment["MEGATRAIN_RANK_TIMEOUT"] = str(TIMEOUT)
    # Rank 1 waits for orders while rank 0 waits for a slow tokenizer.
    put_script_on_path(megatrain, "python3", f'sleep {1.5 * TIMEOUT}; touch slept; exec {sys.executable} "$@"')
    model = save_llama(megatrain.folder / "model")
    words = {"type": "WordLevel", "vocab": {"<eos>": 0, "<unk>": 1, "ferry": 2, "train": 3}, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    megatrain.write("model/tokenizer.json", json.dumps(tokenizer))
    megatrain.write("model/tokenizer_config.json", '{"eos_token": "<eos>"}')
    with megatrain.start(*megatrain.training(*ENDLESS, "--gpus", 2, model=model, steps=10**6)) as process:
        read_until(process.stdout, "step ")
        assert (megatrain.folder / "slept").exists()

        job = [process.pid, *ranks_of(process)]
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(process_state(pid) == "T" for pid in job))
        time.sleep(1.5 * TIMEOUT)
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: all(process_state(pid) != "T" for pid in job))
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, "error" in errors) == (128 + signal.SIGINT, False), errors
    assert megatrain.checkpoints() == [len(megatrain.metrics())]


def test_a_timeout_that_is_no_number_is_refused_once(megatrain):
    megatrain.environment["MEGATRAIN_RANK_TIMEOUT"] = "1 minute"
    assert "MEGATRAIN_RANK_TIMEOUT must be a number of seconds" in megatrain.refusal("--gpus", 2)
    assert megatrain.stderr.count("\n") == 1
