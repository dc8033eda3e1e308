"""Checks which room of the library and of the command may include which, and what a room may not do.

A room is a folder, or a single file that stands above or between folders.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "include" / "megatrain"
COMMAND = ROOT / "examples" / "trainer"
SOURCE_SUFFIXES = (".hpp", ".cpp", ".cuh", ".cu")


@dataclass(frozen=True)
class Rooms:
    """A room may include itself, the rooms that its arrows point to, and all that those may include."""

    arrows: dict[str, list[str]]

    def room_of(self, file: str) -> str | None:
        return next((room for room in self.arrows if file == room or file.startswith(room + "/")), None)

    def reachable(self, room: str) -> set[str]:
        return {room}.union(*map(self.reachable, self.arrows[room]))

    def allows(self, file: str, included: str) -> bool:
        room = self.room_of(file)
        return room is not None and self.room_of(included) in self.reachable(room)

    def circle(self) -> list[str]:
        try:
            TopologicalSorter(self.arrows).prepare()
        except CycleError as error:
            return list(error.args[1])
        return []


LIBRARY_ROOMS = Rooms(
    {
        "core": [],
        "cpu": ["core"],
        "cuda": ["core"],
        "ranks": ["cpu"],
        "memory": ["core"],
        "encodings": ["memory"],
        "pipeline": ["memory"],
        "ops": ["core"],
        "layers": ["ops", "memory"],
        "optim": ["memory"],
        "objectives": ["core"],
        "engine/streaming": ["pipeline", "optim"],
        "engine/updates": ["engine/streaming"],
        "engine/tile_visit.hpp": ["engine/updates"],
        "engine/streamed_passes.hpp": ["engine/tile_visit.hpp"],
        "engine/step": ["engine/streamed_passes.hpp", "layers", "objectives"],
        "engine/planning": ["engine/step"],
        "engine/generation": ["engine/planning"],
        "engine/planner.hpp": ["engine/generation"],
        "engine/trainer.hpp": ["engine/planner.hpp"],
        "models": ["layers"],
        "io": ["encodings", "models"],
        "distillation.hpp": ["engine/trainer.hpp", "io"],
        "megatrain.hpp": ["cpu", "distillation.hpp"],
        "cuda.cuh": ["cuda", "megatrain.hpp"],
    }
)
COMMAND_ROOMS = Rooms(
    {
        "training/support": [],
        "training/events": ["training/support"],
        "training/options": ["training/support"],
        "training/stored": ["training/support"],
        "training/model": ["training/events", "training/options", "training/stored"],
        "training/team": ["training/events"],
        "training/engine": ["training/team"],
        "training/ranks": ["training/engine"],
        "training/tokens": ["training/model"],
        "training/generation": ["training/tokens", "training/engine"],
        "training/data": ["training/generation"],
        "training/workload": ["training/model", "training/ranks"],
        "training/saving": ["training/model", "training/engine"],
        "training/run": ["training/data", "training/workload", "training/saving"],
        "app/options": ["training/run"],
        "app/reports": ["training/run"],
        "app/folder": ["app/reports", "app/options"],
        "app/verbs": ["app/folder"],
        "cli/process": ["training/run"],
        "cli/launcher": ["cli/process", "app/reports"],
        "cli/main.cpp": ["app/verbs", "cli/launcher"],
        "binding": ["app/verbs"],
    }
)

# The two headers that bring the whole library at once. No other header may consist of includes alone.
UMBRELLAS = ("megatrain.hpp", "cuda.cuh")
# The engine knows layers and objectives by these headers alone.
CONCEPTS = {f"layers/{name}.hpp" for name in ("layer", "pass", "model", "tower", "dry_stream")}
CONCEPTS.add("objectives/objective.hpp")
# Sampling and the entry of images into the text belong to no layer, so the engine itself runs these ops.
ENGINE_OPS = {f"ops/{name}.hpp" for name in ("sampling", "log_sum_exp", "select_rows")}
# Other packages' headers, and the one folder of the library that may use each.
PACKAGES = {
    r"nlohmann/": "io",
    r"cblas": "cpu",
    r"mpi\.h": "ranks",
    r"cuda|cub|nccl|thrust/|nvtx|cudnn": "cuda",
    r"CLI/|doctest": "",
}
# What training/ leaves to the program above it.
NOT_IN_TRAINING = {
    r"<iostream>|std::(cout|cerr|clog)|\b(f?printf|f?puts|perror|print|warn)\(": "prints",
    r"\bVerb\b": "knows the command's verbs",
    r"\b(sigaction|std::signal)\(": "handles signals",
    r"\bargc\b": "reads the command line",
}


def includes(file: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)', file.read_text(), re.MULTILINE)


def library_includes(header: str) -> list[str]:
    return [name.removeprefix("megatrain/") for name in includes(LIBRARY / header) if name.startswith("megatrain/")]


def code_of(file: Path) -> str:
    """The file without its comments."""
    return re.sub(r"//.*", "", file.read_text())


def sources_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.suffix in SOURCE_SUFFIXES)


def folder_of(header: str) -> str:
    return header.partition("/")[0]


def reachable_headers(header: str) -> set[str]:
    found: set[str] = set()
    waiting = [header]
    while waiting:
        new = set(library_includes(waiting.pop())) - found
        found |= new
        waiting.extend(new)
    return found


def only_forwards(file: Path) -> bool:
    is_header = file.suffix in (".hpp", ".cuh")
    return is_header and not re.sub(r"#\s*(include|pragma once).*", "", code_of(file)).strip()


def is_concrete(header: str) -> bool:
    """Whether the header defines one particular layer, op, objective, encoding or optimizer."""
    if folder_of(header) in ("layers", "ops", "objectives", "encodings"):
        return header not in CONCEPTS | ENGINE_OPS
    asserts_concept = re.search(r"^static_assert\(\w*Optimizer<", (LIBRARY / header).read_text(), re.MULTILINE)
    return header in ("optim/adamw.hpp", "optim/frozen.hpp") or (folder_of(header) == "optim" and bool(asserts_concept))


def check_library_file(file: str) -> Iterator[str]:
    if LIBRARY_ROOMS.room_of(file) is None:
        yield "is in no known room"
        return
    if file not in UMBRELLAS and only_forwards(LIBRARY / file):
        yield "only forwards to other headers"
    yield from (f"may not include {other}" for other in library_includes(file) if not LIBRARY_ROOMS.allows(file, other))
    for name in includes(LIBRARY / file):
        if name.endswith((".hpp", ".cuh")) and (name.startswith(".") or "/" not in name):
            yield f"must name {name} by its path from megatrain/"
        for package, folder in PACKAGES.items():
            if re.match(package, name) and folder != folder_of(file):
                yield f"may not include {name}"
    for other in sorted(reachable_headers(file)):
        if folder_of(file) == "engine" and is_concrete(other):
            yield f"reaches {other}, but the engine knows such things only by their concepts"
        if file == "megatrain.hpp" and any(
            name.startswith(("nlohmann/", "mpi.h")) for name in includes(LIBRARY / other)
        ):
            yield f"reaches {other}, which needs another package"


def check_command_file(file: str) -> Iterator[str]:
    if COMMAND_ROOMS.room_of(file) is None:
        yield "is in no known room"
        return
    if only_forwards(COMMAND / file):
        yield "only forwards to other headers"
    for name in re.findall(r'^\s*#\s*include\s*"([^"]+)', (COMMAND / file).read_text(), re.MULTILINE):
        if not name.startswith("megatrain/") and not COMMAND_ROOMS.allows(file, name):
            yield f"may not include {name}"
    if file != "binding/module.cpp" and any(name.startswith("nanobind/") for name in includes(COMMAND / file)):
        yield "may not include nanobind, because the command compiles it too"
    if folder_of(file) == "training":
        code = code_of(COMMAND / file)
        yield from (
            f"{deed}, which is for the folders above it"
            for pattern, deed in NOT_IN_TRAINING.items()
            if re.search(pattern, code)
        )


def check_arrows() -> Iterator[str]:
    for rooms in (LIBRARY_ROOMS, COMMAND_ROOMS):
        if circle := rooms.circle():
            yield "The arrows go in a circle: " + " -> ".join(reversed(circle))


def check_files() -> Iterator[str]:
    for file in sources_in(LIBRARY):
        yield from (f"include/megatrain/{file} {problem}" for problem in check_library_file(file))
    for file in sources_in(COMMAND):
        yield from (f"examples/trainer/{file} {problem}" for problem in check_command_file(file))
    for file in sources_in(ROOT / "examples"):
        if re.search(r"(?<!\w)detail::", code_of(ROOT / "examples" / file)):
            yield f"examples/{file} uses `detail`, which is not part of the public API"


def main() -> int:
    problems = list(check_arrows()) or list(check_files())
    print("\n".join(problems) or "The includes of the library and of the command follow their arrows.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
