"""The entry point: picks a command, and turns expected failures into one message."""

import difflib
import importlib
import io
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from uniter.cli.arguments import Parser
from uniter.cli.collector import lasting_imports, skip_collection_at_exit

# Each command's module in this folder, which has add_NAME_flags and run_NAME, and its summary.
COMMANDS = {
    "demo": ("training", "make a small corpus, train on it and evaluate, offline"),
    "prepare-text": ("prepare_text", "make a text database from a caption file"),
    "prepare-images": (
        "prepare_images",
        "make an image database from photographs or feature files",
    ),
    "prepare-task": (
        "prepare_task",
        "make a text database from labels, or from a downstream task's files",
    ),
    "check": ("checks", "validate and summarise data"),
    "pretrain": ("training", "train, or continue a run"),
    "finetune": ("training", "train a head and the encoder on labels, or continue such a run"),
    "label-curve": ("label_curve", "fine-tune on shares of the labels, pretrained beside scratch"),
    "predict": (
        "evaluation",
        "write a fine-tuned model's predictions, and with labels its metrics",
    ),
    "eval-mlm": ("evaluation", "score every token with the image and without"),
    "ablate": ("evaluation", "hide a phrase's object or the phrase, and see what that costs"),
    "eval-retrieval": ("evaluation", "zero-shot image and text retrieval"),
    "score": ("inference", "the pseudo-log-likelihood of sentences, or captions against foils"),
    "fill-mask": ("inference", "the top words for a [MASK], with the image and without"),
    "generate": ("inference", "caption an image or a box, or answer a text"),
    "embed": ("inference", "write pooled, word or region vectors with their ids"),
    "compare": ("evaluation", "several runs or evaluations side by side, and their differences"),
    "export": ("export", "write a model for UNITER's own code, or for transformers and the Hub"),
    "doctor": ("checks", "report on this machine, and test an all-reduce under a launcher"),
}


def functions_of(command: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the function that adds a command's flags to a parser, and the one that runs it."""
    module = importlib.import_module(f"uniter.cli.{COMMANDS[command][0]}")
    name = command.replace("-", "_")
    return getattr(module, f"add_{name}_flags"), getattr(module, f"run_{name}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="uniter", description="Vision-language pretraining in UNITER's formats.")
    parser.add_argument("--version", action="version", version=version("uniter-pretrain"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, (_, summary) in COMMANDS.items()
    }
    argv = list(sys.argv[1:] if argv is None else argv)
    name = argv[0].replace("_", "-") if argv else ""
    if name not in COMMANDS:
        parser.parse_args(argv or ["--help"])
    add_flags, run = functions_of(name)
    add_flags(parsers[name])
    args, unknown = parsers[name].parse_known_args(argv[1:])
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].split("=")[0], parsers[name].flag_names, 1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        parsers[name].error(f"unknown argument {unknown[0]}.{hint}")

    with lasting_imports():  # these bring torch in
        from uniter.errors import EXPECTED_ERRORS, error_message, exit_status, memory_failures
        from uniter.plugins import load_plugin
        from uniter.terminal import say_error

    skip_collection_at_exit()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may be beyond the locale's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with memory_failures():
            if name not in ("pretrain", "finetune", "label-curve"):  # whose configs name their own
                for file in getattr(args, "plugins", None) or ():
                    load_plugin(file)
            run(args)
            return 0
    except EXPECTED_ERRORS as error:
        say_error(error_message(error))
        return exit_status(error)
    except KeyboardInterrupt:
        say_error("interrupted")
        return 130
