"""megatrain-plot: what it draws, what TensorBoard reads back, and what it says of bad input."""

import json
import math
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCRIPT = Path(__file__).resolve().parents[2] / "examples/trainer/python/megatrain-plot"
STEPS = [
    {"step": 1, "loss": 4.0, "grad_norm": 2.0, "tokens_per_s": 100, "seconds": 2.0},
    {"step": 2, "loss": None, "grad_norm": None, "tokens_per_s": 200, "seconds": 1.0, "skipped": True},
    {"step": 3, "loss": 3.0, "grad_norm": 0.5, "tokens_per_s": 400, "seconds": 0.5, "eval_loss": 3.5, "note": "text"},
]


def write_run(folder, records=STEPS, tail=b""):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "metrics.jsonl").write_bytes("".join(json.dumps(record) + "\n" for record in records).encode() + tail)


@pytest.fixture
def plot(tmp_path, monkeypatch):
    """Runs the script in an empty folder, and returns the lines of each panel that it saved."""
    monkeypatch.chdir(tmp_path)
    save = Figure.savefig

    def run(*arguments):
        saved = []
        monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (saved.append(self), save(self, *a, **k)))
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return {axes.get_ylabel(): axes for figure in saved for axes in figure.axes}

    return run


def points(axes):
    return [{x: None if math.isnan(y) else y for x, y in line.get_xydata()} for line in axes.lines]


def test_each_run_is_drawn_in_each_panel(plot):
    write_run("a/run")
    write_run("_b$^$/run", [{"step": 7, "loss": 1.0}])
    panels = plot("a/run", "_b$^$/run/metrics.jsonl")
    assert points(panels["loss"]) == [{1: 4, 2: None, 3: 3}, {3: 3.5}, {7: 1}]
    assert points(panels["gradient norm"]) == [{1: 2, 2: None, 3: 0.5}, {}]
    assert points(panels["tokens/s"]) == [{1: 100, 2: 200, 3: 400}, {}]
    labels = [text.get_text() for text in panels["loss"].get_legend().get_texts()]
    assert labels == ["a/run", "a/run, evaluation", "_b$^$/run"]
    assert all(tick.get_parse_math() for tick in panels["gradient norm"].get_yticklabels())
    assert Path("metrics.png").read_bytes().startswith(b"\x89PNG")


def test_rewards_are_drawn_in_place_of_the_loss(plot):
    write_run("run", [{"step": 1, "loss": 0, "reward": 0.25, "eval_loss": -0.5, "eval_reward": 0.5}])
    assert points(plot("run", "--out", "run.svg")["reward"]) == [{1: 0.25}, {1: 0.5}]


def test_a_repeated_step_counts_once_and_a_half_written_end_is_skipped(plot, capsys):
    write_run("run", [*STEPS, {"step": 2, "loss": 3.25}], tail=b'{"step":4,"lo')
    assert points(plot("run", "--out", "run.svg")["loss"])[0] == {1: 4, 2: 3.25, 3: 3}
    assert "run/metrics.jsonl, line 5 is half written" in capsys.readouterr().err


def test_tensorboard_reads_every_number_once(plot):
    write_run("run", STEPS[:2])
    plot("run", "--tensorboard", "events")
    write_run("run")
    assert plot("run", "--tensorboard", "events") == {}
    events = EventAccumulator("events/run").Reload()
    assert set(events.Tags()["scalars"]) == {"loss", "grad_norm", "tokens_per_s", "seconds", "skipped", "eval_loss"}
    speeds = events.Scalars("tokens_per_s")
    assert [(event.step, event.value) for event in speeds] == [(1, 100), (2, 200), (3, 400)]
    assert speeds[2].wall_time - speeds[0].wall_time == pytest.approx(1.5, abs=1e-3)
    assert [(event.step, event.value) for event in events.Scalars("eval_loss")] == [(3, 3.5)]
    assert math.isnan(events.Scalars("loss")[1].value)


@pytest.mark.parametrize(
    ("tail", "problem"),
    [
        (b'{"step":4,"lo\n{"step":5}\n', "it is not JSON"),
        (b"\xff\x80\n", "it is not JSON"),
        (b"[4]\n", 'it has no whole number "step"'),
        (b'{"step":4.5}', 'it has no whole number "step"'),
        (b'{"step":4,"loss":"low"}\n', '"loss" is "low", not a number'),
    ],
)
def test_a_bad_line_is_named(plot, tail, problem):
    write_run("run", tail=tail)
    with pytest.raises(SystemExit, match=f"run/metrics.jsonl, line 4: {problem}"):
        plot("run")
    assert not Path("metrics.png").exists()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("absent", "absent: No such file"),
        ("empty", "empty/metrics.jsonl has no steps yet"),
        ("run --out run/metrics.jsonl", "must end in one of .png"),
        ("run --out absent/run.png", "absent/run.png: No such file"),
        ("run --tensorboard run/metrics.jsonl", "Not a directory"),
    ],
)
def test_a_bad_path_is_named(plot, arguments, problem):
    write_run("run")
    write_run("empty", [])
    with pytest.raises(SystemExit, match=problem):
        plot(*arguments.split())


@pytest.mark.parametrize(("arguments", "package"), [([], "matplotlib"), (["--tensorboard", "events"], "tensorboard")])
def test_a_missing_package_comes_with_its_command(tmp_path, arguments, package):
    without_packages = [sys.executable, "-I", "-S"]
    result = subprocess.run(
        [*without_packages, SCRIPT, "run", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert f"-m pip install {package}`" in result.stderr


def test_follow_feeds_tensorboard_as_a_run_begins_goes_on_and_resumes(plot, monkeypatch):
    def losses():
        events = EventAccumulator("events/run").Reload()
        return [(event.step, event.value) for event in events.Scalars("loss")] if events.Tags()["scalars"] else []

    def run_on(_):
        seen.append(losses())
        if not (records := next(stages, None)):
            raise KeyboardInterrupt
        write_run("run", [{"step": step, "loss": loss} for step, loss in enumerate(records, 1)], tail=b'{"st')
        os.utime("run/metrics.jsonl", (len(seen), len(seen)))

    seen, stages = [], iter([[4.0], [4.0, 3.0, 2.0], [4.0, 2.5]])
    monkeypatch.setattr(time, "sleep", run_on)
    plot("run", "--tensorboard", "events", "--follow")
    assert seen == [[], [(1, 4.0)], [(1, 4.0), (2, 3.0), (3, 2.0)], [(1, 4.0), (2, 2.5)]]
