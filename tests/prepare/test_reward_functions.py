"""How rewards are found and called, and the two that come with the package."""

import json
import math
import os
import sys

import numpy
import pytest

from megatrain.rewards import exact_answer, think_format
from megatrain.rewards.judge import Judge
from megatrain.rewards.loading import RewardError

CHAT = [{"role": "user", "content": "Nine?"}]
GROUPS = [
    {
        "record": '{"answer": 9}',
        "prompt": json.dumps(CHAT),
        "is_chat": True,
        "texts": ["9", "ten"],
        "ids": [[1], [2, 3]],
    },
    {"record": "{}", "prompt": '"Ten"', "is_chat": False, "texts": ["a", "b"], "ids": [[4], [5]]},
]


def load(*rewards):
    judge = Judge({place: each for place, each in enumerate(rewards) if callable(each)})
    return judge, judge.answer({"do": "load", "rewards": [list(str(each).encode()) for each in rewards]})


def score(*rewards):
    groups = [group | {"place": f"line {number}"} for number, group in enumerate(GROUPS, 1)]
    request = {"do": "score", "groups": groups, "columns": ["answer"], "steps": 7, "steps_taken": 2}
    return load(*rewards)[0].answer(request)


def test_a_function_gets_what_trl_would_give_it():
    def spoil(completions, prompts):
        completions[0][0]["content"] = prompts[0][0]["content"] = "spoilt"
        return numpy.arange(4)

    async def record(**arguments):
        given.update(arguments)
        return [True, None, numpy.float32(0.5), 2]

    def log(trainer_state, log_metric, log_extra):
        log_metric("share", trainer_state.global_step / trainer_state.max_steps)
        log_extra("parsed", [1, None, math.nan, "x"])
        return (0 for _ in range(4))

    given = {}
    assert score(spoil, record, log, "exact_answer") == {
        "rewards": [[0, 1, 2, 3], [1, None, 0.5, 2], [0] * 4, [1, 0, None, None]],
        "metrics": {"share": 2 / 7},
        "extras": {"parsed": [1, None, "nan", "x"]},
    }
    assert given == {
        "prompts": [CHAT, CHAT, "Ten", "Ten"],
        "completions": [[{"role": "assistant", "content": "9"}], [{"role": "assistant", "content": "ten"}], "a", "b"],
        "completion_ids": [[1], [2, 3], [4], [5]],
        "answer": [9, 9, None, None],
    }


@pytest.mark.parametrize(
    ("result", "message"),
    [
        *((result, "not a list") for result in (None, 1.0, "1234", {"a": 1})),
        ([1] * 5, "5 values for 4 completions"),
        *(([0, 0, odd, 0], "of line 2, which is not a finite") for odd in (math.nan, -math.inf, 10**400, "1", [1], 1j)),
    ],
)
def test_a_result_that_is_no_number_for_each_completion_is_refused(result, message):
    with pytest.raises(RewardError, match=message):
        score(lambda: result)


def test_a_traceback_begins_in_the_reward():
    async def late():
        raise KeyError("missing")

    for function, last_line in ((late, "KeyError: 'missing'"), (lambda: sys.exit(3), "SystemExit: 3")):
        with pytest.raises(RewardError) as raised:
            score(function)
        assert str(raised.value).endswith(last_line)
        assert "test_reward_functions.py" in str(raised.value).splitlines()[2]


def test_files_are_run_once_beside_their_neighbours_and_hide_no_module(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/neighbour_of_rewards.py").write_text("")
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr(sys, "path", [*sys.path, os.getcwd()])
    (tmp_path / "neighbour_of_rewards.py").write_text("ONE = 1")
    file = tmp_path / "json.py"
    file.write_text(
        "from neighbour_of_rewards import ONE\nseen = []\ndef f(): seen.append(ONE); return [len(seen)] * 4"
    )
    assert [each[0] for each in score(f"{file}:f", f"{file}:f")["rewards"]] == [1, 2]
    assert load(f"{file}:f", f"{file}:f", "megatrain.rewards:think_format")[1]["names"] == [
        "f_1",
        "f_2",
        "think_format",
    ]
    assert sys.modules["json"] is json

    (tmp_path / "broken.py").write_text("def f(:")
    for value, message in [
        (f"{file}:g", "has no function 'g'; it has f"),
        (file, "names no function"),
        (f"{tmp_path}/absent.py:f", "no such file"),
        (f"{tmp_path}/broken.py:f", "SyntaxError"),
        ("<python>:f", "was a function in a Python program"),
    ]:
        with pytest.raises(RewardError, match=message):
            load(value)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (" 1,200.", 1200, 1),
        ("0.50", "0.5", 1),
        ("12", "120", 0),
        ("It is 12", "12", 0),
        ("So\n#### 12", "Six and six.\n#### 12", 1),
        (r"<think>\boxed{3}</think> \boxed{2} or \boxed{\frac{1}{2}}!", r"\frac{1}{2}", 1),
        ("<answer>Oslo</answer><answer> Rome </answer>", "Rome", 1),
        (r"<think>It may be \boxed{3}, or", 3, 0),
        ("rome", "Rome", 0),
        ("0", 0, 1),
        ("", "", None),
    ],
)
def test_exact_answer(completion, answer, reward):
    assert exact_answer([completion], [answer]) == [reward]


def test_think_format():
    wrong = ["a", "<think></think>a", "<think>a</think> ", "a<think>b</think>c", "<think>a</think>b</think>c"]
    assert think_format([[{"content": "<think>\na\n</think>\nb"}], *wrong]) == [1, 0, 0, 0, 0, 0]
