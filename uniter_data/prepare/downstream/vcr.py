"""VCR's questions, whose texts mix words with tags of the image's objects."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from uniter_data.datasets.downstream.vcr import CHOICES, check_object_count
from uniter_data.prepare.downstream.annotations import annotated, described, each_once, whole_number
from uniter_data.prepare.entries import Entry, EntrySource, InputFiles
from uniter_data.prepare.pairing import NamedImages
from uniter_data.readers.cells import parsed
from uniter_data.readers.columns import ID, IMAGE, Column, as_text
from uniter_data.readers.examples import Example
from uniter_data.readers.images import ImageRef
from uniter_data.readers.records import Broken
from uniter_data.storage.task_dbs import PERSON_TOKENS, VCR_LENGTHS
from uniter_data.vocabulary import Vocabulary

IMAGE_COLUMNS = ID.preferring("annot_id", required=True), IMAGE.preferring("img_fn")
_TEXTS = ("objects", "question", "answer_choices", "rationale_choices")
_LABELS = ("answer_label", "rationale_label")


def vcr_keys(example: Example) -> list[str]:
    """Return the keys of a question's annotated boxes, and of its detected ones."""
    split, stem = example.id.partition("-")[0], PurePosixPath(example.images[0].name).stem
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
    """Tokenize results of `tagged_words`. The ids of people come after the vocabulary's."""
    runs = [[list(run) for _, run in groupby(words, type)] for words in texts]
    plain = [" ".join(map(str, run)) for own in runs for run in own if isinstance(run[0], str)]
    encoded = iter(vocabulary.encoder(plain))

    def ids(run: list[Any]) -> list[int]:
        return next(encoded) if isinstance(run[0], str) else [vocabulary.size + n for n in run]

    return [[id_ for run in own for id_ in ids(run)] for own in runs]


class VcrFiles:
    def __init__(self, files: InputFiles, vocabulary: Vocabulary) -> None:
        texts = (Column(name, (name,), required=True, has_flag=False) for name in _TEXTS)
        labels = (Column(name, (name,), has_flag=False) for name in _LABELS)
        self._reader = files.reader(*IMAGE_COLUMNS, *texts, *labels, uses_all=True)
        self._img_dbs, self._vocabulary = files.img_dbs, vocabulary
        self._detected = next(
            (NamedImages(db) for db in files.img_dbs if not db.is_annotated), None
        )
        self._lengths: dict[str, tuple[int, int]] = {}

    def open(self) -> EntrySource:
        return EntrySource(
            described(self._reader, _LABELS[0]),
            lambda: each_once(self._reader.events(), self._question),
            side_files=self._side_files,
        )

    def _question(self, example: Example) -> Entry | Broken:
        if not example.images:
            return Broken(example.where, "it has no image")
        try:
            objects, question, *choices = (parsed(example.cell(name)) for name in _TEXTS)
        except ValueError as error:
            return Broken(example.where, str(error))
        if not all(isinstance(each, list) and len(each) == CHOICES for each in choices):
            return Broken(
                example.where, "it needs a list of four answers, and one of four rationales"
            )
        objects = list(map(as_text, objects)) if isinstance(objects, list) else []
        given = (example.cell(name) for name in _LABELS)
        targets = [-1 if label in (None, "", -1) else whole_number(label) for label in given]
        if not all(target in range(-1, CHOICES) for target in targets):
            return Broken(example.where, "its labels must be 0 to 3")
        try:
            texts = [tagged_words(text, objects) for text in (question, *choices[0], *choices[1])]
        except ValueError as error:
            return Broken(example.where, str(error))
        asked, *ids = tagged_ids(texts, self._vocabulary)
        answers, rationales = ids[:CHOICES], ids[CHOICES:]
        keys, image = self._keys(example, len(objects))
        example.images = [ImageRef(image)]
        example.texts = [" ".join(w if isinstance(w, str) else f"person_{w}" for w in texts[0])]
        found = annotated(
            example,
            None if -1 in targets else "answer {}, rationale {}".format(*targets),
            input_ids=asked,
            input_ids_as=answers,
            input_ids_rs=rationales,
            qa_target=targets[0],
            qar_target=targets[1],
            img_fname=keys,
        )
        if isinstance(found, Entry):
            length = CHOICES * (len(asked) + max(map(len, answers)))
            self._lengths.setdefault(example.id, (length, length + max(map(len, rationales))))
        return found

    def _keys(self, example: Example, objects: int) -> tuple[list[str], str]:
        """Return the pair of keys, and the one to look up: an absent one, or else the first."""
        keys, used = vcr_keys(example), []
        if self._detected:
            image = ImageRef(keys[1], other_names=(example.images[0].name,))
            keys[1] = self._detected.find(image) or keys[1]
        for img_db in self._img_dbs:
            used.append(key := keys[0 if img_db.is_annotated else 1])
            if key not in img_db:
                return keys, key
            if img_db.is_annotated:
                check_object_count(img_db, key, objects, example.where)
        return keys, (used or keys)[0]

    def _side_files(self, ids: Iterable[str]) -> dict[str, Any]:
        lengths = {
            name: {id_: self._lengths[id_][place] for id_ in ids}
            for place, name in enumerate(VCR_LENGTHS.values())
        }
        people = [f"person_{number}" for number in range(PERSON_TOKENS)]
        return lengths | {"id2len.json": None, "special_tokens.json": people}
