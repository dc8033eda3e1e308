"""`megatrain generate`, and `train --sample-prompts`. tests/reference compares the tokens with transformers."""

import json
import os
import pty
import shutil
import signal
import time
from pathlib import Path

import pytest
from command_support import TINY, column, save_llama, strict_json
from python_support import NEEDS_MODULE, run_python
from word_tokenizer import save_word_tokenizer

FIELDS = ["completion", "completion_ids", "logprobs", "finish_reason"]
WORDS = ["<eos>", "<user>", "<assistant>", "<end>", *"wxyz"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
# In fp32, the samples do not depend on what else is in the batch.
DRAWN = ["--temperature", 1, "--dtype", "fp32"]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def lines_of(text):
    return [strict_json(line) for line in text.split("\n")[:-1]]


def written(megatrain, name="out.jsonl"):
    return lines_of((megatrain.folder / name).read_text())


def model_with_stops(megatrain, **config):
    """A model of bytes with 64 positions, on which a sampled completion ends after about eight tokens."""
    model = save_llama(megatrain.folder / "model")
    megatrain.write("model/generation_config.json", json.dumps({"eos_token_id": list(range(32)), **config}))
    return model


def numbered_prompts(megatrain, count):
    return ["--data", megatrain.write("in.jsonl", jsonl({"id": n, "prompt": f"No. {n}"} for n in range(count)))]


def test_a_trained_model_goes_on_with_its_text_from_wherever_it_is_stored(megatrain):
    megatrain.train("--lr", 0.003, "--save-every", 20, data=megatrain.write("abc.txt", "abcdefg" * 300), steps=20)
    for model in ("run", "run/model", "run/checkpoints/step-00000020"):
        assert megatrain("generate", "--model", model, "--prompt", "cde", "--max-new-tokens", 6) == "fgabcd\n"
    assert "greedy" in megatrain.stderr
    assert "1 completion at --max-new-tokens 6" in megatrain.stderr
    assert megatrain("generate", "--model", "run", "--max-new-tokens", 3, input="cde\n\nga") == "fga\nbcd\n"


def test_an_adapter_on_rounded_weights_answers_as_its_merged_model_does(megatrain):
    model = model_with_stops(megatrain)
    megatrain.train("--lora", 2, "--frozen-format", "fp8", "--lr", 0.05, "--dtype", "fp32", model=model)
    asked = ["generate", "--prompt", "The ferry", "--dtype", "fp32", "--ignore-eos", "--max-new-tokens", 9, "--json"]
    merged = strict_json(megatrain(*asked, "--model", "run/model"))
    for options in ([], ["--stream-weights"]):
        adapted = strict_json(megatrain(*asked, *model, "--adapter", "run/adapter", *options))
        assert "rounded to fp8" in megatrain.stderr
        assert adapted["completion_ids"] == merged["completion_ids"]
        assert adapted["logprobs"] == pytest.approx(merged["logprobs"], abs=1e-5)
    assert strict_json(megatrain(*asked, *model))["logprobs"] != pytest.approx(merged["logprobs"], abs=1e-2)


def test_each_line_is_its_record_with_its_completion_in_order(megatrain):
    model = model_with_stops(megatrain)
    records = [{"prompt": "Süß", "completion": "own", "id": [1]}, {"input_ids": [70] * 62}, {"prompt": "x" * 30}]
    data = ["--data", megatrain.write("a.jsonl", jsonl(records)), megatrain.write("b.csv", "id,prompt\n7,Why?\n")]
    megatrain("generate", *model, *data, "--samples", 3, "--out", "new/out.jsonl", "--summary", "summary.json")
    lines = written(megatrain, "new/out.jsonl")
    records[0] = {"prompt": "Süß", "original_completion": "own", "id": [1]}
    assert [{key: line[key] for key in list(line)[:-4]} for line in lines] == [
        record for record in [*records, {"id": "7", "prompt": "Why?"}] for _ in range(3)
    ]
    for line in lines:
        ids = line["completion_ids"]
        assert list(line)[-4:] == FIELDS
        assert len(line["logprobs"]) == len(ids)
        assert [token < 32 for token in ids] == [False] * (len(ids) - 1) + [line["finish_reason"] == "stop"]
        assert line["completion"] == bytes(token for token in ids if token >= 32).decode(errors="replace")
    assert max(len(line["completion_ids"]) for line in lines[3:6]) == 2, "the model has 64 positions"
    assert len({tuple(line["completion_ids"]) for line in lines[:3]}) == 3
    assert [path.name for path in (megatrain.folder / "new").iterdir()] == ["out.jsonl"]
    summary = strict_json((megatrain.folder / "summary.json").read_text())
    assert summary["new_tokens"] == sum(len(line["completion_ids"]) for line in lines)


def test_streamed_text_is_the_completion(megatrain):
    asked = ["generate", *TINY, "--prompt", "Hi", "--samples", 2, "--max-new-tokens", 40]
    first, second = column(lines_of(megatrain(*asked, "--json")), "completion")
    with megatrain.start(*asked, text=False) as process:
        assert process.stdout.read().decode() == f"--- sample 1\n{first}\n--- sample 2\n{second}\n"


def test_the_defaults_are_those_of_the_generation_config(megatrain):
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 9, "top_p": 0.8, "max_new_tokens": 5}
    model = model_with_stops(megatrain, **settings, repetition_penalty=1.1, num_beams=4, typical_p=1.0)
    asked = ["generate", *model, *numbered_prompts(megatrain, 4)]
    by_default = megatrain(*asked)
    assert "sets num_beams, which megatrain does not apply" in megatrain.stderr
    assert megatrain(*asked, "--seed", 1) != by_default

    megatrain.write("model/generation_config.json", json.dumps({"eos_token_id": list(range(32))}))
    megatrain.write("own.toml", "temperature = 0.5\ntop_k = 9\ntop-p = 0.8\nrepetition-penalty = 1.1\n")
    assert megatrain(*asked, "--config", "own.toml", "--max-new-tokens", 5) == by_default
    assert "warning" not in megatrain.stderr

    megatrain.write("model/generation_config.json", '{"top_p": 7}')
    assert "generation_config.json: top_p is 7" in megatrain.error(*asked)


