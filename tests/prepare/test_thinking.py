"""Each answer follows the prompt that generation would send, with thinking on or off. It is trained on within «»."""

import subprocess
import sys
from dataclasses import replace

import pytest

from helpers import PROGRAM, call, chat, jsonl, said
from styles import GEMMA4, HARMONY, QWEN3_8, SMOLLM3, marked_samples

ASK, PLAIN = said("user", "Sum?"), said("assistant", "Five.")
REASONED = said("assistant", "Five.", reasoning_content="Add.")
GEMMA_ASKED = "<|turn>user\nSum?<turn|><|turn>model\n"
GEMMA_PLAIN = f"{GEMMA_ASKED}<|channel>thought\n<channel|>«Five.<turn|>»"
GEMMA_REASONED = f"<|turn>system\n<|think|><turn|>{GEMMA_ASKED}«<|channel>thought\nAdd.\n<channel|>Five.<turn|>»"
OFF = ("--template-kwargs", '{"enable_thinking": false}')


@pytest.mark.parametrize("writes_reasoning", [True, False])
def test_a_plain_answer_follows_the_empty_channel_and_reasoning_switches_thinking_on(prepare, writes_reasoning):
    """The first templates of Gemma 4 never write the reasoning of an answer, although the model does."""
    template = GEMMA4.template if writes_reasoning else GEMMA4.template.replace("if m.reasoning and", "if false and")
    replace(GEMMA4, template=template).use(prepare)
    assert marked_samples(prepare, [ASK, PLAIN]) == [GEMMA_PLAIN]
    assert marked_samples(prepare, [ASK, REASONED]) == [GEMMA_REASONED]
    assert "warning" not in prepare.stderr


def test_each_answer_of_a_long_chat_follows_its_own_prompt(prepare):
    GEMMA4.use(prepare)
    earlier = f"{GEMMA_ASKED}Five.<turn|>"
    assert marked_samples(prepare, [ASK, PLAIN, ASK, REASONED, ASK, PLAIN, ASK]) == [
        GEMMA_PLAIN,
        GEMMA_REASONED.replace(GEMMA_ASKED, earlier + GEMMA_ASKED),
        2 * earlier + GEMMA_PLAIN + "<|turn>user\nSum?<turn|>",
    ]
    assert "a chat takes several samples" in prepare.stderr


def test_both_sides_of_a_pair_get_one_prompt(prepare):
    GEMMA4.use(prepare)
    assert marked_samples(prepare, {"prompt": [ASK], "chosen": [REASONED], "rejected": [PLAIN]}) == [
        GEMMA_REASONED,
        f"<|turn>system\n<|think|><turn|>{GEMMA_ASKED}«Five.<turn|>»",
    ]


def test_text_that_follows_the_result_of_its_call_is_trained_and_the_result_is_not(prepare):
    GEMMA4.use(prepare)
    asking = said("assistant", "Wait.", tool_calls=[call("add")])
    record = {"messages": [ASK, asking, said("tool", "5"), PLAIN], "enable_thinking": True}
    assert marked_samples(prepare, record) == [
        f"<|turn>system\n<|think|><turn|>{GEMMA_ASKED}"
        '«<|call>{"name": "add", "arguments": {}}<call|><|result>»5<result|>«Wait.Five.<turn|>»'
    ]


@pytest.mark.parametrize("style", [QWEN3_8, GEMMA4, HARMONY, SMOLLM3], ids=["qwen", "gemma", "harmony", "smollm"])
def test_a_block_in_the_text_is_reasoning(prepare, style):
    style.use(prepare)
    blocks = ["<think>\nAdd.\n</think>\n\n", "[THINK]Add.[/THINK]", "<|channel>thought\nAdd.\n<channel|>"]
    samples = prepare(jsonl([ASK, REASONED], *(chat("Sum?", f"{block}Five.") for block in blocks))).samples()
    assert samples == [samples[0]] * 4
    assert prepare.tokenizer.decode(samples[0]).count("Add.") == 1


