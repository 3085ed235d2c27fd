"""What the commands that train share: one flag for each key of the config, and the launch."""

import argparse
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from uniter.cli.arguments import Parser
from uniter.cli.collector import lasting_imports

_TEXT = (str, str | None)
_LISTS = ("betas", "plugins", "freeze", "report_to", "train_txt_db", "train_img_db")


def add_key_flags(
    parser: Parser,
    schema: type,
    aliases: Mapping[str, str] | None = None,
    computed: Collection[str] = (),
    more: type | None = None,
) -> None:
    """The defaults of the `computed` keys are not those in the `schema`."""
    parser.flag("config", "a JSON file, or the name of a shipped recipe")
    for key in (*fields(schema), *(fields(more) if more else ())):
        options: dict[str, Any] = {"type": _text if key.type in _TEXT else _value}
        if key.type is bool:
            options |= {"nargs": "?", "const": True}
        elif key.name in _LISTS:
            options |= {"nargs": "+", "type": _value if key.name == "betas" else _text_or_list}
        help = key.metadata["help"]
        if key.default not in (MISSING, None, "") and key.name not in computed:
            help += f" (default: {json.dumps(key.default)})"
        also = [aliases[key.name]] if aliases and key.name in aliases else []
        parser.flag(key.name, help, *also, default=argparse.SUPPRESS, metavar="V", **options)


def train(args: argparse.Namespace, load: Callable[..., Any], run: Callable[..., Any]) -> None:
    """`load` takes the config's source, the flags and the number of ranks."""
    with lasting_imports():
        import torch._dynamo  # noqa: F401 (every optimizer imports it)

        from uniter.engines.launch import launched
        from uniter.errors import EXPECTED_ERRORS

    overrides = {name: value for name, value in vars(args).items() if name != "config"}
    for name in _LISTS:
        if name in overrides and isinstance(overrides[name][0], list):  # given as one JSON list
            overrides[name] = overrides[name][0]
    with launched() as engine:
        try:
            config = load(args.config, overrides, engine.world_size)
        except EXPECTED_ERRORS:
            # Only a failure is shared: a rank that joins late meets the others inside `run`,
            # whose first step answers this one.
            with engine.together():
                raise
        run(config, engine, Path(args.config) if args.config else None)


def _text(text: str) -> str | None:
    return None if text == "null" else text


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _text_or_list(text: str) -> Any:
    return value if isinstance(value := _value(text), list) else text
