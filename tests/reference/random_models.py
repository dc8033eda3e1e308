"""Small random models and data, and one training run on them by both sides."""

import json
import random
from dataclasses import asdict, dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import command_line
import pytorch_training
from command_line import Sample
from pytorch_training import Adafactor, AdamW, Trajectory

VOCABULARY = 131


def gpt2(**keys):
    sizes = {"n_embd": 42, "n_head": 3, "n_layer": 2, "n_positions": 101, "layer_norm_epsilon": 3e-3}
    return {"model_type": "gpt2", "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0} | sizes | keys


def llama(model_type="llama", **keys):
    sizes = {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 77}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 128, "rms_norm_eps": 3e-3}
    return {"model_type": model_type, "vocab_size": VOCABULARY} | sizes | keys


def write_model(folder, config, stored=torch.float32, shard_size="1GB"):
    """transformers saves the weights, but config.json is spelled exactly as given."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 2:  # Large enough that attention is far from uniform, so positions matter.
            weight.data = noise / model.config.hidden_size**0.5
        else:
            weight.data = 0.3 * noise + (0 if name.endswith("bias") else 1)
    model.to(stored).save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_tokens(rng, count):
    """Some ids are frequent and some never occur."""
    return [int((VOCABULARY - 9) * rng.random() ** 2) for _ in range(count)]


def stream_rows(path, count, seq_len):
    tokens = random_tokens(random.Random(1), count * seq_len + 1)
    command_line.write_stream(path, tokens)
    return [[window] for window in pytorch_training.windows(tokens, seq_len)]


def packed_rows(path, count, seq_len):
    """Samples with masks, in the rows that they take when their order is kept."""
    rng = random.Random(2)
    rows, gap = [], 0
    while len(rows) <= count:
        places = rng.choice([1, rng.randint(2, seq_len // 3), rng.randint(2, seq_len // 3), rng.randint(2, seq_len)])
        if places > gap:
            rows.append([])
            gap = seq_len
        gap -= places
        prompt = rng.randint(1, places)
        supervised = [i == prompt or (i > prompt and rng.random() < 0.8) for i in range(places + 1)]
        rows[-1].append(Sample(random_tokens(rng, places + 1), supervised))
    command_line.write_samples(path, [sample for row in rows[:count] for sample in row], VOCABULARY)
    return rows[:count]


@dataclass(frozen=True)
class Case:
    config: dict
    packed: bool = False
    clip: float = 0.5
    optimizer: str = "adamw"
    stored: torch.dtype = torch.float32
    shard_size: str = "1GB"
    options: dict = field(default_factory=dict)  # For the command alone: they must change no result.


class Experiment:
    def __init__(self, folder, case, steps, batch_size, seq_len, lr):
        self.folder = folder
        self.rule = AdamW(beta1=0.85, beta2=0.97, eps=1e-6, weight_decay=0.3, clip=case.clip)
        if case.optimizer == "adafactor":
            self.rule = Adafactor(weight_decay=0.3, clip=case.clip)
        self.rates = [lr] * steps
        source = write_model(folder / "source", case.config, case.stored, case.shard_size)
        self.model = pytorch_training.load(source)
        rows = (packed_rows if case.packed else stream_rows)(folder / "data.tokens", steps * batch_size, seq_len)
        self.batches = [
            [sample for row in rows[first : first + batch_size] for sample in row]
            for first in range(0, len(rows), batch_size)
        ]
        self.options = {"model": source, "data": folder / "data.tokens", "seq_len": seq_len, "batch_size": batch_size}
        self.options |= {"steps": steps, "lr": lr, "lr_schedule": "constant", "warmup": 0, "no_shuffle": True}
        self.options |= asdict(self.rule) | {"optimizer": case.optimizer} | case.options

    def theirs(self, precision="fp32"):
        return pytorch_training.train(self.model, self.batches, self.rates, self.rule, precision)

    def ours(self, dtype):
        """The trajectory, the export as transformers loads it, and all that the command printed."""
        run = command_line.train(self.folder / dtype, dtype=dtype, export="fp32", **self.options)
        exported = pytorch_training.load(run.model)
        losses, grad_norms = ([line[key] for line in run.metrics] for key in ("loss", "grad_norm"))
        return Trajectory(losses, grad_norms, pytorch_training.weights_of(exported)), exported, run.output

    def changes(self, trajectory):
        changes = {name: trajectory.weights[name] - start.detach() for name, start in self.model.named_parameters()}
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
