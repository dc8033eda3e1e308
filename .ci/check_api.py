"""Checks that every name on docs/api.md exists, and that the page has every name that a guide uses."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from public_names import Names, names_under

ROOT = Path(__file__).resolve().parents[1]
HEADERS = ROOT / "include" / "megatrain"
PAGE = ROOT / "docs" / "api.md"
# These pages are about the library's inside, so they may name anything.
NO_GUIDES = (PAGE, *(ROOT / "docs" / f"{name}.md" for name in ("architecture", "internals", "contributing")))
CODE_BLOCK = re.compile(r"^ *```(\S*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def code_spans(text: str) -> list[str]:
    return re.findall(r"`([^`\n]+)`", CODE_BLOCK.sub("", text))


def is_path(span: str) -> bool:
    return re.fullmatch(r"[\w/]+(/|\.hpp|\.cuh)", span) is not None


def names_in_span(span: str) -> list[str]:
    """The library's names in a span of the page. Arguments and template parameters only stand in for the caller's."""
    span = re.sub(r"\b(std|thrust)::\w+|\bmegatrain(::detail)?\b|<[^<>]*>|\[\w*\]", "", span)
    outside, _, arguments = span.partition("(")
    types_of_arguments = re.findall(r"\b[A-Z]\w+", arguments)
    return re.findall(r"[A-Za-z_]\w*", outside) + types_of_arguments


def missing_from_the_library(page: str, names: Names) -> Iterator[str]:
    known = names.public | names.members | names.detail_members
    spans = code_spans(page)
    arguments = {word for span in spans for word in re.findall(r"\w+", span.partition("(")[2])}
    for span in spans:
        if is_path(span):
            if not (HEADERS / span).exists() and not (ROOT / span).exists():
                yield f"docs/api.md names {span}, which does not exist"
            continue
        for name in names_in_span(span):
            # The text may refer to an argument that a signature on the page has named.
            if name not in known and not (name.islower() and name in arguments):
                yield f"docs/api.md names {name}, which no header declares in public"


def used_in_code(code: str, names: Names) -> set[str]:
    code = re.sub(r'//.*|"(\\.|[^"\\\n])*"|#include.*|\b(std|thrust)(::\w+)+', "", code)
    members = set(re.findall(r"(?:\.|->|::)(\w+)", code))
    return (set(re.findall(r"\w+", code)) & names.public) | (members & names.members)


def used_in_guide(text: str, names: Names) -> set[str]:
    """A single word in lower case does not count in the prose, where it may as well be an option or a key."""
    blocks = [block[2] for block in CODE_BLOCK.finditer(text) if block[1] in ("cpp", "c++", "cuda")]
    spans = [span for span in code_spans(text) if re.search(r"^[A-Z]|^\w+[(<:]", span) and not is_path(span)]
    return used_in_code("\n".join(blocks + spans), names)


def missing_from_the_page(page: str, names: Names) -> Iterator[str]:
    listed = set(re.findall(r"\w+", " ".join(code_spans(page))))
    guides = [file for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if file not in NO_GUIDES]
    programs = [file for folder in ("tutorial", "gpt_120b") for file in (ROOT / "examples" / folder).glob("*.[ch]pp")]
    used = {file: used_in_guide(file.read_text(), names) for file in guides}
    used |= {file: used_in_code(file.read_text(), names) for file in programs}
    for file, own in used.items():
        for name in own - listed:
            yield f"{file.relative_to(ROOT)} uses {name}, which docs/api.md lacks"


def main() -> int:
    page = PAGE.read_text()
    names = names_under(HEADERS)
    problems = sorted({*missing_from_the_library(page, names), *missing_from_the_page(page, names)})
    print("\n".join(problems) or "Every name on docs/api.md exists, and it has every name that the guides use.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
