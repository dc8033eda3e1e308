"""Checks that the manual's C++ and CMake blocks are excerpts of compiled files, and that its links resolve."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).resolve().parents[1]
CODE_BLOCK = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
CPP = ("*.cpp", "*.hpp", "*.cu", "*.cuh")
SOURCES = {"cpp": CPP, "c++": CPP, "cuda": CPP, "cmake": ("CMakeLists.txt", "*.cmake")}
NOT_COMPILED = ROOT / "tests" / "concepts"


def sources(patterns: tuple[str, ...]) -> list[list[str]]:
    folders = [ROOT / name for name in ("bench", "cmake", "examples", "include", "tests")]
    files = [file for folder in folders for pattern in patterns for file in folder.rglob(pattern)]
    files += [file for pattern in patterns for file in ROOT.glob(pattern)]
    return [file.read_text().splitlines() for file in files if NOT_COMPILED not in file.parents]


def is_excerpt(block: str, source: list[str]) -> bool:
    """Whole, consecutive lines, which may all be indented less."""
    lines = block.splitlines()
    starts = (at for at, line in enumerate(source) if lines and line.strip() == lines[0].strip())
    return any(dedent("\n".join(source[at : at + len(lines)])) == dedent("\n".join(lines)) for at in starts)


def prose(page: Path) -> str:
    """Code blocks give way to as many empty lines."""
    return CODE_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), page.read_text())


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_page(page: Path) -> Iterator[tuple[int, str]]:
    text = page.read_text()
    for block in CODE_BLOCK.finditer(text):
        if block[2] in SOURCES and not any(is_excerpt(block[3], source) for source in sources(SOURCES[block[2]])):
            yield text.count("\n", 0, block.start()) + 1, "this block is no excerpt of a compiled file"
    for number, line in enumerate(prose(page).splitlines(), 1):
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", line)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                yield number, f"the link {link} leads nowhere"


def main() -> int:
    patterns = ("*.md", "bench/*.md", "docs/**/*.md", "examples/**/*.md")
    pages = sorted(page for pattern in patterns for page in ROOT.glob(pattern))
    problems = [f"{page.relative_to(ROOT)}:{line}: {problem}" for page in pages for line, problem in check_page(page)]
    print("\n".join(problems) or f"The code and the links of {len(pages)} pages are right.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