def test_a_chat_has_its_template_its_history_and_its_stop_tokens(megatrain):
    model = save_llama(megatrain.folder / "model", vocabulary=len(WORDS))
    save_word_tokenizer(megatrain, "model", WORDS, eos_token="<eos>", chat_template=TEMPLATE)
    drawn = ["generate", *model, *DRAWN, "--seed", 3]
    first, second, cleared = megatrain(*drawn, input="w x\ny\n/clear\nz\n").splitlines()

    # A chat's turn and a file's line with the same number draw the same noise.
    said = [("user", "w x"), ("assistant", first.rpartition(">")[2].strip()), ("user", "y")]
    messages = [{"role": role, "content": content} for role, content in said]
    records = [{"messages": messages[:1]}, {"messages": messages}, {"question": "z"}, *[{"question": "w"}] * 8]
    records += [{"text": "w"}, {"prompt": "w"}]
    lines = lines_of(megatrain(*drawn, "--data", megatrain.write("in.jsonl", jsonl(records)), "--show"))
    assert "<user> w x <end> <assistant>" in megatrain.stderr
    assert "in.jsonl, line 13: the model goes on with this prompt as a plain text" in megatrain.stderr
    assert column(lines[:3], "completion") == [first, second, cleared]
    assert first
    assert {WORDS[line["completion_ids"][-1]] for line in lines} == {"<eos>", "<end>"}


