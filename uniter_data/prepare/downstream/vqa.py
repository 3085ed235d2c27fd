"""VQA's questions, joined with their annotations."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.captions import CaptionEvents, CaptionFile
from uniter_data.files.cells import texts_in
from uniter_data.files.columns import Column, as_name, cell
from uniter_data.files.json_streams import json_items
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside, Notice
from uniter_data.files.tables import Table, TableRow, json_kind
from uniter_data.prepare.downstream.annotations import (
    PHOTOGRAPH,
    Annotation,
    TaskFiles,
    annotation,
    each_once,
    whole_number,
)
from uniter_data.prepare.downstream.answers import (
    ANSWERS_FILE,
    normalise_answer,
    read_answers,
    scored_answers,
)

MIN_COUNT = 9
_COLUMNS = (
    Column("id", ("question_id qa_id",), "--id_column"),
    Column("text", ("question",), "--text_column", required=False, is_text=True),
    Column("label", ("answers", "answer", "multiple_choice_answer"), "--label_column", False),
    Column("image_id", ("image_id",), required=False),
    PHOTOGRAPH,
)
_KEPT = ("question_type", "answer_type", "multiple_choice_answer")
_COCO_SPLIT = re.compile(r"(train|val|test)(?:-dev)?(201[457])")


@dataclass(slots=True)
class _Answers:
    scores: dict[str, float]
    image_id: str
    kept: dict[str, Any]


class VqaFiles:
    """Without `answers`, the list is made of those that are chosen at least `min_count` times."""

    def __init__(
        self, files: TaskFiles, answers: Path | None, min_count: int, image_prefix: str | None
    ) -> None:
        self._files, self._prefix, tables = files, image_prefix, files.tables(*_COLUMNS)
        self._questions = [table for table in tables if "text" in table.names]
        self._annotations = [table for table in tables if "label" in table.names]
        for table in tables:
            if not table.names.keys() & {"text", "label"}:
                raise InputError(f"{table.file} has neither questions nor answers. Leave it out.")
        if not self._questions:
            raise InputError(f"{tables[0].file} has no questions. Name their file beside it.")
        self._listed = read_answers(answers) if answers else None
        self._answers: dict[str, _Answers] = {}
        self._problems = list(self._read_annotations())
        if self._listed is None and self._answers:
            self._listed = self._commonest(min_count)
        self._numbers = {answer: number for number, answer in enumerate(self._listed or ())}

    def open(self) -> CaptionFile:
        labels = (
            f"{len(self._numbers):,} answers" if self._answers else "no answers, so for predicting"
        )
        source = CaptionFile.of(f"{self._questions[0]}; {labels}", self._events)
        listed = {ANSWERS_FILE: self._numbers} if self._numbers else {}
        return replace(source, side_files=lambda ids: listed)

    def _read_annotations(self) -> Iterator[Aside]:
        for row in (row for table in self._annotations for row in table):
            if isinstance(row, Broken):
                yield row
            elif given := _answers_in(row.values["label"]):
                kept = {name: row.fields[name] for name in _KEPT if name in row.fields}
                image_id, id_ = (as_name(row.values.get(role)) for role in ("image_id", "id"))
                own = _Answers(scored_answers(given), image_id, kept)
                if self._answers.setdefault(id_, own) != own:
                    raise InputError(
                        f"{row.where} answers the question {id_!r} a second time, and otherwise. "
                        "Remove one."
                    )

    def _commonest(self, min_count: int) -> list[str]:
        counts = Counter(
            normalise_answer(chosen)
            if isinstance(chosen := each.kept.get("multiple_choice_answer"), str)
            else max(each.scores, key=each.scores.__getitem__)
            for each in self._answers.values()
        )
        if not (listed := [answer for answer, count in counts.items() if count >= min_count]):
            raise InputError(
                f"No answer of {self._annotations[0].file} is chosen {min_count} times. Pass a "
                f"list such as {ANSWERS_FILE} with --answers, or lower --min_count."
            )
        return listed

    def _events(self) -> CaptionEvents:
        yield from self._problems
        questions = answered = unlisted = 0
        for table in self._questions:
            prefix = self._prefix or _coco_prefix(table)
            for event in each_once([table], lambda row: self._question(row, prefix)):  # noqa: B023
                if isinstance(event, Annotation):
                    own = self._answers.get(event.id)
                    questions, answered = questions + 1, answered + (own is not None)
                    unlisted += own is not None and self._numbers.keys().isdisjoint(own.scores)
                yield event
        if self._answers and questions and not answered:
            raise InputError(
                f"{self._annotations[0].file} answers none of the questions of "
                f"{self._questions[0].file}. Name the two files of one split."
            )
        for count, what in (
            (len(self._answers) - answered, "annotations have no question, and are not used"),
            (questions - answered if answered else 0, "questions have no annotation"),
            (unlisted, "questions have no listed answer, and score 0 with this list"),
        ):
            yield from [Notice(f"{count:,} {what}.")] * (count > 0)

    def _question(self, row: TableRow, prefix: str | None) -> Annotation | Broken:
        named, image_id = row.text("image"), as_name(row.values.get("image_id"))
        number = whole_number(image_id)
        if number is not None and not (prefix or named or self._files.img_dbs):
            raise InputError(
                f"{row.where}: nothing tells which set image {number} is from. Pass --img_db, or "
                "--image_prefix, as in coco_val2014 or vg."
            )
        published = f"{prefix}_{number:012}.npz" if prefix and number is not None else ""
        numbered = image_id if number is None else f"{number:012}.npz"
        image = self._files.images.find(published, named, "" if published else numbered)
        if (own := self._answers.get(as_name(row.values["id"]))) is None:
            return annotation(row, image, row.values["text"])
        if own.image_id and image_id and own.image_id != image_id:
            return Broken(row.where, f"its annotation is of image {own.image_id}, not {image_id}")
        known = {self._numbers[a]: score for a, score in own.scores.items() if a in self._numbers}
        return annotation(
            row,
            image,
            row.values["text"],
            max(own.scores, key=own.scores.__getitem__),
            target={"labels": list(known), "scores": list(known.values())},
            scored_answers=own.scores,
            **own.kept,
        )


def _answers_in(value: Any) -> list[str]:
    listed = value if isinstance(value, list) else texts_in(value)
    given = (cell(item, "answer") if isinstance(item, dict) else item for item in listed)
    return [a if isinstance(a, str) else as_name(a) for a in given if a not in (None, "")]


def _coco_prefix(table: Table) -> str | None:
    """From the file's header, or else its name."""
    file, subtype = table.file, ""
    assert isinstance(file, TextFile)
    if file.container == "text" and json_kind(file.head()) == "map":
        subtype = str(next(json_items(file, "data_subtype"), ""))
    match = _COCO_SPLIT.search(subtype) or _COCO_SPLIT.search(file.path.name)
    return match and f"coco_{match[1]}{match[2]}"
