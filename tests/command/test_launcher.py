"""How ranks start. If MEGATRAIN_TEST_OPEN_MPI names another Open MPI's folder, the tests use that one too."""

import os
import shutil
import signal

import pytest
from command_support import read_until
from ranks_support import ENDLESS, EXACT, check_same_run, children, put_script_on_path, start_mpirun, train_alone

OTHER_OPEN_MPI = os.environ.get("MEGATRAIN_TEST_OPEN_MPI")
# What srun sets for a job of one task.
SLURM_TASK = {
    "SLURM_JOBID": "7",
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NODELIST": "localhost",
    "SLURM_NNODES": "1",
    "SLURM_NTASKS": "1",
    "SLURM_STEP_NUM_TASKS": "1",
    "SLURM_TASKS_PER_NODE": "1",
    "SLURM_JOB_CPUS_PER_NODE": "2",
    "SLURM_PROCID": "0",
    "PMI_SIZE": "1",
    "PMIX_NAMESPACE": "slurm.pmix.7.0",
    "PMIX_RANK": "0",
}


@pytest.fixture(params=["system", "other"])
def open_mpi(request, megatrain):
    """Open MPI 4 and 5 have one ABI, so the same program serves both."""
    if request.param == "system":
        return
    if not OTHER_OPEN_MPI:
        pytest.skip("needs MEGATRAIN_TEST_OPEN_MPI")
    for name, first in {"PATH": f"{OTHER_OPEN_MPI}/bin", "LD_LIBRARY_PATH": f"{OTHER_OPEN_MPI}/lib"}.items():
        megatrain.environment[name] = os.pathsep.join(filter(None, [first, megatrain.environment.get(name)]))


@pytest.mark.usefixtures("open_mpi")
def test_two_ranks_train_and_save_within_a_slurm_job_of_one_task(megatrain):
    train_alone(megatrain, *EXACT)
    megatrain.environment |= SLURM_TASK
    megatrain.train(*EXACT, "--gpus", 2, "--save-every", 3)
    assert ("ranks         2" in megatrain.stdout, megatrain.stderr, megatrain.checkpoints()) == (True, "", [3])
    check_same_run(megatrain)


@pytest.mark.usefixtures("open_mpi")
def test_two_ranks_start_within_one_rank_of_mpirun(megatrain):
    with start_mpirun(megatrain, [megatrain.program, *megatrain.training("--gpus", 2, steps=1)]) as process:
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, "ranks         2" in stdout) == (0, True), stderr


def test_mpirun_gets_the_spellings_that_open_mpi_5_takes_too(megatrain):
    put_script_on_path(megatrain, "mpirun", 'echo "$@"')
    line = megatrain(*megatrain.training("--gpus", 2))
    assert line.startswith(f"-np 2 --host localhost:2 --bind-to none {megatrain.program} train ")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo no slots >&2; exit 1", "status 1. It says:\nno slots\n"),
        ("echo no slots >&2; exit 134", "status 134. It says:\nno slots\n"),
        ("exit 213", "status 213 and no message"),
        ("kill -KILL $$", "signal 9"),
    ],
)
def test_a_failure_of_the_launcher_is_shown(megatrain, script, cause):
    put_script_on_path(megatrain, "mpirun", script)
    assert f"bin/mpirun, which ended with {cause}" in megatrain.refusal("--gpus", 2)


@pytest.mark.usefixtures("open_mpi")
def test_a_failure_of_open_mpi_is_shown_in_its_own_words(megatrain):
    real = shutil.which("mpirun", path=megatrain.environment["PATH"])
    put_script_on_path(megatrain, "mpirun", f'exec {real} -np 2 --host localhost:1 "$7"')
    assert "not enough slots" in megatrain.refusal("--gpus", 2)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.usefixtures("open_mpi")
@pytest.mark.parametrize(
    ("ranks", "options", "wrapper", "is_freed"),
    [
        (1, [], [], True),
        (1, [], ["sh", "-c", '"$@"; true', "sh"], True),
        (1, ["--bind-to", "hwthread"], [], False),
        (1, [], ["taskset", "-c", max(os.sched_getaffinity(0))], False),
        (2, [], [], True),
    ],
)
def test_a_binding_to_one_core_stays_only_if_the_user_asked_for_it(megatrain, ranks, options, wrapper, is_freed):
    line = [*wrapper, megatrain.program, *megatrain.training(*ENDLESS, steps=10**6)]
    with start_mpirun(megatrain, *[line] * ranks, options=options) as process:
        read_until(process.stdout, "step ")
        pids = [(children(child) or [child])[0] for child in children(process.pid)]
        cores = set().union(*map(os.sched_getaffinity, pids))
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    assert cores >= os.sched_getaffinity(0) if is_freed else len(cores) == 1
