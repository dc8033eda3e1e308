"""Small random models and data."""

import json
import random
from fnmatch import fnmatchcase

import torch
from transformers import AutoConfig

import command_line
import pytorch_training
from command_line import Sample

VOCABULARY = 131


def gpt2(**keys):
    sizes = {"n_embd": 42, "n_head": 3, "n_layer": 2, "n_positions": 101, "layer_norm_epsilon": 3e-3}
    return {"model_type": "gpt2", "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0} | sizes | keys


def llama(model_type="llama", **keys):
    sizes = {"hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 77}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 128, "rms_norm_eps": 3e-3}
    return {"model_type": model_type, "vocab_size": VOCABULARY} | sizes | keys


def wide(model_type, head_dim, **keys):
    """For heads of 64 and 128, as real models have and as cuDNN fuses."""
    sizes = {"hidden_size": 136, "num_attention_heads": 4, "intermediate_size": 200, "head_dim": head_dim}
    return llama(model_type, **sizes, **keys)


def write_model(folder, config, stored=torch.float32, shard_size="1GB", fixed_values=None):
    """transformers saves the weights, but config.json is spelled exactly as given."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    parsed = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    torch.manual_seed(0)
    model = pytorch_training.model_class(parsed).from_config(parsed, trust_remote_code=False, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):  # Slow enough that states outlast many tokens.
            weight.data = noise - 2
        elif weight.ndim >= 2:  # Large enough that attention is far from uniform, so positions matter.
            weight.data = noise / model.config.get_text_config().hidden_size ** 0.5
        else:  # Around the first value: 0 for a bias, and for a norm whatever makes it scale by 1.
            weight.data += 0.3 * noise
        if config["model_type"].startswith("gemma4") and name.endswith("q_norm.weight"):  # It has no other scale.
            weight.data /= len(weight) ** 0.5
        for glob, values in (fixed_values or {}).items():
            if fnmatchcase(name, glob):
                weight.data = torch.tensor(values, dtype=torch.float32)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.75)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.normal_(1, 0.3, generator=generator)
        elif name.endswith("e_score_correction_bias"):  # As large as the differences between scores.
            buffer.normal_(0, 0.15, generator=generator)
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
