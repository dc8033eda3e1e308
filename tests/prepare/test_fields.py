"""A field that another trainer would act on is followed or refused. Only notes are passed over."""

import pytest

from helpers import call, chat, jsonl, said

IDS, TARGETS = [7, 8, 9, 10, 11], [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, 9, 10, 11], "text": "what the tokens were made of"},
        {"label_ids": [-100, -100, 9, 10, 11], **chat("what they", "were made of")},
        {"loss_mask": TARGETS},
        {"Response Mask": [bool(flag) for flag in TARGETS]},
        {"loss_scale": [0.0, 1.0, 1.0, 1.0, 1.0], "assistant_mask": [1, 0, 1, 1, 1]},
    ],
)
def test_tokens_come_before_text_and_keep_their_masks(prepare, fields):
    result = prepare(jsonl({"input_ids": IDS, **fields}))
    assert (result.samples(), result.mask) == ([IDS], [bool(flag) for flag in TARGETS])


@pytest.mark.parametrize(
    "fields",
    [
        {"seq_lengths": [2, 3]},
        {"position_ids": [0, 1, 0, 1, 2]},
        {"cu_seqlens": [0, 2, 5]},
        {"seq_start_id": [0, 2]},
        {"attention_mask": [1, 1, 2, 2, 2]},
        {"document_ids": [0, 0, 1, 1, 1]},
        {"input_ids": [0, *IDS], "attention_mask": [0, 1, 1, 1, 1, 1], "seq_lengths": [2, 3]},
        {"input_ids": [*IDS, 0, 0], "position_ids": [0, 1, 0, 1, 2, 0, 0]},
    ],
)
def test_packed_samples_are_taken_apart(prepare, fields):
    assert prepare(jsonl({"input_ids": IDS, **fields})).samples() == [IDS[:2], IDS[2:]]
    assert "warning" not in prepare.stderr


PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}


@pytest.mark.parametrize(
    ("record", "key", "value"),
    [
        ({"input_ids": IDS}, "loss_weights", [0, 1, 2, 1, 1]),
        ({"input_ids": IDS}, "seq_lengths", [2, 2]),
        ({"input_ids": IDS}, "position_ids", [3, 4, 5, 6, 7]),
        ({"input_ids": IDS}, "shift_labels", [8, 9, 10, 11, -100]),
        ({"text": "a"}, "loss_mask", [0, 1]),
        (chat("a", "b"), "sample_weight", 0.5),
        (chat("a", "b"), "history", [["c", "d"]]),
        ({"prompt": "a", "completion": "b"}, "context", "c"),
        ({"instruction": "a", "output": "b"}, "question", "c"),
        (PAIR, "margin", 2),
        (PAIR, "ref_chosen_logps", -3.5),
        (PAIR, "rejected_images", ["cat.png"]),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused_by_its_name(prepare, record, key, value):
    assert key in prepare.error(jsonl(record | {key: value})).partition("line 1")[2]
    assert prepare(jsonl(record | {key: value}), "--ignore-field", key) == prepare(jsonl(record))


@pytest.mark.parametrize(
    "keys", [{"loss_scale": 2}, {"train_detail": [{"begin_offset": 0}]}, {"tool_responses": [{}]}, {"reasoning": "Hm."}]
)
def test_a_key_of_a_message_that_cannot_be_followed_is_refused_by_its_name(prepare, keys):
    (key,) = keys
    record = jsonl([said("user", "a"), said("assistant", "b", **keys)])
    assert f"--ignore-field {key}" in prepare.error(record)
    assert prepare(record, "--ignore-field", key) == prepare(jsonl(chat("a", "b")))


def test_notes_and_copies_are_only_named(prepare):
    record = {"instruction": "Add", "output": "b", "prompt": "### Task: Add", "id": 7, "weight": 1.0}
    expected = prepare(jsonl(chat("Add", "b")))
    assert prepare(jsonl(record, record | {"weight": 0})) == expected
    assert "fields that are not used: 'id', 'prompt' (" in prepare.stderr
    assert "skipped a record: its `weight` is 0" in prepare.stderr


@pytest.mark.parametrize(
    ("record", "options", "cause"),
    [
        ({"Prompt": ["a"], "answer": "b"}, [], "`Prompt` must be text"),
        ({"query": "a", "response": {"b": 1}}, [], "`response` must be text"),
        ({"body": ["a"]}, ["--field", "text=body"], "`body` must be text"),
        ({"conversations": "a"}, [], "`conversations` must be a list"),
        ({"conversations": [{"from": "human", "value": {}}]}, [], "`value` must be text"),
        ({"query": "a", "response": "b", "rejected_response": " "}, [], "`rejected_response` is empty"),
    ],
)
def test_an_error_names_the_field_as_the_file_does(prepare, record, options, cause):
    assert cause in prepare.error(jsonl(record), *options)


def test_the_plain_template_has_tools_and_reasoning(prepare):
    asking = said("assistant", "", tool_calls=[call("add", to=2)], reasoning="Hm.")
    messages = [said("user", "Sum?"), asking, said("tool", "5"), said("assistant", "Five.")]
    result = prepare(jsonl({"messages": messages, "tools": [{"name": "add"}]}), "--chat-template", "plain")
    first = ' <think>\nHm.\n</think>\n\n<tool_call>{"name": "add", "arguments": {"to": 2}}</tool_call><|im_end|>'
    assert result.trained(prepare.tokenizer) == [first, " Five.<|im_end|>"]
    assert prepare.text(result) == (
        f'Tools: [{{"name": "add"}}]\n\nUser: Sum?\n\nAssistant:{first}\n\nTool: 5\n\nAssistant: Five.<|im_end|>\n\n'
    )
