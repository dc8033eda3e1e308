"""Adapters and frozen weights: plans, checkpoints and refusals. MEGATRAIN_BACKEND=cuda resumes on the GPU."""

import json
import math
import struct

import pytest
from command_support import BACKEND, save_llama

GIB = 2**30
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
SHAPES = {f"{Q_PROJ}.lora_A.weight": [2, 16], f"{Q_PROJ}.lora_B.weight": [16, 2]}


def save_adapter(folder, shapes=SHAPES, **changes):
    """Of rank 2, for `save_llama`'s model."""
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [size, size := size + 4 * math.prod(shape)]}
    encoded = json.dumps(header).encode()
    folder.mkdir()
    values = struct.pack("<f", 0.125) * (size // 4)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + values)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return ["--adapter", folder]


def stored_bytes(folder):
    """Of the tensors in a folder's files, without the headers."""
    contents = [file.read_bytes() for file in folder.glob("*.safetensors")]
    return sum(len(content) - 8 - struct.unpack_from("<Q", content)[0] for content in contents)


@pytest.fixture
def model(megatrain):
    return save_llama(megatrain.folder / "base")


@pytest.mark.parametrize(
    ("trained", "parameters"),
    [
        (["--lora", 2], 4 * 2 * (16 + 16) + 3 * 2 * (16 + 24)),
        (["--lora", 2, "--lora-targets", "k_proj", "--unfreeze", "model.norm.*", "--pure-streaming"], 2 * 32 + 16),
        (["--freeze", "*", "--unfreeze", "*.k_proj.*", "--clip", 0], 16 * 16),
    ],
    ids=["lora", "lora-and-a-norm", "frozen"],
)
def test_a_resume_is_exact_from_a_checkpoint_of_what_is_trained(megatrain, model, trained, parameters):
    megatrain.use_backend()
    options = ["--backend", BACKEND, "--deterministic", "--lr", 0.01, "--export", "fp32", *trained]
    megatrain.train(*options, "--out", "whole", model=model, steps=5)
    megatrain.train(*options, "--stop-after", 2, model=model, steps=5)
    # The weight and AdamW's two moments, in fp32.
    assert stored_bytes(megatrain.folder / "run/checkpoints/step-00000002") == 12 * parameters
    assert megatrain.plan(*model, "--backend", "cpu", *trained)["trainable_params"] == parameters

    megatrain(*megatrain.training(*options, "--resume", model=model, steps=5))
    assert megatrain.stderr == ""
    assert megatrain.outcome() == megatrain.outcome("whole")
    if "--lora" in trained:
        resumed, whole = (megatrain.folder / out / "adapter/adapter_model.safetensors" for out in ("run", "whole"))
        assert resumed.read_bytes() == whole.read_bytes()


def test_random_frozen_weights_are_drawn_again_for_a_resume(megatrain):
    options = ["--deterministic", "--lora", 2, "--seed", 3]
    megatrain.train(*options, "--out", "whole")
    megatrain.train(*options, "--stop-after", 1)
    megatrain.train(*options, "--resume")
    assert megatrain.outcome() == megatrain.outcome("whole")


def test_a_resume_and_an_export_notice_other_base_weights(megatrain, model):
    megatrain.train("--lora", 2, "--stop-after", 1, model=model)
    weights = megatrain.folder / "base/model.safetensors"
    original = weights.read_bytes()
    weights.write_bytes(original[:-4] + struct.pack("<f", 3))
    for leniency in ([], ["--allow-changes"]):
        assert "weights" in megatrain.error(*megatrain.training("--lora", 2, "--resume", *leniency, model=model))
    assert "weights" in megatrain.error("export", "run", "--out", "merged")
    assert (megatrain.checkpoints(), (megatrain.folder / "merged").exists()) == ([1], False)
    weights.write_bytes(original)
    assert len(megatrain.train("--lora", 2, "--resume", model=model)) == 3


@pytest.mark.parametrize(
    "change", [["--lora", 3], ["--lora-alpha", 9], ["--lora-targets", "q_proj"], ["--unfreeze", "*norm*"]], ids=str
)
def test_a_resume_names_another_choice_of_what_is_trained(megatrain, model, change):
    megatrain.train("--lora", 2, "--stop-after", 1, model=model)
    assert change[0] in megatrain.error(*megatrain.training("--lora", 2, *change, "--resume", model=model))


def test_no_merge_leaves_out_the_model(megatrain, model):
    megatrain.train("--lora", 2, "--no-merge", model=model)
    assert (megatrain.folder / "run/adapter/adapter_config.json").exists()
    assert not (megatrain.folder / "run/model").exists()


def test_the_adapter_that_the_refusals_spoil_is_sound(megatrain, model):
    adapter = save_adapter(megatrain.folder / "adapter")
    losses = [megatrain.evaluate(*model, *given, "--data", "text.txt")["loss"] for given in ([], adapter)]
    assert losses[0] != losses[1]
    assert len(megatrain.train(*adapter, model=model)) == 3


A, B = SHAPES
BAD_ADAPTERS = {
    "missing": ({A: [2, 16]}, {}, ["q_proj.lora_B"]),
    "extra": (SHAPES | {A.replace("q_proj", "k_proj"): [2, 16]}, {}, ["k_proj.lora_A"]),
    "misshapen": (SHAPES | {B: [2, 16]}, {}, ["q_proj.lora_B"]),
    "another-rank": (SHAPES, {"r": 4}, ["q_proj.lora_"]),
    "a-wider-model": ({A: [2, 32], B: [32, 2]}, {}, ["q_proj.lora_", "32", "16"]),
    "a-deeper-model": (SHAPES | {name.replace(".0.", ".1."): SHAPES[name] for name in SHAPES}, {}, ["layers.1"]),
    "another-family": (SHAPES, {"target_modules": ["c_attn"]}, ["c_attn"]),
    "another-rank-by-pattern": (SHAPES, {"rank_pattern": {"q_proj": 4}}, ["q_proj.lora_"]),
    "no-pattern": (SHAPES, {"alpha_pattern": {"(q_proj": 4}}, ["alpha_pattern", "(q_proj"]),
    "no-rows": (SHAPES, {"trainable_token_indices": [3]}, ["trainable_tokens_delta"]),
    "another-method": (SHAPES, {"peft_type": "IA3"}, ["IA3"]),
}
OTHER_MATHEMATICS = {
    "use_dora": True,
    "lora_bias": True,
    "layer_replication": [[0, 1], [0, 1]],
    "alora_invocation_tokens": [3],
    "target_parameters": ["mlp.up_proj.weight"],
    "init_lora_weights": "pissa",  # Its adapter is for other base weights, which PEFT works out as it loads.
}
BAD_ADAPTERS |= {key: (SHAPES, {key: value}, [key]) for key, value in OTHER_MATHEMATICS.items()}


@pytest.mark.parametrize("name", BAD_ADAPTERS)
def test_an_adapter_that_does_not_suit_is_refused_by_name(megatrain, model, name):
    shapes, changes, words = BAD_ADAPTERS[name]
    adapter = save_adapter(megatrain.folder / "adapter", shapes, **changes)
    messages = [
        megatrain.refusal(*adapter, model=model),
        megatrain.error("eval", *model, *adapter, "--backend", "cpu", "--seq-len", 16, "--data", "text.txt"),
        megatrain.error("export", *model, *adapter, "--out", "merged"),
    ]
    assert [(word, message) for message in messages for word in words if word not in message] == []
    assert not (megatrain.folder / "merged").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--lora", 2, "--lora-targets", "q_proj", "query"], ["query"]),
        (["--lora", 2, "--lora-targets", "lm_head"], ["lm_head", "tied"]),
        (["--freeze", "*.mlp.*", "*.experts.*"], ["*.experts.*"]),
        (["--lora", 2, "--unfreeze", "*.router.*"], ["*.router.*"]),
        (["--freeze", "*"], ["--freeze"]),
        (["--lora-alpha", 4], ["--lora"]),
        (["--adapter", "nowhere"], ["nowhere"]),
    ],
    ids=str,
)
def test_a_choice_that_trains_nothing_is_refused_by_name(megatrain, model, options, words):
    message = megatrain.refusal(*options, model=model)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("preset", "gpu", "host", "adapters"), [("qwen3-8b", 8, 24, 43_646_976), ("qwen3-32b", 23, 58, 134_217_728)]
)
def test_large_models_fit_small_machines(megatrain, preset, gpu, host, adapters):
    machine = ["--backend", "cuda", "--gpu-memory", f"{gpu}GiB", "--host-memory", f"{host}GiB"]
    plan = megatrain.plan("--preset", preset, "--lora", 16, "--seq-len", 2048, "--batch-size", 8, *machine)
    assert (plan["fits"], plan["tokens_per_step"], plan["trainable_params"]) == (True, 16_384, adapters)
    assert (plan["gpu_bytes"] <= gpu * GIB, plan["host_bytes"] <= host * GIB, plan["disk_bytes"]) == (True, True, 0)
    assert plan["active_params"] == plan["params"]
    assert 12 * adapters <= plan["checkpoint_bytes"] < 13 * adapters


def test_without_adapters_all_parameters_are_trained(megatrain):
    plan = megatrain.plan("--preset", "gpt2", "--backend", "cuda")
    assert plan["trainable_params"] == plan["active_params"] == plan["params"] == 124_439_808
