"""How pictures reach each verb and objective. tests/reference compares the numbers with transformers."""

import json
import math
import os
import shutil
import signal

import pytest
from command_support import Command, column, read_until, strict_json
from python_support import NEEDS_MODULE, run_python
from ranks_support import EXACT, children

from processor_files import VOCABULARY, picture, save_processor_files, token_keys

TEXT_MODEL = {"model_type": "qwen3_vl_text", "vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
TEXT_MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
TEXT_MODEL |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}}
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 16}
TOWER |= {"patch_size": 2, "num_position_embeddings": 9, "deepstack_visual_indexes": []}
CONFIG = {"model_type": "qwen3_vl", "text_config": TEXT_MODEL, "vision_config": TOWER, **token_keys("qwen3_vl")}
# The first two have the same size, so only their pixels tell their records apart.
SIZES = [(8, 12), (8, 12), (13, 7), (16, 16), (4, 21), (9, 9)]
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]
RUN = ["--seq-len", 96, "--batch-size", 2, "--lr", 0.01, "--deterministic", *EXACT]
REWARDS = """
def by_width(images, **columns):
    return [of_record[0].width for of_record in images]
"""


def answer(text):
    return [{"role": "assistant", "content": text}]


def records(fields_of):
    lines = [{"images": [f"{number}.png"], **fields_of(number)} for number in range(len(SIZES))]
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Has the data, and a model that has been trained on it until its answers depend on the pictures."""
    command = Command(tmp_path_factory.mktemp("images"))
    command.write("shape/config.json", json.dumps(CONFIG))
    save_processor_files(command.folder / "shape")
    command.write("data/chats.jsonl", records(lambda number: {"messages": QUESTION + answer(f"{number}")}))
    command.write("data/prompts.jsonl", records(lambda number: {"prompt": QUESTION}))
    pair = records(lambda number: {"prompt": QUESTION, "chosen": answer(f"{number}"), "rejected": answer("none")})
    command.write("data/pairs.jsonl", pair)
    for number, size in enumerate(SIZES):
        picture(*size, number).save(command.folder / f"data/{number}.png")
    options = [*RUN, "--batch-size", 3, "--unfreeze", "tower"]
    options += ["--sample-prompts", "data/prompts.jsonl", "--temperature", 0]
    model = ["--model", "shape", "--from-scratch"]
    command.train(*options, "--max-new-tokens", 2, model=model, data="data/chats.jsonl", steps=150)
    return command


@pytest.fixture
def model(megatrain, shared):
    """The test's command finds the tokens that earlier ones have cached."""
    megatrain.environment["XDG_CACHE_HOME"] = shared.environment["XDG_CACHE_HOME"]
    return ["--model", shared.folder / "run/model"]


def lines_of(text):
    return [strict_json(line) for line in text.splitlines()]


