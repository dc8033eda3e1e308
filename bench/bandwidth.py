"""A disk's own bandwidth with direct I/O, to measure megatrain against."""

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

BLOCK = 16 * 2**20


@dataclass(frozen=True)
class Bandwidth:
    """Bytes a second."""

    write: float
    read: float


def with_streams(file: Path, size: int, streams: int, reads: bool) -> Bandwidth:
    """Writing includes reserving and syncing. The data is random, so that no disk can compress it."""
    block = mmap.mmap(-1, BLOCK)
    block.write(os.urandom(BLOCK))
    offsets = range(0, size, BLOCK)
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_DIRECT)

    def rate(transfer: Callable[[int], int]) -> float:
        start = time.perf_counter()
        os.posix_fallocate(descriptor, 0, len(offsets) * BLOCK)
        with ThreadPoolExecutor(streams) as pool:
            moved = sum(pool.map(transfer, offsets))
        os.fsync(descriptor)
        return moved / (time.perf_counter() - start)

    try:
        write = rate(lambda offset: os.pwrite(descriptor, block, offset))
        return Bandwidth(write, rate(lambda offset: os.preadv(descriptor, [block], offset)) if reads else 0)
    finally:
        os.close(descriptor)
        file.unlink()


def disk_bandwidth(folder: Path, size: int, reads: bool = True) -> Bandwidth:
    """The faster of one stream and of eight, each way, over a file of `size` bytes."""
    trials = [with_streams(folder / "probe", size, streams, reads) for streams in (1, 8)]
    return Bandwidth(max(trial.write for trial in trials), max(trial.read for trial in trials))
