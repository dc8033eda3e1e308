"""The limits of docs/file-limits.md.

They lie well above what real files need, and bound the memory and the time that any one file can take.
"""

from typing import Any

from .report import PrepareError

RECORD_CHARS = 1 << 28
"""The longest line or record, and the longest stretch of text that the tokenizer cannot cut."""
DEPTH = 128
"""The most lists and objects within each other, the record itself included."""
COLUMNS = 1 << 16
IMAGE_PIXELS = 120_000_000
IMAGE_BYTES = 512 << 20
TEMPLATE_BYTES = 4 << 20
TOKENIZER_FILE_BYTES = 256 << 20
PARQUET_STRING_BYTES = 100_000_000
PARQUET_LIST_ENTRIES = 1_000_000
"""The two limits for Parquet apply to a file's metadata."""


def too_deep(record: Any) -> bool:
    """Whether a value nests deeper than DEPTH. It goes level by level, since recursion could overflow the stack."""
    level = [record]
    for _ in range(DEPTH + 1):
        containers = [value for value in level if isinstance(value, (dict, list, tuple))]
        if not containers:
            return False
        level = [inner for outer in containers for inner in (outer.values() if isinstance(outer, dict) else outer)]
    return True


def check_columns(count: int, where: object) -> None:
    if count > COLUMNS:
        raise PrepareError(f"{where}: {count:,} columns are more than {COLUMNS:,}; keep only those to train on")
