"""Loads a model's tokenizer as its files describe it, whatever the version of transformers."""

import json
import re
import shutil
import tempfile
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from . import limits, packages, tiktoken_model
from .report import PrepareError

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "tiktoken.model")
_PARSED_FILES = (
    *_VOCABULARY_FILES,
    *("merges.txt", "tekken.json", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"),
    *("config.json", "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json", "tokenization*.py"),
)


class Loaded(NamedTuple):
    pretrained: Any
    """transformers' tokenizer, for its templates and the names of its special tokens."""
    backend: Any
    """The tokenizer that does the work."""
    code: str = ""
    """The source of the folder's own class, if the tokenizer was converted from that. It is never run."""


def _check_name(model: str) -> None:
    """Refuses a name that cannot be a model's, and a folder whose tokenizer is missing or absurdly large."""
    if not Path(model).is_dir():
        if Path(model).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
            raise PrepareError(f"{model} is neither a model's folder nor a Hugging Face name such as ORG/NAME")
        return
    # transformers 5 would build an empty tokenizer from config.json alone.
    if not any(Path(model, name).is_file() for name in _VOCABULARY_FILES):
        raise PrepareError(f"{model} has no tokenizer (tokenizer.json); copy the model's tokenizer files there")
    for path in chain.from_iterable(map(Path(model).glob, _PARSED_FILES)):
        most = limits.TEMPLATE_BYTES if path.suffix == ".jinja" else limits.TOKENIZER_FILE_BYTES
        if path.is_file() and path.stat().st_size > most:
            raise PrepareError(f"{path} has more than {most:,} bytes, so it is damaged or not what its name says")


def file_of(model: str, name: str) -> Path | None:
    """Returns one of the model's files, which is downloaded if the model is on the Hub."""
    from transformers.utils import cached_file

    with suppress(OSError):
        if found := cached_file(model, name):
            return Path(found)
    return None


def _from_json(model: str, file: Path) -> Loaded:
    """Loads tokenizer.json as it is.

    AutoTokenizer would use the model's own class, which may replace the file's rules with those of its family, and so
    lose every space.
    """
    import tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer.from_file(str(file))
    pretrained = PreTrainedTokenizerFast.from_pretrained(model)
    if pretrained.eos_token is None:  # As for GPT-2, whose special tokens only its class knows.
        with suppress(Exception):
            named = AutoTokenizer.from_pretrained(model, trust_remote_code=False).special_tokens_map
            known = {key: text for key, text in named.items() if isinstance(text, str) and text in backend.get_vocab()}
            pretrained.add_special_tokens(known)
    in_file = backend.get_added_tokens_decoder()
    backend.add_tokens([token for id_, token in sorted(pretrained.added_tokens_decoder.items()) if id_ not in in_file])
    return Loaded(pretrained, backend)


def _from_tiktoken(model: str, ranks: Path) -> Loaded:
    """Loads tiktoken.model, by way of the tokenizer.json that it amounts to.

    transformers would convert it with the split pattern of another model.
    """
    packages.require(*packages.TIKTOKEN_MODULES)
    config_file = file_of(model, "tokenizer_config.json")
    config = json.loads(config_file.read_bytes()) if config_file else {}
    module = tiktoken_model.module_of_class(config)
    source = file_of(model, module) if module else None
    if source is None:
        raise PrepareError(
            f"{model} has tiktoken.model, but not {module or 'a tokenizer_config.json that names its class'}, which "
            "says how text is split; download that too (it is read, and never run)"
        )
    code = source.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "tokenizer.json")
        tiktoken_model.convert(ranks, config, code).save(str(converted))
        for name in ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
            if file := file_of(model, name):
                shutil.copyfile(file, Path(folder, name))
        return _from_json(folder, converted)._replace(code=code)


def load(model: str) -> Loaded:
    """Loads the tokenizer of a folder, or of a model on the Hub."""
    packages.require(*packages.TOKENIZER_MODULES)
    _check_name(model)
    try:
        from transformers import AutoTokenizer

        file = next(filter(None, (file_of(model, name) for name in _VOCABULARY_FILES)), None)
        if file and file.name == "tokenizer.json":
            return _from_json(model, file)
        if file and file.name == "tiktoken.model":
            return _from_tiktoken(model, file)
        if file and file.name == "tokenizer.model":
            packages.require(*packages.SENTENCEPIECE_MODULES)
        pretrained = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except PrepareError:
        raise
    except Exception as error:  # The tokenizers package raises plain Exception.
        raise PrepareError(f"cannot load the tokenizer of {model}: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise PrepareError(f"{model} has no tokenizer.json, which masks need; save it with a fast tokenizer")
    return Loaded(pretrained, pretrained.backend_tokenizer)
