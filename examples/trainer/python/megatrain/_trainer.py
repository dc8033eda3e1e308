"""`Trainer`, for training loops and objectives of one's own."""

import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeAlias, TypeVar

from ._host import Host
from ._keywords import Metrics, Record, command_line
from ._session import Finality, native, on_all_ranks, rank, ranks, unclosed
from .errors import Error, UsageError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import ArrayLike, NDArray

    from . import _native
    from ._samples import Samples

Result = TypeVar("Result")
Array: TypeAlias = "NDArray[numpy.float64]"
Records: TypeAlias = "Iterable[Record] | Samples"

Objective: TypeAlias = Callable[[list[Array]], tuple[SupportsFloat, Sequence["ArrayLike"]]]
"""Takes what `Trainer.log_probabilities` would return, and gives the loss and its slopes.

There is one entry of slopes for each array. It has the derivative of the loss by each of the array's log-probabilities,
or is one number that stands for them all.
"""


class Trainer:
    """Holds a model with its optimizer, and takes one step for each call.

        with megatrain.Trainer(model=name, lora=16, seq_len=512, batch_size=8) as trainer:
            for first in range(0, len(records), 8):
                trainer.step(records[first : first + 8], lr=1e-4)
            trainer.export("tuned")

    The keywords are the command's options for the model, its adapters, the tokenizer, the optimizer and the machine.
    With `objective="distill"` and a `teacher`, each step learns that model's distribution at the records' targets.
    `batch_size` is the most sequences of `seq_len` that a step may fill. The first call that needs the model loads it,
    and the trainer keeps that memory until it is closed. It takes one call at a time, apart from `tokenize`.
    """

    def __init__(self, *, quiet: bool = False, **options: object) -> None:
        words = command_line(options)
        self._host = Host(quiet)
        self._follower = native().Follower(words, "train", self._host)
        self._lock = threading.Lock()
        self._is_closed = False
        # Among ranks, only rank 0 has these.
        self._native: _native.Trainer | None = None
        self._unexported_step = 0

        def open_model() -> dict[str, Any]:
            from ._samples import SampleMaker

            trainer: _native.Trainer = native().Trainer(words, self._host)
            self._maker = SampleMaker(trainer.facts(), self._host.warn)
            self._native = trainer
            return trainer.facts()

        self._facts = self._call("Trainer", open_model)
        if ranks() > 1:
            unclosed.append(self.close)
        else:
            weakref.finalize(self, _close_if_idle, self._opened(), self._lock)

    @property
    def seq_len(self) -> int:
        return int(self._facts["seq_len"])

    @property
    def batch_size(self) -> int:
        return int(self._facts["batch_size"])

    def tokenize(self, records: Iterable[Record]) -> "Samples":
        """Returns what `step` and `log_probabilities` take in place of these records, any number of times.

        Another thread may call this while a step runs, so that the GPU does not wait for the tokenizer.
        """
        from ._samples import Samples

        return self._maker.make(records) if rank() == 0 else Samples()

    def step(self, records: Records, *, lr: float | None = None, objective: Objective | None = None) -> Metrics:
        """Takes one optimizer step on the records, and returns its metrics.

        `lr` is this step's learning rate. It defaults to the trainer's own, or else to the command's default peak.
        Without an `objective`, the loss is the mean cross-entropy of the targets. An objective is called once. If it
        raises, so does this, and no weight has changed.
        """

        def work() -> Metrics:
            samples = self._maker.make(records)
            if objective is not None:
                _require_targets(samples)
            elif samples.pairs:
                raise UsageError(f"{samples.pairs[0]} is a preference pair, which needs an objective")
            elif not samples.tokens:
                raise Error("the records have no token to train on")
            loss = None if objective is None else _on_bytes(objective, samples.sizes)
            rate = float(self._facts["learning_rate"] if lr is None else lr)
            metrics: Metrics = json.loads(self._opened().step(samples.tokens, samples.notes, rate, loss))
            self._unexported_step = metrics["step"]
            return metrics

        return self._call("Trainer.step", work)

    def log_probabilities(self, records: Records) -> list[Array]:
        """Returns an array for each record, with the log-probability of each of its targets. No weight changes.

        A preference pair gives two arrays, the chosen answer's first. There may be any number of records.
        """

        def work() -> list[Array]:
            samples = self._maker.make(records)
            _require_targets(samples)
            return _split(self._opened().log_probabilities(samples.tokens, samples.notes), samples.sizes)

        return self._call("Trainer.log_probabilities", work)

    def generate(
        self,
        records: Iterable[Record],
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        samples: int = 1,
        seed: int | None = None,
    ) -> list[dict[str, Any]]:
        """Answers each record with the weights as they are now, and returns the lines of `megatrain generate`.

        Those are the records in order, each `samples` times, with `completion`, `completion_ids`, `logprobs` and
        `finish_reason`. A record may also be a bare text, which is a question if the model has a chat template. The
        defaults are the command's. Without a `seed`, each call draws other samples.
        """
        options = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "samples": samples,
            "seed": seed,
        }
        return self._call(
            "Trainer.generate", lambda: self._maker.answerer.answer(records, options, self._opened().generate)
        )

    def export(self, folder: str | os.PathLike[str], *, merge: bool = True, overwrite: bool = False) -> Path:
        """Writes the model as a Hugging Face folder, or without `merge` its adapter as a PEFT folder."""

        def work() -> Path:
            self._opened().export(os.fspath(folder), bool(merge), bool(overwrite))
            self._unexported_step = 0
            return Path(folder).expanduser()

        return self._call("Trainer.export", work)

    def close(self) -> None:
        """Frees the model's memory. Weights that have not been exported are gone."""
        self._close(rescues=False)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _traceback: object) -> None:
        """Closes the trainer. After an exception, such as Ctrl-C, it first writes any weights that would be lost."""
        ends_normally = kind is None or (isinstance(error, SystemExit) and not error.code)
        self._close(rescues=not ends_normally)

    def _close(self, rescues: bool) -> None:
        def work() -> None:
            if rescues and self._unexported_step and self._facts["exports"]:
                self._rescue()
            if self._native is not None:
                self._native.close()
                self._native = None

        if self._is_closed:
            return
        self._call("Trainer.close", work, Finality.CLOSE)
        self._is_closed = True
        self._follower = None  # It has this rank's device.
        if self.close in unclosed:
            unclosed.remove(self.close)

    def _rescue(self) -> None:
        stem = f"runs/{self._facts['name']}-step-{self._unexported_step}"
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        folder = next(name for name in names if not os.path.lexists(name))
        try:
            self._opened().export(folder, not self._facts["has_adapters"], False)
            self._host.warn(f"the trainer had not exported step {self._unexported_step}; its weights are in {folder}")
        except Error as error:
            self._host.warn(f"the weights of step {self._unexported_step} are lost: {error}")

    def _call(self, name: str, work: Callable[[], Result], finality: Finality = Finality.WORK) -> Result:
        if not self._lock.acquire(blocking=False):
            raise UsageError(f"{name} was called while the trainer is at work, in an objective or on another thread")
        try:
            if self._is_closed:
                raise UsageError("the trainer is closed")
            return on_all_ranks(name, work, self._follower, self._host, finality)
        finally:
            self._lock.release()

    def _opened(self) -> "_native.Trainer":
        if self._native is None:
            raise UsageError("the trainer is closed")
        return self._native


