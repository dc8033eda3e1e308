"""A generation_config.json means what it does to transformers.

Each family's greedy tokens are compared where its training is, by the cases with `generates`.
"""

import json

import torch

import pytorch_training
from generation import NEW_TOKENS, generate
from random_models import llama, write_model


def test_the_penalty_and_the_stop_tokens_of_a_generation_config(tmp_path):
    source = write_model(tmp_path / "source", llama("ministral", head_dim=10, sliding_window=7))
    config = {"repetition_penalty": 1.3, "eos_token_id": [7, 19, 40, 77], "pad_token_id": 0}
    (source / "generation_config.json").write_text(json.dumps(config))
    model = pytorch_training.load(source)
    lines = generate(tmp_path, model=source)
    for line in lines:
        prompt = torch.tensor([line["input_ids"]])
        (expected,) = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS)
        assert line["input_ids"] + line["completion_ids"] == expected.tolist()
    assert {line["finish_reason"] for line in lines} == {"stop", "length"}
