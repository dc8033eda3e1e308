"""`megatrain.Trainer`. tests/reference/test_simpo.py compares an objective with PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from command_support import TEXT, column, save_llama
from python_support import NEEDS_MODULE, PACKAGES, python_line, run_python, shown
from ranks_support import mpirun
from word_tokenizer import save_word_tokenizer

pytestmark = NEEDS_MODULE
EXAMPLE = Path(__file__).parents[2] / "examples/simpo.py"
WORDS = ["<eos>", "<user>", "<assistant>", "<end>", *"wxyz"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def chat_model(megatrain):
    model = save_llama(megatrain.folder / "model", vocabulary=len(WORDS))
    save_word_tokenizer(megatrain, "model", WORDS, eos_token="<eos>", chat_template=TEMPLATE)
    return model


def write_records(megatrain, name, records):
    return megatrain.write(name, "".join(json.dumps(record) + "\n" for record in records))


def test_a_loop_takes_the_commands_steps(megatrain):
    expected = megatrain.train("--no-shuffle", "--lr", 0.002, "--warmup", 0, "--lr-schedule", "constant")
    (metrics,) = run_python(
        megatrain,
        f"""
        from concurrent.futures import ThreadPoolExecutor
        with megatrain.Trainer(**TINY, lr=2e-3) as trainer:
            batches = [[{TEXT.decode()!r}[64 * n : 64 * n + 65]] for n in range(3)]
            with ThreadPoolExecutor(1) as pool:
                show([trainer.step(batch) for batch in (batches[0], *pool.map(trainer.tokenize, batches[1:]))])
            trainer.export("tuned/model")
        """,
    )
    for name in ("step", "loss", "grad_norm", "lr", "tokens", "targets"):
        assert column(metrics, name) == column(expected, name)
    assert megatrain.weights("tuned") == megatrain.weights()
    assert megatrain.files("tuned/model").keys() == megatrain.files("run/model").keys()
    assert megatrain.record("tuned/model")["step"] == 3


def test_chats_are_read_as_the_command_reads_them(megatrain):
    model = chat_model(megatrain)
    chats = [[{"role": "user", "content": "w x"}, {"role": "assistant", "content": "y z"[:n]}] for n in (1, 3, 3, 1, 1)]
    data = write_records(megatrain, "chats.jsonl", [{"messages": chat} for chat in chats])
    expected = megatrain.evaluate(*model, "--data", data, "--dtype", "fp32")
    scores, first, pair, unreadable, too_many, tuned = run_python(
        megatrain,
        f"""
        sys.modules["torch"] = None
        records = [{{"messages": chat}} for chat in {chats!r}]
        with megatrain.Trainer(model="model", lora=2, dtype="fp32", **SMALL | dict(batch_size=3)) as trainer:
            show([each.tolist() for each in trainer.log_probabilities(records * 3)])
            show(trainer.step(records, lr=0.05))
            show(raised(trainer.step, [dict(prompt="w", chosen="x", rejected="y")]))
            show(raised(trainer.step, [records[0], dict(colour="red")]))
            show(raised(trainer.step, records * 3))
            show(-sum(each.sum() for each in trainer.log_probabilities(records)))
            trainer.export("adapter", merge=False)
        """,
    )
    assert [len(each) for each in scores] == [2, 3, 3, 2, 2] * 3
    assert -sum(map(sum, scores[:5])) / 12 == pytest.approx(expected["loss"], abs=1e-6)
    assert (first["targets"], first["loss"]) == (12, pytest.approx(expected["loss"], abs=1e-6))
    assert "record 1 is a preference pair" in pair[1]
    assert "records, record 2: " in unreadable[1]
    assert "raise --batch-size" in too_many[1]

    after = megatrain.evaluate(*model, "--adapter", "adapter", "--data", data, "--dtype", "fp32")
    assert after["loss"] == pytest.approx(tuned / 12, abs=1e-6)
    assert after["loss"] < expected["loss"]
    stops = json.loads((megatrain.folder / "adapter/generation_config.json").read_text())["eos_token_id"]
    assert WORDS.index("<end>") in stops


def test_the_first_records_decide_which_markers_are_learnt(megatrain):
    # <assistant> has a row of zeros. <end> has none at all, and nor has the last token, which no record holds.
    save_llama(megatrain.folder / "model", vocabulary=7)
    words = [*"wxyz", "v", "u", "<assistant>", "<end>", "<unused>"]
    save_word_tokenizer(megatrain, "model", words, eos_token="<end>")
    tokenizer = json.loads((megatrain.folder / "model/tokenizer.json").read_text())
    tokenizer["added_tokens"] = [tokenizer["added_tokens"][0] | {"id": n, "content": words[n]} for n in (6, 7, 8)]
    tokenizer["model"]["unk_token"] = "<end>"
    megatrain.write("model/tokenizer.json", json.dumps(tokenizer))
    content = bytearray((megatrain.folder / "model/model.safetensors").read_bytes())
    row = 8 + int.from_bytes(content[:8], "little") + 6 * 16 * 4
    content[row : row + 16 * 4] = bytes(16 * 4)
    megatrain.write("model/model.safetensors", content)

    late, step = run_python(
        megatrain,
        """
        sys.modules["torch"] = None
        with megatrain.Trainer(model="model", lora=2, **SMALL) as trainer:
            trainer.step([{"input_ids": [4, 5, 7]}])
            show(raised(trainer.step, [{"input_ids": [4, 6, 7]}]))
            show(trainer.step([{"input_ids": [5, 7]}])["step"])
            trainer.export("adapter", merge=False)
        """,
    )
    assert "has never learnt <assistant>" in late[1]
    assert step == 2
    config = json.loads((megatrain.folder / "adapter/adapter_config.json").read_text())
    assert config["trainable_token_indices"] == [words.index("<end>")]


def test_records_of_tokens_are_read_as_they_were_when_they_were_given():
    from megatrain._records import as_in_a_file

    def refilled():
        record = {"input_ids": [1, 2]}
        yield record
        record["input_ids"][0] = 3
        yield record
        yield {"input_ids": (4, 5), 6: [7]}

    expected = [{"input_ids": [1, 2]}, {"input_ids": [3, 2]}, {"input_ids": [4, 5], "6": [7]}]
    assert list(as_in_a_file(refilled(), "records", image_fields=())) == expected


def test_the_example_prefers_the_chosen_answers(megatrain):
    chat_model(megatrain)
    data = write_records(megatrain, "pairs.jsonl", [{"prompt": "w ", "chosen": "x y", "rejected": "z"}] * 12)
    environment = megatrain.environment | {"PYTHONPATH": str(PACKAGES)}
    line = [sys.executable, "-c", "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); "]
    line[-1] += "runpy.run_path(sys.argv[0], run_name='__main__')"
    done = subprocess.run(
        [*line, EXAMPLE, "model", data, "tuned"], cwd=megatrain.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step ")]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    assert megatrain.record("tuned")["step"] == 3


FAILING_OBJECTIVES = """
    def mean_loss(values):
        calls.append(len(values))
        count = sum(map(len, values))
        return -sum(each.sum() for each in values) / count, [-1 / count] * len(values)

    failing = [lambda v: {}["mine"], lambda v: 1.0, lambda v: (1.0, [0]), lambda v: (1.0, [[0, 0]] * 4)]
    failing.append(lambda v: trainer.log_probabilities(TEXTS))
    options = TINY | dict(dtype="fp32", quiet=True, **OPTIONS)
    with megatrain.Trainer(**options) as trainer:
        show([trainer.step(TEXTS, lr=1e-3)["loss"] for _ in range(3)])
    with megatrain.Trainer(**options) as trainer:
        calls = []
        first = trainer.step(trainer.tokenize(TEXTS), lr=1e-3, objective=mean_loss)
        before = trainer.log_probabilities(TEXTS)
        show([raised(trainer.step, TEXTS, objective=objective) for objective in failing])
        assert all((a == b).all() for a, b in zip(before, trainer.log_probabilities(TEXTS)))
        later = [trainer.step(TEXTS, lr=1e-3, objective=mean_loss) for _ in range(2)]
        show([[line["step"], line["loss"]] for line in (first, *later)])
        assert calls == ([4, 4, 4] if megatrain.rank() == 0 else [])
