"""The Python end of a `JsonProcess` (training/support/json_process.hpp), which answers the command's requests."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .report import PrepareError, describe_os_error


def serve(answer: Callable[[Any], Any]) -> None:
    """Answers each line of JSON on standard input with one on standard output, until the input ends.

    If `answer` raises a `PrepareError` or an `OSError`, the command gets the message, and may go on asking.
    """
    # Whatever other code prints must not be taken for an answer, so that goes to standard error from here on.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for line in sys.stdin.buffer:
            try:
                reply = {"answer": answer(json.loads(line))}
            except PrepareError as error:
                reply = {"error": str(error)}
            except OSError as error:
                reply = {"error": describe_os_error(error)}
            # Half of a character, as in a file's name that is not UTF-8, would make the line invalid.
            answers.write(json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n")
            answers.flush()
