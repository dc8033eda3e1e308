"""What a run on images trains, saves and exports. tests/reference has the numbers."""

import json
import shutil

import pytest
from command_support import BACKEND, TINY, Command, column, flip_byte, nanogpt_tokens, strict_json
from ranks_support import EXACT, check_refused_difference, check_same_run

from processor_files import VOCABULARY, picture, save_processor_files, token_keys

TEXT_MODEL = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
TEXT_MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 256}
TOWER = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"patch_size": 2, "image_size": 8}
CONFIG = {"model_type": "idefics3", "text_config": TEXT_MODEL, "vision_config": TOWER} | token_keys("idefics3")
PROJECTOR = "model.connector.modality_projection.proj.weight"
BATCH = ["--seq-len", 64, "--batch-size", 2, "--lr", 0.01, *EXACT]
UNSPLIT = ["--max-pixels", 64]


def chat(number, parts):
    question = {"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}
    return {"messages": [question, {"role": "assistant", "content": [{"type": "text", "text": f"No {number}"}]}]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A SmolVLM with random weights, and its data. The tests share its cache, so that each file is tokenized once."""
    megatrain = Command(tmp_path_factory.mktemp("towers"))
    megatrain.write("shape/config.json", json.dumps(CONFIG))
    save_processor_files(megatrain.folder / "shape")
    drawn = ["--model", "shape", "--from-scratch", "--unfreeze", "tower", *EXACT]
    megatrain("train", *drawn, "--backend", "cpu", "--steps", 0, "--no-sample", "--out", "drawn")
    records = [chat(number, [{"type": "image"}]) | {"images": [f"{number}.png"]} for number in range(6)]
    for number in range(6):
        picture(9, 13, number).save(megatrain.folder / f"{number}.png")
    megatrain.write("images.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    return megatrain.folder


@pytest.fixture
def parts(megatrain, files):
    megatrain.environment["XDG_CACHE_HOME"] = str(files / "cache")
    return {"model": ["--model", files / "drawn/model", *UNSPLIT], "data": files / "images.jsonl"}


def changed(megatrain, files, folder="run/model"):
    """The names of the tensors in which an export differs from the base."""
    base, tuned = (megatrain.tensors(f"{each}/model.safetensors") for each in (files / "drawn/model", folder))
    assert base.keys() == tuned.keys()
    return {name for name in base if base[name] != tuned[name]}


@pytest.mark.parametrize(
    "tuning",
    [
        ["--unfreeze", "tower", "--dtype", "bf16"],
        ["--lora", 2, "--lora-targets", "q_proj", "tower.v_proj", "--unfreeze", "projector"],
    ],
    ids=["tower", "lora"],
)
def test_a_run_that_trains_the_tower_resumes_exactly_and_is_exported_from_its_checkpoint(
    megatrain, files, parts, tuning
):
    megatrain.use_backend()
    options = [*BATCH, *tuning, "--backend", BACKEND]
    megatrain.train(*options, "--out", "whole", **parts)
    megatrain.train(*options, "--stop-after", 2, **parts)
    megatrain(*megatrain.training(*options, "--resume", "--save-every", 3, **parts))
    assert megatrain.outcome() == megatrain.outcome("whole")

    values = "model.vision_model.encoder.layers.0.self_attn.v_proj.weight"
    expected = {PROJECTOR, values, "model.text_model.layers.0.self_attn.q_proj.weight"}
    found = changed(megatrain, files)
    assert found == expected if "--lora" in tuning else found > expected
    megatrain("export", "run/checkpoints/step-00000003", "--out", "again")
    assert megatrain.files("again")["model.safetensors"] == megatrain.weights()
    if "--lora" not in tuning:
        return

    base = ["--model", files / "drawn/model", "--adapter", "run/adapter"]
    megatrain("export", *base, "--dtype", "fp32", "--out", "merged")
    assert megatrain.files("merged")["model.safetensors"] == megatrain.weights()
    assert "merged already" in megatrain.error("export", "--model", "merged", *base[2:], "--out", "twice")
    megatrain.write("text.bin", nanogpt_tokens(range(200)))
    shutil.rmtree(megatrain.folder / "run/checkpoints")
    assert "add --freeze tower" in megatrain.error(*megatrain.training("--out", "more", model=base, data="text.bin"))


def test_the_tower_is_frozen_by_default_also_on_two_ranks_and_exports_keep_the_size_of_images(megatrain, files, parts):
    megatrain.train(*BATCH, "--out", "alone", **parts)
    assert "frozen; --unfreeze projector" in megatrain.stdout
    assert {name.split(".")[1] for name in changed(megatrain, files, "alone/model")} == {"text_model", "weight"}
    assert json.loads(megatrain.files("alone/model")["preprocessor_config.json"])["do_image_splitting"] is False

    shutil.copytree(files / "drawn", megatrain.folder / "start")
    megatrain.train(*BATCH, "--gpus", 2, **parts)
    check_same_run(megatrain)


def test_ranks_whose_towers_differ_are_refused(megatrain, files):
    for folder in (megatrain.folder, megatrain.folder / "other"):
        shutil.copytree(files / "drawn/model", folder / "model")
    weights = megatrain.folder / "other/model/model.safetensors"
    content = weights.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    flip_byte(weights, header_end + json.loads(content[8:header_end])[PROJECTOR]["data_offsets"][0])
    training = megatrain.training(model=["--model", "model"], data=files / "images.jsonl")
    check_refused_difference(megatrain, "the tower is", *training)


def test_a_run_on_text_goes_without_the_tower_and_its_checkpoint_takes_images(megatrain, files, parts):
    megatrain.write("text.bin", nanogpt_tokens(range(200)))
    options = [*BATCH, "--lora", 2, "--lora-targets", "q_proj", "--save-every", 3]
    megatrain.train(*options, **parts | {"data": "text.bin"})
    assert "tower" not in strict_json((megatrain.folder / "run/checkpoints/step-00000003/origin.json").read_text())
    assert changed(megatrain, files) == {"model.text_model.layers.0.self_attn.q_proj.weight"}
    losses = [
        megatrain.evaluate("--model", model, "--data", parts["data"], *BATCH[:4], *EXACT, *UNSPLIT)["loss"]
        for model in ("run/checkpoints/step-00000003", "run/model")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_teacher_sees_the_images_too(megatrain, files, parts):
    """The two differ only in their towers, so the divergence is zero unless both are in use."""
    convolution = "model.vision_model.embeddings.patch_embedding.weight"
    tuning = ["--freeze", "*", "--unfreeze", "projector", convolution, "--optimizer", "adafactor"]
    megatrain.train(*BATCH, *tuning, "--lr", 1, "--out", "teacher", **parts)
    assert changed(megatrain, files, "teacher/model") == {PROJECTOR, convolution}
    distilling = [*BATCH, "--objective", "distill", "--teacher"]
    assert min(column(megatrain.train(*distilling, "teacher/model", "--lr", 0, **parts), "loss")) > 1e-6

    blind = json.loads(megatrain.files("teacher/model")["config.json"]) | {"vision_config": None}
    megatrain.write("teacher/model/config.json", json.dumps(blind))
    message = megatrain.error(*megatrain.training(*distilling, "teacher/model", "--out", "other", **parts))
    assert "which the teacher teacher/model does not take" in message


def test_what_cannot_train_a_tower_is_refused(megatrain, parts):
    megatrain.write("text.bin", nanogpt_tokens(range(200)))
    on_text = parts | {"data": "text.bin"}
    assert "has no images to learn from" in megatrain.refusal("--unfreeze", "projector", **on_text)
    assert "nothing but the tower is frozen" in megatrain.refusal("--unfreeze", "*.norm.*", **on_text)
    assert "'tower' names the whole tower" in megatrain.refusal("--unfreeze", "vision", **on_text)
    assert "tiny describes no vision model" in megatrain.error("plan", *TINY, "--image-tokens", 4)


def test_a_plan_counts_the_tower_and_the_images(megatrain):
    line = [
        "--preset",
        "qwen3.5-9b",
        "--layers",
        4,
        "--lora",
        16,
        "--gpu",
        "h100",
        "--seq-len",
        1024,
        "--batch-size",
        2,
    ]
    text, images = megatrain.plan(*line), megatrain.plan(*line, "--image-tokens", 300)
    names = ("tower_params", "image_tokens_per_step", "predicted_tower_seconds")
    assert [text[name] for name in names] == [0, 0, 0]
    assert (images["tower_params"], images["image_tokens_per_step"]) == (456_010_480, 600)
    assert 0 < images["predicted_tower_seconds"] < images["predicted_compute_seconds"]
    assert [images[name] for name in ("params", "trainable_params")] == [text["params"], text["trainable_params"]]
