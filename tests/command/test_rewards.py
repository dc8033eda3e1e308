"""GRPO and KTO in the command; tests/reference has their numbers. MEGATRAIN_BACKEND=cuda runs these on the GPU."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from command_support import BACKEND, TINY, column, sample_tokens, save_llama, strict_json
from python_support import NEEDS_MODULE, run_python

ON_CPU = pytest.mark.skipif(BACKEND != "cpu", reason="two ranks would need two GPUs")
FIXTURES = Path(__file__).with_name("fixtures")
GRPO = ["--objective", "grpo", "--generations", 4, "--max-new-tokens", 6, "--backend", BACKEND]
LOW_BYTES = ["--reward", "rewards.py:low_bytes"]
STORED = ["--lora", 2, "--lora-targets", "v_proj", "--lr", 0.05, "--dtype", "fp32", "--backend", BACKEND]
# `calls` shows that the file is run once, and its function fails as the file `fault` says.
REWARDS = """
import os, pathlib
calls = 0

def low_bytes(prompts, completions, completion_ids, **columns):
    global calls
    calls += 1
    print("the reward has printed this")
    assert sorted(columns) == ["limit", "note"] and len(prompts) == len(completions) == len(columns["note"])
    assert all(prompt == f"Name {limit}" for prompt, limit in zip(prompts, columns["limit"]))
    rewards = [sum(id < limit for id in ids) / len(ids) for ids, limit in zip(completion_ids, columns["limit"])]
    fault = pathlib.Path("fault")
    return eval(fault.read_text()) if calls == 3 and fault.exists() else rewards

def constant(completions, **columns):
    return [0.1] * len(completions)
