import json
import math
import os
import pty
import re
from itertools import pairwise

import pytest
from command_support import PROGRAM, TEXT, TINY, column, llmc_tokens, nanogpt_tokens, save_llama, tensor_types


def test_the_loss_falls_from_a_uniform_guess(megatrain):
    losses = column(megatrain.train(steps=40), "loss")
    assert losses[0] == pytest.approx(math.log(256), abs=0.2)
    assert losses[-1] < 1.5


def test_metrics_have_a_consistent_line_for_each_step(megatrain):
    plan = megatrain.plan(*megatrain.training()[1:])
    metrics = megatrain.train()
    assert column(metrics, "step") == [1, 2, 3]
    for line in metrics:
        waits = [line[f"{cause}_wait_s"] for cause in ("upload", "optimizer", "download", "disk", "launch")]
        assert line["tokens"] == line["targets"] == 64
        assert line["grad_norm"] > 0
        assert line["tokens_per_s"] == pytest.approx(64 / line["seconds"])
        assert line["tflops"] == pytest.approx(line["tokens_per_s"] * plan["flops_per_token"] / 1e12)
        assert line["gpu_wait_s"] == pytest.approx(sum(waits))
        assert 0 < line["compute_s"] + sum(waits) <= line["seconds"]
        assert line["gpu_bytes"] == plan["gpu_bytes"]
        assert line["host_bytes"] > line["gpu_bytes"]
        assert not {"eval_loss", "skipped"} & line.keys()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules(megatrain, schedule, rates):
    metrics = megatrain.train("--lr", 0.001, "--warmup", 2, "--lr-schedule", schedule, steps=5)
    assert column(metrics, "lr") == pytest.approx([0.001 * rate for rate in [0.5, 1, *rates]])


def test_the_seed_decides_the_run_and_the_thread_count_does_not(megatrain):
    def run(seed, threads):
        return column(megatrain.train("--seed", seed, "--threads", threads), "loss"), megatrain.weights()

    first = run(1, 1)
    assert run(1, 3) == first
    assert run(2, 1)[0][0] != first[0][0]


@pytest.mark.parametrize(
    "option",
    [("--beta1", 0.5), ("--beta2", 0.5), ("--eps", 0.01), ("--weight-decay", 9), ("--clip", 0), ("--no-shuffle",)],
    ids=lambda option: option[0],
)
def test_each_setting_reaches_the_trainer(megatrain, option):
    assert megatrain.train(*option)[-1]["loss"] != megatrain.train()[-1]["loss"]


def test_all_kinds_of_file_give_the_same_run(megatrain):
    expected = column(megatrain.train(), "loss")
    files = {"short.tokens": llmc_tokens(TEXT, 16), "wide.bin": llmc_tokens(TEXT, 32), "bare.bin": nanogpt_tokens(TEXT)}
    for name, content in files.items():
        assert column(megatrain.train(data=megatrain.write(name, content)), "loss") == expected
    head, tail = megatrain.write("head.txt", TEXT[:999]), megatrain.write("tail.bin", nanogpt_tokens(TEXT[999:]))
    assert column(megatrain.train("--data", tail, data=head), "loss") == expected


def test_epochs_set_the_length(megatrain):
    ten_windows = megatrain.write("short.txt", TEXT[:161])
    assert len(megatrain.train("--epochs", 2, data=ten_windows, steps=None)) == 6