def test_a_run_learns_to_tell_pictures_apart_and_generate_shows_it(megatrain, shared, model):
    assert "6 images with " in shared.stdout
    samples = lines_of((shared.folder / "run/samples.jsonl").read_text())
    assert column(samples[-6:], "completion") == list("012345")

    options = [*model, "--backend", "cpu", "--dtype", "fp32", "--temperature", 0, "--max-new-tokens", 2]
    answers = lines_of(megatrain("generate", *options, "--data", shared.folder / "data/prompts.jsonl", "--gpus", 2))
    assert column(answers, "completion") == list("012345")
    typed = megatrain("generate", *options, "--prompt", "Which?", "--image", shared.folder / "data/1.png", "--json")
    assert strict_json(typed)["logprobs"] == pytest.approx(answers[1]["logprobs"], abs=1e-4)

    # An evaluation has the same targets, in the chosen sides of the pairs.
    loss = -sum(sum(line["logprobs"]) for line in answers) / 12
    scores = megatrain.evaluate(*model, "--data", shared.folder / "data/pairs.jsonl", "--seq-len", 96, *EXACT[:2])
    assert scores["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_resume_repeats_the_run_wherever_the_pictures_lie_and_refuses_a_changed_one(megatrain, shared, model):
    options, parts = [*RUN, "--eval-split", 2], {"model": model, "steps": 4}
    whole = megatrain.train(*options, "--out", "whole", data=shared.folder / "data/chats.jsonl", **parts)
    megatrain.train(*options, "--stop-after", 2, data=shared.folder / "data/chats.jsonl", **parts)
    assert "is already tokenized" in megatrain.stderr

    # The cache has the same records with their first pictures, and must not take them for these.
    moved = shutil.copytree(shared.folder / "data", megatrain.folder / "moved")
    for number in range(3):  # Two of them may be held out.
        picture(*SIZES[number], "other").save(moved / f"{number}.png")
    resume = megatrain.training(*options, "--resume", data="moved/chats.jsonl", **parts)
    assert "--data was 4 images in" in megatrain.error(*resume)
    shutil.copytree(shared.folder / "data", moved, dirs_exist_ok=True)
    megatrain(*resume)
    assert megatrain.outcome() == megatrain.outcome("whole")

    ranks = megatrain.train(*options, "--gpus", 2, data="moved/chats.jsonl", **parts)
    assert column(ranks, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)
    assert column(ranks, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_start_at_their_reference_and_leave_it(megatrain, shared, model, objective):
    options = [*RUN, "--objective", objective, "--batch-size", 6, "--lora", 2]
    first, *_, last = megatrain.train(*options, model=model, data=shared.folder / "data/pairs.jsonl", steps=6)
    assert first["loss"] == pytest.approx(math.log(2) if objective == "dpo" else 0.5)
    assert last["loss"] < first["loss"]


def test_grpo_scores_its_answers_with_the_pictures_that_drew_them(megatrain, shared, model):
    reward = megatrain.write("rewards.py", REWARDS) + ":by_width"
    options = [*RUN, "--objective", "grpo", "--reward", reward, "--generations", 4, "--max-new-tokens", 1]
    options += ["--updates-per-batch", 2, "--kl-beta", 0.1, "--batch-size", 6, "--top-p", 0.1, "--stop-after", 1]
    megatrain.train(*options, model=model, data=shared.folder / "data/prompts.jsonl", steps=2)
    logged = lines_of((megatrain.folder / "run/completions.jsonl").read_text())
    assert len(logged) == 6 * 4
    for line in logged:
        number = int(line["record"].split()[-1]) - 1
        assert (line["completion"], line["reward"]) == (f"{number}", SIZES[number][1])
    # Each answer is the likeliest only with its own picture, so the step has had those too.
    stored = json.loads((megatrain.folder / "run/checkpoints/step-00000001/answers.json").read_text())
    assert min(stored["old_log_probabilities"] + stored["reference_log_probabilities"]) > math.log(0.5)


@pytest.mark.parametrize("kills_worker", [True, False], ids=["dead worker", "Ctrl-C"])
def test_a_run_is_saved_when_it_ends_early_and_leaves_no_worker(megatrain, shared, model, kills_worker):
    line = megatrain.training(
        *RUN, "--batch-size", 1, model=model, data=shared.folder / "data/chats.jsonl", steps=10**6
    )
    with megatrain.start(*line) as process:
        read_until(process.stdout, "step ")
        workers = children(process.pid)
        os.kill(*((workers[0], signal.SIGKILL) if kills_worker else (process.pid, signal.SIGINT)))
        _, errors = process.communicate(timeout=60)
    assert (".png: megatrain-prepare was ended by signal 9" in errors) == kills_worker
    assert process.returncode == (1 if kills_worker else 130)
    assert megatrain.checkpoints() == [len(megatrain.metrics())]
    assert not any(os.path.exists(f"/proc/{worker}") for worker in workers)


def test_a_plan_counts_the_tokens_of_the_images(megatrain, shared, model):
    line = [*model, "--data", shared.folder / "data/chats.jsonl", "--backend", "cpu", "--seq-len", 96]
    assert 0 < megatrain.plan(*line, "--batch-size", 2)["image_tokens_per_step"] < 96


@NEEDS_MODULE
def test_python_takes_paths_and_pil_images(megatrain, shared, model):
    shutil.copytree(shared.folder / "data", megatrain.folder / "data")
    scores, answers, late, cut, stepped, trained = run_python(
        megatrain,
        f"""
        from PIL import Image
        images = ["data/0.png", Image.open("data/1.png").copy(), open("data/2.png", "rb").read()]
        chats = [dict(messages=[*{QUESTION}, dict(role="ai", content=str(n))], image=images[n]) for n in range(3)]
        text = dict(prompt="Which?", completion="None.")
        options = dict(model={str(model[1])!r}, backend="cpu", dtype="fp32", seq_len=64, batch_size=3, lr=0.01)
        with megatrain.Trainer(**options) as trainer:
            show([each.tolist() for each in trainer.log_probabilities([*chats, text])])
            lines = trainer.generate(chats, temperature=0, max_new_tokens=2)
            show([[line["completion"], line["logprobs"], line["image"] is image] for line, image in zip(lines, images)])
        with megatrain.Trainer(**options) as trainer:
            trainer.log_probabilities([text])
            show(raised(trainer.step, chats))
        with megatrain.Trainer(**options | dict(seq_len=52, max_pixels=384)) as trainer:
            trainer.log_probabilities([text])
            second = [dict(role="user", content=[dict(type="image", image="data/3.png")]), dict(role="ai", content="3")]
            show(trainer.step([dict(chats[0], messages=chats[0]["messages"] + second)], lr=0)["targets"])
        with megatrain.Trainer(**options) as trainer:
            show([trainer.step(chats)["loss"] for _ in range(2)])
        run = megatrain.train(data=chats, steps=2, warmup=0, lr_schedule="constant", out="run", **options)
        show([line["loss"] for line in run.metrics])
        """,
    )
    assert [(completion, is_own) for completion, _, is_own in answers] == [(digit, True) for digit in "012"]
    for (_, drawn, _), scored in zip(answers, scores[:3], strict=True):
        assert drawn == pytest.approx(scored, abs=1e-4)
    assert "give it max_pixels" in late[1]
    assert cut == 2  # The sequence would end within the second image, so the sample ends before that.
    assert stepped[0] == pytest.approx(-sum(map(sum, scores[:3])) / 6, abs=1e-4)
    assert trained == pytest.approx(stepped, rel=1e-3)
