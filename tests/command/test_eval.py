import importlib.util
import json
import math
import os

import pytest
from command_support import SMALL, TEXT, TINY, column, save_llama, strict_json, tensor_entries
from token_files import pairs_file, random_texts

WORDS = ["<unk>", "<end>", "<user>", "<assistant>", "ping", "pong", "tick", "tock"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def save_tokenizer(folder):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": word, "special": True, **flags} for i, word in enumerate(WORDS[:4])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def chat(question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": messages}) + "\n"


def test_equal_logits_give_the_vocabulary_as_perplexity(megatrain):
    model = save_llama(megatrain.folder / "model", vocabulary=300, spread=0)
    result = megatrain.evaluate(*model, "--data", "text.txt")
    windows, left_over = divmod(len(TEXT) - 1, 16)
    assert [result["loss"], result["perplexity"]] == pytest.approx([math.log(300), 300])
    assert [result["tokens"], result["cut_tokens"]] == [16 * windows, left_over]


def test_each_of_several_files_gets_a_line_and_the_last_line_covers_all(megatrain):
    # With its token table as the head, and a layer that adds next to nothing, this model expects "b" after "b".
    model = save_llama(megatrain.folder / "model", spread=0.002)
    contents = {"same.txt": "b" * 33, "half.txt": "b" * 9 + "cdefghij", "short.txt": "bcd"}
    names = [megatrain.write(name, content) for name, content in contents.items()]
    *lines, total = map(strict_json, megatrain("eval", *SMALL, *model, "--data", *names).splitlines())
    assert column(lines, "file") == names
    assert column(lines, "tokens") == [32, 16, 2]
    assert column(lines, "token_accuracy") == [1, 0.5, 0]
    assert lines[1] == pytest.approx({"file": "half.txt", **megatrain.evaluate(*model, "--data", "half.txt")})
    assert ("file" in total, total["tokens"], total["token_accuracy"]) == (False, 50, 0.8)
    assert total["loss"] == pytest.approx(sum(line["loss"] * line["tokens"] for line in lines) / 50)


def test_pairs_are_right_where_the_chosen_answer_is_likelier(megatrain):
    # With equal logits, the shorter answer is the likelier one.
    model = save_llama(megatrain.folder / "model", spread=0)
    pairs = [(b"1?", b"a", b"bc"), (b"2?", b"de", b"fgh"), (b"3?", b"i", b"jk"), (b"4?", b"lmn", b"o")]
    data = megatrain.write("pairs.tokens", pairs_file(pairs))
    result = strict_json(megatrain("eval", "--backend", "cpu", *model, "--data", data))
    assert [result[name] for name in ("pairs", "accuracy", "tokens")] == [4, 0.75, 7]
    assert (result["loss"], "reward_margin" in result) == (pytest.approx(math.log(256)), False)
    assert "pairs and other data" in megatrain.error("eval", *SMALL, *model, "--data", data, "text.txt")


def test_an_adapter_has_the_rewards_against_its_base_that_its_run_measured(megatrain):
    model = save_llama(megatrain.folder / "model")
    pairs = [(prompt, b"yes", b"no") for prompt in random_texts([5] * 12)]
    data, held_out = (megatrain.write(f"{at}.tokens", pairs_file(pairs[at : at + 6])) for at in (0, 6))
    shared = ["--dtype", "fp32", "--dpo-beta", 0.5]
    options = [
        "--objective",
        "dpo",
        "--lora",
        2,
        "--unfreeze",
        "*.embed_tokens.*",
        "--lr",
        0.01,
        "--eval-data",
        held_out,
    ]
    last = megatrain.train(*shared, *options, model=model, data=data)[-1]
    result = megatrain.evaluate(*shared, *model, "--adapter", "run/adapter", "--data", held_out)
    assert last["eval_reward_margin"] > 0.01
    assert [result["reward_margin"], result["reward_accuracy"], result["dpo_loss"]] == pytest.approx(
        [last["eval_reward_margin"], last["eval_reward_accuracy"], last["eval_loss"]], abs=1e-5
    )


