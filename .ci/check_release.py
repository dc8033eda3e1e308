"""Checks that every header of a release is still there, and still gives the public names and members that it gave.

Its argument is the release's include/megatrain.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from check_includes import LIBRARY, reachable_headers
from public_names import headers_under, public_names

# What follows the colon of a class or the equals sign of an alias.
PARENTS = re.compile(r"^(?:(?:struct|class) (\w+)(?: final)?\s*:(?!:)|using (\w+) =)([^{;]*)", re.MULTILINE)


class Library:
    """Today's names. A released type may have become an alias, or may inherit its members, even from `detail`."""

    def __init__(self) -> None:
        self.names: dict[str, set[str]] = {}
        self.members: dict[str, set[str]] = defaultdict(set)
        self.parents: dict[str, set[str]] = defaultdict(set)
        for file in headers_under(LIBRARY):
            self.names[file.relative_to(LIBRARY).as_posix()] = {owner for owner, _ in public_names(file)}
            for owner, name in public_names(file, with_detail=True):
                self.members[owner].add(name)
            for derived, alias, parents in PARENTS.findall(file.read_text()):
                while (shorter := re.sub(r"<[^<>]*>", "", parents)) != parents:
                    parents = shorter
                self.parents[derived or alias] |= set(re.findall(r"\w+", parents)) - {derived or alias}

    def names_from(self, header: str) -> set[str]:
        return self.names[header].union(*(self.names[other] for other in reachable_headers(header)))

    def members_of(self, owner: str) -> set[str]:
        return self.members[owner].union(*map(self.members_of, self.parents[owner]))


def check_header(today: Library, header: str, released: set[tuple[str, str]]) -> Iterator[str]:
    if header not in today.names:
        yield "is gone; leave a one-line header that includes its successor"
        return
    names = today.names_from(header)
    for owner, name in sorted(released):
        if name == owner and name not in names:
            yield f"no longer gives {name}"
        elif owner in names and name not in today.members_of(owner):
            yield f"no longer gives {owner}::{name}"


def main(release: Path) -> int:
    today = Library()
    released = {file.relative_to(release).as_posix(): set(public_names(file)) for file in headers_under(release)}
    problems = [
        f"include/megatrain/{header} {problem}"
        for header, names in released.items()
        for problem in check_header(today, header, names)
    ]
    count = len(set().union(*released.values()))
    print("\n".join(problems) or f"The release's {len(released)} headers still give its {count} names and members.")
    return 1 if problems or count == 0 else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
