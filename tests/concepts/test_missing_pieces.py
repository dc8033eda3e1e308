"""A type that misses a piece of a concept gets a short error, whose first message names the piece."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCE = "tests/concepts/missing_pieces.cpp"
CLANG = next(filter(shutil.which, (f"clang++-{version}" for version in range(30, 15, -1))), "clang++-16")
COMMANDS = {
    "g++": [os.environ.get("CXX", "g++"), "-fsyntax-only", "-ftrack-macro-expansion=0"],
    "clang": [CLANG, "-fsyntax-only", "-ferror-limit=0"],
    "nvcc": ["nvcc", "-x", "cu", "-ptx", "-Xcudafe=--error_limit=1000", "-o", os.devnull],
}
MOST_ERRORS = 4
MOST_MESSAGES = 20  # Errors and notes.


@pytest.mark.parametrize("compiler", COMMANDS)
def test_the_first_error_names_the_missing_piece(compiler):
    command = COMMANDS[compiler]
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} was not found")
    output = subprocess.run(
        [*command, "-std=c++20", "-w", "-Iinclude", SOURCE],
        cwd=ROOT,
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
        text=True,
    ).stderr
    before, *reports = re.split(r"^.*error.*EXPECT .*\n", output, flags=re.MULTILINE)
    assert "error:" not in before, "the types that miss nothing must compile"
    expected = re.findall(r'^ +EXPECT\("(.*)"\);', (ROOT / SOURCE).read_text(), re.MULTILINE)
    assert len(reports) == len(expected) > 0, output

    for text, report in zip(expected, reports, strict=True):
        # The compiler quotes the EXPECT itself, which proves nothing.
        lines = [line for line in report.splitlines() if "EXPECT" not in line]
        errors = "\n".join(lines).split("error:")[1:]
        assert 1 <= len(errors) <= MOST_ERRORS, report
        assert text in errors[0], report
        assert sum(bool(re.search(r": (error|note)\b", line)) for line in lines) <= MOST_MESSAGES, report
