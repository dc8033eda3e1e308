"""The kinds of record, and text."""

import random

import pytest

from helpers import CORPUS, byte_level, chat, jsonl, sentence_piece
from megatrain.prepare import tokenizer as tokenizer_module

HI, HELLO = chat("Hi", "hello")["messages"]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "hello"}]},
        {"Messages": [{"Role": "USER", "Content": "Hi"}, {"ROLE": " Assistant", "content": "hello"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, HELLO]},
        {"messages": repr([HI, HELLO])},
        [HI, HELLO],
        {"prompt": [HI], "completion": [HELLO]},
        {"prompt": repr([HI]), "completion": repr([HELLO])},
        {"instruction": "Hi", "input": "", "output": "hello", "text": "flattened"},
        {"question": "Hi", "answer": "hello", "messages": None},
    ],
)
def test_one_chat_in_every_spelling(prepare, record):
    assert prepare(jsonl(record)) == prepare(jsonl(chat("Hi", "hello")))


def test_alpaca_uses_the_template_or_else_headings(prepare):
    record = {"system": "S", "instruction": "Add", "input": "1 2", "output": 3}
    assert prepare(jsonl({**record, "history": [["a", "b"]]})) == prepare(
        jsonl(chat("a", "b", "Add\n\n1 2", "3", system="S"))
    )
    prepare.use(byte_level())
    result = prepare(jsonl(record))
    assert (
        prepare.tokenizer.decode(result.ids) == "S\n\n### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n3</s>"
    )
    assert result.trained(prepare.tokenizer) == ["3</s>"]


def test_prompt_and_completion_are_joined_as_they_are(prepare):
    line = '{"prompt": "Price:", "completion": 2.50}'
    assert prepare.tokenizer.decode(prepare(line).ids) == "Price:2.50<|im_end|>"
    assert prepare(line, "--as-chat") == prepare(jsonl(chat("Price:", "2.50")))


def test_a_template_that_no_record_uses_is_reported(prepare):
    prepare(jsonl({"prompt": "a", "completion": "b"}), "--chat-template", "plain")
    assert "--chat-template has no effect, as no record is a chat; see --as-chat" in prepare.stderr
    assert (prepare.notes["chat_templates"], prepare.notes["stop_tokens"]) == ({}, [prepare.tokenizer.eos_token_id])


def test_answers_in_a_prompt_or_of_weight_zero_are_not_trained(prepare):
    weighted = {"messages": [HI, {**HELLO, "weight": 0}, HI, HELLO]}
    result = prepare(jsonl(weighted))
    assert result.trained(prepare.tokenizer) == ["hello<|im_end|>"]
    assert prepare(jsonl({"prompt": [HI, HELLO, HI], "completion": [HELLO]})) == result


def test_text_records_are_one_stream_with_eos_between_them(prepare):
    result = prepare(jsonl({"text": "a", "body": "x"}, {"text": "b", "body": "y"}))
    assert (prepare.tokenizer.decode(result.ids), result.bounds) == ("a<|im_end|>b<|im_end|>", [])
    assert "fields that are not used: 'body' (2 times" in prepare.stderr
    renamed = prepare(jsonl({"text": "a", "Body": "x"}), "--field", "text=body")
    assert prepare.tokenizer.decode(renamed.ids) == "x<|im_end|>"


