"""What a run takes from its data beside the tokens, and data that does not suit it."""

import gzip
import importlib.util
import json
import os
import struct
from array import array

import pytest
from command_support import TEXT, sample_tokens, save_llama
from word_tokenizer import save_word_tokenizer

WORDS = ["<eos>", "<user>", "<assistant>", "<end>", "ping", "pong", "Friday", "Saturday", "Sunday", "Thursday"]
DATED = (
    "{{ strftime_now('%A') }} {% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
needs_prepare = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="tokenizes")


def base_model(megatrain, name="model", words=WORDS):
    """Its tokenizer has the markers of a chat, but no template, and generation stops only on <eos>."""
    model = save_llama(megatrain.folder / name, vocabulary=len(WORDS), eos_token_id=0)
    save_word_tokenizer(megatrain, name, words, eos_token="<eos>")
    return model


def field_hash(*fields):
    state = 0xCBF29CE484222325
    for byte in b"".join(b"%d:%b" % (len(field), field) for field in fields):
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return f"{state:016x}"


def token_file(words=WORDS, version=2, **notes):
    """A stream of the first six tokens, as docs/formats.md describes it."""
    tokens = array("H", list(range(6)) * 40)
    text = b""
    if version == 2:
        vocabulary = field_hash(*(f"{id_} {word}".encode() for id_, word in enumerate(words)))
        empty = {"added_tokens": {}, "stop_tokens": [], "chat_templates": {}, "warnings": []}
        text = json.dumps({"vocabulary": vocabulary, **empty, **notes}).encode()
    header = struct.pack("<8sIIQQQQ16x", b"\x89MTTOK\r\n", version, 2, len(words), len(tokens), 0, len(text))
    return header + tokens.tobytes() + text


def chat_files(megatrain, folder):
    files = megatrain.files(folder)
    return files["chat_template.jinja"].decode(), json.loads(files["generation_config.json"])["eos_token_id"]


@needs_prepare
def test_chats_give_the_export_their_template_and_stops_on_any_day_and_from_the_cache(megatrain):
    model = base_model(megatrain)
    data = megatrain.write("chats.jsonl", '{"q": "ping", "answer": "pong"}\n' * 20 + "7\n")
    template = megatrain.write("turns.jinja", DATED)
    options = ["--chat-template", template, "--field", "instruction=q", "--skip-invalid"]
    warning = "warning: skipped a record: a record must be an object, not 7 (at chats.jsonl, line 21)\n"

    megatrain.environment["TZ"] = "UTC+12"
    megatrain.train(*options, "--stop-after", 2, "--show", "--show-count", 1, model=model, data=data)
    assert megatrain.stderr.count('trained " pong <end>"') == megatrain.stderr.count(warning) == 1
    megatrain("export", "run", "--out", "early")
    assert chat_files(megatrain, "early") == (DATED, [0, 3])

    megatrain.train(*options, "--out", "whole", model=model, data=data)
    assert "is already tokenized" in megatrain.stderr
    assert megatrain.stderr.count(warning) == 1
    assert "untrained" not in megatrain.stderr
    assert "end with <end> (3), on which the export stops generation" in megatrain.stdout
    assert chat_files(megatrain, "whole/model") == (DATED, [0, 3])

    (tokens,) = megatrain.folder.glob("cache/megatrain/*.tokens")
    megatrain.train("--out", "given", model=model, data=tokens)
    assert megatrain.files("given/model") == megatrain.files("whole/model")

    megatrain.environment |= {"TZ": "UTC-12", "XDG_CACHE_HOME": str(megatrain.folder / "other cache")}
    megatrain("train", "--config", "../run/options.toml", "--resume", cwd=megatrain.folder / "model")
    assert megatrain.outcome() == megatrain.outcome("whole")

    megatrain.write(template, "{{ raise_exception('not from the cache') }}")
    assert "gave the cause above" in megatrain.error("eval", *model, "--data", data, *options)
    assert "not from the cache" in megatrain.stderr


