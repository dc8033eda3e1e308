"""Lists the names that the library's headers make public.

It reads the headers line by line, and can because clang-format gives each depth of nesting its own indentation.
"""

import re
from collections.abc import Iterator
from pathlib import Path

TYPE = re.compile(r"(struct|class|concept|using|enum class) (\w+)\b(?!::)")
NO_DECLARATION = re.compile(r"template\b|static_assert|requires\b|friend\b|using \w+::|[#}{:~]|.*\boperator\b")


def headers_under(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix in (".hpp", ".cuh"))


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
