"""No work is lost: to a kill, a full disk, a folder that is moved, or a run that diverges."""

import fcntl
import json
import os
import re
import shutil
import signal
from contextlib import contextmanager

import pytest
from command_support import BACKEND, column, read_until, sample_tokens

ENDLESS = ["--lr-schedule", "constant", "--warmup", 1]
AT_ONCE = ["--save-minutes", 1e-6]
# A checkpoint of a few KiB is saved so quickly that the next one is soon due.
SMALL_STATE = ["--lora", 1, "--lora-targets", "v_proj"]


@contextmanager
def held_at_export(megatrain, folder, *options, **parts):
    """A run that waits before it exports to `folder`, until the body calls the function that it is given."""
    lock_file = megatrain.folder / folder
    lock_file.parent.mkdir(parents=True)
    with lock_file.with_name(f".{lock_file.name}.export-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with megatrain.start(*megatrain.training(*options, **parts)) as process:
            read_until(process.stderr, "megatrain: warning: waiting for another export")
            yield process, lock.close


def checkpoint_bytes(megatrain, *options):
    return megatrain.plan(*megatrain.training(*options)[1:])["checkpoint_bytes"]


def test_by_default_a_run_saves_every_half_hour(megatrain):
    megatrain.train(steps=1)
    assert "saving        after 30m 00s of unsaved work, on a signal\n" in megatrain.stdout
    megatrain.train("--save-minutes", 0, steps=1)
    assert "saving        on a signal\n" in megatrain.stdout
    megatrain.train(*AT_ONCE, steps=1)  # Twenty times as long as 5 MB take at 2 GB/s.
    assert re.search(r"saving        after 5\d ms of unsaved work", megatrain.stdout)


def test_a_killed_run_goes_on_from_the_one_checkpoint_that_the_clock_saved(megatrain):
    megatrain.use_backend()
    options = [*ENDLESS, *SMALL_STATE, "--backend", BACKEND, "--deterministic"]
    with megatrain.start(*megatrain.training(*options, *AT_ONCE, steps=10**6)) as process:
        for _ in range(2):
            read_until(process.stdout, "saved")
        read_until(process.stdout, "step ")
        process.send_signal(signal.SIGSTOP)
        saved = [path.name for path in megatrain.folder.glob("run/checkpoints/step-????????")]
    assert len(saved) == 1
    last = int(saved[0].removeprefix("step-")) + 1

    assert f"after step {last - 1} of" in megatrain(*megatrain.training(*options, "--resume", steps=last))
    assert megatrain.checkpoints() == []  # The export has taken its place.
    megatrain.train(*options, "--out", "whole", steps=last)
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_the_clock_costs_no_checkpoint_that_was_asked_for(megatrain):
    options = [*SMALL_STATE, "--save-every", 2, "--keep", 1]
    megatrain.train(*options, "--stop-after", 2, steps=10**6)
    with megatrain.start(*megatrain.training(*options, *AT_ONCE, "--resume", steps=10**6)) as process:
        read_until(process.stdout, "saved         run/checkpoints/step-00000003")
        process.send_signal(signal.SIGSTOP)
        assert {"step-00000002", "step-00000003"} <= set(os.listdir(megatrain.folder / "run/checkpoints"))


def test_the_reference_pass_is_saved_by_the_clock_and_on_a_signal(megatrain):
    pairs = megatrain.write("pairs.tokens", sample_tokens([[False] * 3 + [True] * 9] * 40_000, pairs=True))
    arguments = megatrain.training("--objective", "dpo", "--resume", data=pairs, steps=5000)
    file = megatrain.folder / "run/reference.json"

    def scored():
        (values,) = json.loads(file.read_text())["log_probabilities"].values()
        return {at: value for at, value in enumerate(values) if value is not None}

    with megatrain.start(*arguments, *AT_ONCE) as process:
        while not file.exists() or not scored():
            assert process.poll() is None
    before_the_kill = scored()
    with megatrain.start(*arguments) as process:
        read_until(process.stdout, "reference")
        process.send_signal(signal.SIGTERM)
        assert "while the starting model scored the data" in process.stdout.read()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert before_the_kill.items() <= scored().items()


def test_edited_reference_scores_are_not_used(megatrain):
    pairs = megatrain.write("pairs.tokens", sample_tokens([[False] * 3 + [True] * 9] * 24, pairs=True))
    options = ["--objective", "dpo", "--lr", 1e-3]
    megatrain.train(*options, "--out", "whole", data=pairs)
    megatrain.train(*options, "--stop-after", 1, data=pairs)
    file = megatrain.folder / "run/reference.json"
    file.write_text(re.sub(r"-(\d)", r"-1\1", file.read_text()))
    megatrain.train(*options, "--resume", data=pairs)
    assert "reference.json is damaged" in megatrain.stderr
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_the_disk_must_hold_the_checkpoints_and_the_exports(megatrain, set_free_bytes):
    size = checkpoint_bytes(megatrain)
    set_free_bytes(2.5 * size)
    assert re.search("for 3 checkpoints .* has room for .* lower --keep", megatrain.refusal("--save-every", 1))
    assert re.search("for its exports, but .* raise --export-every", megatrain.refusal("--export-every", 1, steps=20))
    set_free_bytes(1.1 * size)
    assert "for the export and 1 checkpoint" in megatrain.refusal("--save-every", 3)
    assert "besides the run's state" in megatrain.refusal("--stop-after", 1, "--disk", "disk", "--disk-tiles", 2)
    assert re.search("for 2 checkpoints .* --save-minutes 0", megatrain.refusal(steps=10**9))
    set_free_bytes(0.1 * size)
    assert "the export needs" in megatrain.refusal()
    set_free_bytes(0.5 * size)
    megatrain.train()
    assert "a signal could not save this run" in megatrain.stderr
    set_free_bytes(2.5 * size)
    megatrain.train("--save-every", 1, "--keep", 1)
    assert (megatrain.stderr, megatrain.checkpoints()) == ("", [3])


def test_the_room_of_the_final_export_comes_before_that_of_a_snapshot(megatrain, set_free_bytes):
    size = checkpoint_bytes(megatrain)
    set_free_bytes(9 * size)
    with held_at_export(megatrain, "run/exports/step-00000001", "--export-every", 1) as (process, go_on):
        set_free_bytes(0.25 * size)  # A bf16 export is a sixth of a checkpoint.
        go_on()
        assert process.stderr.read().count("and the final export needs") == 2
        assert process.wait(60) == 0
    assert os.listdir(megatrain.folder / "run/exports") == ["step-00000001"]
    assert megatrain.record("run/model")["step"] == 3


def test_the_final_export_waits_for_room(megatrain, set_free_bytes):
    set_free_bytes(10**9)
    with held_at_export(megatrain, "run/exports/step-00000003", "--export-every", 3) as (process, go_on):
        set_free_bytes(0)
        go_on()
        assert any("The run waits up to 5m 00s for room" in line for line in process.stderr)
        set_free_bytes(10**9)
        assert process.wait(60) == 0
    assert megatrain.record("run/model")["step"] == 3


def test_metrics_that_find_no_room_are_written_later(megatrain):
    metrics, aside = megatrain.folder / "run/metrics.jsonl", megatrain.folder / "aside"
    with megatrain.start(*megatrain.training(*ENDLESS, steps=10**6)) as process:
        read_until(process.stdout, "step ")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        metrics.rename(aside)
        metrics.symlink_to("/dev/full")
        process.send_signal(signal.SIGCONT)
        assert "metrics.jsonl: No space left on device; the run goes on" in process.stderr.readline()
        aside.rename(metrics)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert column(megatrain.metrics(), "step") == list(range(1, megatrain.checkpoints()[0] + 1))


@pytest.mark.parametrize("fate", ["moved", "removed"])
def test_a_run_writes_only_into_the_folder_that_it_locked(megatrain, fate):
    options = [*ENDLESS, *SMALL_STATE, "--save-every", 1, "--keep", 1]
    with megatrain.start(*megatrain.training(*options, steps=10**6)) as process:
        read_until(process.stdout, "saved")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if fate == "moved":
            (megatrain.folder / "run").rename(megatrain.folder / "run-2")
        else:
            shutil.rmtree(megatrain.folder / "run")
        megatrain.train("--stop-after", 1, "--seed", 1)
        second = megatrain.files("run")
        process.send_signal(signal.SIGCONT)
        assert any("run was moved or removed" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        output = process.stdout.read()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert megatrain.files("run") == second
    (checkpoint,) = megatrain.folder.glob("run-2/checkpoints/step-????????")
    step = int(checkpoint.name.removeprefix("step-"))
    megatrain.follow(f"{output.rstrip()} --stop-after {step + 1}")
    assert (megatrain.metrics("run-2")[-1]["step"], megatrain.files("run")) == (step + 1, second)


def test_what_a_kill_leaves_of_a_snapshot_is_removed(megatrain):
    megatrain.train("--export-every", 1, "--stop-after", 2)
    exports = megatrain.folder / "run/exports"
    (exports / "step-00000002").rename(exports / "step-00000002.partial-1")
    megatrain.train("--export-every", 1, "--resume")
    assert sorted(os.listdir(exports)) == ["step-00000001", "step-00000002", "step-00000003"]


@pytest.mark.parametrize("steps", [1, 3, 20])
@pytest.mark.parametrize("options", [[], ["--lora", 2], ["--clip", 0]], ids=["plain", "lora", "unclipped"])
def test_a_diverged_run_ends_with_status_4_and_no_export(megatrain, steps, options):
    megatrain.error(*megatrain.training("--lr", 3e38, "--warmup", 0, *options, steps=steps))
    assert megatrain.status == 4
    assert not {"model", "adapter"} & set(os.listdir(megatrain.folder / "run"))


def test_weights_that_are_not_finite_are_exported_in_no_way(megatrain):
    megatrain.train("--lr", 3e38, "--weight-decay", 1e3, "--warmup", 0, "--export-every", 1, "--stop-after", 1)
    assert "exports/step-00000001 was not written" in megatrain.stderr
    assert "infinite or NaN" in megatrain.error("export", "run", "--out", "out")
    assert (megatrain.status, list(megatrain.folder.glob("**/model.safetensors"))) == (4, [])


@pytest.mark.parametrize(("options", "kept"), [([], None), (["--save-every", 4], 4)], ids=["none", "one"])
def test_a_diverged_run_is_saved_if_it_has_no_checkpoint(megatrain, options, kept):
    message = megatrain.error(*megatrain.training("--lr", 1e38, "--warmup", 0, *options, steps=20))
    assert megatrain.checkpoints() == [kept or len(megatrain.metrics())]
    assert "The newest checkpoint is run/checkpoints/step-" in message
