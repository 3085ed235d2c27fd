"""`uniter pretrain` and `finetune`, with a flag for each key of their configs, and `demo`."""

import argparse
import json
from collections.abc import Callable, Container, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from uniter.cli.arguments import Parser
from uniter.cli.collector import lasting_imports
from uniter.config.finetuning import PLURALS, FinetuningConfig
from uniter.config.schema import MaskingKeys, TrainingConfig
from uniter.config.task_keys import TaskKeys

_TEXT = (str, str | None)
_NOT_KEYS = ("config", "dry_run")
_LISTS = (
    "betas",
    "plugins",
    "model_changes",
    "freeze",
    "report_to",
    "train_txt_db",
    "train_img_db",
)


def add_pretrain_flags(parser: Parser) -> None:
    _add_dry_run_flag(parser)
    _add_key_flags(parser, TrainingConfig)


def run_pretrain(args: argparse.Namespace) -> None:
    with lasting_imports():
        from uniter.config.files import load_config
        from uniter.training.pretrain import pretrain

    _train(args, load_config, pretrain)


def add_finetune_flags(parser: Parser) -> None:
    _add_dry_run_flag(parser)
    add_finetuning_keys(parser)


def add_finetuning_keys(parser: Parser) -> None:
    aliases = {name: plural for plural, name in PLURALS.items()}
    _add_key_flags(parser, FinetuningConfig, TaskKeys, aliases=aliases)


def run_finetune(args: argparse.Namespace) -> None:
    with lasting_imports():
        from uniter.training.finetune import finetune, load_finetuning_config

    _train(args, load_finetuning_config, finetune)


def add_demo_flags(parser: Parser) -> None:
    parser.flag("output_dir", "a new folder", type=Path, default=Path("runs/demo"))


def run_demo(args: argparse.Namespace) -> None:
    from uniter.demo.run import demo

    demo(args.output_dir)


def _add_dry_run_flag(parser: Parser) -> None:
    parser.flag("dry_run", "estimate time, memory and disk, and write nothing", action="store_true")


def _add_key_flags(parser: Parser, *schemas: type, aliases: Mapping[str, str] = {}) -> None:
    """Add a flag for each key of the configs. A flag that is not passed stays out of `args`."""
    parser.flag("config", "a JSON file, the name of a shipped recipe, or a run.json to repeat")
    aliases = {**aliases, "num_train_epochs": "epochs"}
    computed = ("num_train_steps", "valid_steps") if FinetuningConfig in schemas else ()
    keys = (key for schema in schemas for key in fields(schema))
    for key in sorted(keys, key=lambda key: key in fields(MaskingKeys)):
        options: dict[str, Any] = {"type": _text if key.type in _TEXT else _value}
        if key.type is bool:
            options |= {"nargs": "?", "const": True}
        elif key.name in _LISTS:
            options |= {"nargs": "+", "type": _value if key.name == "betas" else _text_or_list}
        help = key.metadata["help"]
        if key.default not in (MISSING, None, "") and key.name not in computed:
            help += f" (default: {json.dumps(key.default)})"
        also = [aliases[key.name]] if key.name in aliases else []
        parser.flag(key.name, help, *also, default=argparse.SUPPRESS, metavar="V", **options)


def _train(args: argparse.Namespace, load: Callable[..., Any], run: Callable[..., Any]) -> None:
    """Load the config and `run` it. `load` takes its source and the flags."""
    with lasting_imports():
        import torch._dynamo  # noqa: F401 (every optimizer imports it)

        from uniter.distributed.launch import launched
        from uniter.errors import EXPECTED_ERRORS
        from uniter.training.dry_run import dry_run

    overrides = given_keys(args, _NOT_KEYS)
    with launched() as engine:
        try:
            config = load(args.config, overrides)
        except EXPECTED_ERRORS:
            # Only a failure is shared: a rank that joins late meets the others inside `run`,
            # whose first step answers this one.
            with engine.together():
                raise
        (dry_run if args.dry_run else run)(
            config, engine, Path(args.config) if args.config else None
        )


def given_keys(args: argparse.Namespace, not_keys: Container[str]) -> dict[str, Any]:
    keys = {name: value for name, value in vars(args).items() if name not in not_keys}
    for name in _LISTS:
        if name in keys and isinstance(keys[name][0], list):  # given as one JSON list
            keys[name] = keys[name][0]
    return keys


def _text(text: str) -> str | None:
    return None if text == "null" else text


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _text_or_list(text: str) -> Any:
    return value if isinstance(value := _value(text), list) else text
