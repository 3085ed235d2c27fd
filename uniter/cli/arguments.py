"""Flags that work with `_` and with `-`, and mistakes that get one line."""

import argparse
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, cast, get_args, get_origin

from uniter.config.schema import Count
from uniter.paths import expand_path

Options = TypeVar("Options")


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})
        self.flag_names: list[str] = []
        self.register("type", Path, _path)

    def flag(self, name: str, help: str, *aliases: str, **options: Any) -> None:
        self.flag_names.append(f"--{name}")
        if options.get("default") not in (None, False, [], argparse.SUPPRESS):
            help += f" (default: {options['default']})"
        spellings = dict.fromkeys(
            f"--{alias.replace('_', dash)}" for alias in (name, *aliases) for dash in "_-"
        )
        self.add_argument(*spellings, help=help.replace("%", "%%"), **options)

    def flags_of(self, schema: type, *only: str) -> None:
        """Add a flag for each field of a dataclass, or `only` for these."""
        for key in fields(schema):
            if key.name in only or not only:
                self.flag(key.name, key.metadata["help"], **_flag_options(key))

    def writing_flags(self, can_append: bool) -> None:
        self.flag("strict", "stop at the first broken row or file", action="store_true")
        self.flag("overwrite", "replace an existing database", action="store_true")
        if can_append:
            help = "add to the database, with the settings that it records"
            self.flag("append", help, action="store_true")

    def error(self, message: str) -> NoReturn:
        from uniter.terminal import say_error

        stop = "" if message.endswith((".", "?")) else "."
        say_error(f"{message}{stop} See `{self.prog} --help`.")
        raise SystemExit(2)


def _path(text: str) -> Path:
    try:
        return Path(expand_path(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _flag_options(key: Field) -> dict[str, Any]:
    kind: Any = key.type
    if kind is bool:
        return {"action": "store_true"}
    options: dict[str, Any] = {"default": key.default}
    if key.default is MISSING:
        factory = key.default_factory
        options = {"required": True} if factory is MISSING else {"default": factory()}
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is list:
        options["nargs"], (kind,) = "+", get_args(kind)
    if get_origin(kind) is Literal:
        return options | {"type": str.lower, "choices": get_args(kind)}
    return options | {"type": positive if kind == Count else kind}


def options_from(args: argparse.Namespace, schema: type[Options], **given: Any) -> Options:
    """Build a dataclass. A field that is not `given` takes the flag of its name, if any."""
    names = {key.name for key in fields(cast(Any, schema))}
    return schema(**{name: value for name, value in vars(args).items() if name in names} | given)
