"""Finds the compiled files of a wheel, and the libraries that it takes from NVIDIA's packages.

Those packages are looked for as Python looks for any other, so they need not be in the same site-packages as this one.
PyTorch uses the same files, so the two share one copy of each library, whichever is imported first.
"""

import sys
from contextlib import suppress
from pathlib import Path


def compiled_file(name: str) -> Path | None:
    """Returns a file of the wheel's folder lib/. An editable install has that folder apart from the sources."""
    places = (Path(folder, "lib", name) for folder in sys.modules["megatrain"].__path__)
    return next((path for path in places if path.is_file()), None)


def nvidia_libraries() -> list[Path]:
    """Returns them in the order in which they can be loaded. A build for the CPU or for a CUDA 12 toolkit has none."""
    listing = compiled_file("nvidia_libraries.txt")
    if listing is None:
        return []
    patterns = [line for line in listing.read_text().splitlines() if not line.startswith("#")]
    folders = [Path(folder, "nvidia").absolute() for folder in sys.path]
    libraries: list[Path] = []
    for pattern in patterns:
        matches = (sorted(folder.glob(pattern)) for folder in folders)
        libraries += next((found for found in matches if found), [])
    return libraries


def load_nvidia_libraries() -> None:
    """The loader then takes these copies for the extension module, whatever else the system has."""
    import ctypes

    for library in nvidia_libraries():
        # A later cuDNN may have a library that cannot be loaded here. If it is needed, whatever needs it will say so.
        with suppress(OSError):
            ctypes.CDLL(str(library))
