"""`score`: a file of sentences, or of captions and foils, to a file of their scores."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from toolz import partition_all

from uniter.inference.model import SENTENCES_AT_ONCE
from uniter.inference.results import Score
from uniter.inference.runner import Runner, Sentence, naming
from uniter.inference.scoring import score_sentences
from uniter.outputs import staged_text
from uniter.terminal import ProgressBar, say, say_table, warn
from uniter_data import InputError
from uniter_data.readers.cells import parsed, texts_in
from uniter_data.readers.columns import IMAGE, OPTIONAL_IMAGE, TEXT, Column, as_text, cell
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.images import ImageRef, holds_photographs
from uniter_data.readers.lines import HEAD_LINES
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.tables import NoHeaderError

_TEXT = TEXT.preferring(
    "text", "caption", "sentence", "true_caption positive_caption sentence_good", takes_several=True
)
_FOIL = Column(
    "foil", ("foil", "negative_caption false_caption neg_caption sentence_bad"), is_text=True
)
_VALID_VOTES = 2  # of VALSE's three annotators
_WINOGROUND = ("text", "image", "group")


def open_sentences(path: Path, options: ReadOptions, needs_images: bool) -> ExampleReader:
    image = replace(IMAGE if needs_images else OPTIONAL_IMAGE, takes_several=True)

    def opened(*texts: Column) -> ExampleReader:
        return ExampleReader([path], [*texts, image], options, with_content=True)

    try:
        if options.columns.get("text") and not options.columns.get("foil"):
            return opened(_TEXT)
        reader = opened(_TEXT, _FOIL)
    except NoHeaderError as error:
        raise InputError(f"{error} False captions are chosen with --foil_column.") from None
    if "foil" in reader.first.names:
        return opened(_TEXT.preferring("caption", noun="caption"), _FOIL)
    if not options.columns.get("foil"):
        _check_no_foil_is_unused(reader)
    return reader


def _check_no_foil_is_unused(reader: ExampleReader) -> None:
    table = reader.first
    first, *series = table.names["text"]
    if series and any(len(row.images) == 2 for row in islice(reader.examples(), HEAD_LINES)):
        return
    for second in series + table.unread_text_columns():
        own, other = shlex.quote(first), shlex.quote(second)
        raise InputError(
            f"{table.path} has sentences in both {first!r} and {second!r}. Pass --text_column "
            f"{own} --foil_column {other} to compare them, or --text_column alone to score one."
        )


def score_file(runner: Runner, reader: ExampleReader, output: Path, method: str) -> None:
    tally: Counter[str] = Counter()
    with staged_text(output) as file, ProgressBar("scoring", None) as bar:
        questions = (each for row in _valid_rows(reader, tally) for each in _questions(runner, row))
        for chunk in partition_all(SENTENCES_AT_ONCE, questions):
            sentences = [sentence for each in chunk for sentence in each.sentences.values()]
            scores = iter(score_sentences(runner, sentences, method))
            for question in chunk:
                added = question.answer(dict(zip(question.sentences, scores)))
                line = json.dumps(question.fields | added, ensure_ascii=False, default=str)
                file.write(line + "\n")
                tally["lines"] += 1
                for name in filter(lambda name: name.endswith("wins"), added):
                    tally[name] += added[name]
                    tally[f"{name} of"] += 1
            bar.advance(len(chunk))
        if not tally["lines"]:
            raise InputError(f"{reader.first.path} has no rows to score. Name another file.")
    _say_shares(tally)
    say(f"Wrote {tally['lines']:,} lines to {output}.")


def _say_shares(tally: Counter[str]) -> None:
    if tally["invalid"]:
        say(f"{tally['invalid']:,} items with mturk.caption below {_VALID_VOTES} are left out.")
    pairs = [
        [title, f"{total:,}", f"{tally[name] / total:.1%}"]
        for title, name in (("with the image", "wins"), ("blind", "blind_wins"))
        if (total := tally[f"{name} of"])
    ]
    if pairs:
        say_table(["", "pairs", "the true caption wins"], pairs)
    if total := tally["group_wins of"]:
        shares = [f"{tally[f'{name}_wins'] / total:.1%}" for name in _WINOGROUND]
        say_table(
            ["", "rows", *(f"{name} score" for name in _WINOGROUND)],
            [["model", f"{total:,}", *shares], ["chance", "", "25.0%", "25.0%", "16.7%"]],
        )


def _valid_rows(reader: ExampleReader, tally: Counter[str]) -> Iterator[Example]:
    for row in reader.examples(warn):
        mturk = parsed(row.fields.get("mturk"))
        votes = mturk.get("caption") if isinstance(mturk, dict) else None
        if isinstance(votes, int | float) and votes < _VALID_VOTES:
            tally["invalid"] += 1
        else:
            yield row


@dataclass
class _Question:
    """One line of the output: the sentences to score, and a function from scores to fields."""

    fields: dict[str, Any]
    sentences: dict[str, Sentence]
    answer: Callable[[dict[str, Score]], dict[str, Any]]


def _questions(runner: Runner, row: Example) -> list[_Question]:
    fields, texts = _input_fields(row), row.texts or [""]
    with naming(row.where):
        foils = _foils(row)
        if len(row.images) == len(texts + foils) == 2:
            sentences = {
                f"caption_{c}_image_{i}": runner.sentence(text, image)
                for c, text in enumerate(texts + foils)
                for i, image in enumerate(row.images)
            }
            return [_Question(fields, sentences, _winoground)]
        if len(row.images) > 1:
            raise InputError(
                f"it has {len(row.images)} images, and a sentence is scored with one, or two "
                "sentences with two. Choose with --image_column."
            )
        image, questions = next(iter(row.images), None), []
        for text in texts:
            own = fields | ({"text": text} if len(texts) > 1 else {})
            sentences = {"caption": runner.sentence(text, image)}
            if not foils:
                questions.append(_Question(own, sentences, lambda s: asdict(s["caption"])))
            for foil in foils:
                pair = sentences | {"foil": runner.sentence(foil, image)}
                blind = {f"blind_{name}": replace(s, regions=None) for name, s in pair.items()}
                sighted = {} if pair["foil"].regions is None else pair
                shown = own | ({"foil": foil} if len(foils) > 1 else {})
                questions.append(_Question(shown, sighted | blind, _against_foil))
    return questions


def _input_fields(row: Example) -> dict[str, Any]:
    """Return the row's fields, with each photograph replaced by its name."""

    def named(value: Any) -> Any:
        if isinstance(value, ImageRef):
            return value.key or value.name
        if isinstance(value, list):
            return list(map(named, value))
        return next(names, None) if holds_photographs(value) else value

    names = (image.name for image in row.images)
    return {name: named(value) for name, value in row.fields.items()}


