"""Which tokens a sample has, and which of them are trained on."""

import pytest

import helpers
from helpers import byte_level, chat, jsonl, sentence_piece

# The first question quotes its answer, and the second answer starts with a character that takes no space.
TALK = chat("Is the answer yes?", "yes", "The ferry leaves at", "9, the user", "hello", "hello")
ANSWERS = ["yes", "9, the user", "hello"]


def template_ids(tokenizer, record):
    return tokenizer.apply_chat_template(record["messages"], tokenize=True, return_dict=True)["input_ids"]


@pytest.mark.parametrize(
    ("tokenizer", "template", "form"),
    [
        pytest.param(byte_level, helpers.CHATML, "{}<|im_end|>", id="chatml"),
        pytest.param(byte_level, helpers.REASONING, "{}<|im_end|>", id="reasoning"),
        pytest.param(byte_level, helpers.HEADERS, "{}<|eot_id|>", id="headers"),
        pytest.param(sentence_piece, helpers.LLAMA2, " {} </s>", id="llama2"),
        pytest.param(sentence_piece, helpers.MISTRAL, " {}</s>", id="mistral"),
    ],
)
def test_mask_covers_every_answer_and_its_end_marker_only(prepare, tokenizer, template, form):
    prepare.use(tokenizer(), template)
    result = prepare(jsonl(TALK, TALK))
    assert result.samples() == [template_ids(prepare.tokenizer, TALK)] * 2
    assert result.trained(prepare.tokenizer) == [form.format(answer) for answer in ANSWERS] * 2


@pytest.mark.download
def test_smollm2_masks(prepare):
    prepare.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    record = chat("Say café ☕", "café ☕", "assistant\nAgain", "One.\n\nTwo 🙂")
    result, tokenizer = prepare(jsonl(record)), prepare.tokenizer
    assert result.ids == template_ids(tokenizer, record)
    assert result.trained(tokenizer) == ["café ☕<|im_end|>", "One.\n\nTwo 🙂<|im_end|>"]


def test_system_prompt_that_moves_between_turns_is_not_trained(prepare):
    prepare.use(sentence_piece(), helpers.MISTRAL)
    result = prepare(jsonl(chat("a", "b", "c", "d", system="Be brief.")))
    assert result.trained(prepare.tokenizer) == [" b</s>", " d</s>"]
    assert [prepare.tokenizer.decode(sample).count("brief") for sample in result.samples()] == [1, 1]


def test_reasoning_is_trained_where_the_template_keeps_it(prepare):
    prepare.use(byte_level(), helpers.REASONING)
    record = chat("a", "<think>early</think>b", "c", "<think>late</think>d")
    result = prepare(jsonl(record))
    first = {"messages": record["messages"][:2]}
    assert result.samples() == [template_ids(prepare.tokenizer, each) for each in (first, record)]
    assert result.trained(prepare.tokenizer) == [
        "<think>\nearly\n</think>\n\nb<|im_end|>",
        "<think>\nlate\n</think>\n\nd<|im_end|>",
    ]


def test_tool_calls_are_trained_and_their_results_are_not(prepare):
    call = {"type": "function", "function": {"name": "clock", "arguments": '{"zone": 1}'}}
    record = chat("Time?", "Nine.")
    record["messages"][1:1] = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "09:00"},
    ]
    assert "leaves out a tool call" in prepare.error(jsonl(record))
    record["tools"] = [{"type": "function", "function": {"name": "clock"}}]
    assert "leaves out the `tools`" in prepare.error(jsonl(record))
    prepare.use(byte_level(), helpers.TOOLS)
    assert prepare(jsonl(record)).trained(prepare.tokenizer) == [
        '<call>{"name": "clock", "arguments": {"zone": 1}}</call><|im_end|>',
        "Nine.<|im_end|>",
    ]


def test_show_prints_the_mask_and_needs_no_output(prepare):
    assert prepare.run("--show", prepare.write("a.jsonl", jsonl(chat("Hi", "hello", system="S")))) == 0
    assert prepare.stdout.splitlines()[1:] == [
        r'  masked  "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"',
        r'  trained "hello<|im_end|>"',
        r'  masked  "\n"',
    ]


@pytest.mark.parametrize(
    "record",
    [
        chat("a", "b"),
        {"text": "hello"},
        {"text": "<s>hello</s>"},
        {"prompt": "a", "completion": "b"},
        {"prompt": "<s>a", "completion": "b</s>"},
    ],
)
def test_there_is_one_bos_and_one_eos(prepare, record):
    prepare.use(sentence_piece(), helpers.MISTRAL)
    ids = prepare(jsonl(record)).ids
    assert (ids[0], ids[-1], ids.count(0), ids.count(1)) == (0, 1, 1, 1)


def test_chat_gets_no_bos_that_its_template_does_not_write(prepare):
    prepare.use(sentence_piece(), helpers.CHATML)
    assert 0 not in prepare(jsonl(chat("a", "b"))).ids


@pytest.mark.parametrize("record", [chat("a", "yes"), {"prompt": "Answer: ", "completion": "yes"}])
def test_eos_is_trained_when_it_is_the_pad_token(prepare, record):
    prepare.use(sentence_piece(), helpers.MISTRAL, pad_token="</s>")
    assert prepare(jsonl(record)).trained(prepare.tokenizer) == [" yes</s>"]


def test_model_without_template_has_a_way_out(prepare):
    prepare.use(sentence_piece())
    assert "no chat template; pass --chat-template with `plain`" in prepare.error(jsonl(TALK), "--skip-invalid")
    result = prepare(jsonl(chat("Hi", "hello")), "--chat-template", "plain")
    assert prepare.tokenizer.decode(result.ids) == "<s>User: Hi\n\nAssistant: hello</s>\n\n"
    assert result.trained(prepare.tokenizer) == [" hello</s>"]

    result = prepare(jsonl(chat("Hi", "hello")), "--chat-template", prepare.write("t.jinja", helpers.CHATML))
    assert result.trained(prepare.tokenizer) == ["hello<|im_end|>"]
    assert "stop generation on <|im_end|>" in prepare.stderr


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", TALK, "would not learn to stop"),
        ("{% for m in messages %}{{ m.content }} {% endfor %}</s>", TALK, "no end marker after message 2"),
        ("{% for m in messages %}{{ m.content }}|{{ m.content }}</s>{% endfor %}", TALK, "cannot tell where"),
        ("{% for m in", TALK, "the chat template cannot be used"),
        (helpers.LLAMA2, chat("a", "b", system="Be brief."), "line 1: the chat template leaves out message 1 (system)"),
        (helpers.MISTRAL, {"system": "x", **chat("a", "b", system="y")}, "roles must alternate"),
    ],
)
def test_template_that_gives_no_sound_mask_is_refused(prepare, template, record, message):
    prepare.use(byte_level(), template)
    assert message in prepare.error(jsonl(record))