"""


def check_failing_objectives(plain, errors, steps):
    assert [kind for kind, _ in errors] == ["KeyError", *["UsageError"] * 4]
    assert steps == [[number, pytest.approx(loss, abs=1e-5)] for number, loss in enumerate(plain, 1)]
    assert plain[2] < plain[0] - 0.1


@pytest.mark.parametrize("options", [{}, {"clip": 0, "waves": 2, "micro_batch": 1}])
def test_an_objective_that_fails_changes_nothing(megatrain, options):
    check_failing_objectives(*run_python(megatrain, FAILING_OBJECTIVES.replace("OPTIONS", repr(options))))


def test_ranks_share_an_objective_and_its_failures(megatrain):
    unclosed = "\n    megatrain.Trainer(**options).step(TEXTS)"
    line = python_line(megatrain, FAILING_OBJECTIVES.replace("OPTIONS", "{}") + unclosed)
    done = mpirun(megatrain, line, line)
    assert done.returncode == 0, done.stderr
    values = shown(megatrain)
    assert shown(megatrain, rank=1) == values
    check_failing_objectives(*values)


def test_ctrl_c_ends_the_step_and_keeps_its_weights(megatrain):
    (error,) = run_python(
        megatrain,
        """
        def loop(interrupts):
            def objective(values):
                if interrupts:
                    os.kill(os.getpid(), signal.SIGINT)
                return 0, [-0.1] * len(values)

            with megatrain.Trainer(**TINY) as trainer:
                trainer.step(TEXTS, objective=objective)
                trainer.export("unbroken/model")

        show(raised(loop, True))
        loop(False)
        """,
    )
    assert error == ["KeyboardInterrupt", ""]
    assert "its weights are in runs/tiny-step-1" in megatrain.stderr
    assert megatrain.files("runs/tiny-step-1")["model.safetensors"] == megatrain.weights("unbroken")


def test_refusals_leave_the_trainer_whole(megatrain):
    megatrain.write("mine/config.json", "{}")
    cases = {
        "megatrain.Trainer, **TINY, steps=3": "a Trainer takes no --steps",
        "megatrain.Trainer, **TINY, host_memory='1KiB'": "host",
        "trainer.step, megatrain.Trainer(**TINY).tokenize(TEXTS)": "tokenized by another trainer",
        "trainer.step, []": "there are no records",
        "trainer.step, {'text': 'one record'}": "must be a list of records",
        "trainer.step, [{'input_ids': [1, 256]}]": "record 1: its token 256 is outside",
        "trainer.step, [{'input_ids': [1] * 130}]": "needs seq_len=129",
        "trainer.step, [{'prompt': 'a', 'completion': 'b'}]": "the model has no tokenizer",
        "trainer.step, TEXTS, lr=float('nan')": "the learning rate nan",
        "trainer.log_probabilities, ['ab', 'a']": "record 2 has no token to train on",
        "trainer.export, 'adapter', merge=False": "there is no adapter",
        "trainer.export, 'mine', overwrite=True": "megatrain did not write",
        "trainer.export, 'first'": "add overwrite=True",
    }
    calls = "".join(f"show(raised({call}))\n" for call in cases)
    *errors, step, closed = run_python(
        megatrain,
        "trainer = megatrain.Trainer(preset='tiny', layers=1, backend='cpu', batch_size=1)\n"
        f"trainer.export('first')\n{calls}show(trainer.step(TEXTS)['step'])\n"
        "trainer.export('first', overwrite=True)\ntrainer.close()\nshow(raised(trainer.step, TEXTS))",
    )
    for (_, message), expected in zip(errors, cases.values(), strict=True):
        assert expected in message
    assert (step, megatrain.record("first")["step"]) == (1, 1)
    assert closed == ["UsageError", "the trainer is closed"]
    assert megatrain.files("mine") == {"config.json": b"{}"}
