"""`uniter pretrain`: one flag for each key of the config."""

import argparse
import json
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from uniter.cli.arguments import Parser
from uniter.cli.collector import collector_paused
from uniter.config.schema import TrainingConfig

_TEXT = (str, str | None)


def add_arguments(parser: Parser) -> None:
    parser.flag("config", "a JSON file, or the name of a shipped recipe")
    for key in fields(TrainingConfig):
        options: dict[str, Any] = {"type": _text if key.type in _TEXT else _value}
        if key.type is bool:
            options |= {"nargs": "?", "const": True}
        elif key.name in ("betas", "plugins"):
            options["nargs"] = "+"
        default = "" if key.default in (MISSING, None) else f" (default: {json.dumps(key.default)})"
        help = key.metadata["help"] + default
        parser.flag(key.name, help, default=argparse.SUPPRESS, metavar="V", **options)


def run(args: argparse.Namespace) -> None:
    with collector_paused():
        import torch._dynamo  # noqa: F401 (every optimizer imports it)

        from uniter.config.files import load_config
        from uniter.engines.launch import launched
        from uniter.errors import EXPECTED_ERRORS
        from uniter.training.pretrain import pretrain

    overrides = {name: value for name, value in vars(args).items() if name != "config"}
    for name in ("betas", "plugins"):
        if name in overrides and isinstance(overrides[name][0], list):  # given as one JSON list
            overrides[name] = overrides[name][0]
    with launched() as engine:
        try:
            config = load_config(args.config, overrides)
        except EXPECTED_ERRORS:
            # Only a failure is shared: a rank that joins late meets the others inside `pretrain`,
            # whose first step answers this one.
            with engine.together():
                raise
        pretrain(config, engine, Path(args.config) if args.config else None)


def _text(text: str) -> str | None:
    return None if text == "null" else text


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