def test_a_chat_in_a_terminal_outlives_a_bad_message_and_ctrl_c(megatrain):
    model = save_llama(megatrain.folder / "model", max_position_embeddings=10**6)
    asked = ["generate", *model, "--max-new-tokens", 500_000, "--cache-tokens", 500_002]
    ours, theirs = pty.openpty()

    def shown_until(end):
        shown = b""
        while not shown.endswith(end):
            shown += os.read(ours, 1)
        return shown.decode(errors="replace")

    # A shell starts its background jobs with SIGINT ignored.
    takes_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with megatrain.start(*asked, stdin=theirs, stdout=theirs, stderr=theirs, **takes_sigint) as process:
        os.close(theirs)
        shown_until(b"\n> ")
        os.write(ours, b"too long\n")
        assert "--cache-tokens 500002 has no room" in shown_until(b"\n> ")
        for _ in range(2):
            os.write(ours, b"Hi\n")
            shown_until(b"Hi\r\n")
            assert os.read(ours, 1), "the answer has begun"
            process.send_signal(signal.SIGINT)
            assert "cut off" not in shown_until(b"\n> ")
        os.write(ours, b"\x04")
        assert process.wait() == 0
    os.close(ours)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "x" * 64}, "line 2: the prompt has 64 tokens, which leaves no room for an answer in the 64 "),
        ({"input_ids": [256]}, "line 2: its token 256 is outside the model's vocabulary"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "line 2: it is a chat, but the model has no tokenizer"),
    ],
)
def test_a_bad_prompt_is_refused_before_anything_is_written(megatrain, record, cause):
    data = megatrain.write("in.jsonl", jsonl([{"prompt": "Hi"}, record]))
    message = megatrain.error("generate", *model_with_stops(megatrain), "--data", data, "--out", "out.jsonl")
    assert f"in.jsonl, {cause}" in message
    assert not list(megatrain.folder.glob("out.jsonl*"))


def test_options_that_make_no_sense_are_refused(megatrain):
    for options, cause in [
        (["--prompt", "a", "--data", "text.txt"], "not both"),
        (["--out", "out.jsonl"], "a chat takes none of"),
        (["--prompt", "a", "--resume"], "add --out FILE"),
        (["--prompt", "a", "--top-p", 0], "above 0 and up to 1"),
        (["--prompt", "a", "--out", "."], "is a folder"),
        (["--data", "text.txt", "--out", "./text.txt", "--overwrite"], "would replace the prompts"),
        (["--prompt", "a", "--matmul", "fp8"], "give --frozen-format fp8"),
        (["--prompt", "a", "--max-length", 9], "its name here is --max-new-tokens"),
        (["--data", "missing.jsonl"], "missing.jsonl: No such file"),
    ]:
        assert cause in megatrain.error("generate", *TINY, *options)
    assert "generates no text" in megatrain.refusal("--temperature", 1)


def test_the_plan_is_that_of_the_same_line(megatrain):
    asked = ["generate", *model_with_stops(megatrain), "--samples", 2, "--batch-size", 5, "--summary", "summary.json"]
    data = numbered_prompts(megatrain, 4)
    planned = strict_json(megatrain("plan", *asked, *data, "--json"))
    assumed = strict_json(megatrain("plan", *asked, "--prompts", 4, "--prompt-tokens", len("No. 0"), "--json"))
    assert not (megatrain.folder / "summary.json").exists()
    megatrain(*asked, *data)
    used = strict_json((megatrain.folder / "summary.json").read_text())["plan"]
    for plan in (planned, assumed):
        assert {name: plan[name] for name in ("gpu_bytes", "host_bytes")} | plan["generation"] == used
    assert "take the place of" in megatrain.error("plan", *asked, *data, "--prompts", 4)
    assert "behind megatrain plan generate" in megatrain.error("plan", *TINY, "generate")


def test_a_plan_streams_a_preset_as_published_and_its_remedies_have_their_own_speeds(megatrain):
    def plan(*options):
        asked = ["plan", "generate", "--gpu", "rtx4090", "--prompts", 64, "--host-memory", "64GiB", "--json"]
        return strict_json(megatrain(*asked, *options))

    mixture = plan("--preset", "gpt-oss-120b")
    assert mixture["fits"]
    assert 30 * 2**30 < mixture["generation"]["streamed_bytes"] < 61 * 2**30

    speed = plan("--preset", "llama3.1-70b", "--frozen-format", "nf4")["generation"]["tokens_per_second"]
    (remedy,) = (line for line in plan("--preset", "llama3.1-70b")["problem"].splitlines() if "nf4" in line)
    assert remedy.endswith(f": {speed:,.0f} tokens/s")