def _foils(row: Example) -> list[str]:
    """Return a row's false captions, from one column or several. A cell may hold a list."""
    if not (columns := row.table.names.get("foil")):
        return []
    try:
        cells = (texts_in(cell(row.fields, name)) for name in columns)
        foils = [text for found in cells for text in map(as_text, found) if text]
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if not foils:
        raise InputError(f"{columns[0]!r} holds no sentence. Fill it in, or check --foil_column.")
    return foils


def _against_foil(scores: dict[str, Score]) -> dict[str, Any]:
    added: dict[str, Any] = {f"{name}_pll": score.pll for name, score in scores.items()}
    for prefix in ("", "blind_"):
        if f"{prefix}foil" in scores:
            added[f"{prefix}wins"] = scores[f"{prefix}caption"].pll > scores[f"{prefix}foil"].pll
    return added


def _winoground(scores: dict[str, Score]) -> dict[str, Any]:
    """Thrush et al. (2022). Each image must prefer its own caption, and each caption its image."""
    (own_0, crossed_0), (crossed_1, own_1) = partition_all(2, (s.pll for s in scores.values()))
    text, image = own_0 > crossed_1 and own_1 > crossed_0, own_0 > crossed_0 and own_1 > crossed_1
    wins = {"text_wins": text, "image_wins": image, "group_wins": text and image}
    return {f"{name}_pll": score.pll for name, score in scores.items()} | wins
