"""The command line."""

import argparse
import io
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain, groupby
from pathlib import Path

from . import packages
from .formats import FORMATS
from .pipeline import Options, Pipeline
from .report import Place, PrepareError, say
from .schema import FIELDS, KINDS, Schema
from .source import Source
from .tokenizer import Encoded, Tokenizer
from .writer import check_replaceable, token_writer

_SHOWN_STREAM_TOKENS = 200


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatrain-prepare",
        description="Tokenizes text, JSON, JSONL, CSV and Parquet files for megatrain, with a model's own tokenizer "
        "and chat template. Text becomes a stream of tokens; chats and instructions become samples with a loss mask.",
        epilog="example: megatrain-prepare --model HuggingFaceTB/SmolLM2-135M-Instruct --out chats.tokens chats.jsonl",
    )
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="files to read, in order; may be gzip, bzip2 or xz")
    add("--model", required=True, metavar="DIR|ORG/NAME", help="a model's folder, or its Hugging Face name")
    add("--out", type=Path, metavar="FILE", help="the token file to write")
    add("--show", action="store_true", help="print the first samples and their masks; needs no --out")
    add("--show-count", type=int, default=3, metavar="N", help="how many samples --show prints (default: 3)")

    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=FORMATS, help="default: by extension and content")
    add("--kind", choices=[kind.name for kind in KINDS], help="the kind of record (default: by its fields)")
    add("--field", type=_field, action="append", default=[], metavar="FIELD=NAME", help="as in text=body; repeatable")
    add("--encoding", type=_encoding, help="of files with no byte-order mark (default: UTF-8)")
    add("--delimiter", type=_delimiter, help="of CSV files (default: by the header)")
    add("--skip-invalid", action="store_true", help="skip and count records that cannot be used, and go on")

    add = parser.add_argument_group("chats").add_argument
    add("--chat-template", metavar="plain|FILE|MODEL", help="a template to use in place of the model's")
    add("--as-chat", action="store_true", help="put prompt and completion through the chat template")
    return parser


def _show(place: Place, encoded: Encoded, tokenizer: Tokenizer) -> None:
    ids = encoded.ids if encoded.mask else encoded.ids[:_SHOWN_STREAM_TOKENS]
    print(f"{place}: {len(encoded.ids):,} tokens" + (f", of which the first {len(ids)}" * (ids != encoded.ids)))
    at = 0
    for trained, run in groupby(encoded.mask or [True] * len(ids)):
        end = at + len(list(run))
        # Decoded alone, a run would lose its leading space under SentencePiece.
        before, through = tokenizer.decode(ids[:at]), tokenizer.decode(ids[:end])
        text = through[len(before) :] if through.startswith(before) else tokenizer.decode(ids[at:end])
        print(f"  {'trained' if trained else 'masked '} {json.dumps(text, ensure_ascii=False)}")
        at = end


def _run(arguments: argparse.Namespace) -> None:
    sources = [Source(path, arguments.encoding) for path in arguments.inputs]
    if arguments.out:
        check_replaceable(arguments.out)
    tokenizer = Tokenizer(arguments.model)
    options = Options(
        schema=Schema(arguments.kind, dict(arguments.field)),
        file_format=arguments.format,
        delimiter=arguments.delimiter,
        chat_template=arguments.chat_template,
        as_chat=arguments.as_chat,
        skip_invalid=arguments.skip_invalid,
    )
    pipeline = Pipeline(tokenizer, options)
    to_show = arguments.show_count if arguments.show else 0
    try:
        with token_writer(arguments.out, tokenizer.vocabulary) if arguments.out else nullcontext() as writer:
            for number, (place, encoded) in enumerate(chain.from_iterable(map(pipeline.encode, sources)), 1):
                if number <= to_show:
                    _show(place, encoded, tokenizer)
                if writer:
                    writer.add(encoded)
                elif number >= to_show:
                    break
    finally:
        pipeline.notes.report()
    if arguments.out:
        say(f"wrote {arguments.out}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if not arguments.out and not arguments.show:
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # As an exception, a request to stop removes the partial output on its way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        say("error: interrupted; nothing was written")
        sys.exit(1)
