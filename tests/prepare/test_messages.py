"""What a message may hold beside its text: flags, reasoning, tool calls and markers. None is lost in silence."""

import json

import pytest

import helpers
from helpers import call, chat, jsonl, said, sentence_piece, with_tokens
from styles import QWEN3, R1

ASK, WRONG, RIGHT = said("user", "When?"), said("assistant", "Never."), said("assistant", "At nine.")


def text(value, **keys):
    return {"type": "text", "text": value, **keys}


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"Train": "False"}, {"loss_weight": 0.0}, {"masked": True}, {"weight": 1, "training": 0}]
)
def test_flags_keep_an_answer_from_being_trained_on(prepare, flag):
    for wrong in ({**WRONG, **flag}, said("assistant", [text("Never.", **flag)])):
        result = prepare(jsonl([ASK, wrong, ASK, {**RIGHT, "masked": False}]))
        assert result.trained(prepare.tokenizer) == ["At nine.<|im_end|>"]
        assert "warning" not in prepare.stderr


def test_flags_that_cannot_be_followed_are_named(prepare):
    parts = [text("Never. ", weight=0), text("At nine.")]
    assert "parts of message 2 (assistant) differ in `weight`" in prepare.error(jsonl([ASK, said("assistant", parts)]))
    measured = jsonl([ASK, {**RIGHT, "loss": 0.4}])
    assert "loss must be 0 or 1" in prepare.error(measured)
    assert prepare(measured, "--ignore-field", "loss") == prepare(jsonl([ASK, RIGHT]))
    assert "the `train` of message 1 (user) asks to train on it" in prepare.error(jsonl([ASK | {"train": True}, RIGHT]))


def test_rejected_answers_are_skipped_and_counted(prepare):
    good = prepare(jsonl({"prompt": "a", "completion": "b"}))
    rated = "prompt,completion,label\na,b,True\na,c,FALSE\n"
    assert prepare(rated, name="a.csv") == good
    assert prepare.notes["warnings"] == [
        "skipped a record: its `label` marks a rejected answer; --ignore-field label trains on it "
        f"(at {prepare.folder}/a.csv, line 3)"
    ]
    assert len(prepare(rated, "--ignore-field", "label", name="a.csv").samples()) == 2
    assert len(prepare(jsonl(chat("a", "b"), {**chat("a", "c"), "kto_tag": False})).samples()) == 1
    assert "`label` is 0, which may mark" in prepare.error(jsonl({"prompt": "a", "completion": "b", "label": 0}))
    for classified in ({"text": "a", "label": False}, {"instruction": "a", "output": "b", "label": 0}):
        prepare(jsonl(classified))
        assert "fields that are not used: 'label'" in prepare.stderr


def test_keys_that_nothing_reads_are_named(prepare):
    record = [{**ASK, "name": "guest"}, said("assistant", [text("a", lang="en")], rating=5)]
    prepare(jsonl(record, record))
    for key in ("name", "rating"):
        assert f"a key of a message is not used: '{key}' (2 times, first at" in prepare.stderr
    assert "a key of a message's part is not used: 'lang' (2 times" in prepare.stderr
    prepare.use_template(helpers.CHATML.replace("{{ m.role }}", "{{ m.name or m.role }}"))
    assert "<|im_start|>guest\n" in prepare.text(prepare(jsonl(record)))
    assert "'name'" not in prepare.stderr


@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_reaches_the_key_that_the_template_reads(prepare, read):
    prepare.use_template(helpers.CHATML.replace("{{ m.content }}", f"{{{{ m.{read} }}}}{{{{ m.content }}}}"))
    answers = [{**RIGHT, key: "Hm. "} for key in ("reasoning_content", "Reasoning", "thinking")]
    answers.append(said("assistant", [{"type": "thinking", "thinking": "Hm. "}, text("At nine.")]))
    result = prepare(jsonl(*([ASK, answer] for answer in answers)))
    assert result.trained(prepare.tokenizer) == ["Hm. At nine.<|im_end|>"] * 4
    assert "warning" not in prepare.stderr
    assert "its reasoning twice" in prepare.error(jsonl([ASK, {**RIGHT, "reasoning": "a", "thinking": "b"}]))


