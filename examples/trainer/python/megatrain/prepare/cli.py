"""The command line."""

import argparse
import datetime
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import packages
from .formats import FORMATS
from .images.reader import ImageOptions
from .images.worker import answer_with_pixels
from .inputs import Finder
from .jobs import Job, Worker, read_groups
from .pipeline import Options
from .prompt_server import PromptServer
from .rendering import ChatOptions
from .report import PrepareError, describe_os_error, say, unfailing
from .schema import FIELDS, KINDS, Schema
from .serving import serve
from .stored_inputs import expand_as_version_0_1
from .table_reader import CsvOptions
from .template import DEFAULT_DATE
from .writer import check_replaceable


def _field(argument: str) -> tuple[str, str]:
    target, _, name = argument.partition("=")
    if target not in FIELDS or not name:
        raise argparse.ArgumentTypeError(f"expected FIELD=NAME, with FIELD one of {', '.join(FIELDS)}")
    return target, name


def _delimiter(argument: str) -> str:
    character = "\t" if argument in ("tab", "\\t") else argument
    if len(character) != 1 or character in '" \r\n':
        raise argparse.ArgumentTypeError("expected one character other than a quote or a space, or `tab`")
    return character


def _encoding(argument: str) -> str:
    try:
        "a".encode(argument)
    except LookupError:
        raise argparse.ArgumentTypeError(f"unknown encoding {argument!r}") from None
    return argument


def _positive(argument: str) -> int:
    if not argument.isdecimal() or int(argument) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {argument!r}")
    return int(argument)


def _date(argument: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(argument)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a date such as {DEFAULT_DATE}, not {argument!r}") from None


def _json_object(argument: str) -> dict[str, Any]:
    try:
        value = json.loads(argument)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(
            f"""expected a JSON object such as '{{"enable_thinking": false}}', not {argument!r}"""
        )
    return value


class _RaisingParser(argparse.ArgumentParser):
    """Leaves it to the caller to report a wrong argument."""

    def error(self, message: str) -> NoReturn:
        raise PrepareError(message)


def _parser(raises: bool) -> argparse.ArgumentParser:
    parser = (_RaisingParser if raises else argparse.ArgumentParser)(
        prog="megatrain-prepare",
        description="Tokenizes text, JSON, JSONL, CSV and Parquet files for megatrain, with a model's own tokenizer "
        "and chat template. Text becomes a stream of tokens; chats and instructions become samples with a loss mask.",
        epilog="example: megatrain-prepare --model HuggingFaceTB/SmolLM2-135M-Instruct --out chats.tokens chats.jsonl",
    )
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="files (compressed ones too), folders, globs or data sets")
    add("--model", metavar="DIR|ORG/NAME", help="a model's folder, or its Hugging Face name")
    add("--out", type=Path, metavar="FILE", help="the token file to write")
    add("--show", action="store_true", help="print the first samples and their masks; needs no --out")
    add("--list", choices=("train", "held-out"), help="only print the inputs' files, each ended by a NUL")
    add("--show-count", type=int, default=3, metavar="N", help="how many samples --show prints (default: 3)")
    # What the megatrain command passes: see training/tokens/prepare_process.hpp.
    add("--find", type=Path, help=argparse.SUPPRESS)
    add("--output", type=Path, action="append", default=[], help=argparse.SUPPRESS)
    add("--as-version-0-1", action="store_true", help=argparse.SUPPRESS)
    add("--jobs", type=Path, help=argparse.SUPPRESS)
    add("--serve-prompts", type=int, metavar="VOCABULARY", help=argparse.SUPPRESS)
    add("--serve-images", action="store_true", help=argparse.SUPPRESS)
    add("--cause", help=argparse.SUPPRESS)

    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=FORMATS, help="default: by extension and content")
    add("--kind", choices=[kind.name for kind in KINDS], help="the kind of record (default: by its fields)")
    add("--field", type=_field, action="append", default=[], metavar="FIELD=NAME", help="as in text=body; repeatable")
    add("--ignore-field", action="append", default=[], metavar="NAME", help="of records or messages; repeatable")
    add("--encoding", type=_encoding, help="of files with no byte-order mark (default: UTF-8)")
    add("--delimiter", type=_delimiter, help="of CSV files (default: by the header)")
    add("--quotes", choices=("csv", "none"), help="whether quotes enclose a table's cells, or are plain text")
    add("--skip-invalid", action="store_true", help="skip and count records that cannot be used, and go on")
    add("--labels", action="store_true", help="keep each record's `label`, for --objective kto")
    add("--max-pixels", type=_positive, metavar="N", help="the most pixels that an image is resized to")

    add = parser.add_argument_group("chats").add_argument
    add("--chat-template", metavar="plain|FILE|MODEL", help="a template to use in place of the model's")
    add("--as-chat", action="store_true", help="put prompt and completion through the chat template")
    add("--template-date", type=_date, metavar="YYYY-MM-DD", help=f"a template's today (default: {DEFAULT_DATE})")
    add("--template-kwargs", type=_json_object, default={}, metavar="JSON", help="arguments for the chat template")
    add("--real-markers", action="store_true", help="text that spells a turn or end marker becomes that token")
    return parser


