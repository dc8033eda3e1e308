"""Nothing is removed or replaced that the program did not write."""

import os
import shutil
import subprocess

import pytest
from command_support import save_llama

PERMISSIONS = [[], ["--overwrite"], ["--resume"]]


def assert_refused_by_name(megatrain, name, *arguments):
    before = megatrain.files("run")
    message = megatrain.error(*arguments)
    assert name in message
    assert "--overwrite" not in message
    assert megatrain.files("run") == before


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("checkpoints/step-500/model.pt", "theirs", "checkpoints/step-500"),
        ("checkpoints/step-00000003/manifest.json", "{}", "checkpoints/step-00000003"),
        ("options.toml", "lr = 0.1", "options.toml"),
        ("options.toml", "# The options of a run of megatrain 0.1.0, copied and edited\nlr = 0.1", "options.toml"),
        ("run.json", '{"finished": true}', "run.json"),
        ("run.json/notes.txt", "mine", "run.json"),
        ("metrics.jsonl", '{"step": 1, "accuracy": 0.5}\n', "metrics.jsonl"),
        ("model/config.json", "{}", "model/config.json"),
    ],
)
def test_files_of_others_in_a_runs_place_are_refused_by_name(megatrain, file, content, named):
    megatrain.write(f"run/{file}", content)
    for permission in PERMISSIONS:
        assert_refused_by_name(megatrain, f"did not write run/{named},", *megatrain.training(*permission))


def test_a_runs_folder_does_not_make_the_files_in_it_the_runs(megatrain):
    megatrain.train("--stop-after", 1)
    config = megatrain.write("run/options.toml", "seed = 0")
    assert_refused_by_name(megatrain, config, *megatrain.training("--config", config, "--resume"))


def test_a_model_from_elsewhere_is_never_replaced(megatrain):
    megatrain.train("--save-every", 9)
    shutil.rmtree(megatrain.folder / "run/model")
    model = save_llama(megatrain.folder / "run/model")
    before = megatrain.files("run/model")
    weights = "run/model/model.safetensors"
    assert_refused_by_name(megatrain, weights, *megatrain.training("--overwrite", model=model))
    assert_refused_by_name(megatrain, weights, "export", "run", "--out", "run/model", "--overwrite")
    megatrain.train("--export", "none", model=model)
    assert megatrain.files("run/model") == before


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "additional_chat_templates/a.txt"])
def test_what_was_added_to_an_export_or_edited_there_is_not_lost(megatrain, name):
    megatrain.train("--save-every", 9)
    for file in (megatrain.folder / "run/model").iterdir():
        os.utime(file, (0, 0))
    file = megatrain.write(f"run/model/{name}", "{}")
    assert_refused_by_name(megatrain, file, *megatrain.training("--overwrite"))
    assert_refused_by_name(megatrain, file, "export", "run", "--out", "run/model", "--overwrite")


def test_a_copy_of_a_run_is_still_a_run(megatrain):
    megatrain.train("--out", "first")
    shutil.copytree(megatrain.folder / "first", megatrain.folder / "run", copy_function=shutil.copy)
    os.utime(megatrain.folder / "run/model/model.safetensors", (0, 0))
    megatrain.train("--seed", 1)
    assert megatrain.weights() != megatrain.weights("first")


def test_what_the_user_keeps_among_the_checkpoints_stays(megatrain):
    megatrain.train("--stop-after", 1, steps=4)
    own = [megatrain.write(f"run/checkpoints/{name}", "mine") for name in ("step-00000001/scores.json", "best.pt")]
    megatrain.train("--resume", "--stop-after", 2, "--keep", 1, steps=4)
    megatrain.train("--resume", steps=4)
    assert os.listdir(megatrain.folder / "run/checkpoints/step-00000001") == ["scores.json"]
    assert [(megatrain.folder / name).read_text() for name in own] == ["mine", "mine"]


def test_a_mount_point_is_refused_before_anything_is_written(megatrain):
    megatrain.train("--stop-after", 1)
    (megatrain.folder / "run/model").mkdir()

    def on_a_mount(*arguments):
        script = 'mount --bind run/model run/model && exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *map(str, arguments)]
        return subprocess.run(command, cwd=megatrain.folder, capture_output=True, text=True)

    if not shutil.which("unshare") or on_a_mount("true").returncode != 0:
        pytest.skip("this system allows no mounts in a namespace")
    before = megatrain.files("run")
    for arguments in (["export", "run", "--out", "run/model"], megatrain.training("--resume")):
        assert "run/model is a mount point" in on_a_mount(megatrain.program, *arguments).stderr
        assert megatrain.files("run") == before
    assert on_a_mount(megatrain.program, "export", "run", "--out", "run/model/inside").returncode == 0
