"""Every output records what it is, and only that record is trusted."""

import json
import os
import shutil

import pytest
from command_support import TEXT, flip_byte, save_llama

LONGER = ["--lr-schedule", "constant", "--warmup", 1]


@pytest.fixture
def base(megatrain):
    return save_llama(megatrain.folder / "base")


def loss(megatrain, *model):
    return megatrain.evaluate(*model, "--data", "text.txt")["loss"]


def test_each_way_out_gives_the_same_files_and_says_what_they_are(megatrain, base):
    options = ["--lora", 2, "--eval-data", megatrain.write("held.txt", TEXT[::-1]), "--keep-best", "--export-every", 3]
    metrics = megatrain.train(*options, "--save-every", 3, model=base)
    record = megatrain.record("run/adapter")
    assert (record["kind"], record["step"], record["base_name"]) == ("adapter", 3, "base")
    assert record["evaluation"]["loss"] == metrics[-1]["eval_loss"]
    assert record["initial_evaluation"]["loss"] == metrics[0]["initial_eval_loss"]
    assert megatrain.record("run/model") == record | {"kind": "model", "type": "bf16"}
    assert megatrain.files("run/best") == megatrain.files("run/exports/step-00000003") == megatrain.files("run/adapter")

    megatrain("export", "run", "--out", "from-checkpoint")
    megatrain("export", *base, "--adapter", "run/adapter", "--out", "from-adapter")
    shutil.rmtree(megatrain.folder / "run/checkpoints")
    megatrain("export", "run", "--out", "from-model")
    megatrain.train(*options, "--stop-after", 1, "--out", "resumed", model=base)
    megatrain.train(*options, "--resume", "--out", "resumed", model=base)
    for folder in ("from-checkpoint", "from-adapter", "from-model", "resumed/model"):
        assert megatrain.files(folder) == megatrain.files("run/model"), folder


def test_an_adapter_is_refused_on_another_base(megatrain, base):
    megatrain.train("--lora", 2, "--lr", 0.01, model=base)
    other = save_llama(megatrain.folder / "other", spread=0.06)
    adapter = ["--adapter", "run/adapter"]
    for verb, *rest in (["export", "--out", "out"], ["eval", "--data", "text.txt"], ["train", "--steps", 0]):
        assert "trained on base, and" in megatrain.error(verb, *other, *adapter, *rest)
    assert "merged already" in megatrain.error("export", "--model", "run/model", *adapter, "--out", "out")
    megatrain("export", *other, *adapter, "--out", "out", "--allow-other-base")
    assert megatrain.record("out")["base_name"] == "other"
    shutil.copytree(megatrain.folder / "base", megatrain.folder / "copy")
    assert loss(megatrain, "--model", "copy", *adapter) == loss(megatrain, *base, *adapter)


def test_an_adapter_of_random_weights_is_refused_on_the_pretrained_ones(megatrain, base):
    megatrain.train("--from-scratch", "--lora", 2, model=base)
    message = megatrain.error("export", *base, "--adapter", "run/adapter", "--out", "out")
    assert "trained on random weights from seed 0" in message
    megatrain("train", *base, "--from-scratch", "--steps", 0, "--out", "start")
    megatrain("export", "--model", "start/model", "--adapter", "run/adapter", "--out", "out")
    assert megatrain.weights() == (megatrain.folder / "out/model.safetensors").read_bytes()


def test_a_change_in_the_last_bit_of_one_weight_is_noticed(megatrain, base):
    megatrain.train("--stop-after", 1, model=base)
    file = megatrain.folder / "base/model.safetensors"
    flip_byte(file, len(file.read_bytes()) - 4 * 3000)  # Within the embedding, and far from its start.
    assert "--model was weights with" in megatrain.error(*megatrain.training("--resume", model=base))


def test_the_weights_behind_adapter_are_part_of_the_run(megatrain, base):
    for name, seed in (("start", 0), ("other", 1)):
        megatrain.train("--lora", 2, "--seed", seed, "--out", name, model=base, steps=1)
    megatrain.train("--adapter", "start/adapter", "--stop-after", 1, model=base)
    resumed = megatrain.training("--resume", model=base)
    assert "--adapter was weights with" in megatrain.error(*resumed, "--adapter", "other/adapter")