def test_a_prompt_that_opens_reasoning_is_switched_off_for_a_plain_answer(prepare):
    QWEN3_8.use(prepare)
    asked = "<|im_start|>user\nSum?<|im_end|><|im_start|>assistant\n<think>\n"
    for text in ("Five.", "<think>\n\n</think>\n\nFive."):
        assert marked_samples(prepare, chat("Sum?", text)) == [f"{asked}\n</think>\n\n«Five.<|im_end|>»"]
    assert marked_samples(prepare, chat("Sum?", "Add.\n</think>\n\nFive.")) == [
        f"<|im_start|>system\nThink well.<|im_end|>{asked}«Add.\n</think>\n\nFive.<|im_end|>»"
    ]
    twice = said("assistant", "<think>Guess.</think>Five.", reasoning="Add.")
    assert "gives its reasoning twice" in prepare.error(jsonl([ASK, twice]))


def test_reasoning_is_left_out_where_thinking_is_switched_off(prepare):
    GEMMA4.use(prepare)
    assert marked_samples(prepare, [ASK, REASONED], *OFF) == [GEMMA_PLAIN]
    assert "reasoning is left out, as the chat template's arguments switch thinking off" in prepare.stderr


DIRECT = (
    "<|im_start|>system\nAnswer.<|im_end|><|im_start|>user\nSum?<|im_end|>"
    "<|im_start|>assistant\n<think>\n\n</think>\n«Five.<|im_end|>»"
)


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False, "custom_instructions": None, "python_tools": []}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"enable_thinking": "FALSE"},
        {"system": "/no_think"},
    ],
)
def test_a_record_gives_the_template_its_arguments(prepare, fields):
    SMOLLM3.use(prepare)
    for record in (chat("Sum?", "Five."), {"instruction": "Sum?", "output": "Five."}):
        assert marked_samples(prepare, record | fields) == [DIRECT]
        assert "warning" not in prepare.stderr
    assert marked_samples(prepare, {"prompt": [ASK], "chosen": "Five.", "rejected": "Six."} | fields)[0] == DIRECT


def test_the_option_sets_defaults_that_the_recorded_template_keeps(prepare):
    SMOLLM3.use(prepare)
    option = ("--template-kwargs", '{"enable_thinking": false, "custom_instructions": "Say \\"é\\"\\n%}🙂"}')
    (text,) = marked_samples(prepare, chat("Sum?", "Five."), *option)
    assert text == DIRECT.replace("Answer.", 'Answer.Say "é"\n%}🙂')
    recorded = prepare.notes["chat_templates"]["default"]
    prompt = prepare.tokenizer.apply_chat_template(
        [ASK], chat_template=recorded, add_generation_prompt=True, tokenize=False
    )
    assert prompt == text.partition("«")[0]
    own = chat("Sum?", "Five.") | {"chat_template_kwargs": {"enable_thinking": True}}
    assert marked_samples(prepare, own, *OFF)[0].startswith("<|im_start|>system\nThink.")


def test_arguments_that_the_template_would_pass_over_are_refused(prepare):
    plain = chat("Sum?", "Five.")
    assert "gives 'enable_thinking', which the chat template does not take" in prepare.error(jsonl(plain), *OFF)
    ruled = jsonl(plain | {"chat_template_kwargs": {"custom_instructions": "Be brief.", "enable_thinking": False}})
    assert "--ignore-field custom_instructions" in prepare.error(ruled)
    assert prepare(ruled, "--ignore-field", "custom_instructions") == prepare(jsonl(plain))


def test_the_program_shows_these_masks_in_a_process_of_its_own(prepare):
    GEMMA4.use(prepare)
    data = prepare.write("chats.jsonl", jsonl([ASK, PLAIN], [ASK, said("assistant", "<think>Add.</think>Five.")]))
    command = [sys.executable, PROGRAM, "--model", prepare.model, "--show", data]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line for line in lines if line.startswith("  ")] == [
        r'  masked  "<|turn>user\nSum?<turn|><|turn>model\n<|channel>thought\n<channel|>"',
        r'  trained "Five.<turn|>"',
        r'  masked  "<|turn>system\n<|think|><turn|><|turn>user\nSum?<turn|><|turn>model\n"',
        r'  trained "<|channel>thought\nAdd.\n<channel|>Five.<turn|>"',
    ]
