"""`score`: a file of sentences, or of captions and foils, to a file of their scores."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from toolz import partition_all

from uniter.inference.model import SENTENCES_AT_ONCE
from uniter.inference.runner import Runner, Sentence, naming
from uniter.inference.scoring import score_sentences
from uniter.terminal import ProgressBar, say, say_table, warn
from uniter_data import InputError
from uniter_data.files.columns import IMAGE_COLUMN
from uniter_data.files.lines import TextFile
from uniter_data.files.tables import Column, NoHeaderError, Table, TableRow
from uniter_data.prepare.skipping import Skipper
from uniter_data.storage.ownership import check_holds_no_input
from uniter_data.storage.staging import staged_file

_TEXT = Column("text", ("text", "caption", "sentence"), "--text_column", is_text=True)
_PAIR = [Column("caption", ("caption",), is_text=True), Column("foil", ("foil",), is_text=True)]
_ID = Column("id", ("id", "key"), required=False)
_VALID_VOTES = 2  # of VALSE's three annotators


def open_sentences(
    file: TextFile, text_column: str | None, image_column: str | None, delimiter: str | None
) -> Table:
    image = _image_column(image_column)
    if text_column is None:
        try:
            return Table(file, [*_PAIR, image], delimiter)
        except NoHeaderError:
            pass
    return Table(file, [_TEXT.called(text_column), image], delimiter)


def open_texts(
    file: TextFile, text_column: str | None, image_column: str | None, delimiter: str | None
) -> Table:
    return Table(file, [_TEXT.called(text_column), _image_column(image_column), _ID], delimiter)


def _image_column(chosen: str | None) -> Column:
    names = tuple(name for name in IMAGE_COLUMN.names if name != "key")  # here, a row's own id
    return replace(IMAGE_COLUMN, names=names, required=False).called(chosen)


def check_output(output: Path, source: Path | None, *other_inputs: str | Path | None) -> None:
    if output.is_dir() or (source is not None and output.resolve() == source.resolve()):
        raise InputError(f"--output {output} is a folder or the input itself. Name a new file.")
    check_holds_no_input(output, other_inputs)
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InputError(f"--output {output}: the output is JSON Lines. Name a .jsonl file.")


def score_file(runner: Runner, table: Table, output: Path, method: str) -> None:
    has_foils = "foil" in table.names
    tally: Counter[str] = Counter()
    with (
        staged_file(output) as path,
        path.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ProgressBar("scoring", None) as bar,
    ):
        for rows in partition_all(SENTENCES_AT_ONCE, _valid_rows(table, tally)):
            added = (
                _foil_scores(runner, rows, method) if has_foils else _scores(runner, rows, method)
            )
            for row, fields in zip(rows, added):
                file.write(json.dumps(row.fields | fields, ensure_ascii=False, default=str) + "\n")
                tally["rows"] += 1
                for name in ("wins", "blind_wins"):
                    tally[name] += fields.get(name, False)
                    tally[f"{name} of"] += name in fields
            bar.advance(len(rows))
        if not tally["rows"]:
            raise InputError(f"{table.file} has no rows to score. Name another file.")
    if tally["invalid"]:
        say(f"{tally['invalid']:,} items with mturk.caption below {_VALID_VOTES} are left out.")
    if has_foils:
        say_table(
            ["", "pairs", "the true caption wins"],
            [
                [title, f"{total:,}", f"{tally[name] / total:.1%}"]
                for title, name in (("with the image", "wins"), ("blind", "blind_wins"))
                if (total := tally[f"{name} of"])
            ],
        )
    say(f"Wrote {tally['rows']:,} lines to {output}.")


def table_rows(table: Table) -> Iterator[TableRow]:
    """A broken row is an error."""
    skipper = Skipper(warn, strict=True)
    for row in table.events():
        if not isinstance(row, TableRow):
            skipper.take(row)
            continue
        if isinstance(row.values.get("image"), bytes | dict | list):
            raise InputError(
                f"{row.where}: its image is not a name. Choose a column of file names or keys with "
                "--image_column."
            )
        yield row


def _valid_rows(table: Table, tally: Counter[str]) -> Iterator[TableRow]:
    for row in table_rows(table):
        mturk = row.fields.get("mturk")
        votes = mturk.get("caption") if isinstance(mturk, dict) else None
        if isinstance(votes, int | float) and votes < _VALID_VOTES:
            tally["invalid"] += 1
        else:
            yield row


def _sentences(runner: Runner, rows: Sequence[TableRow], role: str) -> list[Sentence]:
    sentences = []
    for row in rows:
        with naming(row.where):
            sentences.append(runner.sentence(row.text(role), row.text("image") or None))
    return sentences


def _scores(runner: Runner, rows: Sequence[TableRow], method: str) -> list[dict[str, Any]]:
    return list(map(asdict, score_sentences(runner, _sentences(runner, rows, "text"), method)))


def _foil_scores(runner: Runner, rows: Sequence[TableRow], method: str) -> list[dict[str, Any]]:
    added: list[dict[str, Any]] = [{} for _ in rows]
    for role in ("caption", "foil"):
        sentences = dict(enumerate(_sentences(runner, rows, role)))
        sighted = {n: sentence for n, sentence in sentences.items() if sentence.regions is not None}
        blind = {n: replace(sentence, regions=None) for n, sentence in sentences.items()}
        for prefix, chosen in (("", sighted), ("blind_", blind)):
            for number, score in zip(
                chosen, score_sentences(runner, list(chosen.values()), method)
            ):
                fields = added[number]
                fields[f"{prefix}{role}_pll"] = score.pll
                if role == "foil":
                    fields[f"{prefix}wins"] = fields[f"{prefix}caption_pll"] > score.pll
    return added
