"""The results of run.py as a Markdown table."""

from typing import Any

Result = dict[str, Any]

BASELINE = "-baseline"  # Ends the name of a run that another build repeated.
LANES = ("upload", "optimizer", "download", "disk", "launch")
PLANNED = {
    "predicted_step_seconds": "predicted_s",
    "gpu_bytes": "planned_gpu_bytes",
    "host_bytes": "planned_host_bytes",
}
"""The names that a run's metrics have for the fields of a plan."""
KIMI_LAYERS = (4, 9)  # Two runs have so many of the model's layers.
ALL_KIMI_LAYERS = 61
KIMI_GOAL = (1300, 2000)
COLUMNS = [
    "run",
    "tokens a step",
    "tokens/s",
    "TFLOP/s",
    "step s (predicted)",
    "waits s: " + ", ".join(LANES),
    "GPU GiB (planned)",
    "host GiB (planned)",
    "goal",
]


def verdict(result: Result, results: dict[str, Result]) -> str:
    if not result["goal"]:
        return ""
    must, aim = result["goal"]
    value = result["tokens_per_s"]
    prefix = ""
    if peer := result["against"]:
        if "tokens_per_s" not in results.get(peer, {}):
            return f"needs a run of {peer}"
        value /= results[peer]["tokens_per_s"]
        prefix = f"{value:.2f}x {peer}: "
    if value >= aim:
        return f"{prefix}past the aim of {aim:,g}"
    return f"{prefix}{'reaches' if value >= must else 'short of'} {must:,g}; aim {aim:,g}"


def cells(result: Result, results: dict[str, Result]) -> list[str]:
    if "error" in result:
        return [""] * (len(COLUMNS) - 2) + ["failed: " + result["error"].replace("|", "/")]
    plan = result.get("plan")

    def beside_plan(measured: str, planned: str, unit: float, digits: int) -> str:
        text = f"{result[measured] / unit:.{digits}f}"
        return f"{text} ({result.get(PLANNED[planned], plan[planned]) / unit:.{digits}f})" if plan else text

    waits = [result.get(f"{lane}_wait_s") for lane in LANES]
    return [
        f"{result['tokens']:,}",
        f"{result['tokens_per_s']:,.0f}",
        f"{result['tokens_per_s'] * plan['flops_per_token'] / 1e12:.0f}" if plan else "",
        beside_plan("seconds", "predicted_step_seconds", 1, 2),
        ", ".join(f"{wait:.2f}" for wait in waits if wait is not None),
        beside_plan("gpu_bytes", "gpu_bytes", 2**30, 1),
        beside_plan("host_bytes", "host_bytes", 2**30, 1),
        verdict(result, results),
    ]


def whole_kimi(results: dict[str, Result]) -> list[str]:
    """Extends the times of two runs with a few layers to all of Kimi K2.5, which needs more RAM than they do."""
    few, more = (results.get(f"kimi-{layers}-layers", {}) for layers in KIMI_LAYERS)
    if "seconds" not in few or "seconds" not in more:
        return []
    layer_seconds = (more["seconds"] - few["seconds"]) / (KIMI_LAYERS[1] - KIMI_LAYERS[0])
    rate = more["tokens"] / (more["seconds"] + (ALL_KIMI_LAYERS - KIMI_LAYERS[1]) * layer_seconds)
    reached = verdict({"goal": KIMI_GOAL, "against": None, "tokens_per_s": rate}, results)
    return [f"At {layer_seconds:.3f} s a layer, all of Kimi K2.5 is predicted at {rate:,.0f} tokens/s: {reached}."]


def markdown(results: dict[str, Result]) -> str:
    rows = [COLUMNS, ["---", *["--:"] * (len(COLUMNS) - 2), "---"]]
    rows += [[name, *cells(result, results)] for name, result in results.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    devices = sorted({result["plan"]["device"] or "no device" for result in results.values() if "plan" in result})
    few = [name for name, result in results.items() if result.get("timed_steps", 3) < 3]
    notes = [f"Measured on {', '.join(devices)}."] if devices else []
    notes += [f"Fewer than three steps were timed for {', '.join(few)}."] if few else []
    for name, result in results.items():
        if loads := result.get("expert_loads"):
            notes.append(
                f"In {name}, the loss goes from {result['losses'][0]:.2f} to {result['losses'][-1]:.2f}, "
                f"and the busiest expert gets {min(loads):.0f} to {max(loads):.0f} times the mean."
            )
        if "tokens_per_s" in result and (baseline := results.get(name + BASELINE, {}).get("tokens_per_s")):
            notes.append(f"{name} has {result['tokens_per_s'] / baseline:.3f}x the tokens/s of its baseline.")
    notes += whole_kimi(results)
    return table + (f"\n{' '.join(notes)}\n" if notes else "")
