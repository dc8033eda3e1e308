"""Checks that docs/api.md has every public name of the library, and each public member in its owner's section."""

import re
import sys
from pathlib import Path

from public_names import headers_under, public_names

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"


def main() -> int:
    sections = [
        set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", section))))
        for section in re.split(r"^#+ ", PAGE.read_text(), flags=re.MULTILINE)
    ]
    names = {name: header for header in headers_under(ROOT / "include") for name in public_names(header)}
    missing = [
        f"{header.relative_to(ROOT)}: docs/api.md lacks {name if name == owner else f'{owner}::{name}'}"
        for (owner, name), header in names.items()
        if not any({owner, name} <= section for section in sections)
    ]
    print("\n".join(sorted(missing)) or f"docs/api.md has all {len(names)} public names and members.")
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