def _options(arguments: argparse.Namespace) -> Options:
    return Options(
        schema=Schema(arguments.kind, dict(arguments.field), arguments.ignore_field),
        file_format=arguments.format,
        encoding=arguments.encoding,
        csv=CsvOptions(arguments.delimiter, arguments.quotes),
        chat=ChatOptions(
            chat_template=arguments.chat_template,
            template_date=arguments.template_date,
            template_kwargs=arguments.template_kwargs,
            real_markers=arguments.real_markers,
            as_chat=arguments.as_chat,
        ),
        images=ImageOptions(arguments.max_pixels),
        skip_invalid=arguments.skip_invalid,
        keeps_labels=arguments.labels,
    )


def parse_options(words: Sequence[str]) -> Options:
    """Returns what some options of the command line say of reading and rendering. It raises `PrepareError`."""
    return _options(_parser(raises=True).parse_args(words))


def _print_paths(paths: list[Path], end: bytes = b"") -> None:
    sys.stdout.buffer.write(b"".join(os.fsencode(path) + b"\0" for path in paths) + end)


def _find(arguments: argparse.Namespace) -> None:
    """Answers the command's queries, each of which is a role and a name, with one group of files.

    The role `excluded` gives the same files as `held-out`, but does not report them to the user.
    """
    for role, name in read_groups(arguments.find):
        if arguments.as_version_0_1:
            paths = expand_as_version_0_1(name, role != "train", arguments.output)
        else:
            paths = Finder(arguments.output, reports=role != "excluded").expand(name, role != "train")
        _print_paths(paths, end=b"\0")


def _run(arguments: argparse.Namespace, is_own_process: bool) -> None:
    if arguments.find:
        _find(arguments)
        return
    if arguments.serve_prompts:
        packages.keep_transformers_light()
        serve(PromptServer(arguments.model, _options(arguments), arguments.serve_prompts))
        return
    if arguments.serve_images:
        packages.keep_transformers_light()
        serve(answer_with_pixels)
        return
    if arguments.jobs:
        jobs = [
            Job(list(map(Path, files)), None if out == "-" else Path(out), is_cached=True)
            for out, *files in read_groups(arguments.jobs)
        ]
    else:
        finder = Finder([arguments.out] if arguments.out else [])
        paths = [path for name in arguments.inputs for path in finder.expand(name, arguments.list == "held-out")]
        if arguments.list:
            _print_paths(paths)
            return
        for path in paths:
            path.stat()  # A wrong name is reported before the tokenizer takes its time to load.
        if arguments.out:
            check_replaceable(arguments.out)
        jobs = [Job(paths, arguments.out)]
    if is_own_process:
        packages.keep_transformers_light()
    worker = Worker(arguments.model, _options(arguments), arguments.show_count if arguments.show else 0)
    for job in jobs:
        worker.run(job)


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    arguments = parser.parse_intermixed_args(argv)
    if arguments.serve_prompts or arguments.serve_images:
        return arguments
    if not (arguments.inputs or arguments.find or arguments.jobs):
        parser.error("the following arguments are required: INPUT")
    if not (arguments.model or arguments.list or arguments.find):
        parser.error("the following arguments are required: --model")
    if arguments.inputs and not (arguments.out or arguments.show or arguments.list):
        parser.error("give --out FILE to write tokens, or --show to look at them")
    if arguments.show_count < 1:
        parser.error("--show-count must be 1 or more")
    return arguments


def main(argv: Sequence[str] | None = None, is_own_process: bool = False) -> int:
    """Runs the program, and returns its exit status. Only `is_own_process` lets it hide modules from Python."""
    words = sys.argv[1:] if argv is None else argv
    # A caller that raises the cause of a failure as its own exception names a file for it, as one group of words.
    cause_file = next((Path(word.partition("=")[2]) for word in words if word.startswith("--cause=")), None)
    try:
        _run(_parse(_parser(raises=cause_file is not None), words), is_own_process)
    except PrepareError as error:
        cause = str(error)
    except OSError as error:
        cause = describe_os_error(error)
    else:
        return 0
    if cause_file:
        cause_file.write_bytes(cause.encode(errors="backslashreplace") + b"\0\0")
    else:
        say(f"error: {cause}")
    return 1


def launch() -> None:
    """Runs `main` as a program, with the settings that only a process of its own may make."""
    if sys.argv[1:] == ["--serve-rewards"]:  # The user's code runs there, so it gets none of those settings.
        from ..rewards.judge import serve_rewards

        serve_rewards()
        return
    packages.keep_datasets_light()
    sys.stdout, sys.stderr = (stream and unfailing(stream) for stream in (sys.stdout, sys.stderr))
    # As an exception, a request to stop removes the partial output on its way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        sys.exit(main(is_own_process=True))
    except KeyboardInterrupt:
        say("error: interrupted; nothing was written")
        sys.exit(1)