@pytest.mark.parametrize(("start", "options"), [("model", []), ("adapter", ["--lora", 2])])
def test_a_run_that_replaced_its_start_is_not_trained_twice(megatrain, base, start, options):
    megatrain.train(*options, model=base, steps=1)
    model = ["--model", "run/model"] if start == "model" else [*base, "--adapter", "run/adapter"]
    megatrain.train(model=model, steps=2)
    weights = megatrain.weights()
    megatrain.train("--resume", model=model, steps=2)
    assert ("nothing is left to do" in megatrain.stdout, megatrain.weights()) == (True, weights)


def test_configs_are_compared_both_ways_and_by_meaning(megatrain):
    shape = {"model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    shape |= {"moe_intermediate_size": 8}
    model = ["--model", "shape", "--from-scratch"]
    megatrain.write("shape/config.json", json.dumps(shape | {"norm_topk_prob": True, "attention_bias": False}))
    megatrain.train("--stop-after", 1, model=model)
    megatrain.write("shape/config.json", json.dumps(shape))
    message = megatrain.error(*megatrain.training("--resume", model=model))
    assert "norm_topk_prob was true and is now false. " in message
    megatrain.write("shape/config.json", json.dumps(shape | {"norm_topk_prob": True, "use_cache": False}))
    assert len(megatrain.train("--resume", model=model)) == 3


def test_the_best_weights_are_known_without_the_metrics(megatrain):
    options = ["--eval-data", megatrain.write("unlike.txt", b"#$%&" * 40), "--eval-every", 1, "--keep-best"]
    megatrain.train(*options, "--lr", 0.01, "--stop-after", 2)
    best, record = megatrain.files("run/best"), megatrain.record("run/best")
    (megatrain.folder / "run/metrics.jsonl").unlink()
    (last,) = megatrain.train(*options, "--lr", 0.01, "--resume")
    assert last["eval_loss"] > record["evaluation"]["loss"]
    assert (megatrain.files("run/best"), f"run/best, of step {record['step']} " in megatrain.stdout) == (best, True)


@pytest.mark.parametrize("cause", ["other data", "another run"])
def test_best_weights_that_cannot_be_compared_are_set_aside(megatrain, cause):
    megatrain.write("like.txt", TEXT[7:200].replace(b"ten", b"two"))
    megatrain.write("unlike.txt", b"#$%&" * 40)
    options = ["--keep-best", "--eval-every", 1, "--lr", 0.01]
    held_out = "like.txt" if cause == "other data" else "unlike.txt"
    megatrain.train(*options, "--eval-data", held_out, "--stop-after", 2)
    if cause == "another run":
        megatrain.train(*options, "--eval-data", "unlike.txt", "--lr", 0, "--out", "other")
        shutil.copytree(megatrain.folder / "other/best", megatrain.folder / "run/best", dirs_exist_ok=True)
    earlier = megatrain.files("run/best")
    megatrain.train(*options, "--eval-data", "unlike.txt", "--resume")
    assert megatrain.files("run/best-earlier") == earlier
    record = megatrain.record("run/best")
    assert record["evaluation"]["loss"] > megatrain.record("run/best-earlier")["evaluation"]["loss"]
    assert f"run/best, of step {record['step']} " in megatrain.stdout


def test_a_finished_run_is_known_by_its_export_alone(megatrain, base):
    megatrain.train(model=base)
    (megatrain.folder / "run/run.json").unlink()
    assert "nothing is left to do" in megatrain(*megatrain.training("--resume", model=base))
    assert "holds an earlier run" in megatrain.error(*megatrain.training("--resume", "--seed", 1, model=base))


def test_a_stale_or_missing_model_is_merged_from_the_finished_adapter(megatrain, base):
    options = [*LONGER, "--lora", 2, "--lr", 0.01]
    megatrain.train(*options, "--out", "whole", model=base, steps=5)
    megatrain.train(*options, "--save-every", 2, model=base, steps=2)
    megatrain.train(*options, "--resume", "--no-merge", model=base, steps=5)
    assert loss(megatrain, "--model", "run") == loss(megatrain, *base, "--adapter", "whole/adapter")
    megatrain.train(*options, "--resume", model=base, steps=5)
    assert ("\nstep " in megatrain.stdout, megatrain.weights()) == (False, megatrain.weights("whole"))


@pytest.mark.parametrize("damage", ["truncated", "flipped", "foreign"])
def test_a_model_that_is_not_as_it_was_written_is_exported_again(megatrain, base, damage):
    megatrain.train("--save-every", 3, model=base)
    files, file = megatrain.files("run/model"), megatrain.folder / "run/model/model.safetensors"
    if damage == "truncated":
        os.truncate(file, 2000)
    elif damage == "flipped":
        flip_byte(file, -1)
    else:
        megatrain.train("--lr", 0.1, "--out", "other", model=base)
        shutil.copytree(megatrain.folder / "other/model", file.parent, dirs_exist_ok=True)
    megatrain.train("--resume", model=base)
    assert megatrain.files("run/model") == files


def test_a_run_stands_for_its_newest_weights(megatrain, base):
    megatrain.train("--lr", 0.01, "--stop-after", 1, model=base)
    assert loss(megatrain, "--model", "run") == loss(megatrain, "--model", "run/checkpoints/step-00000001")
    megatrain.train("--lr", 0.01, "--resume", model=base)
    assert megatrain.checkpoints() == [1]
    finished = loss(megatrain, "--model", "run/model")
    assert loss(megatrain, "--model", "run") == finished
    megatrain("export", "run", "--out", "newest")
    assert megatrain.files("newest") == megatrain.files("run/model")
    options = ["--eval-data", megatrain.write("held.txt", TEXT[::-1]), "--out", "next"]
    (line,) = megatrain.train(*options, model=["--model", "run"], steps=1)
    assert line["initial_eval_loss"] == megatrain.evaluate("--model", "run/model", "--data", "held.txt")["loss"]


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("run/model", ["--lora", 2]),
        ("run", ["--freeze", "*embed*"]),
        ("run/exports/step-00000001", ["--export-every", 1]),
        ("run/best", ["--keep-best", "--eval-split", 2]),
    ],
)
def test_an_output_never_replaces_what_the_run_needs(megatrain, base, start, options):
    megatrain.train("--export-every", 1, "--keep-best", "--eval-split", 2, model=base, steps=1)
    before = megatrain.files("run")
    assert "would replace run/" in megatrain.error(
        *megatrain.training("--overwrite", *options, model=["--model", start])
    )
    assert (megatrain.status, megatrain.files("run")) == (2, before)
    megatrain.train("--lora", 2, "--no-merge", model=["--model", start], steps=1)  # This replaces none, and spares it.
    assert loss(megatrain, "--model", "run") < 6


