"""Compares what `megatrain generate` answers with transformers."""

import json
import random

import torch

import command_line
from random_models import random_tokens

# With their completions, all prompts pass every sliding window of the small models, and fit their sparse attention.
PROMPT_LENGTHS = (1, 5, 23, 38)
NEW_TOKENS = 24


def answer(folder, records, **options):
    """Returns the command's line for each record, in fp32."""
    data = folder / "prompts.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    result = command_line.megatrain("generate", data=data, dtype="fp32", **options)
    return [json.loads(line) for line in result.stdout.split("\n")[:-1]]


def generate(folder, **options):
    """Returns the command's lines for some random prompts."""
    rng = random.Random(4)
    records = [{"input_ids": random_tokens(rng, length)} for length in PROMPT_LENGTHS]
    lines = answer(folder, records, max_new_tokens=NEW_TOKENS, **options)
    assert [line["input_ids"] for line in lines] == [record["input_ids"] for record in records]
    return lines


@torch.no_grad()
def check_generation(experiment, report):
    """Each greedy token must be the one that transformers ranks first after the tokens before it.

    One pass over a whole text tells that, and equal tokens at every step make an equal completion.
    """
    options = {name: experiment.options[name] for name in ("model", "adapter") if name in experiment.options}
    if experiment.case.options.get("pure_streaming"):
        options |= {"stream_weights": True, "batch_size": 3}
    worst = 0.0
    for line in generate(experiment.folder, temperature=0, ignore_eos=True, **options):
        prompt, completion = line["input_ids"], line["completion_ids"]
        assert len(completion) == NEW_TOKENS
        logits = experiment.model(torch.tensor([prompt + completion]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        likeliest = logits.log_softmax(-1).max(-1)
        assert completion == likeliest.indices.tolist()
        worst = max(worst, (likeliest.values - torch.tensor(line["logprobs"])).abs().max().item())
    report(f"generated log-probabilities {worst:.1e}")
    assert worst <= 1e-4
