#!/usr/bin/env python3
"""Draws the benchmark's pictures. The output's suffix picks the format: .svg, .png or .pdf."""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d53e00", "#9a9a9a"
TRAINERS = {"3b-24gib": "megatrain", "zero3": "DeepSpeed ZeRO-3 offload", "fsdp2": "PyTorch FSDP2 offload"}
COLOURS = {
    "forward": BLUE,
    "backward": GREEN,
    "update": ORANGE,
    "weights": "#56b4e9",
    "gradient": "#cc79a7",
    "activations": "#7a6a3a",
    "wait": RED,
    "other": GREY,
}


@dataclass(frozen=True)
class Span:
    lane: str
    name: str
    begin: float
    end: float

    @property
    def kind(self) -> str:
        if self.lane.startswith("optimizer"):
            return "update"
        return (
            "wait" if self.name.startswith("wait") else next(kind for kind in COLOURS if kind in self.name + " other")
        )


def draw_peers(path: Path, quoted: list[list[str]]) -> Figure:
    results = json.loads(path.read_text())
    runs = {label: results[name] for name, label in TRAINERS.items() if "tokens_per_s" in results.get(name, {})}
    if len(runs) < 2:
        raise ValueError("it has fewer than two of the runs 3b-24gib, zero3 and fsdp2")
    figure = Figure(figsize=(8, 1.2 + 0.5 * (len(runs) + len(quoted))), layout="constrained")
    axes = figure.subplots()
    speeds = [run["tokens_per_s"] for run in runs.values()]
    bars = axes.barh(list(runs), speeds, color=[BLUE if "plan" in run else GREY for run in runs.values()])
    labels = [f"{run['tokens_per_s']:,.0f} in {run['gpu_bytes'] / 2**30:.0f} GiB" for run in runs.values()]
    axes.bar_label(bars, labels, padding=4)
    for name, speed, gibibytes in quoted:
        speeds.append(float(speed))
        bar = axes.barh(name, speeds[-1], color="white", edgecolor=GREY, hatch="//")
        axes.bar_label(bar, [f"{speeds[-1]:,.0f} in {gibibytes} GiB, measured separately"], padding=4)
    axes.set(xlabel="tokens/s, and GPU memory held", xlim=(0, 1.3 * max(speeds)))
    if plan := next((run["plan"] for run in runs.values() if "plan" in run), None):
        axes.set_title(f"{plan['model']}, {plan['tokens_per_step']:,} tokens a step, {plan['device']}", loc="left")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def read_spans(path: Path) -> list[Span]:
    """In order of their start, in seconds."""
    events = json.loads(path.read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [Span(lanes[e["tid"]], e["name"], e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6) for e in events if "dur" in e]
    return sorted(spans, key=lambda span: span.begin)


def step_starts(spans: list[Span]) -> list[float]:
    """A step, or a wave of one, starts where the compute stream turns from backward work to forward work."""
    starts = []
    backward = True
    for span in spans:
        if span.lane == "compute" and span.kind in ("forward", "backward"):
            if backward and span.kind == "forward":
                starts.append(span.begin)
            backward = span.kind == "backward"
    return starts


def draw_timeline(path: Path, step: int | None, waves: int) -> Figure:
    spans = read_spans(path)
    starts = step_starts(spans)[::waves]
    step = len(starts) - 1 if step is None else step
    if not 1 <= step < len(starts):
        raise ValueError(f"it has {len(starts)} steps, and the one to draw needs another after it")
    begin, end = starts[step - 1], starts[step]
    shown = [span for span in spans if span.end > begin and span.begin < end]

    # The optimizer's workers share a row for each kind, with a thin strip for each worker.
    rows: dict[str, set[str]] = {"upload": set(), "compute": set(), "download": set()}
    for span in shown:
        rows.setdefault(span.lane.rstrip(" 0123456789"), set()).add(span.lane)
    figure = Figure(figsize=(12, 1.3 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for row, lanes in enumerate(rows.values()):
        for strip, lane in enumerate(sorted(lanes)):
            own = [span for span in shown if span.lane == lane]
            height = 0.8 / len(lanes)
            axes.broken_barh(
                [(span.begin - begin, span.end - span.begin) for span in own],
                (row - 0.4 + strip * height, height),
                facecolors=[COLOURS[span.kind] for span in own],
                rasterized=True,
            )
    axes.set_yticks(range(len(rows)), [name + ("s" if len(lanes) > 1 else "") for name, lanes in rows.items()])
    axes.set(xlim=(0, end - begin), ylim=(len(rows) - 0.5, -0.5), xlabel=f"seconds into step {step}")
    axes.spines[["top", "right"]].set_visible(False)
    kinds = {span.kind for span in shown}
    patches = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind in kinds]
    figure.legend(handles=patches, loc="outside upper center", ncols=len(patches), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    pictures = parser.add_subparsers(dest="picture", required=True)
    peers = pictures.add_parser("peers", help="the run 3b-24gib against the peers, from run.py's results.json")
    timeline = pictures.add_parser("timeline", help="one step, from the file of `megatrain train --trace`")
    for picture in (peers, timeline):
        picture.add_argument("input", type=Path)
        picture.add_argument("output", type=Path)
    peers.add_argument(
        "--quote",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "TOKENS_PER_S", "GIB"),
        help="a figure that run.py did not measure, drawn hatched",
    )
    timeline.add_argument("--step", type=int, help="from 1 (default: the last but one)")
    timeline.add_argument("--waves", type=int, default=1, help="the plan's waves a step (default: 1)")
    args = parser.parse_args()
    try:
        if args.picture == "peers":
            figure = draw_peers(args.input, args.quote)
        else:
            figure = draw_timeline(args.input, args.step, args.waves)
        figure.savefig(args.output, dpi=160)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot draw {args.input}: {error}")
    except KeyError as error:
        sys.exit(f"cannot draw {args.input}: it has no {error}")


if __name__ == "__main__":
    main()
