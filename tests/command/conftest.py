import pytest
from command_support import PROGRAM, Command


@pytest.fixture
def megatrain(tmp_path):
    assert PROGRAM.is_file(), f"{PROGRAM} does not exist; build it, or name the program in MEGATRAIN_BIN"
    return Command(tmp_path)
