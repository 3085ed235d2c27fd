"""The entry point: picks a command, and turns expected failures into one message."""

import difflib
import importlib
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from uniter.cli.arguments import Parser
from uniter.cli.collector import lasting_imports, skip_collection_at_exit

COMMANDS = {
    "demo": "make a small corpus, train on it and evaluate, offline",
    "prepare-text": "make a text database from a caption file",
    "prepare-images": "make an image database from photographs or feature files",
    "prepare-task": "make a text database from labels, or from a downstream task's files",
    "check": "validate and summarise data",
    "pretrain": "train, or continue a run",
    "finetune": "train a head and the encoder on labels, or continue such a run",
    "predict": "write a fine-tuned model's predictions, and with labels its metrics",
    "eval-mlm": "score every token with the image and without",
    "eval-retrieval": "zero-shot image and text retrieval",
    "score": "the pseudo-log-likelihood of sentences, or captions against foils",
    "fill-mask": "the top words for a [MASK], with the image and without",
    "generate": "caption an image or a box, or answer a text",
    "embed": "write pooled, word or region vectors with their ids",
    "compare": "curves, differing keys and final metrics of several runs",
    "export": "write a model for UNITER's own code, or for transformers and the Hub",
    "doctor": "report on this machine, and test an all-reduce under a launcher",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="uniter", description="Vision-language pretraining in UNITER's formats.")
    parser.add_argument("--version", action="version", version=version("uniter-pretrain"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in COMMANDS.items()
    }
    argv = list(sys.argv[1:] if argv is None else argv)
    name = argv[0].replace("_", "-") if argv else ""
    if name not in COMMANDS:
        parser.parse_args(argv or ["--help"])
    command = importlib.import_module(f"uniter.cli.{name.replace('-', '_')}")
    command.add_arguments(parsers[name])
    args, unknown = parsers[name].parse_known_args(argv[1:])
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].split("=")[0], parsers[name].flag_names, 1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        parsers[name].error(f"unknown argument {unknown[0]}.{hint}")

    with lasting_imports():  # these bring torch in
        from uniter.errors import EXPECTED_ERRORS, error_message, exit_status, memory_failures
        from uniter.terminal import say_error

    skip_collection_at_exit()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may be beyond the locale's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with memory_failures():
            return command.run(args) or 0
    except EXPECTED_ERRORS as error:
        say_error(error_message(error))
        return exit_status(error)
    except KeyboardInterrupt:
        say_error("interrupted")
        return 130
