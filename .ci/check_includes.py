"""Checks which folder of the library may include which, and that applications use the public API alone."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "include" / "megatrain"

# A folder may include itself, the folders named here, and all that those may include.
ARROWS = {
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
    "engine": ["pipeline", "objectives"],
    "models": ["layers"],
    "io": ["encodings", "models"],
}
LAYER_CONCEPT = {f"layers/{name}.hpp" for name in ("layer", "pass", "model", "dry_stream")}
# Other packages' headers, and the one folder that may use each.
PACKAGES = {
    r"nlohmann/": "io",
    r"cblas": "cpu",
    r"mpi\.h": "ranks",
    r"cuda|cub|nccl|thrust/|nvtx|cudnn": "cuda",
    r"CLI/|doctest": "",
}


def includes(file: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<]([^">]+)', file.read_text(), re.MULTILINE)


def library_includes(header: str) -> list[str]:
    return [name.removeprefix("megatrain/") for name in includes(LIBRARY / header) if name.startswith("megatrain/")]


def folder_of(header: str) -> str:
    return header.partition("/")[0]


def reachable_folders(folder: str) -> set[str]:
    return {folder}.union(*map(reachable_folders, ARROWS[folder]))


def reachable_headers(header: str) -> set[str]:
    found: set[str] = set()
    waiting = [header]
    while waiting:
        new = set(library_includes(waiting.pop())) - found
        found |= new
        waiting.extend(new)
    return found


def is_update_rule(header: str) -> bool:
    asserts_concept = re.search(r"^static_assert\(\w*Optimizer<", (LIBRARY / header).read_text(), re.MULTILINE)
    return header in ("optim/adamw.hpp", "optim/frozen.hpp") or (folder_of(header) == "optim" and bool(asserts_concept))


def may_include(header: str, other: str) -> bool:
    if header == "cuda.cuh":
        return True
    if header == "megatrain.hpp":
        return not other.startswith("cuda")
    if folder_of(header) == "engine" and (other in LAYER_CONCEPT or folder_of(other) == "optim"):
        return True
    return folder_of(other) in reachable_folders(folder_of(header))


def check_header(header: str) -> Iterator[str]:
    if folder_of(header) not in (*ARROWS, "megatrain.hpp", "cuda.cuh"):
        yield "is in no known folder"
        return
    yield from (f"may not include {other}" for other in library_includes(header) if not may_include(header, other))
    for name in includes(LIBRARY / header):
        if name.endswith((".hpp", ".cuh")) and (name.startswith(".") or "/" not in name):
            yield f"must name {name} by its path from megatrain/"
        for package, folder in PACKAGES.items():
            if re.match(package, name) and folder != folder_of(header):
                yield f"may not include {name}"
    for other in sorted(reachable_headers(header)):
        is_layer = folder_of(other) in ("layers", "ops") and other not in LAYER_CONCEPT
        if folder_of(header) == "engine" and (is_layer or is_update_rule(other)):
            yield f"reaches {other}, but the engine knows layers and optimizers only by their concepts"
        if header == "megatrain.hpp" and any(
            name.startswith(("nlohmann/", "mpi.h")) for name in includes(LIBRARY / other)
        ):
            yield f"reaches {other}, which needs another package"


def main() -> int:
    headers = sorted(
        file.relative_to(LIBRARY).as_posix() for file in LIBRARY.rglob("*") if file.suffix in (".hpp", ".cuh")
    )
    problems = [f"include/megatrain/{header} {problem}" for header in headers for problem in check_header(header)]
    for file in sorted((ROOT / "examples").rglob("*")):
        if file.suffix in (".hpp", ".cpp", ".cuh", ".cu") and re.search(r"(?<!\w)detail::", file.read_text()):
            problems.append(f"{file.relative_to(ROOT)} uses `detail`")
    print("\n".join(problems) or f"The includes of {len(headers)} headers follow the arrows.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