def test_records_without_a_target_are_dropped_and_counted(prepare):
    empty = [chat("unanswered"), chat("a", " "), {"prompt": "a", "completion": ""}]
    assert len(prepare(jsonl(chat("a", "b"), *empty)).samples()) == 1
    assert "3 skipped" in prepare.stderr
    assert f"no answer to train on (2 times, first at {prepare.folder}/data.jsonl, line 2)" in prepare.stderr
    assert "nothing to train on: all 3 records were skipped" in prepare.error(jsonl(*empty))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "a", "output": None}, "fields 'instruction', 'output' (null)"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "message 1 has no content"),
        (chat([{"type": "image"}], "b"), "the model takes no images"),
        (chat([{"type": "file", "text": None, "index": 0}], "b"), "must be text"),
        ({"messages": [{"role": "user", "content": "a", "images": ["cat.png"]}]}, "has 'images'"),
        ({"prompt": "<image>a", "completion": "b", "Image": "cat.png"}, "has 'Image'"),
        ({"messages": "Hi"}, "must be a list"),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, "mean the same"),
        ({"prompt": "a", "completion": "\ud83d"}, "half of a character"),
        (7, "must be an object"),
    ],
)
def test_bad_record_is_refused_or_skipped_on_request(prepare, record, cause):
    content = jsonl(chat("a", "b")) + "\n" + jsonl(record)
    message = prepare.error(content)
    assert "data.jsonl, line 3: " in message
    assert cause in message
    assert len(prepare(content, "--skip-invalid").samples()) == 1
    assert cause in prepare.stderr


def test_text_is_read_beside_an_image_that_is_absent_or_ignored(prepare):
    assert prepare(jsonl(chat("a", "b") | {"images": []})) == prepare(jsonl(chat("a", "b")))
    assert prepare(jsonl({"text": "a", "image": "cat.png"})) == prepare(jsonl({"text": "a"}))
    assert len(prepare(jsonl(chat("a", "b") | {"image": "cat.png"}), "--ignore-field", "image").samples()) == 1


def test_record_that_a_missing_field_turns_into_another_kind_is_reported(prepare):
    content = jsonl({"instruction": "a", "input": "b", "output": "c"}, {"input": "b", "output": "c"})
    prepare(content)
    assert "read as question-answer, but the file's first as alpaca" in prepare.stderr
    assert "line 2: no known kind" in prepare.error(content, "--kind", "alpaca")


def test_text_and_samples_do_not_share_a_file(prepare):
    assert "line 2 is plain text" in prepare.error(jsonl(chat("a", "b"), {"text": "c"}))


@pytest.mark.parametrize("record", [{"prompt": "", "completion": "a"}, chat("", "a"), chat("a", "", "b", "c")])
def test_empty_prompt_or_message_is_reported(prepare, record):
    prepare(jsonl(record))
    assert "a prompt or a message is empty" in prepare.stderr


def test_unknown_tokens_are_reported(prepare):
    prepare.use(sentence_piece(), unk_token="<unk>")
    prepare(jsonl({"text": "hello ☕"}))
    assert "unknown token" in prepare.stderr


@pytest.mark.parametrize(("name", "wrap"), [("a.txt", str), ("a.jsonl", lambda text: jsonl({"text": text}))])
def test_truncation_and_padding_saved_in_the_tokenizer_are_ignored(prepare, name, wrap):
    text = CORPUS[0] * 20
    tokenizer = byte_level()
    expected = [*tokenizer.encode(text).ids, 1]
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=4096)
    prepare.use(tokenizer, model_max_length=8, pad_token="<s>")
    assert prepare(wrap(text), name=name).ids == expected


@pytest.mark.parametrize(
    "tokenizer", [byte_level, sentence_piece, pytest.param("openai-community/gpt2", marks=pytest.mark.download)]
)
def test_long_text_gets_the_tokens_of_one_piece(prepare, monkeypatch, tokenizer):
    monkeypatch.setattr(tokenizer_module, "PIECE_CHARS", 600)
    if isinstance(tokenizer, str):
        prepare.model = tokenizer
    else:
        prepare.use(tokenizer())
    parts = [*CORPUS[0].split(), " ", " ", "  ", "\n", "\n\n", "'s", "12345", "é", "</s>"]
    text = "".join(random.Random(0).choices(parts, k=25000)) + "渡し船は九時に出ます。" * 300
    reference = prepare.tokenizer
    assert prepare(text, name="book.txt").ids == [*reference(text)["input_ids"], reference.eos_token_id]
