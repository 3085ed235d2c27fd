"""Flags that work with `_` and with `-`, and mistakes that get one line."""

import argparse
from pathlib import Path
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})
        self.flag_names: list[str] = []

    def flag(self, name: str, help: str, *aliases: str, **options: Any) -> None:
        self.flag_names.append(f"--{name}")
        if options.get("default") not in (None, False, argparse.SUPPRESS):
            help += f" (default: {options['default']})"
        spellings = dict.fromkeys(
            f"--{alias.replace('_', dash)}" for alias in (name, *aliases) for dash in "_-"
        )
        self.add_argument(*spellings, help=help.replace("%", "%%"), **options)

    def checkpoint_flags(self, several: bool = False) -> None:
        help = "a run folder, a checkpoint's folder or a .pt file" + "; one for each seed" * several
        self.flag("checkpoint", help, required=True, nargs="+" if several else None)
        self.flag("model_config", "for a .pt file: a BERT config file, or a size such as base")

    def evaluation_flags(self) -> None:
        self.flag("output_dir", "where the results go", type=Path, required=True)
        self.flag("batch_size", "tokens in a batch", "val_batch_size", type=positive, default=10240)
        precisions = ["auto", "fp32", "bf16", "fp16"]
        self.flag("precision", "of the forward pass", choices=precisions, default="fp32")
        self.flag("n_workers", "loader processes per rank", type=int, default=4)
        self.region_flags()

    def table_flags(self) -> None:
        self.flag("delimiter", "of a table, such as ; or tab", "sep", type=_delimiter)
        self.flag("encoding", "of a table", default="utf-8")
        self.flag("sheet", "of a workbook that has several")
        self.flag("skip_lines", "pass over so many lines at a table's top", type=natural, default=0)

    def key_flags(self) -> None:
        self.flag("image_column", "the column that names or holds the images")
        self.flag(
            "key_by_content",
            "name the photographs in shards by a hash, where their names repeat",
            action="store_true",
        )

    def writing_flags(self) -> None:
        self.flag("strict", "stop at the first broken row or file", action="store_true")
        self.flag("overwrite", "replace an existing database", action="store_true")

    def region_flags(self) -> None:
        self.flag("conf_th", "region confidence threshold; -1 for a fixed number", type=float)
        self.flag("max_bb", "most regions of an image", type=positive)
        self.flag("min_bb", "fewest regions of an image", type=int)
        self.flag("num_bb", "regions of an image when conf_th is -1", type=positive)
        self.flag("compressed_db", "use the _compressed layout", action="store_true", default=None)

    def error(self, message: str) -> NoReturn:
        from uniter.terminal import say_error

        stop = "" if message.endswith((".", "?")) else "."
        say_error(f"{message}{stop} See `{self.prog} --help`.")
        raise SystemExit(2)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _delimiter(text: str) -> str:
    text = "\t" if text.lower() in ("tab", "\\t") else text
    if len(text) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one character")
    return text


def region_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of DetectFeatLmdb that the user chose."""
    chosen = {name: getattr(args, name) for name in ("conf_th", "max_bb", "min_bb", "num_bb")}
    chosen["compress"] = args.compressed_db
    return {name: value for name, value in chosen.items() if value is not None}


def evaluation_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of an EvaluationJob."""
    names = "checkpoint model_config txt_db img_db output_dir batch_size precision n_workers"
    return {name: getattr(args, name) for name in names.split()} | {
        "region_options": region_options(args)
    }
