"""Writes few translation units that show that each of some headers compiles alone: header_chains.py FOLDER HEADER...

A unit is a chain of headers, each of which includes the one before it anyway. So when the compiler reads one, it has
seen nothing that this header would not have brought itself, and the whole chain costs what its last header does.
"""

import sys
from pathlib import Path

from check_includes import reachable_headers


def chains(headers: list[str]) -> list[list[str]]:
    """The fewest there can be: a largest matching of headers with those before them, by augmenting paths."""
    reached = {header: reachable_headers(header) & set(headers) for header in headers}
    # The costliest are tried first, as it pays most to get them into another's chain.
    by_cost = sorted(headers, key=lambda header: -len(reached[header]))
    before = {header: [other for other in by_cost if other in reached[header]] for header in headers}
    after: dict[str, str] = {}

    def link(header: str, tried: set[str]) -> bool:
        for other in before[header]:
            if other not in tried:
                tried.add(other)
                if other not in after or link(after[other], tried):
                    after[other] = header
                    return True
        return False

    found = [[header] for header in by_cost if not link(header, set())]
    for chain in found:
        while chain[-1] in after:
            chain.append(after[chain[-1]])
    return found


if __name__ == "__main__":
    for chain in chains(sys.argv[2:]):
        unit = Path(sys.argv[1], chain[-1].replace("/", "-") + (".cu" if chain[-1].endswith(".cuh") else ".cpp"))
        unit.write_text("".join(f'#include "megatrain/{header}"\n' for header in chain))
