"""Rows for added tokens, and --yarn. tests/reference compares both with transformers."""

import json
import shutil
from array import array

import pytest
from command_support import llmc_tokens, save_llama, tensor_entries

TOKENS = [*range(250, 259)] * 20
ADDED = {
    "tokenizer.json": {"added_tokens": [{"id": 3, "content": "<old>"}, {"id": 258, "content": "<new>"}]},
    "tokenizer_config.json": {"added_tokens_decoder": {"258": {"content": "<new>"}}},
    "added_tokens.json": {"<new>": 258},
}


def config_of(megatrain, folder="run/model"):
    return json.loads((megatrain.folder / folder / "config.json").read_text())


def table_of(weights):
    start, end = tensor_entries(weights)["model.embed_tokens.weight"]["data_offsets"]
    values = array("f", weights[8 + int.from_bytes(weights[:8], "little") :][start:end])
    return [list(values[at : at + 16]) for at in range(0, len(values), 16)]


@pytest.fixture
def extended(megatrain):
    """The options of a run on a model whose tokenizer has three tokens more than its table."""
    model = save_llama(megatrain.folder / "source")
    megatrain.write("source/added_tokens.json", json.dumps(ADDED["added_tokens.json"]))
    return {"model": model, "data": megatrain.write("tokens.bin", llmc_tokens(TOKENS, 16))}


@pytest.mark.parametrize("file", ADDED)
def test_added_tokens_get_rows_at_the_mean_of_the_old(megatrain, file):
    model = save_llama(megatrain.folder / "source")
    megatrain.write(f"source/{file}", json.dumps(ADDED[file]))
    assert "grown from 256 to 259" in megatrain("train", *model, "--steps", 0, "--export", "fp32", "--out", "run")
    old, new = table_of(megatrain.files("source")["model.safetensors"]), table_of(megatrain.weights())
    mean = pytest.approx([sum(column) / 256 for column in zip(*old, strict=True)], rel=1e-6)
    assert new == [*old, mean, mean, mean]
    assert config_of(megatrain)["vocab_size"] == 259
    assert megatrain.plan(*model)["params"] - megatrain.plan(*model, "--keep-vocabulary")["params"] == 3 * 16
    assert "grown" not in megatrain("plan", "--model", "run/model")


@pytest.mark.parametrize("tuning", [[], ["--lora", 2]], ids=["whole", "frozen"])
def test_a_grown_and_stretched_model_resumes_and_is_exported_from_its_checkpoint(megatrain, extended, tuning):
    options = ["--yarn", 2, "--save-every", 9, *tuning]
    megatrain.train(*options, "--out", "whole", **extended)
    assert ("token 256, token 257, token 258 are trained too" in megatrain.stdout) == bool(tuning)
    megatrain.train(*options, "--stop-after", 1, **extended)
    megatrain.follow(megatrain.stdout)
    assert megatrain.outcome() == megatrain.outcome("whole")
    megatrain("export", "run", "--out", "again")
    assert megatrain.files("again") == megatrain.files("whole/model")
    assert "--yarn was 2 and is now unset" in megatrain.error(*megatrain.training("--resume", *tuning, **extended))


def test_a_run_that_began_without_the_rows_resumes_without_them(megatrain, extended):
    megatrain.train("--keep-vocabulary", "--stop-after", 1, model=extended["model"])
    assert len(megatrain.train("--resume", model=extended["model"])) == 3
    assert config_of(megatrain)["vocab_size"] == 256


def test_a_longer_context_is_advised_recorded_and_then_no_cause_for_warning(megatrain):
    model = save_llama(megatrain.folder / "source")
    long = ["--seq-len", 200, "--batch-size", 1]
    megatrain.train(*long, model=model, steps=1)
    assert "more than the 64 positions" in megatrain.stderr
    assert "--yarn 4 " in megatrain.stderr
    (stretched,) = megatrain.train(*long, "--yarn", 4, model=model, steps=1)
    assert megatrain.stderr == ""
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    assert config_of(megatrain)["max_position_embeddings"] == 256
    assert scaling.items() <= config_of(megatrain)["rope_scaling"].items()

    megatrain("train", "--model", "run/model", "--yarn", 8, "--steps", 0, "--out", "further")
    assert config_of(megatrain, "further/model")["max_position_embeddings"] == 512

    shutil.rmtree(megatrain.folder / "source")
    (by_hand,) = megatrain.train(*long, model=save_llama(megatrain.folder / "source", rope_scaling=scaling), steps=1)
    assert (by_hand["loss"], megatrain.stderr) == (stretched["loss"], "")


def test_yarn_is_refused_where_positions_are_learnt_or_stretched_otherwise(megatrain):
    for preset in ("gpt2", "llama3.1-8b"):
        assert "--yarn: YaRN needs plain rotary positions" in megatrain.error("plan", "--preset", preset, "--yarn", 2)
    assert "--yarn: '0.5' is not a number of 1 or more" in megatrain.refusal("--yarn", 0.5)
    assert "--yarn: YaRN's factor must be from 1 to" in megatrain.refusal("--yarn", 1e30)
