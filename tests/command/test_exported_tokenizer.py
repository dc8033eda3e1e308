"""What transformers loads from an export gives the prompt and the tokens that the run was trained on."""

import json
import struct

import pytest
from command_support import save_llama

TEMPLATE = (
    "{{ 'Answer.' if enable_thinking is false else 'Think.' }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
MESSAGES = [{"role": "user", "content": "x =  5"}, {"role": "assistant", "content": "x is 55"}]


def save_tokenizer(folder):
    """As SmolLM2's, it sets each digit apart, and names GPT-2's class, which does not."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ", "55"]
    tokenizer = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, [("Ġ", "Ġ"), ("5", "5")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_a_model_and_an_adapter_tokenize_and_prompt_as_their_run_did(megatrain):
    transformers = pytest.importorskip("transformers")
    model = save_llama(megatrain.folder / "model", vocabulary=259)
    save_tokenizer(megatrain.folder / "model")
    data = megatrain.write("chats.jsonl", json.dumps({"messages": MESSAGES}))
    options = ["--lora", 2, "--seq-len", 64, "--template-kwargs", '{"enable_thinking": false}']
    megatrain.train(*options, model=model, data=data, steps=1)

    (cached,) = (megatrain.folder / "cache/megatrain").rglob("*.tokens")
    (count,) = struct.unpack_from("<Q", cached.read_bytes(), 24)
    trained = list(struct.unpack_from(f"<{count}H", cached.read_bytes(), 64))
    for export in ("model", "adapter"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(megatrain.folder / "run" / export)
        assert tokenizer.apply_chat_template(MESSAGES, return_dict=True)["input_ids"] == trained
        assert tokenizer.decode(trained) == "Answer.[user]x =  5<end>[assistant]x is 55<end>"