"""


@pytest.fixture(autouse=True)
def backend(megatrain):
    megatrain.use_backend()


@pytest.fixture
def labels(megatrain):
    masks = [[number % 3 > 0] + [False] * 2 + [True] * (2 + 5 * number % 11) for number in range(11)]
    return megatrain.write("labels.tokens", sample_tokens(masks, labels=True))


@pytest.fixture
def prompts(megatrain):
    megatrain.write("rewards.py", REWARDS)
    records = [{"prompt": f"Name {limit}", "limit": limit, "note": "odd"} for limit in range(95, 107)]
    del records[0]["note"]
    return megatrain.write("prompts.jsonl", "".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def model(megatrain):
    """Every fourth token ends an answer."""
    return save_llama(megatrain.folder / "source", eos_token_id=list(range(0, 256, 4)))


def completions(megatrain, out="run"):
    return [strict_json(line) for line in (megatrain.folder / out / "completions.jsonl").read_text().splitlines()]


def all_results(megatrain, out="run"):
    names = ("reward", "kl", "clipped_share", "completion_length", "eval_reward")
    figures = [[line.get(name) for name in names] for line in megatrain.metrics(out)]
    return megatrain.outcome(out), figures, completions(megatrain, out)


def test_the_held_out_reward_rises_and_the_metrics_describe_the_logged_answers(megatrain, prompts):
    line = ["train", "--preset", "tiny", "--layers", 1, *GRPO, *LOW_BYTES, "--data", prompts, "--eval-split", 4]
    report = megatrain(*line, "--steps", 12, "--lr", 0.02, "--lr-schedule", "constant", "--out", "run")
    first, *_, last = megatrain.metrics()
    assert last["eval_reward"] > first["initial_eval_reward"] + 0.3
    assert f"{first['reward']:.4f} at first, {last['reward']:.4f} at last" in report
    assert last["eval_loss"] == -last["eval_reward"]
    assert "the reward has printed this" in megatrain.stderr

    logged = completions(megatrain)
    assert len({each["prompt"] for each in logged}) == 8
    rewards = [each["reward"] for each in logged if each["step"] == 1]
    assert len(rewards) == 4 * 4
    assert [first["reward"], first["reward_std"]] == pytest.approx([fmean(rewards), stdev(rewards)])
    assert (first["completion_length"], first["truncated_share"], first["targets"]) == (6, 1, 6 * 16)
    assert all(bytes(each["completion_ids"]).decode(errors="replace")[:1] == each["completion"][:1] for each in logged)


@pytest.mark.parametrize(
    "tuning",
    [
        [],
        ["--lora", 2, "--disk", "disk", "--resident-tiles", 0, "--disk-tiles", 2],
        pytest.param(["--gpus", 2], marks=ON_CPU),
    ],
    ids=["all weights", "lora on disk", "ranks"],
)
def test_a_resume_between_the_updates_of_a_batch_repeats_the_run(megatrain, prompts, model, tuning):
    options = [*GRPO, *LOW_BYTES, *tuning, "--updates-per-batch", 3, "--kl-beta", 0.1, "--lr", 0.02]
    options += ["--deterministic", "--eval-split", 2, "--export", "fp32"]
    parts = {"data": prompts, "model": model, "steps": 5}
    whole = megatrain.train(*options, "--out", "whole", **parts)
    megatrain.train(*options, "--stop-after", 2, **parts)
    with (megatrain.folder / "run/completions.jsonl").open("a") as file:  # A kill has left more than was saved.
        file.write('{"step":4,"reward":1}\n{"step":4,"rew')
    megatrain("train", "--config", "run/options.toml", "--resume")
    assert all_results(megatrain) == all_results(megatrain, "whole")
    assert whole[0]["kl"] == 0 < whole[-1]["kl"]
    assert {each["finish_reason"] for each in completions(megatrain)} == {"stop", "length"}


def test_a_stored_run_goes_on_with_its_answers(megatrain, prompts, model):
    """The fixture never changes. Its reward is not called again."""
    shutil.copytree(FIXTURES / "run-grpo-1", megatrain.folder / "run")
    megatrain.write("stored.py", "def even(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n")
    options = [*GRPO, "--reward", "stored.py:even", "--updates-per-batch", 2, "--kl-beta", 0.1, *STORED]
    (line,) = megatrain.train(*options, "--resume", data=prompts, model=model, steps=2)
    assert (line["step"], line["generation_s"], line["loss"]) == (2, 0, pytest.approx(-0.232178, abs=1e-5))


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("1 / 0", [], 'rewards.py", line 13, in low_bytes'),
        ("rewards[1:]", ["--eval-split", 2, "--eval-every", 1], "has returned 7 values for 8 completions"),
        ("os._exit(0)", ["--save-every", 1], "has ended"),
    ],
    ids=["raises", "fails in an evaluation", "dies"],
)
def test_a_reward_that_fails_leaves_a_checkpoint_and_may_be_mended(megatrain, prompts, model, fault, options, message):
    options = [*GRPO, *LOW_BYTES, *options]
    megatrain.write("fault", fault)
    error = megatrain.error(*megatrain.training(*options, data=prompts, model=model))
    assert message in error
    assert megatrain.checkpoints()[-1] == len(megatrain.metrics()) > 0
    megatrain.write("rewards.py", REWARDS.replace("calls == 3", "False"))
    megatrain.follow(error)
    assert column(megatrain.metrics(), "step") == [1, 2, 3]
    assert sorted(set(column(completions(megatrain), "step"))) == [1, 2, 3]


def test_a_resume_refuses_other_rewards_or_columns(megatrain, prompts, model):
    megatrain.train(*GRPO, *LOW_BYTES, "--stop-after", 1, data=prompts, model=model)
    megatrain.write("rewards.py", REWARDS.replace("id < limit", "id > limit"))
    megatrain.write(prompts, (megatrain.folder / prompts).read_text().replace("odd", "even"))
    error = megatrain.error(*megatrain.training(*GRPO, *LOW_BYTES, "--resume", data=prompts, model=model))
    assert "--reward was low_bytes with the fingerprint" in error
    assert "--data was" in error


def test_a_run_whose_groups_all_have_equal_rewards_stops_and_says_why(megatrain, prompts, model):
    line = megatrain.training(*GRPO, "--reward", "rewards.py:constant", data=prompts, model=model, steps=100)
    assert "all answers had equal rewards" in megatrain.error(*line)
    assert megatrain.checkpoints() == [9]
    assert {(each["grad_norm"], each["equal_share"]) for each in megatrain.metrics()} == {(0, 1)}


@ON_CPU
def test_a_short_run_that_learns_nothing_warns_although_a_rank_has_no_answer_left(megatrain, prompts):
    options = [*GRPO, "--reward", "rewards.py:constant", "--gpus", 2, "--router-loss", 0]
    metrics = megatrain.train(*options, data=prompts, model=["--preset", "tiny-moe", "--layers", 1])
    assert column(metrics, "grad_norm") == [0, 0, 0]
    assert "the last 12 groups, all answers had equal rewards" in megatrain.stderr


def test_what_cannot_work_is_refused_before_the_first_step(megatrain, prompts):
    for options, message in [
        ([], "add --reward FILE.py:NAME"),
        ([*LOW_BYTES, "--reward-weights", 1, 2], "one number for each"),
        ([*LOW_BYTES, "--temperature", 0], "greedy"),
        ([*LOW_BYTES, "--generations", 1], "--generations"),
        ([*LOW_BYTES, "--objective", "sft"], "need --objective grpo"),
        ([*LOW_BYTES, "--seq-len", 7], "prompts.jsonl, line 6: the prompt has 8 tokens"),
        (["--reward", "exact_answer"], "takes `answer`, and no record of --data has that field"),
    ]:
        assert message in megatrain.refusal(*GRPO, *options, data=prompts)
    megatrain.write("run/completions.jsonl", '{"mine": 1}\n')
    assert "did not write run/completions.jsonl" in megatrain.error(
        *megatrain.training(*GRPO, *LOW_BYTES, data=prompts)
    )


def test_a_plan_needs_neither_data_nor_rewards_and_counts_generating_and_the_reference(megatrain):
    def plan(*options):
        return megatrain.plan(*TINY, "--backend", "cpu", "--batch-size", 16, "--seq-len", 32, *options)

    def seconds(*options):
        return plan(*options)["predicted_step_seconds"]

    grpo = [*GRPO, "--backend", "cpu", "--batch-size", 4, "--max-new-tokens", 32]
    assert plan(*grpo)["fits"]
    assert seconds(*grpo, "--kl-beta", 0.1) > seconds(*grpo) > seconds(*grpo, "--updates-per-batch", 4) > seconds()
    assert seconds("--objective", "kto") > seconds()
    for tuning in ([], ["--lora", 64]):
        plain, with_reference = plan(*grpo, *tuning), plan(*grpo, *tuning, "--kl-beta", 0.1)
        assert with_reference["host_bytes"] - plain["host_bytes"] >= 2 * plain["trainable_params"]


@NEEDS_MODULE
def test_python_takes_functions_as_rewards(megatrain, prompts):
    program = """
        options = RUN | dict(data="prompts.jsonl", objective="grpo", max_new_tokens=4, generations=2, steps=3)
        seen = []

        def first_byte(completion_ids, trainer_state):
            seen.append(trainer_state.global_step)
            return [ids[0] / (len(seen) != 2) for ids in completion_ids]

        rewards = [first_byte, "rewards.py:constant"]
        try:
            megatrain.train(reward=rewards, **options)
        except megatrain.Error as error:
            show([type(error.__cause__).__name__, "Step 1 is saved" in str(error)])
        run = megatrain.train(reward=rewards, resume=True, **options)
        show([seen, [line["reward"] - line["rewards/first_byte"] for line in run.metrics]])
    """
    assert run_python(megatrain, program) == [["ZeroDivisionError", True], [[0, 1, 1, 2], pytest.approx([0.1] * 3)]]


def test_a_stored_run_of_kto_keeps_its_reference(megatrain, labels, model):
    """The fixture never changes."""
    shutil.copytree(FIXTURES / "run-kto-1", megatrain.folder / "run")
    (line,) = megatrain.train("--objective", "kto", *STORED, "--resume", data=labels, model=model)
    assert "scored" not in megatrain.stdout
    assert [line["step"], line["loss"], line["kl"]] == pytest.approx([3, 0.499219, 0.017627], abs=1e-5)


def test_kto_resumes_with_the_starting_model_as_its_reference(megatrain, labels, model):
    parts = {"data": labels, "model": model, "steps": 5}
    options = ["--objective", "kto", "--backend", BACKEND, "--deterministic", "--eval-split", 2, "--lr", 0.01]
    first, *_, last = megatrain.train(*options, "--out", "whole", **parts)
    assert (first["loss"], first["kl"], first["initial_eval_loss"]) == (0.5, 0, 0.5)
    assert last["loss"] < 0.5
    megatrain.train(*options, "--stop-after", 1, **parts)
    assert "scored" not in megatrain(*megatrain.training(*options, "--resume", "--stop-after", 3, **parts))
    (megatrain.folder / "run/reference.json").unlink()
    assert "scored" in megatrain(*megatrain.training(*options, "--resume", **parts))
    assert megatrain.outcome() == megatrain.outcome("whole")

    shutil.rmtree(megatrain.folder / "run")
    pairs = megatrain.write("pairs.tokens", sample_tokens([[False, False, True]] * 6, pairs=True))
    assert "10 desirable, 7 undesirable" in megatrain("plan", *model, "--objective", "kto", "--data", labels, pairs)
    assert "only --objective kto reads" in megatrain.refusal(**parts)
    assert "holds no labels" in megatrain.refusal(*options)
    assert "2 or more" in megatrain.refusal(*options, "--batch-size", 1, **parts)
