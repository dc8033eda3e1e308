"""The Python end of a `JsonProcess` (training/support/json_process.hpp), which answers the command's requests."""

import json
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .report import PrepareError, describe_os_error


class Attached(NamedTuple):
    """An answer that consists of bytes. They follow a line with the answer null, and the command knows their number."""

    pieces: list[bytes]


def serve(answer: Callable[[Any], Any]) -> None:
    """Answers each line of JSON on standard input with one on standard output, until the input ends.

    If `answer` raises a `PrepareError` or an `OSError`, the command gets the message, and may go on asking.
    """
    # The command's death sends this signal. A server has nothing to remove then, and nothing to say.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with (
        os.fdopen(os.dup(sys.stdin.fileno()), "rb") as requests,
        os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers,
    ):
        # Other code must neither read a request nor print what could be taken for an answer.
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, sys.stdin.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        # A forked worker that kept these open would hide the end of this process from the command.
        for descriptor in (requests.fileno(), answers.fileno()):
            os.register_at_fork(after_in_child=partial(os.dup2, nothing, descriptor))
        for line in requests:
            attached: list[bytes] = []
            try:
                reply = {"answer": answer(json.loads(line))}
                if isinstance(reply["answer"], Attached):
                    attached, reply = reply["answer"].pieces, {"answer": None}
            except PrepareError as error:
                reply = {"error": str(error)}
            except OSError as error:
                reply = {"error": describe_os_error(error)}
            # Half of a character, as in a file's name that is not UTF-8, would make the line invalid.
            answers.write(json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n")
            answers.writelines(attached)
            answers.flush()