def test_export_never_replaces_the_base(megatrain, base):
    megatrain.train("--out", "first", model=base, steps=1)
    model, before = ["--model", "first/model"], megatrain.files("first/model")
    megatrain.train("--lora", 2, "--save-every", 3, model=model)
    for source in (["run"], [*model, "--adapter", "run/adapter"]):
        assert "would replace" in megatrain.error("export", *source, "--out", "first/model", "--overwrite")
    assert megatrain.files("first/model") == before


def test_an_earlier_run_goes_whole_and_its_model_last(megatrain, base):
    snapshots = ["--keep-best", "--eval-split", 2, "--export-every"]
    megatrain.train(*snapshots, 1, model=base)
    earlier = megatrain.files("run/model")
    options = ["--lora", 2, "--no-merge", *snapshots, 2]
    megatrain.train(*options, "--stop-after", 1, model=base)
    assert megatrain.files("run/model") == earlier
    assert not {"best", "exports"} & set(os.listdir(megatrain.folder / "run"))
    megatrain.train(*options, "--resume", model=base)
    assert os.listdir(megatrain.folder / "run/exports") == ["step-00000002"]
    assert megatrain.files("run/best") == megatrain.files("run/adapter")
    assert not (megatrain.folder / "run/model").exists()


def test_a_new_run_over_a_finished_one_takes_none_of_its_values(megatrain, base):
    line = ["train", *base, "--data", "text.txt", "--steps", 1, "--no-sample", "--resume", "--overwrite"]
    megatrain(*line, "--out", "run", "--seq-len", 7, "--lr", 0.1)
    for out in ("run", "fresh"):
        megatrain(*line, "--out", out)
    assert megatrain.outcome() == megatrain.outcome("fresh")
