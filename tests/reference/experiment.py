"""One training run on a small random model, by both sides."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import command_line
import peft_adapters
import pytorch_training
from generation import check_generation
from pytorch_training import Adafactor, AdamW, Muon, Trajectory
from quantized_models import ALL_PROJECTIONS, quantize
from random_models import packed_rows, stream_rows, write_model

STREAMED = {"pure_streaming": True, "micro_batch": 2}


@dataclass(frozen=True)
class Case:
    config: dict
    packed: bool = False
    clip: float = 0.5
    optimizer: str = "adamw"
    router_loss: float = 0
    stored: torch.dtype = torch.float32
    shard_size: str = "1GB"
    options: dict = field(default_factory=dict)  # For the command alone: they must change no result.
    adapter: dict | None = None  # The keys of a LoraConfig: both sides start from an adapter that PEFT has made.
    lora: dict | None = None  # The command's options: both sides start from the adapter that it makes.
    freeze: list[str] = field(default_factory=list)
    unfreeze: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # Tensors that text does not pass. The command must know them.
    quantized: str | None = None  # The command gets the model in this format, and PyTorch its expanded values.
    fixed_values: dict = field(default_factory=dict)  # The values of the tensors that each glob matches.
    quantized_tensors: str = ALL_PROJECTIONS  # A regular expression.
    edit: Callable[[Path], None] | None = None  # Changes the command's copy of the folder, but not what it means.
    generates: bool = False  # Whether the greedy tokens of the starting model are compared too.

    @property
    def has_adapter(self):
        return self.adapter is not None or self.lora is not None


class Experiment:
    def __init__(self, folder, case, steps, batch_size, seq_len, lr):
        self.folder, self.case = folder, case
        self.loaded_results = {}
        self.rule = AdamW(beta1=0.85, beta2=0.97, eps=1e-6, weight_decay=0.3, clip=case.clip)
        if case.optimizer == "adafactor":
            self.rule = Adafactor(weight_decay=0.3, clip=case.clip)
        if case.optimizer == "muon":
            self.rule = Muon(**asdict(self.rule))
        self.rates = [lr] * steps
        self.source = write_model(folder / "source", case.config, case.stored, case.shard_size, case.fixed_values)
        given = self.source
        if case.quantized:
            given = quantize(self.source, case.quantized, case.quantized_tensors).quantized
        if case.edit:
            given = shutil.copytree(given, folder / "edited")
            case.edit(given)
        self.batches, data_options = self.write_data(steps, batch_size, seq_len)
        self.options = {"model": given, "seq_len": seq_len, "batch_size": batch_size} | (case.lora or {})
        self.options |= {name: getattr(case, name) for name in ("freeze", "unfreeze") if getattr(case, name)}
        self.model = self.starting_model()
        self.options |= data_options | {"steps": steps, "no_shuffle": True}
        self.options |= {"lr": lr, "lr_schedule": "constant", "warmup": 0}
        self.options |= asdict(self.rule) | {"optimizer": case.optimizer} | case.options
        self.options |= {"router_loss": case.router_loss} if case.router_loss else {}

    def write_data(self, steps, batch_size, seq_len):
        """Returns the samples of each step, and the options that give the command the same ones."""
        path = self.folder / "data.tokens"
        rows = (packed_rows if self.case.packed else stream_rows)(path, steps * batch_size, seq_len)
        firsts = range(0, len(rows), batch_size)
        return [[sample for row in rows[first : first + batch_size] for sample in row] for first in firsts], {
            "data": path
        }

    def starting_model(self):
        if self.case.adapter is not None:
            self.options["adapter"] = peft_adapters.write(self.folder / "adapter", self.source, **self.case.adapter)
            model = peft_adapters.load(self.source, self.options["adapter"])
        elif self.case.lora is not None:
            start = command_line.train(self.folder / "start", steps=0, dtype="fp32", no_merge=True, **self.options)
            model = peft_adapters.load(self.source, start.adapter)
        else:
            model = pytorch_training.load(self.source)
        for name, weight in pytorch_training.parameters_of(model).items():
            for globs, is_trained in ((self.case.freeze + self.case.unused, False), (self.case.unfreeze, True)):
                if any(fnmatchcase(name, glob) for glob in globs):
                    weight.requires_grad_(is_trained)
        return model

    def check_generation(self, report):
        check_generation(self, report)

    def theirs(self, precision="fp32"):
        return pytorch_training.train(self.model, self.batches, self.rates, self.rule, precision, self.case.router_loss)

    def ours(self, dtype, **more):
        out = self.folder / "-".join([dtype, *(f"{option}-{value}" for option, value in more.items())])
        run = command_line.train(out, dtype=dtype, export="fp32", **self.options, **more)
        losses, grad_norms = ([line[key] for line in run.metrics] for key in ("loss", "grad_norm"))
        result = self.loaded_results[run.model] = self.load_result(run)
        weights = {name: weight.clone() for name, weight in pytorch_training.weights_of(result).items()}
        return Trajectory(losses, grad_norms, weights), run

    def result_of(self, run):
        """The caller may change the model. Loading takes most of a test's time, so it gets that of `ours` if it can."""
        return self.loaded_results.pop(run.model) if run.model in self.loaded_results else self.load_result(run)

    def merged_result_of(self, run):
        return pytorch_training.load(run.model) if self.case.has_adapter else self.result_of(run)

    def load_result(self, run):
        """As PEFT or transformers loads it."""
        if self.case.has_adapter:
            return peft_adapters.load(self.source, run.adapter)
        return pytorch_training.load(run.model)

    def changes(self, trajectory):
        """Of the tensors that are trained."""
        starts = pytorch_training.parameters_of(self.model).items()
        changes = {name: trajectory.weights[name] - start.detach() for name, start in starts if start.requires_grad}
        for name, change in changes.items():
            # Without RoPE, a key bias shifts all scores of a query alike. Its true gradient is zero, and Adam
            # blows up the rounding noise.
            if name.endswith("c_attn.bias"):
                queries, _, values = change.chunk(3)
                changes[name] = torch.cat([queries, values])
        return changes

    def change_errors(self, trajectory, reference):
        """For each tensor, |its change - the reference's change| / |the reference's change|."""
        actual, expected = self.changes(trajectory), self.changes(reference)
        return {name: ((actual[name] - change).norm() / change.norm()).item() for name, change in expected.items()}