def test_tokens_of_another_tokenizer_are_refused_or_doubted(megatrain):
    model = base_model(megatrain)
    swapped = [*WORDS[:4], "pong", "ping", *WORDS[6:]]
    other = megatrain.write("other.tokens", token_file(swapped))
    assert "other.tokens was made with another tokenizer" in megatrain.refusal(model=model, data=other)
    added = megatrain.write("added.tokens", token_file(added_tokens={"<think>": 5}))
    assert "does not have <think> as token 5" in megatrain.refusal(model=model, data=added)
    assert "were made with different tokenizers" in megatrain.refusal("--data", other, data=added)
    damaged = megatrain.write("damaged.tokens", token_file(warnings=7))
    assert "damaged.tokens is damaged" in megatrain.refusal(model=model, data=damaged)

    megatrain.evaluate(*model, "--data", megatrain.write("old.tokens", token_file(WORDS[:6], version=1)))
    assert "old.tokens was made with a vocabulary of 6" in megatrain.stderr
    for version in (1, 2):
        megatrain.evaluate(*model, "--data", megatrain.write("own.tokens", token_file(version=version)))
        assert "warning" not in megatrain.stderr
    megatrain.evaluate(*model, "--data", "own.tokens", "--kind", "text")
    assert "--kind=text has no effect on own.tokens" in megatrain.stderr


def test_files_of_different_templates_are_refused(megatrain):
    first, second = (megatrain.write(f"{name}.tokens", token_file(chat_templates={"default": name})) for name in "ab")
    message = megatrain.refusal("--data", second, model=base_model(megatrain), data=first)
    assert "b.tokens was made with another chat template" in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.JSONL", b'{"text": "The ferry leaves at nine."}\n' * 9, "holds records"),
        ("a.txt", b'{"text": "The ferry leaves at nine."}\n' * 9, "holds records"),
        ("a.tsv", b"text\n" + TEXT, "holds records"),
        ("a.txt", gzip.compress(TEXT), "is compressed or binary"),
        ("a.txt", TEXT.decode().encode("utf-16"), "is compressed or binary, or is UTF-16"),
    ],
    ids=["jsonl", "jsonl-as-text", "tsv", "gzip", "utf-16"],
)
def test_a_model_without_a_tokenizer_trains_on_no_syntax_unless_it_is_told_to(megatrain, name, content, cause):
    assert f"{name} {cause}" in megatrain.refusal(data=megatrain.write(name, content))
    megatrain.train("--format", "text", data=name, steps=1)
    assert "warning" not in megatrain.stderr


def test_a_token_file_with_damaged_notes_is_refused(megatrain):
    content = sample_tokens([[False, True, True]] * 8, chat_templates={"default": "x" * 40}, warnings=5)
    assert "x.tokens" in megatrain.refusal(data=megatrain.write("x.tokens", content))


def test_text_named_as_tokens_is_refused(megatrain):
    assert "x.bin seems to hold text" in megatrain.refusal(data=megatrain.write("x.bin", TEXT))


@pytest.mark.parametrize("content", [b"", TEXT[::-1]], ids=["emptied", "overwritten"])
def test_data_that_changes_in_mid_run_is_named_and_the_run_saved(megatrain, content):
    endless = ["--lr-schedule", "constant", "--warmup", 1]
    with megatrain.start(*megatrain.training(*endless, steps=10**6)) as process:
        assert any(line.startswith("step ") for line in process.stdout)
        with (megatrain.folder / "text.txt").open("r+b") as file:
            os.truncate(file.fileno(), len(content))
            file.write(content)
        assert "text.txt was changed while it was in use" in process.communicate(timeout=60)[1]
    steps = len(megatrain.metrics())
    assert (process.returncode, megatrain.checkpoints()) == (1, [steps])
    megatrain.write("text.txt", TEXT)
    megatrain.train(*endless, "--resume", steps=steps + 1)
    megatrain.train(*endless, "--out", "whole", steps=steps + 1)
    assert megatrain.outcome() == megatrain.outcome("whole")