def test_evaluation_joins_its_step_and_changes_no_other(megatrain):
    held_out = megatrain.write("held.txt", TEXT[5:200])
    plain = megatrain.train("--dtype", "fp32", steps=5)
    metrics = megatrain.train("--dtype", "fp32", "--eval-data", held_out, "--eval-every", 2, steps=5)
    assert [line["step"] for line in metrics if "eval_loss" in line] == [2, 4, 5]
    assert column(metrics, "loss") == column(plain, "loss")
    exported = megatrain.evaluate("--model", "run/model", "--dtype", "fp32", "--data", held_out)
    assert exported["loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-6)


def test_no_steps_export_the_initial_weights(megatrain):
    expected = column(megatrain.train("--lr", 0.001), "loss")
    megatrain("train", *TINY, "--steps", 0, "--export", "fp32", "--out", "start")
    assert megatrain.metrics("start") == []
    assert column(megatrain.train("--lr", 0.001, model=["--model", "start/model"]), "loss") == expected
    assert not (megatrain.folder / "cache").exists()  # Its byte tokenizer needed no preparation.


def test_export_types(megatrain):
    megatrain.train("--export", "none")
    assert not (megatrain.folder / "run/model").exists()
    for options, expected in [([], "BF16"), (["--export", "fp32"], "F32"), (["--dtype", "fp32"], "F32")]:
        megatrain.train(*options)
        assert tensor_types(megatrain.weights()) == {expected}


def test_from_scratch_takes_only_the_shape(megatrain):
    model = save_llama(megatrain.folder / "model")
    (megatrain.folder / "model/model.safetensors").unlink()
    megatrain.train("--from-scratch", "--layers", 3, model=model)
    config = json.loads((megatrain.folder / "run/model/config.json").read_text())
    assert (config["hidden_size"], config["num_hidden_layers"]) == (16, 3)


@pytest.mark.parametrize("clip", [1, 0])
def test_steps_that_are_not_finite_are_logged_and_end_the_run(megatrain, clip):
    message = megatrain.error(*megatrain.training("--lr", 1e38, "--warmup", 0, "--clip", clip, steps=20))
    last = megatrain.metrics()[-1]
    assert (last["loss"], last["grad_norm"], last["skipped"]) == (None, None, True)
    assert (last["updated_tiles"], last["tiles"]) == (0, 4)
    assert f"step {last['step']} was skipped" in megatrain.stderr
    assert message.startswith(f"step {last['step'] + 1}: the gradient was not finite")
    assert megatrain.status == 4
    assert not (megatrain.folder / "run/model").exists()


def test_a_pipe_gets_plain_lines_and_a_summary(megatrain):
    megatrain.program = PROGRAM  # With CUDA in it, it must still start where there is no driver.
    output = megatrain("train", *TINY, "--data", "text.txt", "--steps", 4, "--seq-len", 8, "--no-sample")
    assert "no GPU is in use: " in output
    assert "lr 0.0035, cosine after a warm-up of 1" in output
    assert re.findall(r"^step (\d)/4  loss ", output, re.MULTILINE) == ["1", "2", "3", "4"]
    for label in ("start-up", "predicted", "speed", "step time", "peak memory", "time", "would help"):
        assert re.search(f"^{label}  ", output, re.MULTILINE)
    assert re.search(r"^time  +compute .*, launches [\d.]+%; other ", output, re.MULTILINE)
    assert "\x1b" not in output
    assert megatrain.stderr == ""


def test_a_terminal_gets_an_eta(megatrain):
    terminal, program = pty.openpty()
    megatrain(*megatrain.training(), stdout=program)
    shown = b""
    while b"would help" not in shown:
        shown += os.read(terminal, 4096)
    os.close(program)
    os.close(terminal)
    assert re.search(rb"\r\x1b\[K\[=+ +\] 2/3  ETA \d", shown)


def test_the_sample_is_bytes_and_safe_to_print(megatrain):
    model = save_llama(megatrain.folder / "model", vocabulary=4000)
    data = megatrain.write("hostile.txt", b"\x1b[2J\xc2\x9b\xff" + "é€".encode() + TEXT)
    arguments = ["train", *model, "--steps", 1, "--seq-len", 16, "--batch-size", 1, "--data"]
    drawn, sample = re.search(r"and (\d+) from the model\n\n(.*)\n", megatrain(*arguments, data), re.DOTALL).groups()
    assert sample.startswith(r"\x1b[2J\xc2\x9b\xffé€The ")
    assert len(re.sub(r"\\x[0-9a-f]{2}", ".", sample).encode()) == 16 + int(drawn)
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", sample)
    assert "from the model" not in megatrain(*arguments, megatrain.write("ids.bin", nanogpt_tokens(TEXT)))


def test_the_trace_has_a_named_thread_for_each_lane(megatrain):
    megatrain.train("--trace", "traces/run.json", "--pure-streaming")
    events = json.loads((megatrain.folder / "traces/run.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert {"upload", "compute", "download"} < lanes.keys()
    assert {span["tid"] for span in spans} == set(lanes.values())
    compute = [span for span in spans if span["tid"] == lanes["compute"]]
    assert all(one["ts"] + one["dur"] <= after["ts"] + 1 for one, after in pairwise(compute))
    while compute[-1]["name"] == "wait for optimizer":  # The last updates are awaited after the last step has ended.
        compute.pop()
    busy = sum(line["compute_s"] + line["gpu_wait_s"] for line in megatrain.metrics())
    assert sum(span["dur"] for span in compute) / 1e6 == pytest.approx(busy, rel=0.2)
