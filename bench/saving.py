#!/usr/bin/env python3
"""Measures a checkpoint's save against the disk's own direct-I/O write bandwidth, and the memory that it adds.

Each round writes as many bytes as a checkpoint has with O_DIRECT, as one stream and as several, and takes the faster.
It then trains one step and saves. The extra memory is the run's peak resident set less its peak before the save.
Options after `--` go to megatrain train. The disk needs room for one checkpoint.
"""

import argparse
import json
import mmap
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

MIB = 2**20
BLOCK = 16 * MIB


@dataclass(frozen=True)
class Save:
    bandwidth: float
    extra_memory: int
    cached: int
    """How much the system's page cache grew meanwhile."""


def disk_bandwidth(file: Path, size: int, streams: int) -> float:
    """Bytes a second, with reserving and syncing. The data is random, so that no disk can compress it."""
    block = mmap.mmap(-1, BLOCK)
    block.write(os.urandom(BLOCK))
    offsets = range(0, size, BLOCK)
    start = time.perf_counter()
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DIRECT)
    try:
        os.posix_fallocate(descriptor, 0, len(offsets) * BLOCK)
        with ThreadPoolExecutor(streams) as pool:
            written = sum(pool.map(lambda offset: os.pwrite(descriptor, block, offset), offsets))
        os.fsync(descriptor)
        return written / (time.perf_counter() - start)
    finally:
        os.close(descriptor)
        file.unlink()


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
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="a folder on the disk to measure")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()

    options = ["--preset", arguments.preset, "--data", __file__, "--seq-len", "16", "--batch-size", "1"]
    options += ["--steps", "2", "--stop-after", "1", "--no-update-overlap", *arguments.options]
    plan = json.loads(subprocess.check_output([arguments.megatrain, "plan", "--json", *options]))
    size = plan["checkpoint_bytes"]
    print(f"{arguments.preset} on {plan['device']}: a checkpoint of {size / 1e9:.2f} GB")

    shares = []
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
        for _ in range(arguments.rounds):
            disk = max(disk_bandwidth(Path(folder, "probe"), size, streams) for streams in (1, 8))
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