def test_an_output_is_never_replaced_unasked(megatrain):
    asked = ["generate", *TINY, "--prompt", "Hi", "--max-new-tokens", 2, "--out", "out.jsonl"]
    for content in ('{"prompt": "Other", "completion": "x"}\n', "my notes"):
        megatrain.write("out.jsonl", content)
        assert "exists already" in megatrain.error(*asked)
        assert "its line 1 does not answer" in megatrain.error(*asked, "--resume")
        assert (megatrain.folder / "out.jsonl").read_text() == content
    megatrain(*asked, "--overwrite")
    assert column(written(megatrain), "prompt") == ["Hi"]


def test_a_killed_run_resumes_and_loses_no_finished_line(megatrain):
    asked = ["generate", *model_with_stops(megatrain), *numbered_prompts(megatrain, 100), *DRAWN, "--samples", 3]
    unbroken = megatrain(*asked)
    asked += ["--out", "out.jsonl", "--resume"]
    out, journal = megatrain.folder / "out.jsonl", megatrain.folder / "out.jsonl.resume"

    def waiting():
        whole = out.read_bytes().count(b"\n")
        lines = (line.split(b" ", 1) for line in journal.read_bytes().split(b"\n")[1:-1])
        return {int(number): line for number, line in lines if int(number) > whole}

    # The process is paused to be looked at, and killed at a moment when finished lines wait for an earlier one.
    with megatrain.start(*asked, "--batch-size", 4) as process:
        while not (journal.exists() and out.stat().st_size and waiting()):
            process.send_signal(signal.SIGCONT)
            time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            assert process.poll() is None
        assert "another megatrain is writing" in megatrain.error(*asked)
        process.kill()
        assert "error" not in process.stderr.read()  # The tokenizer's process ends too, and has nothing to say.
    assert "--seed was 0 and is now 1" in megatrain.error(*asked, "--seed", 1)

    # A mark shows that a waiting line is taken over, and not drawn again. The kill has also torn a line.
    number, line = max(waiting().items())
    journal.write_bytes(journal.read_bytes().replace(line, line[:-1] + b', "mark": 1}'))
    before = out.read_bytes()
    out.write_bytes(before + b'{"id"')
    megatrain(*asked)
    lines = written(megatrain)
    assert out.read_bytes().startswith(before)
    assert lines[number]["mark"] == 1
    assert column(lines, "completion_ids") == column(lines_of(unbroken), "completion_ids")
    assert not journal.exists()
    megatrain(*asked)
    assert "nothing is left to do" in megatrain.stderr


def test_a_signal_stops_a_run_which_then_resumes(megatrain):
    asked = ["generate", *model_with_stops(megatrain), *numbered_prompts(megatrain, 300), *DRAWN]
    unbroken = lines_of(megatrain(*asked))
    asked += ["--out", "out.jsonl"]
    out = megatrain.folder / "out.jsonl"
    with megatrain.start(*asked, "--batch-size", 2) as process:
        while not (out.exists() and out.stat().st_size):
            process.send_signal(signal.SIGCONT)
            time.sleep(0.002)
            process.send_signal(signal.SIGSTOP)
            assert process.poll() is None
        process.terminate()
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 128 + signal.SIGTERM
        assert f"of {len(unbroken)} lines; the same command with --resume goes on" in process.stderr.read()
    megatrain(*asked, "--resume")
    assert column(written(megatrain), "completion_ids") == column(unbroken, "completion_ids")


def test_the_unfinished_output_of_version_0_2_resumes(megatrain):
    shutil.copytree(Path(__file__).with_name("fixtures") / "generated-1", megatrain.folder, dirs_exist_ok=True)
    first = (megatrain.folder / "out.jsonl").read_text()
    third = (megatrain.folder / "out.jsonl.resume").read_text().split("\n")[1].removeprefix("2 ")
    megatrain("generate", *TINY, "--data", "in.txt", "--max-new-tokens", 3, "--out", "out.jsonl", "--resume")
    assert "2 of 3 lines are there" in megatrain.stderr
    assert written(megatrain)[::2] == lines_of(f"{first}{third}\n")


