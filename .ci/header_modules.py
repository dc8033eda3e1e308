"""Prints a map of clang modules with which one compilation shows that each header compiles alone.

Usage: header_modules.py COMPILER HEADER...

Each header becomes a submodule. With local submodule visibility, clang lets a submodule see only what it includes
itself, and yet it parses every header just once. The standard library's headers become submodules too, since clang
would otherwise parse them anew for each header that includes them.
"""

import subprocess
import sys
from pathlib import Path

from check_includes import LIBRARY, includes


def search_path(compiler: str) -> list[Path]:
    """The folders in which the compiler looks for `#include <...>`."""
    log = subprocess.run([compiler, "-xc++", "-E", "-v", "-"], input="", capture_output=True, text=True, check=True)
    folders = log.stderr.partition("#include <...> search starts here:")[2].partition("End of search list.")[0]
    return [Path(line.strip()) for line in folders.splitlines() if line.strip()]


def module_map(compiler: str, headers: list[str]) -> str:
    folders = search_path(compiler)
    names = {name for header in headers for name in includes(LIBRARY / header)}
    # C headers, which end in .h, are small, and some are meant to be included more than once.
    others = sorted(name for name in names if not name.startswith("megatrain/") and not name.endswith(".h"))
    other_files = [next(folder / name for folder in folders if (folder / name).is_file()) for name in others]
    lines = [f'module other_{i} [system] {{ header "{file}" export * }}' for i, file in enumerate(other_files)]
    lines += [f'module own_{i} {{ header "{LIBRARY / header}" export * }}' for i, header in enumerate(headers)]
    return "\n  ".join(["module megatrain {", *lines]) + "\n}"


if __name__ == "__main__":
    print(module_map(sys.argv[1], sys.argv[2:]))
