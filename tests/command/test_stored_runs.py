"""Runs that a release began with its defaults, and stopped after step 2. The fixtures never change.

Each has its model and data, and in unbroken.json its command line and the metrics that the release gave without a stop.
"""

import json
import shutil
from pathlib import Path

import pytest
from command_support import flip_byte

FIXTURES = Path(__file__).with_name("fixtures")


def restore(megatrain, name):
    shutil.copytree(FIXTURES / f"defaults-{name}", megatrain.folder, dirs_exist_ok=True)
    return json.loads((FIXTURES / f"defaults-{name}" / "unbroken.json").read_text())


def assert_same_metrics(found, unbroken):
    assert len(found) == len(unbroken)
    for line, expected in zip(found, unbroken, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=2e-3)
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "0.1/gpt2",
        "0.1/mistral",
        "0.1/mixture-lora",
        "0.1/preset-lora",
        "0.1/gpt-oss-lora",
        "0.2/dpo-lora",
        "0.2/gpt-oss-lora",
    ],
)
def test_a_stored_run_resumes_by_the_line_that_began_it(megatrain, name):
    unbroken = restore(megatrain, name)
    line = [*unbroken["line"], "--no-sample", "--out", "run", "--resume"]
    if len(unbroken["metrics"]) > 3:  # The checkpoint that this version saves must keep the old values too.
        assert "after step 2 of" in megatrain(*line, "--stop-after", 3)
    megatrain(*line)
    assert_same_metrics(megatrain.metrics(), unbroken["metrics"])
    assert "nothing is left to do" in megatrain(*line)


def test_the_exports_of_a_finished_run_record_nothing_and_still_open(megatrain):
    unbroken = restore(megatrain, "0.1/mixture-lora")
    before = megatrain.files("finished/model")
    assert "nothing is left to do" in megatrain(*unbroken["line"], "--out", "finished", "--resume")
    assert megatrain.files("finished/model") == before

    (tokens,) = megatrain.folder.glob("cache/megatrain/chats.jsonl-4618900568330b13.tokens")

    def loss(*model):
        return json.loads(megatrain("eval", *model, "--data", tokens))["loss"]

    adapted = loss("--model", "base", "--adapter", "finished/adapter")
    assert loss("--model", "finished/model") == loss("--model", "finished") == pytest.approx(adapted, abs=0.01)
    assert adapted < loss("--model", "base")

    megatrain("train", "--model", "base", "--data", tokens, "--steps", 1, "--out", "finished", "--overwrite")
    assert megatrain.files("finished/model") != before
    assert not (megatrain.folder / "finished/adapter").exists()


def test_the_records_of_version_0_2_are_trusted(megatrain):
    """This pins the export record, the reference scores of version 2, and the fingerprints of weights and data."""
    unbroken = restore(megatrain, "0.2/dpo-lora")
    evaluation = ["eval", "--adapter", "run/best", "--data", "pairs.tokens"]
    megatrain(*evaluation, "--model", "base")
    shutil.copytree(megatrain.folder / "base", megatrain.folder / "other")
    flip_byte(megatrain.folder / "other/model.safetensors", -2)
    assert "was trained on base" in megatrain.error(*evaluation, "--model", "other")

    run = megatrain.record("run/best")["run"]
    assert "scores the data" not in megatrain(*unbroken["line"], "--out", "run", "--resume")
    assert (megatrain.record("run/model")["run"], megatrain.stderr) == (run, "")
    assert not (megatrain.folder / "run/best-earlier").exists()
