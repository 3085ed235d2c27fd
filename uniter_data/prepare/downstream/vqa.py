"""Questions with their answers, in one table or joined with VQA's annotations."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from uniter_data.datasets.downstream.vqa import answer_target
from uniter_data.errors import InputError
from uniter_data.prepare.downstream.annotations import (
    annotated,
    each_once,
    under_published_name,
    whole_number,
)
from uniter_data.prepare.downstream.answers import (
    ANSWERS_FILE,
    Speller,
    answers_in,
    read_answers,
    scored_answers,
)
from uniter_data.prepare.entries import Entries, Entry, EntrySource, InputFiles
from uniter_data.readers.cells import parsed
from uniter_data.readers.columns import ID, LABEL, OPTIONAL_IMAGE, TEXT, Column, as_name, plain
from uniter_data.readers.examples import Example
from uniter_data.readers.images import ImageRef
from uniter_data.readers.json_records import json_kind
from uniter_data.readers.json_streams import json_items
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import Broken, Notice
from uniter_data.readers.tables import Table

MIN_COUNT = 9
_COLUMNS = (
    ID.preferring("question_id qa_id", "qid"),
    TEXT.preferring("question", required=False),
    LABEL.preferring("answers direct_answers", "answer", "multiple_choice_answer"),
    Column("scores", ("scores weights answer_scores",), has_flag=False),
    Column("image_id", ("image_id",), has_flag=False),
    OPTIONAL_IMAGE,
)
_KEPT = ("question_type", "answer_type", "multiple_choice_answer")
_COCO_SPLIT = re.compile(r"(train|val|test)(?:-dev)?(201[457])")
_COCO_DIGITS = 12


@dataclass(slots=True)
class _Answers:
    scores: dict[str, float]
    chosen: str
    image_id: str
    kept: dict[str, Any]


class VqaFiles:
    """Without `answers`, the list is made of those that are chosen at least `min_count` times."""

    def __init__(
        self, files: InputFiles, answers: Path | None, min_count: int, image_prefix: str | None
    ) -> None:
        self._files, self._prefix = files, image_prefix
        self._reader = files.reader(*_COLUMNS, uses_all=True)
        self._coco_prefix = lru_cache(maxsize=1)(self._prefix_of)
        tables = list(self._reader.tables())
        if not any(map(_has_questions, tables)):
            raise InputError(
                f"{tables[0].path} has no questions. Name their file beside it, or choose their "
                "column with --text_column."
            )
        self._questions = next(filter(_has_questions, tables))
        for table in tables:
            if "conversations" in map(plain, table.names.get("text", ())):
                raise InputError(
                    f"{table.path} holds conversations, not questions with a short answer each. "
                    "Save them as the columns question and answer."
                )
            if not table.names.keys() & {"text", "label"}:
                raise InputError(f"{table.path} has neither questions nor answers. Leave it out.")
            if not (
                all(map(_has_questions, tables)) or "id" in table.names or table.source.has_keys
            ):
                raise InputError(
                    f"{table.path} has no id column, by which questions and answers are joined. "
                    "Choose one with --id_column."
                )
        self._listed = read_answers(answers) if answers else None
        self._spell = Speller(self._listed)
        self._answers: dict[str, _Answers] = {}
        self._problems = dict(self._read_annotations())  # by where they are
        self._labelled = next((table.path for table in tables if "label" in table.names), None)
        if self._listed is None and self._answers:
            self._listed = self._commonest(min_count)
        self._numbers = {answer: number for number, answer in enumerate(self._listed or ())}

    def open(self) -> EntrySource:
        labels = f"{len(self._numbers):,} answers"
        if not self._answers:
            others = ", ".join(map(repr, self._questions.other_columns[:12]))
            labels = "no answers, so for predicting"
            labels += f" (--label_column can choose among {others})" if others else ""
        listed = {ANSWERS_FILE: self._numbers} if self._numbers else {}
        return EntrySource(
            f"{self._questions}; {labels}", self._events, side_files=lambda _: listed
        )

    def _read_annotations(self) -> Iterator[tuple[str, Broken]]:
        for example in self._reader.events(lambda table: "label" in table.names):
            if isinstance(example, Broken):
                yield example.where, example
            elif isinstance(example, Example):
                try:
                    own = self._answers_of(example)
                except ValueError as error:
                    yield example.where, Broken(example.where, str(error))
                    continue
                if own and self._answers.setdefault(self._id_of(example), own) != own:
                    raise InputError(
                        f"{example.where} answers the question {example.id!r} a second time, and "
                        "otherwise. Remove one."
                    )

    @staticmethod
    def _id_of(example: Example) -> str:
        """Return a question's id, or else its place, as row numbers depend on the tables read."""
        return example.id if example.has("id") or example.table.source.has_keys else example.where

    def _answers_of(self, example: Example) -> _Answers | None:
        value = example.cell("label")
        kept = {name: example.fields[name] for name in _KEPT if name in example.fields}
        is_official = _has_vqas_layout(example.fields, parsed(value))
        spell = partial(self._spell, is_official=is_official)
        if not (scores := scored_answers(answers_in(value, example.cell("scores")), spell)):
            return None
        chosen = kept.get("multiple_choice_answer")
        chosen = spell(chosen) if isinstance(chosen, str) else _best(scores)
        return _Answers(scores, chosen, as_name(example.cell("image_id")), kept)

    def _commonest(self, min_count: int) -> list[str]:
        counts = Counter(each.chosen for each in self._answers.values())
        if not (listed := [answer for answer, count in counts.items() if count >= min_count]):
            raise InputError(
                f"No answer of {self._labelled} is chosen {min_count} times. Pass a list such as "
                f"{ANSWERS_FILE} with --answers, or lower --min_count."
            )
        return listed

    def _events(self) -> Entries:
        problems, answered = dict(self._problems), set[str]()
        unanswered = unlisted = 0

        def read(example: Example) -> Entry | Broken:
            answered.add(id_ := self._id_of(example))
            problem = self._problems.get(example.where)
            return problem or self._question(example, self._answers.get(id_))

        for event in each_once(self._reader.events(_has_questions), read):
            if isinstance(event, Broken):
                problems.pop(event.where, None)
            elif isinstance(event, Entry):
                target = (event.stored or {}).get("target")
                unanswered += target is None
                unlisted += target is not None and not target["labels"]
            yield event
        yield from problems.values()  # of the annotations
        unused = len(self._answers.keys() - answered)
        if answered and unused == len(self._answers) > 0:
            raise InputError(
                f"{self._labelled} answers none of the questions of {self._questions.path}. Name "
                "the two files of one split."
            )
        for count, what in (
            (unused, "annotations have no question, and are not used"),
            (unanswered if self._answers else 0, "questions have no annotation"),
            (unlisted, "questions have no listed answer, and score 0 with this list"),
        ):
            if count:
                yield Notice(f"{count:,} {what}.")

    def _question(self, example: Example, own: _Answers | None) -> Entry | Broken:
        image_id = as_name(example.cell("image_id"))
        example.images = self._images(example, image_id)
        if own is None:
            return annotated(example, None)
        if own.image_id and image_id and own.image_id != image_id:
            problem = f"its annotation is of image {own.image_id}, not {image_id}"
            return Broken(example.where, problem)
        target = answer_target(own.scores, self._numbers)
        return annotated(
            example, _best(own.scores), target=target, scored_answers=own.scores, **own.kept
        )

    def _images(self, example: Example, image_id: str) -> list[ImageRef]:
        """A numbered image may be stored under UNITER's name, its number, or its photograph's."""
        if not example.has("image"):
            raise InputError(
                f"{example.table.path} has no image column. Choose one with --image_column."
            )
        number = whole_number(image_id)
        is_a_name = image_id.startswith("0") and 1 < len(image_id) != _COCO_DIGITS
        if number is None or len(image_id) > _COCO_DIGITS or not example.images:
            return example.images
        (image,), numbered = example.images, f"{number:0{_COCO_DIGITS}}.npz"
        if prefix := self._prefix or self._coco_prefix(example.table.path):
            own = [] if image.name == image_id else [image]
            return [under_published_name(f"{prefix}_{numbered}", *own)]
        if image.name == image_id and not (is_a_name or self._files.has_images):
            raise InputError(
                f"{example.where}: nothing tells which set image {number} is from. Pass --img_db, "
                "or --image_prefix, as in coco_val2014 or vg."
            )
        return [image._replace(other_names=(f"{image_id}.npz", numbered))]

    def _prefix_of(self, path: Path) -> str | None:
        """Find the COCO split, such as coco_val2014, in the file's header or else its name."""
        options, subtype = self._files.options, ""
        if path.is_file():
            file = TextFile(path, options.encoding, options.skip_lines)
            if file.container == "text" and json_kind(file.head()) == "map":
                subtype = str(next(json_items(file, "data_subtype"), ""))
        match = _COCO_SPLIT.search(subtype) or _COCO_SPLIT.search(path.name)
        return match and f"coco_{match[1]}{match[2]}"


def _has_vqas_layout(fields: dict[str, Any], answers: Any) -> bool:
    first = next(iter(answers), None) if isinstance(answers, list) else None
    if "multiple_choice_answer" in fields:
        return bool(fields.keys() & {"answers", "question_type", "answer_type"})
    if not (isinstance(first, dict) and "answer" in first):
        return False
    return "answer_confidence" in first or fields.keys() >= {"question_id", "image_id"}


def _has_questions(table: Table) -> bool:
    return "text" in table.names


def _best(scores: dict[str, float]) -> str:
    return max(scores, key=scores.__getitem__)