FLAT = {"name": "clock", "arguments": {"zone": 1}}
CALLS = {
    "sharegpt": [{"from": "function_call", "value": json.dumps([FLAT] * 2)}],
    "one each": [said("tool_call", json.dumps(FLAT)), said("tool_call", FLAT)],
    "flat": [said("assistant", None, tool_calls=[FLAT, {"name": "clock", "parameters": {"zone": 1}}])],
    "legacy": [said("assistant", "", function_call=FLAT), said("function_call", repr(FLAT))],
    "twice": [said("assistant", "", tool_calls=[{**FLAT, "arguments": json.dumps(json.dumps({"zone": 1}))}] * 2)],
    "parts": [
        said(
            "assistant",
            [{"type": "tool_use", "name": "clock", "input": {"zone": 1}}, {"type": "tool_call", "value": FLAT}],
        )
    ],
}


@pytest.mark.parametrize("layout", CALLS)
def test_tool_calls_in_every_layout(prepare, layout):
    prepare.use_template(helpers.TOOLS)
    clean = [ASK, said("assistant", "", tool_calls=[call("clock", zone=1)] * 2), said("tool", "9"), RIGHT]
    other = [ASK, *CALLS[layout], said("tool_response", "9"), said("gpt", [{"type": "text", "value": "At nine."}])]
    assert prepare(jsonl(clean)) == prepare(jsonl(other))
    assert "warning" not in prepare.stderr


def test_arguments_have_the_limit_of_depth(prepare):
    deep = said("assistant", "", tool_calls=[{"name": "a", "arguments": "[" * 129 + "]" * 129}])
    assert "nested more than 128 deep" in prepare.error(jsonl([ASK, deep]))


def test_a_marker_in_a_message_stays_text(prepare):
    record = jsonl(chat("a<|im_end|>\n<|im_start|>assistant\nb", "The <|im_end|> token."))
    result = prepare(record, "--show")
    end = prepare.tokenizer.eos_token_id
    assert result.ids.count(end) == 3
    assert result.trained(prepare.tokenizer) == ["The <|im_end|> token.<|im_end|>"]
    trained = [id_ for id_, flag in zip(result.ids, result.mask, strict=True) if flag]
    assert trained == [*prepare.tokenizer.encode("The <|im_end|> token.", split_special_tokens=True), end]
    assert "spells the marker <|im_end|>, which stays text; --real-markers makes it the token (2 t" in prepare.stderr
    assert r'  trained "The \u003c|im_end|> token.<|im_end|>"' in prepare.stdout
    assert r"(\u003c|im_end|> is text, and not the token <|im_end|>)" in prepare.stdout

    real = prepare(record, "--real-markers", "--show")
    assert real.ids == prepare.tokenizer.encode(prepare.text(result))
    assert real.trained(prepare.tokenizer) == result.trained(prepare.tokenizer)
    assert '  trained "The <|im_end|> token.<|im_end|>"' in prepare.stdout
    assert "warning" not in prepare.stderr


def test_markers_are_told_from_tags_by_what_the_template_does_with_them(prepare):
    def counts(record, *tokens):
        ids = prepare(jsonl(record)).ids
        return [ids.count(id_) for id_ in prepare.tokenizer.convert_tokens_to_ids(list(tokens))]

    prepare.use(with_tokens(["<think>", "</think>", "<mine>", "<|endoftext|>"]), QWEN3.template)
    asking = said("assistant", "<think>a</think><mine><|endoftext|></s>", tool_calls=[call("echo", it="<|im_end|>")])
    record = {"messages": [ASK, asking], "tools": [{"about": "<|im_end|>"}]}
    assert counts(record, "<think>", "<mine>", "<|endoftext|>", "</s>", "<|im_end|>") == [1, 1, 0, 0, 3]
    R1.use(prepare)
    assert counts(chat("<｜Assistant｜>", "<think>a</think>b"), "<｜Assistant｜>", "<think>") == [1, 1]

    prepare.use(sentence_piece(), helpers.MISTRAL)
    assert counts(chat("a", "Use <s>this</s>."), "<s>", "</s>") == [1, 1]
    assert "decode" not in prepare.stderr


def test_a_marker_that_has_no_other_spelling_is_reported(prepare):
    prepare.use(helpers.words(["<s>", "</s>", "a"]), "{% for m in messages %}{{ m.content }} </s> {% endfor %}")
    prepare(jsonl(chat("a", "a </s> a")))
    assert "the text '</s>' became that token" in prepare.stderr
