"""Starts ranks, finds their processes, and compares their run with that of one rank."""

import math
import os
import subprocess
from array import array
from contextlib import contextmanager
from pathlib import Path

import pytest
from command_support import column, tensor_entries

EXACT = ["--dtype", "fp32", "--deterministic"]
ENDLESS = ["--lr-schedule", "constant", "--warmup", 1]
LOOPBACK = {"plm": "isolated", "pml": "ob1", "btl": "self,vader", "oob_tcp_if_include": "lo"}
NEEDS_GPU = pytest.mark.skipif(os.environ.get("MEGATRAIN_BACKEND") != "cuda", reason="needs a GPU")


@contextmanager
def start_mpirun(megatrain, *ranks, options=()):
    """The running mpirun. Each of `ranks` is a command line."""
    settings = {f"OMPI_MCA_{name}": value for name, value in LOOPBACK.items()}
    settings["OMPI_MCA_odls_base_sigkill_timeout"] = "0"
    parts = [str(word) for line in ranks for word in (":", "-np", 1, *line)][1:]
    command = ["mpirun", "--allow-run-as-root", "--host", f"localhost:{len(ranks)}", *options, *parts]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=megatrain.folder, env=megatrain.environment | settings, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def mpirun(megatrain, *ranks):
    with start_mpirun(megatrain, *ranks) as process:
        stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def check_refused_difference(megatrain, trait, *arguments, more=()):
    """Rank 1 works in the folder `other`, which stands for a second machine, and gets `more` options."""
    line = [megatrain.program, *arguments]
    done = mpirun(megatrain, line, ["--wdir", megatrain.folder / "other", *line, *more])
    assert (done.returncode, done.stderr.count("megatrain: error: ")) == (1, 1), done.stderr
    assert "rank 1 differs from rank 0" in done.stderr
    assert trait in done.stderr
    assert "step " not in done.stdout


def share_one_gpu(megatrain):
    """Returns what gives two ranks' command lines for `mpirun`. NCCL takes them for two machines."""
    megatrain.use_gpu()
    megatrain.environment |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return lambda *arguments: [["env", f"NCCL_HOSTID=host-{rank}", megatrain.program, *arguments] for rank in range(2)]


def put_script_on_path(megatrain, name, script):
    (megatrain.folder / megatrain.write(f"bin/{name}", f"#!/bin/sh\n{script}\n")).chmod(0o755)
    megatrain.environment["PATH"] = f"{megatrain.folder / 'bin'}{os.pathsep}{megatrain.environment['PATH']}"


def children(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return sorted(int(child) for file in files for child in file.read_text().split())


def ranks_of(process):
    """Of a command with --gpus, in their order."""
    (launcher,) = children(process.pid)
    return children(launcher)


def tensors(megatrain, out):
    content = megatrain.weights(out)
    data = content[8 + int.from_bytes(content[:8], "little") :]
    return {name: array("f", data[slice(*entry["data_offsets"])]) for name, entry in tensor_entries(content).items()}


def check_same_run(megatrain):
    """`run` against `alone`, by the reference suite's tolerances. `start` has the weights that both began with."""
    ours, theirs = megatrain.metrics(), megatrain.metrics("alone")
    assert column(ours, "targets") == column(theirs, "targets")
    for name in {"loss", "eval_loss", "router_loss"} & set(theirs[-1]):
        assert [line.get(name, 0) for line in ours] == pytest.approx([line.get(name, 0) for line in theirs], abs=1e-4)
    assert column(ours, "grad_norm") == pytest.approx(column(theirs, "grad_norm"), rel=1e-3)
    run, alone, start = (tensors(megatrain, out) for out in ("run", "alone", "start"))
    assert run != start
    for name in alone:
        assert math.dist(run[name], alone[name]) <= 0.01 * math.dist(alone[name], start[name]), name


def train_alone(megatrain, *options, **parts):
    megatrain.train(*options, "--out", "start", **parts | {"steps": 0})
    megatrain.train(*options, "--out", "alone", **parts)
