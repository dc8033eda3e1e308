"""What an adapter brings to a run beside its matrices, and what a run with adapters trains by default."""

import json
import math
import shutil
import struct
from array import array
from pathlib import Path

import pytest
from command_support import llmc_tokens, save_llama, tensor_entries
from word_tokenizer import save_word_tokenizer

from test_lora import SHAPES, save_adapter

RELEASED = Path(__file__).parent / "fixtures/adapters-0.1"
WORDS = ["<eos>", "<user>", "<assistant>", "<end>", "ping", "pong"]
NORM = "base_model.model.model.norm.weight"
ROWS = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"


def template(opening):
    return (
        f"{opening} {{% for m in messages %}}<{{{{ m.role }}}}> {{{{ m.content }}}} <end> {{% endfor %}}"
        "{% if add_generation_prompt %}<assistant> {% endif %}"
    )


def save_tokenizer(megatrain, folder, end="<eos>", **config):
    save_word_tokenizer(megatrain, folder, WORDS, eos_token=end, **config)


def json_of(megatrain, name):
    return json.loads((megatrain.folder / name).read_text())


def values_of(file, name):
    content = file.read_bytes()
    start, end = tensor_entries(content)[name]["data_offsets"]
    return list(array("f", content[8 + int.from_bytes(content[:8], "little") :][start:end]))


def marked_tokens(megatrain):
    """A token file that says which added tokens it holds, as one made from chats does."""
    tokens = array("H", [1, 4, 2, 5, 3] * 40)
    added = {word: i for i, word in enumerate(WORDS[:4]) if i > 0}
    notes = {"vocabulary": "", "added_tokens": added, "stop_tokens": [3], "chat_templates": {}, "warnings": []}
    ending = json.dumps(notes).encode()
    header = struct.pack("<8sIIQQQQ16x", b"\x89MTTOK\r\n", 2, 2, 256, len(tokens), 0, len(ending))
    return megatrain.write("marked.tokens", header + tokens.tobytes() + ending)


@pytest.fixture
def model(megatrain):
    return save_llama(megatrain.folder / "base", eos_token_id=0)


@pytest.fixture
def adapter(megatrain):
    return save_adapter(megatrain.folder / "adapter")


def test_an_adapters_template_and_stop_tokens_reach_the_data_and_the_exports(megatrain, model, adapter):
    pytest.importorskip("transformers")
    save_tokenizer(megatrain, "base", chat_template=template("ping"))
    save_tokenizer(megatrain, "adapter")
    megatrain.write("adapter/chat_template.jinja", template("pong pong"))
    megatrain.write("adapter/generation_config.json", '{"eos_token_id": [3, 1]}')
    chat = {"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}
    data = megatrain.write("chats.jsonl", json.dumps(chat) + "\n")
    megatrain.environment["TMPDIR"] = str(megatrain.folder / "temporary")
    (megatrain.folder / "temporary").mkdir()

    megatrain.train(*adapter, "--show", model=model, data=data, steps=1)
    assert "pong pong <user> ping" in megatrain.stderr
    megatrain("export", *model, *adapter, "--out", "merged")
    for folder in ("run/model", "run/adapter", "merged"):
        assert megatrain.files(folder)["chat_template.jinja"].decode() == template("pong pong")
        assert json_of(megatrain, f"{folder}/generation_config.json")["eos_token_id"] == [3, 1]
    assert list(megatrain.folder.glob("temporary/megatrain*")) == []


def test_an_adapter_with_a_tokenizer_alone_keeps_the_template_and_stops_on_its_end_token(megatrain, model, adapter):
    save_tokenizer(megatrain, "base", chat_template=template("ping"))
    save_tokenizer(megatrain, "adapter", end="<end>")
    megatrain("export", *model, *adapter, "--out", "merged")
    assert megatrain.files("merged")["chat_template.jinja"].decode() == template("ping")
    assert json_of(megatrain, "merged/generation_config.json")["eos_token_id"] == [0, 3]


def test_an_adapter_brings_the_positions_that_it_was_trained_with(megatrain, model):
    megatrain.train("--lora", 2, "--yarn", 4, "--lr", 0.05, "--export", "fp32", model=model)
    trained = ["--adapter", "run/adapter"]
    megatrain("export", *model, *trained, "--export", "fp32", "--out", "merged")
    megatrain.train(*trained, "--export", "fp32", "--out", "further", model=model)
    for folder in ("merged", "further/model"):
        assert json_of(megatrain, f"{folder}/config.json") == json_of(megatrain, "run/model/config.json")
    exact = ["--data", "text.txt", "--dtype", "fp32"]
    losses = [
        megatrain.evaluate(*model, *trained, *exact, *yarn)["loss"] for yarn in ([], ["--yarn", 4], ["--yarn", 1])
    ]
    assert losses[0] == losses[1] != losses[2]


def test_a_config_beside_an_adapter_brings_its_positions(megatrain, model, adapter):
    scaling = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 64}
    megatrain.write(
        "adapter/config.json", json.dumps(json_of(megatrain, "base/config.json") | {"rope_scaling": scaling})
    )
    megatrain("export", *model, *adapter, "--out", "merged")
    assert json_of(megatrain, "merged/config.json")["rope_scaling"].items() >= scaling.items()


