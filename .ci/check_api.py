"""Checks that docs/api.md has every public name of the library, and each public member in its owner's section.

It reads the headers line by line, and can because clang-format gives each depth of nesting its own indentation.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"

TYPE = re.compile(r"(struct|class|concept|using|enum class) (\w+)\b(?!::)")
NO_DECLARATION = re.compile(r"template\b|static_assert|requires\b|friend\b|using \w+::|[#}{:~]|.*\boperator\b")


def declared(line: str) -> list[str]:
    """The names that a declaration which starts on this line introduces. An enum's own comes first."""
    line = re.sub(r"\[\[.*?\]\] *|alignas\(.*?\) |decltype\(auto\)", "", line)
    if not line or NO_DECLARATION.match(line):
        return []
    if found := TYPE.match(line):
        return [found[2], *re.findall(r"\w+", line.partition("{")[2] if found[1] == "enum class" else "")]
    while (shorter := re.sub(r"<[^<>]*>", "", line)) != line:
        line = shorter
    if function := re.match(r"[^=({]*?(\w+)\(", line):
        return [function[1]]
    return re.findall(r"(\w+)(?:\[\w*\])?(?:\{.*?\}| =[^,;]*)?(?:[,;]|(?<==)$)", line)


def public_names(header: Path) -> Iterator[tuple[str, str]]:
    """Each name with its owner. One in the namespace owns itself."""
    hidden = members_are_public = False
    owner = ""
    for full_line in header.read_text().splitlines():
        line = full_line.partition("//")[0].rstrip()
        if re.match(r"(\}  // )?namespace (megatrain::)?detail", full_line):
            hidden = line.startswith("namespace")
        elif hidden or not line or line.startswith("namespace"):
            continue
        elif line in (" public:", " private:", " protected:"):
            members_are_public = line == " public:"
        elif not line.startswith(" "):
            names = declared(line)
            yield from ((names[0], name) for name in names)
            owner = names[0] if names and re.match("struct|class|enum", line) and not line.endswith(";") else ""
            members_are_public = not line.startswith("class")
        elif owner and members_are_public and re.match(r"  \S", line):
            yield from ((owner, name) for name in declared(line.strip()))


def main() -> int:
    sections = [
        set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", section))))
        for section in re.split(r"^#+ ", PAGE.read_text(), flags=re.MULTILINE)
    ]
    headers = [file for file in (ROOT / "include").rglob("*") if file.suffix in (".hpp", ".cuh")]
    names = {name: header for header in headers for name in public_names(header)}
    missing = [
        f"{header.relative_to(ROOT)}: docs/api.md lacks {name if name == owner else f'{owner}::{name}'}"
        for (owner, name), header in names.items()
        if not any({owner, name} <= section for section in sections)
    ]
    print("\n".join(sorted(missing)) or f"docs/api.md has all {len(names)} public names and members.")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
