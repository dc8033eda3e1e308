"""Draws runs with matplotlib, in three panels above each other."""

from pathlib import Path

from .metrics import Run

FORMATS = (".png", ".svg", ".pdf")
LOWER_PANELS = {"grad_norm": "gradient norm", "tokens_per_s": "tokens/s"}
"""The field that each panel below the loss shows, and the label of its axis."""

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d53e00", "#cc79a7", "#56b4e9", "#7a6a3a", "#9a9a9a")
LINE_STYLES = ("-", "--", ":")
"""The style changes each time that the colours are used up."""


def _series(run: Run, name: str) -> tuple[list[int], list[float]]:
    """Returns the steps that have the field `name`, and its values there."""
    steps = [step for step in run if name in run[step]]
    return steps, [run[step][name] for step in steps]


def draw(runs: dict[str, Run], path: Path) -> None:
    """Writes a picture of the runs, which are given by their labels."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["axes.formatter.min_exponent"] = 4  # 0.1 and 10 stay plain numbers.
    figure = Figure(figsize=(9, 8), layout="constrained")
    # The loss of GRPO says nothing of how a run goes.
    are_rewarded = all(_series(run, "reward")[0] for run in runs.values())
    main = "reward" if are_rewarded else "loss"
    labels = {main: main} | LOWER_PANELS
    panels = dict(zip(labels, figure.subplots(len(labels), sharex=True, height_ratios=(2, 1, 1)), strict=True))

    # 1. Each run has one line in each panel, and a dot for each evaluation.
    legend = {}
    for number, (label, run) in enumerate(runs.items()):
        colour = COLOURS[number % len(COLOURS)]
        line_style = LINE_STYLES[number // len(COLOURS) % len(LINE_STYLES)]
        style = {"color": colour, "linestyle": line_style, "linewidth": 1, "marker": "." if len(run) < 30 else ""}
        for name, axes in panels.items():
            (legend[label],) = axes.plot(*_series(run, name), **style)
        steps, scores = _series(run, f"eval_{main}")
        if steps:
            (legend[f"{label}, evaluation"],) = panels[main].plot(steps, scores, "o", color=colour, mfc="white")

    # 2. The axes get their labels and scales. A logarithmic scale needs a positive value.
    for name, axes in panels.items():
        axes.set_ylabel(labels[name])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    if any(record.get("grad_norm", 0) > 0 for run in runs.values() for record in run.values()):
        panels["grad_norm"].set_yscale("log")
    speed = panels["tokens_per_s"]
    speed.set(xlabel="step", ylim=(0, 1.05 * speed.get_ylim()[1]))
    speed.locator_params(axis="x", integer=True)

    # 3. The legend shows folders' names as they are, although matplotlib would take "$...$" for a formula.
    corner = "upper left" if are_rewarded else "upper right"
    for text in panels[main].legend(legend.values(), legend.keys(), frameon=False, loc=corner).get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=160)
