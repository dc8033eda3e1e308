"""Preference records."""

import csv
import io
import json

import pytest

import helpers
from helpers import REASONING, chat, jsonl, said

ASKED, YES, NO = [said("user", "Is it nine?")], [said("assistant", "yes")], [said("assistant", "no, ten")]


def prompts_and_answers(prepare, result):
    masks = [result.mask[start:end] for start, end in zip(result.bounds, result.bounds[1:], strict=False)]
    prompts = [ids[: mask.index(True)] for ids, mask in zip(result.samples(), masks, strict=True)]
    assert prompts[0::2] == prompts[1::2]
    return prepare.tokenizer.decode(prompts[0]), result.trained(prepare.tokenizer)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": YES, "rejected": NO},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Is it nine?", "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "Is it nine?", "chosen": YES, "rejected": NO},
        {"prompt": ASKED, "chosen": "yes", "rejected": "no, ten"},
    ],
    ids=["explicit", "implied", "repeated", "text prompt", "text answers"],
)
def test_each_side_of_a_chat_has_the_tokens_that_it_would_be_fine_tuned_on(prepare, record):
    expected = prepare(jsonl(chat("Is it nine?", "yes"), chat("Is it nine?", "no, ten")))
    assert "pairs" not in expected.notes
    result = prepare(jsonl(record))
    assert (result, result.notes["pairs"]) == (expected, True)
    table = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
    csv.writer(table).writerows([record, cells])
    assert prepare(table.getvalue(), name="pairs.csv") == expected


def test_only_the_answers_after_the_shared_turns_are_scored(prepare):
    earlier = chat("Hello", "Good day")["messages"] + ASKED
    _, answers = prompts_and_answers(prepare, prepare(jsonl({"chosen": earlier + YES, "rejected": earlier + NO})))
    assert answers == ["yes<|im_end|>", "no, ten<|im_end|>"]


def test_a_template_that_writes_the_sides_differently_still_gives_them_one_prompt(prepare):
    prepare.use_template(REASONING)
    thought = [said("assistant", "<think>9</think>yes")]
    _, answers = prompts_and_answers(prepare, prepare(jsonl({"prompt": ASKED, "chosen": thought, "rejected": NO})))
    assert ("9" in answers[0], answers[1].endswith("no, ten<|im_end|>")) == (True, True)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "The ferry ", "chosen": "leaves", "rejected": "\n7"},
        {"chosen": "The ferry leaves", "rejected": "The ferry \n7"},
    ],
    ids=["explicit", "implied"],
)
def test_text_is_tokenized_whole_and_both_sides_are_scored_from_the_same_token(prepare, record):
    result = prepare(jsonl(record))
    assert result.samples()[0] == prepare.tokenizer.encode("The ferry leaves<|im_end|>")
    assert prompts_and_answers(prepare, result) == ("The ferry", [" leaves<|im_end|>", " \n7<|im_end|>"])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "chosen": "b"}, "no `rejected`"),
        ({"prompt": "a", "chosen": None, "rejected": "b"}, "no `chosen`"),
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "`rejected` is empty"),
        ({"chosen": ASKED + YES, "rejected": ASKED}, "`rejected` has no answer"),
        ({"chosen": ASKED + YES, "rejected": chat("Other?", "yes")["messages"]}, "one prompt"),
        ({"chosen": "a", "rejected": "b"}, "no `prompt`"),
        ({"chosen": YES, "rejected": "no"}, "no `prompt`, and its sides hold none"),
        ({"prompt": "a", "completion": "b"}, "is a sample with a mask, but"),
    ],
)
def test_a_pair_that_is_none_is_refused_by_file_and_line(prepare, record, cause):
    message = prepare.error(jsonl({"prompt": "a", "chosen": "b", "rejected": "c"}, record))
    assert "data.jsonl, line 2" in message
    assert cause in message


def test_equal_sides_are_dropped_and_counted(prepare):
    result = prepare(jsonl(*({"prompt": "a", "chosen": "b", "rejected": side} for side in "bcb")))
    assert len(result.samples()) == 2
    assert "1 preference record, 2 skipped" in prepare.stderr
    assert "its two sides are equal" in prepare.stderr


