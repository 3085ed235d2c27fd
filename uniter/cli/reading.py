"""The flags of the one reader of examples, for every command that reads rows."""

import argparse
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, natural, options_from

if TYPE_CHECKING:
    from uniter_data.readers.options import ReadOptions

_FORMATS = ["coco", "karpathy", "flickr", "cc", "vg", "table", "csv", "tsv", "jsonl"]
_ROLES = {
    "id": "the column of ids",
    "text": "the column of text, or several as in a,b",
    "image": "the column that names or holds the images, or several as in a,b",
    "label": "the column of labels, or several of 0 and 1 as in a,b",
    "foil": "the column of false captions",
    "phrase": "the column of phrases, each a part of its row's text",
    "boxes": "the column of a phrase's boxes, each x1, y1, x2, y2",
    "group": "with --val_fraction: rows with one value here stay on one side",
    "source": "for seq2seq (default: X)",
    "target": "for seq2seq (default: y)",
}


def add_column_flags(parser: Parser, *roles: str) -> None:
    for role in roles:
        aliases = ["caption_column"] if role == "text" else []
        parser.flag(f"{role}_column", _ROLES[role], *aliases, action="append", metavar="NAME")
    if "image" in roles:
        help = "name the photographs in shards by a hash, where their names repeat"
        parser.flag("key_by_content", help, action="store_true")


def add_reader_flags(parser: Parser, *roles: str, format_flag: str = "format") -> None:
    add_column_flags(parser, *roles)
    parser.flag("delimiter", "of a table, such as ; or tab", type=_delimiter)
    parser.flag("encoding", "of a table", default="utf-8")
    parser.flag("sheet", "of a workbook that has several")
    parser.flag("skip_lines", "pass over so many lines at a table's top", type=natural, default=0)
    if "image" in roles:
        parser.flag(
            format_flag,
            "default: recognised by content",
            dest="input_format",
            type=str.lower,
            choices=_FORMATS,
        )
        parser.flag("first_row", "of images that go by row number (default: 0)", type=natural)
        parser.flag("empty_rows", "whether they take a row number", choices=["skip", "count"])
        parser.flag(
            "caption_lines", "in a .txt: one caption, or each line", choices=["one", "each"]
        )


def read_options(args: argparse.Namespace) -> "ReadOptions":
    from uniter_data.readers.options import ReadOptions

    columns = {role: names for role in _ROLES if (names := getattr(args, f"{role}_column", None))}
    return options_from(
        args, ReadOptions, columns=columns, format=getattr(args, "input_format", None)
    )


def _delimiter(text: str) -> str:
    text = "\t" if text.lower() in ("tab", "\\t") else text
    if len(text) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one character")
    return text
