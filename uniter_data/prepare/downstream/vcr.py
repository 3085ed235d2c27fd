"""VCR's questions, whose texts mix words with tags of the image's objects."""

from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from uniter_data.datasets.downstream.vcr import CHOICES, check_object_count
from uniter_data.files.captions import CaptionFile
from uniter_data.files.columns import Column, as_name, as_text
from uniter_data.files.lines import Broken
from uniter_data.files.tables import TableRow
from uniter_data.prepare.downstream.annotations import (
    Annotation,
    StoredImages,
    TaskFiles,
    annotation,
    each_once,
    whole_number,
)
from uniter_data.storage.task_dbs import PERSON_TOKENS, VCR_LENGTHS
from uniter_data.vocabulary import Vocabulary

IMAGE_COLUMNS = (Column("id", ("annot_id",)), Column("image", ("img_fn",)))
_TEXTS = ("objects", "question", "answer_choices", "rationale_choices")
_LABELS = ("answer_label", "rationale_label")


def vcr_keys(row: TableRow) -> list[str]:
    """Of its annotated boxes, and of its detected ones."""
    split, stem = as_name(row.values["id"]).partition("-")[0], PurePosixPath(row.text("image")).stem
    return [f"vcr_gt_{split}_{stem}.npz", f"vcr_{split}_{stem}.npz"]


def tagged_words(text: Any, objects: list[str]) -> list[str | int]:
    """Words, and the numbers of people. Any other tag becomes its object's name."""
    words: list[str | int] = []
    for part in text if isinstance(text, list) else [text]:
        if isinstance(part, str):
            words.append(as_text(part))
            continue
        for tag in part if isinstance(part, list) else [part]:
            if type(tag) is not int or not 0 <= tag < len(objects):
                raise ValueError(f"it tags {tag!r}, which is none of its {len(objects)} objects")
            if objects[tag] == "person" and tag >= PERSON_TOKENS:
                raise ValueError(f"it tags a person beyond the limit of {PERSON_TOKENS} objects")
            words.append(tag if objects[tag] == "person" else objects[tag])
    return words


def tagged_ids(texts: list[list[str | int]], vocabulary: Vocabulary) -> list[list[int]]:
    """Of `tagged_words`. A person's token follows the vocabulary."""
    runs = [[list(run) for _, run in groupby(words, type)] for words in texts]
    plain = [" ".join(map(str, run)) for own in runs for run in own if isinstance(run[0], str)]
    encoded = iter(vocabulary.encoder(plain))

    def ids(run: list[Any]) -> list[int]:
        return next(encoded) if isinstance(run[0], str) else [vocabulary.size + n for n in run]

    return [[id_ for run in own for id_ in ids(run)] for own in runs]


class VcrFiles:
    def __init__(self, files: TaskFiles, vocabulary: Vocabulary) -> None:
        texts = (Column(name, (name,)) for name in _TEXTS)
        labels = (Column(name, (name,), required=False) for name in _LABELS)
        self._tables, self._vocabulary = files.tables(*IMAGE_COLUMNS, *texts, *labels), vocabulary
        self._images = [(StoredImages(db), db.is_annotated) for db in files.img_dbs]
        self._lengths: dict[str, tuple[int, int]] = {}

    def open(self) -> CaptionFile:
        first = self._tables[0]
        unlabelled = "; it has no labels, so it is for predicting" * (_LABELS[0] not in first.names)
        description = f"{first.source.description} of VCR's questions{unlabelled}"
        source = CaptionFile.of(description, lambda: each_once(self._tables, self._question))
        return replace(source, side_files=self._side_files)

    def _question(self, row: TableRow) -> Annotation | Broken:
        objects, question, *choices = (row.values[name] for name in _TEXTS)
        if not all(isinstance(each, list) and len(each) == CHOICES for each in choices):
            return Broken(row.where, "it needs a list of four answers, and one of four rationales")
        objects = list(map(as_text, objects)) if isinstance(objects, list) else []
        given = (row.values.get(name) for name in _LABELS)
        targets = [-1 if label in (None, "", -1) else whole_number(label) for label in given]
        if not all(target in range(-1, CHOICES) for target in targets):
            return Broken(row.where, "its labels must be 0 to 3")
        try:
            texts = [tagged_words(text, objects) for text in (question, *choices[0], *choices[1])]
        except ValueError as error:
            return Broken(row.where, str(error))
        asked, *ids = tagged_ids(texts, self._vocabulary)
        answers, rationales = ids[:CHOICES], ids[CHOICES:]
        keys, image = self._keys(row, len(objects))
        found = annotation(
            row,
            image,
            " ".join(word if isinstance(word, str) else f"person_{word}" for word in texts[0]),
            "" if -1 in targets else "answer {}, rationale {}".format(*targets),
            input_ids=asked,
            input_ids_as=answers,
            input_ids_rs=rationales,
            qa_target=targets[0],
            qar_target=targets[1],
            img_fname=keys,
        )
        if isinstance(found, Annotation):
            length = CHOICES * (len(asked) + max(map(len, answers)))
            self._lengths.setdefault(found.id, (length, length + max(map(len, rationales))))
        return found

    def _keys(self, row: TableRow, objects: int) -> tuple[list[str], str]:
        """The pair, and the key that decides whether the row stays: an absent one, or the first."""
        keys, used = vcr_keys(row), []
        for images, is_annotated in self._images:
            if not is_annotated:
                keys[1] = images.find(keys[1], row.text("image"))
            used.append(key := keys[not is_annotated])
            if images.lacks(key):
                return keys, key
            if is_annotated and images.img_db is not None:
                check_object_count(images.img_db, key, objects, row.where)
        return keys, (used or keys)[0] if row.text("image") else ""

    def _side_files(self, ids: Collection[str]) -> dict[str, Any]:
        lengths = {
            name: {id_: self._lengths[id_][place] for id_ in ids}
            for place, name in enumerate(VCR_LENGTHS.values())
        }
        people = [f"person_{number}" for number in range(PERSON_TOKENS)]
        return lengths | {"id2len.json": None, "special_tokens.json": people}
