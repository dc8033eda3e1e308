"""Loads a model's tokenizer as its files describe it, whatever the version of transformers."""

import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from . import limits, packages
from .report import PrepareError

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_PARSED_FILES = (
    *_VOCABULARY_FILES,
    *("merges.txt", "tekken.json", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"),
    *("config.json", "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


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


def _vocabulary_file(model: str) -> Path | None:
    """Returns the model's best file of a vocabulary, which is downloaded if the model is on the Hub."""
    from transformers.utils import cached_file

    for name in _VOCABULARY_FILES:
        with suppress(OSError):
            if found := cached_file(model, name):
                return Path(found)
    return None


def _from_json(model: str, file: Path) -> tuple[Any, Any]:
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
    return pretrained, backend


def load(model: str) -> tuple[Any, Any]:
    """Returns two tokenizers: transformers', for its templates and the names of its special tokens, and the backend
    that does the tokenizing.
    """
    packages.require(*packages.TOKENIZER_MODULES)
    _check_name(model)
    try:
        from transformers import AutoTokenizer

        file = _vocabulary_file(model)
        if file and file.name == "tokenizer.json":
            return _from_json(model, file)
        if file and file.name == "tokenizer.model":
            packages.require(*packages.SENTENCEPIECE_MODULES)
        pretrained = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except PrepareError:
        raise
    except Exception as error:  # The tokenizers package raises plain Exception.
        raise PrepareError(f"cannot load the tokenizer of {model}: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise PrepareError(f"{model} has no tokenizer.json, which masks need; save it with a fast tokenizer")
    return pretrained, pretrained.backend_tokenizer
