"""N steps equal k steps, a resume and N - k steps. MEGATRAIN_BACKEND=cuda runs that on the GPU."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from command_support import BACKEND, TEXT, flip_byte, save_llama, tensor_types


@pytest.mark.parametrize("clip", [1, 0])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw-bf16", "adafactor"])
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(megatrain, optimizer, clip):
    megatrain.use_backend()
    ten_windows = megatrain.write("short.txt", TEXT[:161])  # Step 4 ends inside the second epoch.
    options = ["--backend", BACKEND, "--deterministic", "--optimizer", optimizer, "--clip", clip, "--seed", 5]
    options += ["--export", "fp32", "--resident-tiles", 2]
    megatrain.train(*options, "--out", "whole", data=ten_windows, steps=7)
    resumed = megatrain.training(*options, "--resume", data=ten_windows, steps=7)
    assert "starts afresh" in megatrain(*resumed, "--stop-after", 1)
    megatrain(*resumed, "--stop-after", 4)
    assert megatrain.checkpoints() == [1, 4]
    assert not (megatrain.folder / "run/model").exists()
    assert re.findall(r"^step (\d)/7", megatrain(*resumed), re.MULTILINE) == ["5", "6", "7"]
    assert megatrain.stderr == ""
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_a_run_of_version_1_can_be_exported_and_resumed(megatrain):
    """The fixture never changes. It also pins the notes, and the fingerprints of data and weights."""
    shutil.copytree(Path(__file__).with_name("fixtures") / "run-1", megatrain.folder / "run")
    megatrain("export", "run", "--out", "saved/model")
    values = megatrain.weights("saved")[-2 * 6320 :]
    assert hashlib.sha256(values).hexdigest() == "06e41dcb69ab3219f9950bd4607eff0c269e0580803810d69b3f0617c8bdbf39"
    model = save_llama(megatrain.folder / "source")
    (line,) = megatrain.train("--resume", "--deterministic", "--optimizer", "adafactor", "--lr", 0.005, model=model)
    assert (line["step"], line["loss"]) == (3, pytest.approx(5.59495, abs=1e-3))
    assert megatrain.stderr == "megatrain: warning: run/metrics.jsonl lacks 2 of the 2 steps so far\n"


def test_a_run_of_version_2_can_be_exported_and_resumed(megatrain):
    """The fixture never changes. Its base has moved, and it pins the fingerprint of the frozen weights."""
    shutil.copytree(Path(__file__).with_name("fixtures") / "run-2", megatrain.folder / "run")
    model = save_llama(megatrain.folder / "source")
    assert "name that model with --base" in megatrain.error("export", "run", "--out", "saved/model")
    megatrain("export", "run", "--base", "source", "--no-merge", "--out", "adapter")
    values = (megatrain.folder / "adapter/adapter_model.safetensors").read_bytes()[-4 * 64 :]
    assert hashlib.sha256(values).hexdigest() == "ce02b221574da76d704c8d7ea28d270e3f3250947ab5a15f7a20cbbf9aeb1904"
    (line,) = megatrain.train("--resume", "--lora", 2, "--lora-targets", "v_proj", "--lr", 0.05, model=model)
    assert (line["step"], line["loss"]) == (3, pytest.approx(5.54867, abs=1e-3))


def test_a_checkpoint_resumes_under_another_placement(megatrain):
    whole = megatrain.train("--dtype", "fp32", steps=5)
    megatrain.train("--dtype", "fp32", "--stop-after", 2, "--resident-tiles", 4, steps=5)
    moved = megatrain.train("--dtype", "fp32", "--resume", "--pure-streaming", "--threads", 1, steps=5)
    assert [line["loss"] for line in moved] == pytest.approx([line["loss"] for line in whole], rel=1e-5)


def test_a_deterministic_resume_keeps_the_plan_or_says_why_not(megatrain):
    def run(*options):
        output = megatrain(*megatrain.training("--deterministic", "--batch-size", 32, *options, steps=4))
        return re.search("^plan .*?(?=^device memory)", output, re.MULTILINE | re.DOTALL)[0]

    budget = megatrain.plan(*megatrain.training("--batch-size", 32)[1:])["gpu_bytes"] // 2
    tight = run("--stop-after", 1, "--gpu-memory", budget)
    assert run("--stop-after", 2, "--resume") == tight != run("--stop-after", 1, "--out", "roomy")
    assert run("--stop-after", 2, "--out", "roomy", "--resume", "--gpu-memory", budget) == tight
    assert "the checkpoint's plan cannot be used (the run does not fit" in megatrain.stderr
    assert "micro-batch 3" in run("--stop-after", 3, "--resume", "--micro-batch", 3)
    assert "override was none and is now --micro-batch 3" in megatrain.stderr


def test_changed_data_options_and_models_are_named(megatrain):
    megatrain.train("--stop-after", 2)
    before = megatrain.metrics()
    changes = {"--lr": 0.5, "--seed": 1, "--batch-size": 2, "--steps": 9, "--clip": 0, "--dtype": "fp32"}
    for option, value in changes.items():
        message = megatrain.error(*megatrain.training("--resume", option, value))
        assert re.search(f"{option} was \\S+ and is now {value}", message)
    assert "num_hidden_layers was 2 and is now 1" in megatrain.error(*megatrain.training("--resume", "--layers", 1))
    other_optimizer = megatrain.training("--resume", "--allow-changes", "--optimizer", "adafactor")
    assert "suits no other optimizer" in megatrain.error(*other_optimizer)
    assert "beyond this run's 1 step" in megatrain.error(*megatrain.training("--resume", "--allow-changes", steps=1))
    assert "--resume to go on" in megatrain.error(*megatrain.training())
    megatrain.write("text.txt", TEXT[:-1] + b"!")
    assert "--data was" in megatrain.error(*megatrain.training("--resume"))
    assert (megatrain.metrics(), megatrain.checkpoints()) == (before, [2])

    moved = megatrain.write("moved.txt", TEXT)
    metrics = megatrain.train("--resume", "--allow-changes", "--lr", 0, data=moved)
    assert (metrics[:2], metrics[2]["lr"]) == (before, 0)
    assert "--lr was" in megatrain.stderr
    assert "--data" not in megatrain.stderr


def test_a_model_is_known_by_its_weights_and_not_by_its_folder(megatrain):
    megatrain.train("--stop-after", 1, model=save_llama(megatrain.folder / "first"))
    other = save_llama(megatrain.folder / "other", spread=0.1)
    assert "--model was" in megatrain.error(*megatrain.training("--resume", model=other))
    assert len(megatrain.train("--resume", model=save_llama(megatrain.folder / "copy"))) == 3


def test_a_run_at_a_constant_rate_can_be_made_longer(megatrain):
    options = ["--lr-schedule", "constant", "--warmup", 1, "--save-every", 9]
    megatrain.train(*options, "--out", "whole", steps=4)
    megatrain.train(*options, steps=2)
    megatrain.train(*options, "--resume", steps=4)
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_metrics_have_each_step_once_after_a_torn_line(megatrain):
    options = ["--save-every", 2, "--keep", 9, "--eval-data", megatrain.write("held", TEXT[:99]), "--eval-every", 2]
    megatrain.train(*options, "--out", "whole", steps=5)
    first, second, third = megatrain.train(*options, "--stop-after", 3, steps=5)
    shutil.rmtree(megatrain.folder / "run/checkpoints/step-00000003")
    del second["eval_loss"]  # As a signal leaves it.
    lines = [json.dumps(first), "\0" * 9000, json.dumps(second), json.dumps(third), '{"step":4,"lo']
    megatrain.write("run/metrics.jsonl", "\n".join(lines))
    megatrain.train(*options, "--resume", steps=5)
    assert megatrain.outcome() == megatrain.outcome("whole")
    assert megatrain.checkpoints() == [2, 4, 5]


def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(megatrain):
    megatrain.train("--out", "whole", steps=6)
    megatrain.train("--save-every", 2, "--stop-after", 4, steps=6)
    flip_byte(megatrain.folder / "run/checkpoints/step-00000004/state-00001.safetensors", -1)
    output = megatrain(*megatrain.training("--resume", "--stop-after", 4, steps=6))
    assert "after step 2 of 6" in output
    assert megatrain.stderr.count("the checkpoint of step 4 is damaged") == 1
    megatrain.train("--resume", steps=6)
    assert (megatrain.stderr, megatrain.checkpoints()) == ("", [2, 4])
    assert megatrain.outcome() == megatrain.outcome("whole")

    shutil.rmtree(megatrain.folder / "run/model")
    for manifest in megatrain.folder.glob("run/checkpoints/*/manifest.json"):
        flip_byte(manifest, 100)
    assert "every checkpoint in" in megatrain.error(*megatrain.training("--resume", steps=6))
    assert len(megatrain.metrics()) == 6


def test_a_finished_run_is_left_alone(megatrain):
    metrics = megatrain.train()
    assert not (megatrain.folder / "run/checkpoints").exists()
    assert "nothing is left to do" in megatrain(*megatrain.training("--resume"))
    assert "holds an earlier run (--seed was 0" in megatrain.error(*megatrain.training("--resume", "--seed", 1))
    assert megatrain.metrics() == metrics


def test_an_option_that_the_notes_lack_had_its_default(megatrain):
    megatrain.train()
    record = json.loads((megatrain.folder / "run/run.json").read_text())
    del record["identity"]["--clip"]
    megatrain.write("run/run.json", json.dumps(record))
    assert "nothing is left to do" in megatrain(*megatrain.training("--resume"))
    assert "--clip was 1 and is now 2" in megatrain.error(*megatrain.training("--resume", "--clip", 2))


def test_what_a_killed_export_leaves_is_removed(megatrain):
    metrics, weights = megatrain.train("--save-every", 9), megatrain.weights()
    (megatrain.folder / "run/model").rename(megatrain.folder / "run/model.partial-1")
    assert megatrain.train("--resume") == metrics
    assert megatrain.weights() == weights
    assert not (megatrain.folder / "run/model.partial-1").exists()


def test_export_puts_back_what_a_killed_one_had_moved_away(megatrain):
    megatrain.train("--stop-after", 1)
    megatrain("export", "run", "--out", "shared/model")
    shared, weights = megatrain.folder / "shared", megatrain.weights("shared")
    megatrain.write("shared/model/notes.txt", "mine")
    shutil.copytree(shared / "model", shared / "model.partial-1", ignore=shutil.ignore_patterns("notes.txt"))
    (shared / "model").rename(shared / "model.being-replaced-1")
    megatrain.write("shared/.model.export-lock", "")

    assert "--overwrite" in megatrain.error("export", "run", "--out", "shared/model/")
    assert os.listdir(shared) == ["model"]
    assert (megatrain.weights("shared"), (shared / "model/notes.txt").read_text()) == (weights, "mine")


@pytest.mark.parametrize("verb", ["export", "train"])
def test_a_running_export_is_waited_for_and_left_alone(megatrain, verb):
    megatrain.train("--stop-after", 1)
    running = megatrain.folder / "run/model.partial-1"
    running.mkdir()
    (megatrain.folder / "link").symlink_to("run")
    arguments = megatrain.training("--resume") if verb == "train" else ["export", "run", "--out", "link/model"]
    with (megatrain.folder / "run/.model.export-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with megatrain.start(*arguments) as process:
            assert "waiting for another export" in process.stderr.readline()
            assert running.exists()
            lock.close()  # As a kill would.
            assert process.wait(60) == 0
    assert [path.name for path in megatrain.folder.glob("run/*model*")] == ["model"]


def test_a_new_run_removes_the_old_checkpoints_only_on_request(megatrain):
    megatrain.train("--save-every", 1, "--keep", 1)
    assert megatrain.checkpoints() == [3]
    megatrain.train("--stop-after", 1)
    assert megatrain.checkpoints() == [1]
    megatrain("train", "--config", "run/options.toml", "--resume")
    assert len(megatrain.metrics()) == 3


def test_export_gives_the_runs_own_model_without_its_source(megatrain):
    files = megatrain.files
    model = save_llama(megatrain.folder / "source", eos_token_id=7)
    (megatrain.folder / "source/additional_chat_templates").mkdir()
    for name in ("generation_config.json", "additional_chat_templates/tools.jinja"):
        megatrain.write(f"source/{name}", "{}")
    megatrain.train("--save-every", 2, model=model)
    shutil.rmtree(megatrain.folder / "source")
    megatrain("export", "run", "--out", "newest")
    assert files("newest") == files("run/model")
    assert len(files("newest")) == 7

    assert "--overwrite" in megatrain.error("export", "run", "--out", "newest")
    assert "is a checkpoint" in megatrain.error(
        "export", "run", "--out", "run/checkpoints/step-00000002", "--overwrite"
    )
    assert "no checkpoint in" in megatrain.error("export", "newest", "--out", "other")
    megatrain("export", "run/checkpoints/step-00000002", "--out", "earlier/model", "--export", "fp32")
    assert tensor_types(megatrain.weights("earlier")) == {"F32"}
    flip_byte(megatrain.folder / "run/checkpoints/step-00000003/state-00001.safetensors", 9000)
    assert "after step 2" in megatrain("export", "run", "--out", "again", "--export", "fp32")
    assert files("again") == files("earlier/model")
