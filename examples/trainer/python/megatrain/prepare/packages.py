"""Checks that a third-party package is there before it is imported, and gives the command that installs it."""

import os
import shlex
import sys
import warnings
from importlib import metadata
from importlib.util import find_spec

from .report import PrepareError

REQUIREMENTS = (
    "transformers>=4.57",
    "tokenizers<1",
    "jinja2",
    "tqdm",
    "datasets",
    "filetype",
    "ijson",
    "xopen",
    "pillow",
    "pyarrow",
)
TOKENIZER_MODULES = ("transformers", "tokenizers", "numpy", "jinja2", "tqdm")
SENTENCEPIECE_MODULES = ("sentencepiece", "google.protobuf")
"""These are needed only for a model that has a tokenizer.model and no tokenizer.json."""
TIKTOKEN_MODULES = ("tiktoken",)
"""This is needed only for a model that has a tiktoken.model and no tokenizer.json."""


def _fault(module: str) -> str | None:
    """Returns what is wrong with a module's installation, or None if nothing is."""
    if find_spec(module.partition(".")[0]) is None or find_spec(module) is None:
        return f"{module} is missing"
    # From version 1.0 on, that package's Tokenizer neither encodes nor decodes.
    if module == "tokenizers":
        installed = next(iter(metadata.distributions(name=module)), None)
        if installed and not installed.version.startswith("0."):
            return f"{module} {installed.version} is too new"
    return None


class MissingPackageError(PrepareError):
    """A package is missing. This says nothing about the file that needed it, so callers add no advice on the file."""


def require(*modules: str) -> None:
    """Raises unless all modules can be used. The message has one command that installs all packages."""
    if faults := list(filter(None, map(_fault, modules))):
        optional = (*SENTENCEPIECE_MODULES, *TIKTOKEN_MODULES)
        extras = [module.removeprefix("google.") for module in modules if module in optional]
        command = shlex.join([sys.executable, "-m", "pip", "install", *REQUIREMENTS, *extras])
        raise MissingPackageError(
            f"{', '.join(faults)}. Install the Python packages, in a virtual environment if this Python takes none:\n"
            f"  {command}"
        )


def keep_datasets_light() -> None:
    """Tells `datasets` not to import the deep-learning frameworks."""
    os.environ.update(USE_TORCH="0", USE_TF="0", USE_JAX="0")


def keep_transformers_light() -> None:
    """Hides the deep-learning frameworks, which transformers would spend seconds importing for nothing.

    `datasets` takes a hidden module for an imported one and then fails, so all work with it must come first.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    warnings.filterwarnings("ignore", module="PIL")  # Its warnings name no file, and `limits` has the bound on pixels.
    for module in ("torch", "torchvision", "torchaudio", "tensorflow", "jax", "flax"):
        sys.modules.setdefault(module, None)  # type: ignore[arg-type]
