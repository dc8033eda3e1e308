"""A tokenizer small enough that a test can tell each token's id by eye."""

import json


def save_word_tokenizer(megatrain, folder, words, **config):
    """Each word is one token, and the first four are special. `config` goes into tokenizer_config.json."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": word, "special": True, **flags} for i, word in enumerate(words[:4])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(words)}, "unk_token": "<eos>"},
    }
    megatrain.write(f"{folder}/tokenizer.json", json.dumps(tokenizer))
    megatrain.write(f"{folder}/tokenizer_config.json", json.dumps(config))
