"""Trains language models that are larger than the GPU. The manual is docs/python.md.

    run = megatrain.train(model="Qwen/Qwen3-8B", data=records, lora=16, out="run")

`train`, `plan` and `generate` do what the command's verbs do, and `Trainer` is for loops and objectives of one's own.
All run the command's own code, in the extension module `_native`.

`megatrain.prepare` turns a user's files into token files, and `megatrain.plot` draws the metrics of runs. Each has a
program of its own. Importing this package loads neither the extension module nor any third-party package, so that
those programs need only what their own work needs.
"""

from ._keywords import Metrics, Record
from ._session import rank, ranks
from ._trainer import Objective, Trainer
from ._verbs import Run, generate, plan, train
from .errors import Error, NumericError, OutOfMemoryError, UsageError

__all__ = [
    "Error",
    "Metrics",
    "NumericError",
    "Objective",
    "OutOfMemoryError",
    "Record",
    "Run",
    "Trainer",
    "UsageError",
    "generate",
    "plan",
    "rank",
    "ranks",
    "train",
]
