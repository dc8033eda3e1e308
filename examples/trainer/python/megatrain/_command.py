"""The script `megatrain` of a wheel. It replaces its own process with the compiled command."""

import os
import signal
import sys
from pathlib import Path

from ._libraries import compiled_file, nvidia_libraries


def launch() -> None:
    program = compiled_file("megatrain")
    if program is None:
        sys.exit("megatrain: error: the compiled command is missing from its package; install megatrain again")

    # The command looks here first for megatrain-prepare, megatrain-plot and mpirun.
    os.environ["MEGATRAIN_SCRIPTS"] = str(Path(sys.argv[0]).resolve().parent)

    # NVIDIA's packages come before any toolkit that the user has named.
    folders = list(dict.fromkeys(str(library.parent) for library in nvidia_libraries()))
    if folders:
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores this signal, and the command would inherit that.
    os.execv(program, sys.argv)
