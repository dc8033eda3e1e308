import os
import subprocess
from pathlib import Path

import pytest
from command_support import PROGRAM, Command


@pytest.fixture
def megatrain(tmp_path):
    assert PROGRAM.is_file(), f"{PROGRAM} does not exist; build it, or name the program in MEGATRAIN_BIN"
    return Command(tmp_path)


@pytest.fixture(scope="session")
def small_disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("small_disk") / "small_disk.so"
    source = Path(__file__).with_name("small_disk.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-w", source, "-o", library], check=True)
    return library


@pytest.fixture
def set_free_bytes(megatrain, small_disk):
    """Sets what every disk seems to have free, also for a run that has started."""

    def set_to(free):
        file = megatrain.folder / "free-bytes"
        (megatrain.folder / megatrain.write("free-bytes.new", str(int(free)))).rename(file)
        megatrain.environment |= {"LD_PRELOAD": str(small_disk), "FREE_BYTES_FILE": str(file)}

    return set_to
