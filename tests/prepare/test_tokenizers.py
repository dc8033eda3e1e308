"""The tokens are those of the model's files, and they decode to the text."""

import json
import random

import pytest
from tokenizers import normalizers, pre_tokenizers

import helpers
from helpers import CORPUS, byte_level, chat, jsonl, sentence_piece
from megatrain.prepare import packages, pipeline
from megatrain.prepare import tokenizer as tokenizer_module


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GemmaTokenizer", "Qwen2Tokenizer", "NoSuchTokenizer"])
def test_tokenizer_json_decides_whichever_class_is_named(prepare, name):
    tokenizer = byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    prepare.use(tokenizer, tokenizer_class=name)
    text = "The ferry  leaves <unk> at 19, cafe\u0301"
    result = prepare(text, name="a.txt")
    assert (result.ids, result.vocabulary) == ([*tokenizer.encode(text).ids, 1], tokenizer.get_vocab_size())
    assert "warning" not in prepare.stderr


def test_tokens_that_only_the_config_or_the_class_names_are_known(prepare):
    tokenizer = helpers.with_tokens(["<|endoftext|>"])
    size = tokenizer.get_vocab_size()
    prepare.use(tokenizer)
    config = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {size: {"content": "<new>", "special": True}}}
    (prepare.model / "tokenizer_config.json").write_text(json.dumps(config))
    assert prepare("<new>", name="a.txt").ids == [size, size - 1]


@pytest.mark.parametrize(("name", "content"), [("a.txt", "The ferry"), ("a.jsonl", jsonl(chat("a", "The ferry")))])
def test_text_that_the_tokens_lose_is_reported(prepare, name, content):
    tokenizer = byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "removed"), tokenizer.pre_tokenizer])
    prepare.use(tokenizer, helpers.CHATML)
    prepare(content, name=name)
    (warning,) = prepare.notes["warnings"]
    assert f"its tokens decode to something else (at {prepare.folder / name}, " in warning
    assert ("'The ferry' became 'Theferry'" if name == "a.txt" else "Bekind") in warning


def test_what_the_normalizer_changes_is_no_loss(prepare):
    tokenizer = sentence_piece()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    prepare.use(tokenizer, helpers.LLAMA2)
    prepare(jsonl(chat("The ﬁrst", "YES", "a", "b")))
    assert "warning" not in prepare.stderr


def test_sentencepiece_model_alone_gets_the_command_for_its_packages(prepare, monkeypatch):
    (prepare.model / "tokenizer.json").rename(prepare.model / "tokenizer.model")
    find_spec = packages.find_spec
    monkeypatch.setattr(packages, "find_spec", lambda name: None if name == "sentencepiece" else find_spec(name))
    cause, remedy = prepare.error("a", name="a.txt").splitlines()
    assert "sentencepiece is missing" in cause
    assert remedy.endswith(" pyarrow sentencepiece protobuf")


@pytest.mark.parametrize(("tokenizer", "template"), [(byte_level, helpers.CHATML), (sentence_piece, helpers.MISTRAL)])
def test_long_records_are_tokenized_in_pieces_to_the_same_result(prepare, monkeypatch, tokenizer, template):
    """The tokenizer takes about 200 bytes for each character that it gets at once."""
    prepare.use(tokenizer(), template)
    text = " ".join(random.Random(0).choices([*CORPUS[0].split(), "</s>", "\n"], k=1500))
    files = [
        jsonl({"text": "a"}, {"text": text}, {"text": "b"}),
        jsonl(chat("a", "b"), {"prompt": text, "completion": text}, chat(text, text, "a", "b"), chat("c", "d")),
    ]
    whole = [prepare(content) for content in files]
    summary = prepare.stderr

    monkeypatch.setattr(pipeline, "_BATCH_CHARS", 1000)
    monkeypatch.setattr(tokenizer_module, "PIECE_CHARS", 300)
    encode = tokenizer_module.Tokenizer.encode

    def encode_short(self, batch):
        assert all(len(item.text) <= 1000 for item in batch)
        return encode(self, batch)

    monkeypatch.setattr(tokenizer_module.Tokenizer, "encode", encode_short)
    assert [prepare(content) for content in files] == whole
    assert set(prepare.stderr.splitlines()) == set(summary.splitlines())
