#!/usr/bin/env python3
"""Measures a checkpoint's save against the disk's own direct-I/O write bandwidth, and the memory that it adds.

Each round writes as many bytes as a checkpoint has with O_DIRECT, as one stream and as several, and takes the faster.
It then trains one step and saves. The extra memory is the run's peak resident set less its peak before the save.
Options after `--` go to megatrain train. The disk needs room for one checkpoint.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bandwidth import disk_bandwidth

MIB = 2**20


@dataclass(frozen=True)
class Save:
    bandwidth: float
    extra_memory: int
    cached: int
    """How much the system's page cache grew meanwhile."""


def page_cache() -> int:
    return 1024 * int(re.findall(r"^Cached: +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)[0])


def save(command: list[str], folder: Path) -> Save:
    with subprocess.Popen([*command, "--out", str(folder)], stdout=subprocess.PIPE, text=True) as process:
        cache, report = 0, ""
        for line in process.stdout or ():
            if line.startswith("step "):
                cache = -page_cache()
            if line.startswith("saved"):
                cache, report = cache + page_cache(), line
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit("megatrain failed")
    units = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3}
    parts = re.findall(r"([\d.]+) ?(ms|[hms])", report.rpartition(" in ")[2])
    seconds = sum(float(number) * units[unit] for number, unit in parts)
    size = sum(file.stat().st_size for file in folder.glob("checkpoints/*/*"))
    before = json.loads((folder / "metrics.jsonl").read_text())["host_bytes"]
    shutil.rmtree(folder)
    return Save(size / seconds, 1024 * usage.ru_maxrss - before, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megatrain", default="build/bin/megatrain")
    parser.add_argument("--preset", default="qwen2.5-3b")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--probe", type=int, help="GiB over which the bandwidth is measured (default: a checkpoint)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="a folder on the disk to measure")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()

    options = ["--preset", arguments.preset, "--data", __file__, "--seq-len", "16", "--batch-size", "1"]
    options += ["--steps", "2", "--stop-after", "1", "--no-update-overlap", *arguments.options]
    plan = json.loads(subprocess.check_output([arguments.megatrain, "plan", "--json", *options]))
    size = plan["checkpoint_bytes"]
    print(f"{arguments.preset} on {plan['device']}: a checkpoint of {size / 1e9:.2f} GB")

    probe = arguments.probe * 1024 * MIB if arguments.probe else size
    shares = []
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
        for _ in range(arguments.rounds):
            disk = disk_bandwidth(Path(folder), probe, reads=False).write
            result = save([arguments.megatrain, "train", *options], Path(folder, "run"))
            shares.append(result.bandwidth / disk)
            print(
                f"disk {disk / 1e9:.2f} GB/s, save {result.bandwidth / 1e9:.2f} GB/s ({shares[-1]:.0%}); "
                f"extra memory {result.extra_memory / MIB:.0f} MiB, page cache {result.cached / MIB:+.0f} MiB",
                flush=True,
            )
    print(f"median: {statistics.median(shares):.0%} of the disk's bandwidth")


if __name__ == "__main__":
    main()