def test_ranks_share_the_prompts(megatrain):
    asked = ["generate", *model_with_stops(megatrain), *numbered_prompts(megatrain, 7), *DRAWN, "--samples", 2]
    alone = lines_of(megatrain(*asked))
    megatrain(*asked, "--gpus", 2, "--out", "out.jsonl")
    assert "on each of 2 ranks" in megatrain.stderr
    assert column(written(megatrain), "completion_ids") == column(alone, "completion_ids")


def test_a_run_on_bytes_ends_with_its_text_however_short_its_sample_prompts_are(megatrain):
    options = ["--sample-prompts", megatrain.write("asked.txt", "The\n"), "--max-new-tokens", 2]
    without_text = megatrain(*megatrain.training(*options, steps=1))
    with_text = megatrain(
        *(word for word in megatrain.training(*options, "--overwrite", steps=1) if word != "--no-sample")
    )
    assert len(with_text.splitlines()) > len(without_text.splitlines())


def test_a_run_answers_its_sample_prompts_once_at_each_evaluation(megatrain):
    prompts = megatrain.write("asked.txt", "The ferry\nand the\n")
    plain = megatrain.train("--lr", 0.01, "--out", "plain", steps=5)
    options = ["--lr", 0.01, "--sample-prompts", prompts, "--eval-every", 2, "--max-new-tokens", 4]
    megatrain.train(*options, "--stop-after", 2, steps=5)
    samples = megatrain.folder / "run/samples.jsonl"
    samples.write_bytes(samples.read_bytes()[:-9])
    megatrain(*megatrain.training(*options, "--resume", steps=5))
    lines = written(megatrain, "run/samples.jsonl")
    assert column(lines, "step") == [0, 0, 2, 2, 4, 4, 5, 5]
    assert column(megatrain.metrics(), "loss") == column(plain, "loss")
    final = lines_of(megatrain("generate", "--model", "run", "--data", prompts, "--max-new-tokens", 4))
    assert lines[-2:] == [{"step": 5, **line} for line in final]

    megatrain.train()
    assert not samples.exists()
    megatrain.write("run/samples.jsonl", '{"prompt": "mine"}\n')
    assert "no file of a run" in megatrain.error(*megatrain.training(*options, "--overwrite"))


@NEEDS_MODULE
def test_python_gives_the_commands_lines_from_the_weights_as_they_are_now(megatrain):
    drawn, again, stored, tuned, exported, listed, too_long, bad_option, plan = run_python(
        megatrain,
        """
        asked = [{"prompt": "The ferry", "id": 1}, "at"]
        how = dict(max_new_tokens=5, samples=2, top_k=20)
        with megatrain.Trainer(**TINY, dtype="fp32") as trainer:
            show(trainer.generate(asked, **how))
            show(trainer.generate(asked, **how))
            show(megatrain.generate(preset="tiny", layers=2, dtype="fp32", data=asked, **how))
            trainer.step(TEXTS, lr=0.01)
            show(trainer.generate(["The"], max_new_tokens=5))
            trainer.export("tuned")
            show(megatrain.generate(model="tuned", dtype="fp32", prompt="The", max_new_tokens=5, out="out.jsonl"))
            show(megatrain.generate(model="tuned", dtype="fp32", prompt=["at", "The"], max_new_tokens=5))
            show(raised(trainer.generate, ["a", "x" * 100_000]))
            show(raised(trainer.generate, asked, temperature=-1))
            trainer.step(TEXTS)
        show(megatrain.plan(generate=True, model="tuned", data=asked, stream_weights=True, **how))
        """,
    )
    assert [list(line) for line in drawn] == [["prompt", "id", *FIELDS]] * 2 + [["prompt", *FIELDS]] * 2
    assert column(drawn, "completion") == column(stored, "completion") != column(again, "completion")
    assert tuned[0]["completion_ids"] == exported[0]["completion_ids"] == listed[1]["completion_ids"]
    assert tuned[0]["logprobs"] == pytest.approx(exported[0]["logprobs"], abs=1e-5)
    assert "records, record 2: the prompt has 100,000 tokens" in too_long[1]
    assert plan["generation"]["batch"] == 4
    assert plan["generation"]["streamed_bytes"] > 0
    assert bad_option == ["UsageError", "--temperature: '-1' is not a number of 0 or more"]
