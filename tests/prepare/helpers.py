"""Small tokenizers and chat templates, and a reader of the token file that shares no code with the writer."""

import json
import struct
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

PROGRAM = Path(__file__).resolve().parents[2] / "examples/trainer/python/megatrain-prepare"
FIXTURES = Path(__file__).parent / "fixtures"

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
CORPUS = ["The ferry leaves at nine.\n\nIs the answer yes? Answer: yes, the user and the assistant say hello.\n"] * 3

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in Qwen3: earlier turns lose their reasoning, and the last one always has a block for it.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n"
    "{% if '</think>' in m.content %}{{ m.content.split('</think>')[0].replace('<think>', '') | trim }}{% endif %}"
    "{{ '\\n' }}</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1].lstrip() }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As in Llama 3, whose first release also ends every rendering with a generation prompt.
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}"
)
LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
# As in Mistral: the system prompt moves into the last question.
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if messages[0].role == 'system' and loop.revindex <= 2 %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% elif not loop.first %}{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)
TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
)


def byte_level():
    """Like GPT-2's and Qwen's, with a post-processor that trims the spaces from offsets."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def with_tokens(special=(), tags=()):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(tags))
    return tokenizer


def sentence_piece():
    """Like Llama 2's: it adds a BOS, and a space at the start of a text."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    alphabet = [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(special_tokens=[*SPECIAL, "<unk>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def words(vocabulary):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def save_model(folder, tokenizer, template=None, **config):
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))
    return folder


def chat(*contents, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@dataclass
class TokenFile:
    vocabulary: int
    ids: list
    mask: list
    bounds: list
    notes: dict = field(compare=False)
    views: list = field(default_factory=list)
    """Each view's first token, tokens, height, width, piece and digest."""
    references: list = field(default_factory=list, compare=False)
    """Each view's file and the text that follows it, or None for a picture's later views."""

    @classmethod
    def read(cls, path):
        data = path.read_bytes()
        magic, version, width, vocabulary, tokens, samples, length, *counts = struct.unpack_from("<8sII6Q", data)
        assert magic == b"\x89MTTOK\r\n"
        assert version in ((3,) if any(counts) else (1, 2))
        data, notes = data[: len(data) - length], json.loads(data[len(data) - length :] or "{}")
        ids = list(struct.unpack_from(f"<{tokens}{'H' if width == 2 else 'I'}", data, 64))
        if not samples:
            assert len(data) == 64 + width * tokens
            return cls(vocabulary, ids, [], [], notes)
        mask_at = 64 + (width * tokens + 7) // 8 * 8
        mask = [bool(data[mask_at + i // 8] >> i % 8 & 1) for i in range(tokens)]
        texts_at = len(data) - counts[1]
        views_at = texts_at - 72 * counts[0]
        bounds = struct.unpack(f"<{samples + 1}Q", data[mask_at + (tokens + 63) // 64 * 8 : views_at])
        rows = list(struct.iter_unpack("<7QqQ", data[views_at:texts_at]))
        texts = [data[texts_at + a : texts_at + b] for a, b in pairwise([0, *(row[8] for row in rows)])]
        references = [text.split(b"\0") if text else None for text in texts]
        return cls(vocabulary, ids, mask, list(bounds), notes, [row[:6] for row in rows], references)

    def samples(self):
        return [self.ids[start:end] for start, end in pairwise(self.bounds)]

    def trained(self, tokenizer):
        """The text of each run of supervised tokens."""
        runs = groupby(zip(self.mask, self.ids, strict=True), key=lambda pair: pair[0])
        return [tokenizer.decode([token for _, token in run]) for trained, run in runs if trained]