RULES, EARLIER, TOOLS = said("system", "Be brief."), chat("Hello", "Good day")["messages"], [{"name": "clock"}]
WHOLE = [RULES, *EARLIER, *ASKED]
BESIDE = {"system": "Be brief.", "history": [["Hello", "Good day"]], "tools": json.dumps(TOOLS)}
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in WHOLE[1:]]
LAYOUTS = {
    "TRL, system apart": {"prompt": [RULES], "chosen": WHOLE[1:] + YES, "rejected": WHOLE[1:] + NO, "tools": TOOLS},
    "TRL, question twice": {"prompt": WHOLE, "chosen": ASKED + YES, "rejected": ASKED + NO, "tools": TOOLS},
    "LLaMA-Factory, alpaca": {
        "instruction": "Is it nine?",
        "input": "",
        "chosen": "yes",
        "rejected": "no, ten",
        **BESIDE,
    },
    "LLaMA-Factory, sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no, ten"},
        "system": "Be brief.",
        "tools": TOOLS,
    },
    "Axolotl": {"messages": WHOLE, "chosen": YES[0], "rejected": NO[0], "tools": TOOLS},
    "ms-swift, response": {"messages": WHOLE + YES, "rejected_response": "no, ten", "tools": TOOLS},
    "ms-swift, list": {"messages": WHOLE + YES, "rejected_response": NO, "tools": TOOLS},
    "ms-swift, messages": {"messages": WHOLE + YES, "rejected_messages": WHOLE + NO, "tools": TOOLS},
    "ms-swift, query": {"query": "Is it nine?", "response": "yes", "rejected_response": "no, ten", **BESIDE},
    "OpenAI": {"input": {"messages": WHOLE, "tools": TOOLS}, "preferred_output": YES, "non_preferred_output": NO},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_of_other_trainers_keep_the_whole_prompt(prepare, layout):
    prepare.use_template(helpers.TOOLS)
    expected = prepare(jsonl(*({"prompt": WHOLE, "completion": side, "tools": TOOLS} for side in (YES, NO))))
    record = LAYOUTS[layout]
    assert prepare(jsonl(record)) == expected
    assert (prepare.notes["pairs"], prepare.notes["warnings"]) == (True, [])
    table = io.StringIO()
    csv.writer(table).writerows([record, [v if isinstance(v, str) else json.dumps(v) for v in record.values()]])
    assert prepare(table.getvalue(), "--kind", "preference", name="pairs.csv") == expected


@pytest.mark.parametrize("template", [helpers.CHATML, None])
def test_an_instruction_and_its_input_are_joined_as_for_fine_tuning(prepare, template):
    prepare.use_template(template)
    asked = {"instruction": "Name the day.", "input": "2030-01-01"}
    expected = prepare(jsonl(asked | {"output": "Tuesday"}, asked | {"output": "Friday"}))
    assert prepare(jsonl(asked | {"chosen": "Tuesday", "rejected": "Friday"})) == expected
    assert "2030-01-01" in prepare.text(expected)


def test_a_record_that_is_both_a_chat_and_a_pair_is_read_as_the_kind_asks(prepare):
    both = jsonl({"prompt": "Is it nine?", "messages": ASKED + YES, "chosen": ASKED + YES, "rejected": ASKED + NO})
    assert prepare(both) == prepare(jsonl(ASKED + YES))
    assert prepare(both, "--kind", "preference") == prepare(jsonl(ASKED + YES, ASKED + NO))


def test_a_prompt_is_not_guessed_where_other_pairs_have_one(prepare):
    given = {"prompt": "It is", "chosen": " nine", "rejected": " ten"}
    lacking = {"prompt": None, "chosen": "At nine", "rejected": "At ten"}
    assert "line 2: it has no `prompt`, although line 1 has one" in prepare.error(jsonl(given, lacking))
    assert "line 1 has no prompt, but line 2" in prepare.error(jsonl(lacking, given), "--skip-invalid")
    assert "pass --as-chat" in prepare.error(jsonl(given, given | {"system": "Be brief."}))
    other = {"prompt": "Is it ten?", "chosen": ASKED + YES, "rejected": ASKED + NO}
    assert "its `prompt` is not the question in its messages" in prepare.error(jsonl(other))