def test_the_loss_is_the_mean_over_all_windows_however_they_are_batched(megatrain):
    data = megatrain.write("seven.txt", TEXT[: 7 * 16 + 1])
    (whole,) = megatrain.train("--dtype", "fp32", "--batch-size", 7, data=data, steps=1)
    for batch in (1, 3, 50):
        result = megatrain.evaluate(*TINY, "--dtype", "fp32", "--data", data, "--batch-size", batch)
        assert result["loss"] == pytest.approx(whole["loss"], rel=1e-6)


def test_a_checkpoint_has_the_loss_that_its_run_measured(megatrain):
    held_out = megatrain.write("held.txt", TEXT[:99])
    metrics = megatrain.train("--eval-data", held_out, "--eval-every", 1, "--save-every", 1, "--export", "none")
    for path, line in {"run": metrics[2], "run/checkpoints/step-00000002": metrics[1]}.items():
        assert megatrain.evaluate("--model", path, "--data", held_out)["loss"] == pytest.approx(line["eval_loss"])


def test_a_name_is_found_in_the_hugging_face_cache(megatrain):
    assert "hf download some/model" in megatrain.error("eval", "--model", "some/model", "--data", "text.txt")
    entry = megatrain.folder / "hub/models--some--model"
    by_path = save_llama(entry / "snapshots/abc")
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text("abc")
    expected = megatrain.evaluate(*by_path, "--data", "text.txt")
    assert megatrain.evaluate("--model", "some/model", "--data", "text.txt") == expected


def test_the_single_file_is_read_and_not_the_index_beside_it(megatrain):
    model = save_llama(megatrain.folder / "model")
    expected = megatrain.evaluate(*model, "--data", "text.txt")
    save_llama(megatrain.folder / "stale", spread=1)
    stale = megatrain.write("model/model-00001-of-00001.safetensors", megatrain.files("stale")["model.safetensors"])
    index = {"weight_map": dict.fromkeys(tensor_entries(megatrain.files("stale")["model.safetensors"]), stale[6:])}
    megatrain.write("model/model.safetensors.index.json", json.dumps(index))
    assert megatrain.evaluate(*model, "--data", "text.txt") == expected
    (megatrain.folder / "model/model.safetensors").unlink()
    assert megatrain.evaluate(*model, "--data", "text.txt")["loss"] > expected["loss"] + 1


def test_records_without_a_tokenizer_are_refused(megatrain):
    chats = megatrain.write("chats.jsonl", chat("ping", "pong"))
    assert "chats.jsonl holds records" in megatrain.error("eval", *SMALL, *TINY, "--data", chats)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="megatrain-prepare needs transformers")
def test_fine_tuning_on_chats(megatrain):
    model = save_llama(megatrain.folder / "model", vocabulary=len(WORDS))
    save_tokenizer(megatrain.folder / "model")
    # A short chat has 6 tokens and takes 5 places, so three fill a row but for one. 2 tokens are targets.
    short = chat("ping", "pong") * 12 + chat("tick", "tock") * 12
    chats = megatrain.write("chats.jsonl", short + chat("ping", "pong " * 30) + chat("ping " * 30, "pong"))

    reader, writer = os.pipe()
    os.close(reader)  # Tokenizing outlasts a reader that has gone, as training does.
    megatrain(*megatrain.training("--show", model=model, data=chats, steps=0), stdout=writer, stderr=writer)
    os.close(writer)

    before = megatrain.evaluate(*model, "--data", chats)
    assert before["tokens"] == 24 * 2 + 13
    options = ["--lr", 0.02, "--batch-size", 9, "--export", "fp32"]
    metrics = megatrain.train(*options, model=model, data=chats, steps=60)
    assert "is already tokenized" in megatrain.stderr
    assert "25 samples, 1 truncated, 1 dropped; 61 targets; 5.6% padding" in megatrain.stdout
    assert set(column(metrics, "tokens")) == {24 * 5 + 16}
    assert metrics[0]["loss"] == pytest.approx(before["loss"], rel=1e-3)
    assert metrics[-1]["loss"] < 0.1

    exported = megatrain.folder / "run/model"
    assert json.loads((exported / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    (tokens,) = (megatrain.folder / "cache/megatrain").glob("*.tokens")
    assert megatrain.evaluate("--model", exported, "--data", tokens)["loss"] <= metrics[-1]["loss"] + 1e-3