def _close_if_idle(trainer: "_native.Trainer", lock: threading.Lock) -> None:
    """Runs when a trainer is collected or Python ends, so that no update is under way while the process exits."""
    if lock.acquire(blocking=False):
        trainer.close()
        lock.release()


def _require_targets(samples: "Samples") -> None:
    """A step on the cross-entropy can pass over such a record. A caller who counts on one array for each cannot."""
    if samples.empty:
        raise Error(f"{samples.empty[0]} has no token to train on within seq_len; remove it, or raise seq_len")


def _split(values: bytes, sizes: list[int]) -> list[Array]:
    import numpy

    return list(
        numpy.split(numpy.frombuffer(values, numpy.float32).astype(numpy.float64), list(accumulate(sizes[:-1])))
    )


def _on_bytes(objective: Objective, sizes: list[int]) -> Callable[[bytes], tuple[float, bytes]]:
    """Returns the objective in the form that the extension module calls."""
    import numpy

    def call(log_probabilities: bytes) -> tuple[float, bytes]:
        value = objective(_split(log_probabilities, sizes))
        if not isinstance(value, tuple | list) or len(value) != 2 or not hasattr(value[1], "__len__"):
            raise UsageError("an objective must return two things: the loss, and a list of slopes")
        loss, slopes = value
        if len(slopes) != len(sizes):
            raise UsageError(f"the objective gave {len(slopes)} entries of slopes for {len(sizes)} arrays")
        arrays = [numpy.asarray(each, numpy.float64) for each in slopes]
        for number, (each, size) in enumerate(zip(arrays, sizes, strict=True)):
            if each.shape not in ((), (size,)):
                raise UsageError(
                    f"the objective's slopes[{number}] has the shape {each.shape}, and not () or ({size},)"
                )
        whole = [numpy.broadcast_to(each, size) for each, size in zip(arrays, sizes, strict=True)]
        return float(loss), numpy.concatenate(whole).tobytes()

    return call
