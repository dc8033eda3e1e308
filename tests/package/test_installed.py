"""The programs of the main build work from any folder, once installed or unpacked from its archive."""

import os
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("MEGATRAIN_BIN", "build/bin/megatrain")).resolve().parents[1]


def install(prefix):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True)


def unpack(prefix):
    subprocess.run(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", prefix.parent / "archive"], check=True)
    (archive,) = (prefix.parent / "archive").glob("megatrain-*.tar.gz")
    prefix.mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", prefix, "--strip-components=1"], check=True)


@pytest.mark.parametrize("deliver", [install, unpack])
def test_the_programs_work_from_any_folder(deliver, tmp_path):
    deliver(tmp_path / "first")
    programs = (tmp_path / "first").rename(tmp_path / "moved here") / "bin"
    work, links = tmp_path / "work", tmp_path / "links"
    work.mkdir()
    links.mkdir()
    for name in ("megatrain", "megatrain-prepare", "megatrain-plot"):
        (links / name).symlink_to(programs / name)
    environment = os.environ | {"PATH": f"{links}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("PYTHONPATH", None)

    def run(command):
        result = subprocess.run(command.split(), cwd=work, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    (work / "text.txt").write_text("A layer at a time. " * 10)
    (work / "records.jsonl").write_text('{"text": "A layer at a time."}\n' * 4)
    small = "--backend cpu --seq-len 16 --batch-size 1 --steps 2 --no-sample"
    run(f"megatrain train --preset tiny --layers 1 --data text.txt --out first {small}")
    if deliver is install:
        run("megatrain-prepare --model first/model --out data.tokens records.jsonl")
        run(f"megatrain train --model first/model --data data.tokens --out second {small}")
    else:  # The command finds megatrain-prepare by itself.
        (links / "megatrain-prepare").unlink()
        run(f"megatrain train --model first/model --data records.jsonl --out second {small}")
    assert len((work / "second/metrics.jsonl").read_text().splitlines()) == 2
    run("megatrain-plot first second --out runs.svg")
    assert "<!-- second -->" in (work / "runs.svg").read_text()
