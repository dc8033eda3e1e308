"""The command line."""

import argparse
import datetime
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from . import packages
from .formats import FORMATS
from .inputs import expand
from .pipeline import Options, Pipeline
from .rendering import ChatOptions
from .report import PrepareError, say, unfailing
from .schema import FIELDS, KINDS, Schema
from .show import show
from .source import Source
from .table_reader import CsvOptions
from .template import DEFAULT_DATE
from .tokenizer import Tokenizer
from .writer import check_replaceable, token_writer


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatrain-prepare",
        description="Tokenizes text, JSON, JSONL, CSV and Parquet files for megatrain, with a model's own tokenizer "
        "and chat template. Text becomes a stream of tokens; chats and instructions become samples with a loss mask.",
        epilog="example: megatrain-prepare --model HuggingFaceTB/SmolLM2-135M-Instruct --out chats.tokens chats.jsonl",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files (gzip, bzip2 and xz too), folders, globs or data sets")
    add("--model", metavar="DIR|ORG/NAME", help="a model's folder, or its Hugging Face name")
    add("--out", type=Path, metavar="FILE", help="the token file to write")
    add("--show", action="store_true", help="print the first samples and their masks; needs no --out")
    add("--list", choices=("train", "held-out"), help="only print the inputs' files, each ended by a NUL")
    add("--show-count", type=int, default=3, metavar="N", help="how many samples --show prints (default: 3)")

    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=FORMATS, help="default: by extension and content")
    add("--kind", choices=[kind.name for kind in KINDS], help="the kind of record (default: by its fields)")
    add("--field", type=_field, action="append", default=[], metavar="FIELD=NAME", help="as in text=body; repeatable")
    add("--ignore-field", action="append", default=[], metavar="NAME", help="of records or messages; repeatable")
    add("--encoding", type=_encoding, help="of files with no byte-order mark (default: UTF-8)")
    add("--delimiter", type=_delimiter, help="of CSV files (default: by the header)")
    add("--quotes", choices=("csv", "none"), help="whether quotes enclose a table's cells, or are plain text")
    add("--skip-invalid", action="store_true", help="skip and count records that cannot be used, and go on")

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
        csv=CsvOptions(arguments.delimiter, arguments.quotes),
        chat=ChatOptions(
            chat_template=arguments.chat_template,
            template_date=arguments.template_date,
            template_kwargs=arguments.template_kwargs,
            real_markers=arguments.real_markers,
            as_chat=arguments.as_chat,
        ),
        skip_invalid=arguments.skip_invalid,
    )


def _run(arguments: argparse.Namespace) -> None:
    paths = [path for given in arguments.inputs for path in expand(given, arguments.list == "held-out")]
    if arguments.list:
        sys.stdout.buffer.write(b"".join(os.fsencode(path) + b"\0" for path in paths))
        return
    sources = [Source(path, arguments.encoding) for path in paths]
    out = arguments.out
    if out:
        check_replaceable(out)
    tokenizer = Tokenizer(arguments.model)
    pipeline = Pipeline(tokenizer, _options(arguments))
    to_show = arguments.show_count if arguments.show else 0
    begins = True
    try:
        with token_writer(out, tokenizer.vocabulary, pipeline.file_notes) if out else nullcontext() as writer:
            for place, encoded in chain.from_iterable(map(pipeline.encode, sources)):
                if to_show and begins:
                    show(
                        place, encoded, tokenizer, pipeline.renderer.chats.markers if pipeline.renderer.chats else None
                    )
                    to_show -= 1
                begins = encoded.is_last
                if writer:
                    writer.add(encoded)
                elif not to_show:
                    break
    finally:
        for line in pipeline.notes.lines():
            say(f"warning: {line}")
    for marker in sorted(pipeline.renderer.stops - {tokenizer.eos_text}):
        say(
            f"answers end with {marker}, which is not the tokenizer's EOS; "
            f"a model that megatrain trains on them will stop generation on {marker} too"
        )
    if out:
        say(f"wrote {out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.model and not arguments.list:
        parser.error("the following arguments are required: --model")
    if not arguments.out and not arguments.show and not arguments.list:
        parser.error("give --out FILE to write tokens, or --show to look at them")
    if arguments.show_count < 1:
        parser.error("--show-count must be 1 or more")
    try:
        _run(arguments)
    except PrepareError as error:
        say(f"error: {error}")
        return 1
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        return 1
    return 0


def launch() -> None:
    """`main`, with the settings that only a process of its own may make."""
    packages.switch_to_own_environment()
    packages.keep_transformers_light()
    sys.stdout, sys.stderr = (stream and unfailing(stream) for stream in (sys.stdout, sys.stderr))
    # As an exception, a request to stop removes the partial output on its way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        say("error: interrupted; nothing was written")
        sys.exit(1)