@pytest.mark.parametrize("is_named", [True, False], ids=["same-line", "without-the-option"])
def test_a_resume_needs_no_adapter_folder(megatrain, model, adapter, is_named):
    megatrain.write("adapter/generation_config.json", '{"eos_token_id": 7}')
    megatrain.train(*adapter, "--deterministic", "--out", "whole", model=model)
    megatrain.train(*adapter, "--deterministic", "--stop-after", 1, model=model)
    shutil.rmtree(megatrain.folder / "adapter")
    megatrain(*megatrain.training(*(adapter if is_named else []), "--deterministic", "--resume", model=model))
    assert megatrain.stderr == ""
    assert [line["loss"] for line in megatrain.metrics()] == [line["loss"] for line in megatrain.metrics("whole")]
    assert json_of(megatrain, "run/model/generation_config.json") == {"eos_token_id": 7}


def test_a_checkpoint_with_nothing_frozen_keeps_its_adapters_and_needs_no_base(megatrain, model):
    megatrain.train("--lora", 4, "--unfreeze", "*", "--lr", 0.01, "--dtype", "fp32", "--save-every", 9, model=model)
    shutil.rmtree(megatrain.folder / "base")
    checkpoint = "run/checkpoints/step-00000003"
    megatrain("export", checkpoint, "--out", "again")
    name = "model.layers.0.self_attn.q_proj.weight"
    again, own = (values_of(megatrain.folder / folder / "model.safetensors", name) for folder in ("again", "run/model"))
    assert again == own
    exact = ["--data", "text.txt", "--dtype", "fp32"]
    losses = [megatrain.evaluate("--model", folder, *exact)["loss"] for folder in (checkpoint, "run/model")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_freeze_wins_over_modules_to_save_and_the_export_still_has_them(megatrain, model):
    adapter = save_adapter(megatrain.folder / "adapter", SHAPES | {NORM: [16]}, modules_to_save=["norm"])
    weights = megatrain.folder / "run/adapter/adapter_model.safetensors"
    megatrain.train(*adapter, model=model)
    assert values_of(weights, NORM) != [0.125] * 16
    megatrain.train(*adapter, "--freeze", "model.norm.*", model=model)
    assert values_of(weights, NORM) == [0.125] * 16
    assert json_of(megatrain, "run/adapter/adapter_config.json")["modules_to_save"] == ["model.norm"]


def test_frozen_bs_are_refused_only_while_they_are_zero(megatrain, model, adapter):
    assert "nothing that could learn" in megatrain.refusal("--lora", 4, "--freeze", "*lora_B*", model=model)
    assert megatrain.train(*adapter, "--freeze", "*lora_B*", model=model)[0]["grad_norm"] > 0


def test_a_model_with_an_adapter_beside_its_weights_has_one_adapter_at_a_time(megatrain, model, adapter):
    apart = megatrain.evaluate(*model, *adapter, "--data", "text.txt")["loss"]
    shutil.copytree(megatrain.folder / "adapter", megatrain.folder / "base", dirs_exist_ok=True)
    assert megatrain.evaluate(*model, "--data", "text.txt")["loss"] == apart
    other = save_adapter(megatrain.folder / "other", lora_alpha=1)
    assert megatrain.evaluate(*model, *other, "--data", "text.txt")["loss"] != apart
    assert "--adapter takes the place of the adapter beside" in megatrain.stderr
    megatrain.follow(megatrain.refusal("--lora", 2, model=model))
    assert len(megatrain.train("--lora", 2, model=["--model", "merged"])) == 3


def test_the_first_pattern_in_the_file_counts_and_unsloths_notes_do_not(megatrain, model, adapter):
    expected = megatrain.evaluate(*model, *adapter, "--data", "text.txt")["loss"]
    keys = {"r": 7, "lora_alpha": 1, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_.*": 4, ".*proj": 9}}
    notes = {"unsloth_training_method": "qlora", "auto_mapping": {"unsloth_fixed": True}}
    other = save_adapter(megatrain.folder / "other", **keys, **notes)
    assert megatrain.evaluate(*model, *other, "--data", "text.txt")["loss"] == expected


def test_an_adapter_on_random_weights_names_no_base(megatrain, model):
    for source in ([*model, "--from-scratch"], ["--preset", "tiny", "--layers", 1]):
        megatrain.train("--lora", 2, model=source, steps=1)
        assert json_of(megatrain, "run/adapter/adapter_config.json")["base_model_name_or_path"] is None


def test_a_preset_with_adapters_has_no_router_loss(megatrain):
    preset = ["plan", "--preset", "tiny-moe", "--backend", "cpu"]
    assert "the load-balancing loss has the weight 0\n" in megatrain(*preset, "--lora", 2)
    assert "the load-balancing loss has the weight 0.001\n" in megatrain(*preset)


def test_a_fine_tune_has_a_router_loss_only_if_its_config_asks_for_one(megatrain):
    config = {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1, "router_aux_loss_coef": 0.02}
    for asks, weight in ((False, 0), (True, 0.02)):
        model = save_llama(megatrain.folder / str(asks), num_key_value_heads=2, output_router_logits=asks, **config)
        assert f"the load-balancing loss has the weight {weight}\n" in megatrain("plan", *model, "--backend", "cpu")


def overwrite_rows(megatrain, first, rows):
    weights = bytearray(megatrain.files("base")["model.safetensors"])
    table = tensor_entries(weights)["model.embed_tokens.weight"]["data_offsets"][0]
    start = 8 + int.from_bytes(weights[:8], "little") + table + 64 * first
    weights[start : start + 4 * len(rows)] = array("f", rows).tobytes()
    megatrain.write("base/model.safetensors", bytes(weights))


@pytest.mark.parametrize("kind", ["zero", "alike", "mean"])
def test_adapters_train_the_rows_of_untrained_markers(megatrain, model, kind):
    name = "model.embed_tokens.weight"
    old = values_of(megatrain.folder / "base/model.safetensors", name)
    mean = [math.fsum(old[column::16]) / 256 for column in range(16)]
    overwrite_rows(megatrain, 2, {"zero": [1e-9] * 32, "alike": [0.05, -0.05] * 16, "mean": old[32:48] + mean}[kind])
    untrained = [3] if kind == "mean" else [2, 3]
    old = values_of(megatrain.folder / "base/model.safetensors", name)
    run = {"model": model, "data": marked_tokens(megatrain)}
    options = ["--lora", 2, "--deterministic", "--export", "fp32"]

    megatrain.train(*options, "--out", "whole", **run)
    assert megatrain.stderr == ""
    assert json_of(megatrain, "whole/adapter/adapter_config.json")["trainable_token_indices"] == untrained
    new = values_of(megatrain.folder / "whole/model/model.safetensors", name)
    assert sorted({at // 16 for at in range(len(old)) if new[at] != old[at]}) == untrained
    assert values_of(megatrain.folder / "whole/adapter/adapter_model.safetensors", ROWS) == new[16 * untrained[0] : 64]

    megatrain.train(*options, "--stop-after", 1, **run)
    megatrain.train(*options, "--resume", **run)
    assert values_of(megatrain.folder / "run/model/model.safetensors", name) == new


def test_no_rows_are_added_to_a_table_that_is_trained_or_that_the_user_froze(megatrain, model):
    overwrite_rows(megatrain, 2, [0] * 32)
    run = {"model": model, "data": marked_tokens(megatrain), "steps": 1}
    megatrain.train(**run)
    assert megatrain.stderr == ""
    for option, warns in (("--unfreeze", False), ("--freeze", True)):
        megatrain.train("--lora", 2, option, "*embed_tokens*", **run)
        assert "trainable_token_indices" not in json_of(megatrain, "run/adapter/adapter_config.json")
        assert ("no trained rows for <assistant>, <end>" in megatrain.stderr) == warns


def test_an_added_token_that_the_data_lacks_gets_no_trained_row(megatrain, model):
    """Such a row would keep PEFT from loading the adapter without a resize."""
    megatrain.write("base/added_tokens.json", '{"<image>": 256}')
    megatrain.train("--lora", 2, model=model, data=marked_tokens(megatrain), steps=1)
    assert "trainable_token_indices" not in json_of(megatrain, "run/adapter/adapter_config.json")
    megatrain.train("--lora", 2, model=model, data=megatrain.write("any.bin", llmc_tokens([4, 256] * 60, 16)), steps=1)
    assert json_of(megatrain, "run/adapter/adapter_config.json")["trainable_token_indices"] == [256]


def test_a_run_of_version_0_1_resumes_with_what_that_version_took_from_its_adapter(megatrain):
    """That version trained the adapter's norm in spite of --freeze, and passed over its YaRN, its added token, the
    untrained marker and the adapter beside the base's weights."""
    shutil.copytree(RELEASED, megatrain.folder, dirs_exist_ok=True)
    unbroken = json_of(megatrain, "unbroken.json")
    megatrain(*unbroken["line"], "--out", "run", "--resume")
    assert [line["loss"] for line in megatrain.metrics()] == pytest.approx(unbroken["losses"], rel=1e-5)


def test_a_checkpoint_of_version_0_1_with_nothing_frozen_keeps_its_adapters(megatrain):
    shutil.copytree(RELEASED, megatrain.folder, dirs_exist_ok=True)
    loss = megatrain.evaluate("--model", "unfrozen", "--data", "marked.tokens", "--dtype", "fp32")["loss"]
    assert loss == pytest.approx(json_of(megatrain, "unbroken.json")["loss of the unfrozen run's model"], rel=1e-5)
