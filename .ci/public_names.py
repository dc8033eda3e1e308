"""Lists the names that the library's headers declare.

It reads the headers line by line, and can because clang-format gives each depth of nesting its own indentation.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

TYPE = re.compile(r"(struct|class|concept|using|enum class) (\w+)\b(?!::)")
NO_DECLARATION = re.compile(r"template\b|static_assert|requires\b|friend\b|using \w+::|[#}{:~]|.*\boperator\b")
DETAIL_NAMESPACE = re.compile(r"(\}  // )?namespace (megatrain::)?detail")


@dataclass
class Names:
    # Types, concepts, functions, constants and macros outside `detail`.
    public: set[str] = field(default_factory=set)
    # The public members of those types, and the values of those enums.
    members: set[str] = field(default_factory=set)
    # The public members of the types in `detail`. A public type may inherit them, or hand such a type to a functor.
    detail_members: set[str] = field(default_factory=set)


def headers_under(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.suffix in (".hpp", ".cuh"))


def declared(line: str) -> list[str]:
    """The names that a declaration which starts on this line introduces. An enum's own comes first."""
    line = re.sub(r"\[\[.*?\]\] *|alignas\(.*?\) |decltype\(auto\)", "", line)
    if not line or NO_DECLARATION.match(line):
        return []
    if found := TYPE.match(line):
        values = re.findall(r"\w+", line.partition("{")[2]) if found[1] == "enum class" else []
        return [found[2], *values]
    while (shorter := re.sub(r"<[^<>]*>", "", line)) != line:
        line = shorter
    if function := re.match(r"[^=({]*?(::)?(\w+)\(", line):
        defines_a_member = function[1] is not None
        return [] if defines_a_member else [function[2]]
    return re.findall(r"(\w+)(?:\[\w*\])?(?:\{.*?\}?| =[^,;]*)?(?:[,;]|(?<=[={])$)", line)


def declarations(header: Path) -> Iterator[tuple[str, bool, bool]]:
    """Each name that is not private, with whether it is a member and whether it lies in `detail`."""
    in_detail = False
    in_public_section = False
    for full_line in header.read_text().splitlines():
        line = full_line.partition("//")[0].rstrip()
        if DETAIL_NAMESPACE.match(full_line):
            in_detail = line.startswith("namespace")
        elif macro := re.match(r"#define (\w+)", line):
            yield macro[1], False, "_DETAIL_" in macro[1]
        elif not line or line.startswith(("namespace", "#")):
            continue
        elif line in (" public:", " private:", " protected:"):
            in_public_section = line == " public:"
        elif not line.startswith(" "):
            for number, name in enumerate(declared(line)):
                yield name, number > 0, in_detail
            in_public_section = line.startswith(("struct", "enum")) and not line.endswith(";")
        elif in_public_section and re.match(r"  \S|    \S.*;$", line):
            # A line that is indented twice counts if it is a whole declaration, as in a nested struct.
            is_nested = line.startswith("    ")
            if not is_nested or re.fullmatch(r" +[A-Z][\w:<>]* \w+(\{\}| = \w+)?;| +(std::|double )[^(]*;", line):
                for name in declared(line.strip()):
                    yield name, True, in_detail


def names_under(folder: Path) -> Names:
    names = Names()
    for header in headers_under(folder):
        for name, is_member, in_detail in declarations(header):
            if is_member:
                (names.detail_members if in_detail else names.members).add(name)
            elif not in_detail:
                names.public.add(name)
    return names
