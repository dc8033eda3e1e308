"""Prompts for generating, and the text of what a model has generated."""

import datetime
import json

import pytest
from tokenizers import decoders

import styles
from helpers import LLAMA2, chat, jsonl, said, sentence_piece
from megatrain.prepare.cli import parse_options
from megatrain.prepare.prompt_server import PromptServer
from megatrain.prepare.report import PrepareError

# The markers that end an answer or a call, besides the tokenizer's EOS. Harmony's <|end|> also closes reasoning.
ENDS = {
    "QWEN3": "",
    "LLAMA3": "<|eom_id|>",
    "GEMMA": "<end_of_turn>",
    "MISTRAL": "",
    "HARMONY": "<|call|>",
    "R1": "",
    "GEMMA4": "<turn|> <|result>",
    "QWEN3_8": "",
    "SMOLLM3": "",
    "GLM4_5": "<|user|> <|observation|>",
    "GLM5": "<|user|> <|observation|>",
    "DEEPSEEK_V3_1": "",
    "KIMI": "<|im_end|>",
}


def server_of(prepare, *options):
    return PromptServer(str(prepare.model), parse_options(options), 10_000)


def read(prepare, content, *options, name="data.jsonl", reserved=()):
    return server_of(prepare, *options).read([list(bytes(prepare.write(name, content)))], reserved)


def texts(prepare, answer):
    return [prepare.tokenizer.decode(prompt["tokens"]) for prompt in answer["prompts"]]


@pytest.mark.parametrize("name", ENDS)
def test_a_chat_gets_the_prompt_of_transformers_and_stops_where_its_turn_ends(prepare, name):
    style = getattr(styles, name)
    style.use(prepare)
    asked = chat("Hi", "Hello", "Time?", system="Be brief.")
    answered = chat("Hi", "Hello", "Time?", "Nine", system="Be brief.")
    answer = read(prepare, jsonl(asked, answered), f"--template-date={datetime.date.today()}")
    tokenizer = prepare.tokenizer
    expected = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True, tokenize=False)
    assert texts(prepare, answer) == [expected, expected]
    assert json.loads(answer["prompts"][1]["given"]) == asked["messages"]
    assert set(tokenizer.convert_ids_to_tokens(answer["notes"]["stop_tokens"])) == {style.eos, *ENDS[name].split()}


def test_each_kind_of_record(prepare):
    question = "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"
    as_chats = [{"prompt": [said("user", "When?")]}, {"instruction": "When?"}, {"question": "When?", "answer": "9"}]
    assert texts(prepare, read(prepare, jsonl(*as_chats))) == [question] * 3
    assert texts(prepare, read(prepare, jsonl({"prompt": "When?"}, {"text": "When?"}))) == ["When?"] * 2
    assert texts(prepare, read(prepare, jsonl({"ask": "When?"}), "--field=prompt=ask", "--as-chat")) == [question]
    assert texts(prepare, read(prepare, "When?\r\n\r\nWhen?", name="lines.txt")) == [question] * 2
    assert texts(prepare, read(prepare, "id;Prompt\n1;When?\n", name="table.csv")) == ["When?"]
    padded = read(prepare, jsonl({"input_ids": [1, 7, 8], "attention_mask": [0, 1, 1]}))
    assert padded["prompts"][0]["tokens"] == [7, 8]


def test_a_marker_in_a_message_stays_text(prepare):
    end = prepare.tokenizer.eos_token_id
    spelled = jsonl(chat("Stop at <|im_end|>"))
    assert read(prepare, spelled)["prompts"][0]["tokens"].count(end) == 2
    assert read(prepare, spelled, "--real-markers")["prompts"][0]["tokens"].count(end) == 3


def test_a_record_keeps_its_fields_and_their_spelling(prepare):
    line = '{"prompt": "Süß", "price": 2.50, "completion": "a", "original_completion": "b", "cut": "\\ud83d"}'
    (prompt,) = read(prepare, line, reserved=["completion"])["prompts"]
    assert prompt["record"] == line.replace('"completion"', '"original_original_completion"')


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": ""}, "its prompt is empty"),
        ({"body": "When?"}, "--field prompt=body"),
        ({"input_ids": [10_000]}, "outside the model's vocabulary"),
        ({"messages": [said("assistant", "Nine")]}, "no message to answer"),
        ({"prompt": "What is it?", "images": ["a.png"]}, "--ignore-field images"),
        ({**chat("When?"), "tools": [{"name": "clock"}]}, "leaves out the `tools`"),
    ],
)
def test_a_bad_record_is_refused_by_its_line(prepare, record, cause):
    content = jsonl({"prompt": "When?"}, record)
    with pytest.raises(PrepareError, match=f"data.jsonl, line 2: .*{cause}"):
        read(prepare, content)
    answer = read(prepare, content, "--skip-invalid")
    assert len(answer["prompts"]) == 1
    assert cause in answer["warnings"][0]


def test_a_text_gets_one_bos_and_its_completion_keeps_its_first_space(prepare):
    tokenizer = sentence_piece()
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    prepare.use(tokenizer, LLAMA2)
    plain, asked = (prompt["tokens"] for prompt in read(prepare, jsonl({"prompt": "The"}, chat("The")))["prompts"])
    assert plain == tokenizer.encode("The").ids
    assert asked.count(0) == 1
    rest = tokenizer.encode("The ferry leaves").ids[len(plain) :]
    assert server_of(prepare).decode([(plain, rest), ([], rest)], True) == [" ferry leaves", "ferry leaves"]


def test_an_answer_goes_back_into_its_chat_without_its_channels(prepare):
    styles.HARMONY.use(prepare)
    generated = "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>final<|message|>Nine"
    ids = prepare.tokenizer.encode(generated)
    assert server_of(prepare).decode([([], ids)], True) == [generated]
    assert server_of(prepare).decode_answer(ids) == "Nine"
