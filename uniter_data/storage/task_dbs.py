"""The text databases of referring expressions and VCR, whose side files are their own."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.storage.json_files import read_json
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.text_db import TxtTokLmdb, keys_in

PERSON_TOKENS = 81
VCR_LENGTHS = {"qa": "id2len_qa.json", "qar": "id2len_qar.json"}
_SEGMENT_TYPES = np.array([0, 2, 3])  # question, answer, rationale
# UNITER's own databases do not say what they are for, but their records do.
_TELLING_FIELDS = {
    "annot_id": "vcr",
    "ann_id": "referring",
    "identifier": "nlvr2",
    "sentence2": "ve",
    "question_id": "vqa",
}


def annotated_key(image_id: int) -> str:
    return f"visual_grounding_coco_gt_{image_id:012}.npz"


def detected_key(image_id: int) -> str:
    return f"visual_grounding_det_coco_{image_id:012}.npz"


def task_of(txt_db: TxtTokLmdb) -> str | None:
    """Return the name of the task that a database was made for, or None for captions."""
    if "format_version" in txt_db.meta:
        return txt_db.meta.get("task", {}).get("name")
    record = txt_db[txt_db.caption_ids[0]] if len(txt_db) else {}
    return next((task for name, task in _TELLING_FIELDS.items() if name in record), None)


def index_pairs(txt_db: TxtTokLmdb) -> tuple[StringTable, np.ndarray]:
    """Return `image_sets`, after checking that each example names two images."""
    pairs, pair_of = txt_db.image_sets
    for number, keys in enumerate(map(keys_in, pairs)):
        if len(keys) != 2:
            id_ = txt_db.caption_ids[int((pair_of == number).argmax())]
            raise InputError(
                f"{txt_db.db_dir}: example {id_!r} names {keys!r}, not a pair of images. Make the "
                "database with `uniter prepare-task`."
            )
    return pairs, pair_of


class ReTxtTokLmdb(TxtTokLmdb):
    """Referring expressions, in the order of refs.json. `images` is images.json by id."""

    def __init__(self, db_dir: str | os.PathLike[str], max_txt_len: int = 120) -> None:
        super().__init__(db_dir, max_txt_len)
        try:
            self.images = {image["id"]: image for image in self._listed("images.json")}
            self._image_of_sentence = {
                str(sent_id): self.images[ref["image_id"]]["id"]
                for ref in self._listed("refs.json")
                for sent_id in ref["sent_ids"]
            }
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{db_dir}: refs.json and images.json do not agree ({error!r}). Rebuild the "
                "database."
            ) from None
        lens = dict(zip(self.caption_ids, self.caption_lens))
        self.caption_ids = StringTable(id_ for id_ in self._image_of_sentence if id_ in lens)
        self.caption_lens = np.array([lens[id_] for id_ in self.caption_ids], np.int32)

    def _listed(self, name: str) -> list[dict[str, Any]]:
        if not (self.db_dir / name).is_file():
            raise InputError(
                f"{self.db_dir} is no database of referring expressions: {name} is missing. Make "
                "one with `uniter prepare-task referring`."
            )
        return read_json(self.db_dir / name)

    def image_of(self, index: int) -> dict[str, Any]:
        return self.image_of_sentence(self.caption_ids[index])

    def image_of_sentence(self, id_: str) -> dict[str, Any]:
        return self.images[self._image_of_sentence[id_]]

    def _image_keys(self) -> Iterator[str]:
        return (annotated_key(self._image_of_sentence[id_]) for id_ in self.caption_ids)


class VcrTxtTokLmdb(TxtTokLmdb):
    """VCR's questions. A length is that of all four choices, as its side files count it."""

    extra_words, text_types = PERSON_TOKENS, 4

    def __init__(
        self, db_dir: str | os.PathLike[str], max_txt_len: int = 120, task: str = "qa,qar"
    ) -> None:
        if task not in ("qa", "qar", "qa,qar"):
            raise ValueError(f"task must be 'qa', 'qar' or 'qa,qar', not {task!r}")
        self.task, self.lengths_file = task, VCR_LENGTHS[task.split(",")[-1]]
        if (Path(db_dir) / "id2len.json").exists() and not is_vcr(db_dir):
            raise InputError(
                f"{db_dir} is no database for vcr. Make one with `uniter prepare-task vcr`."
            )
        super().__init__(db_dir, max_txt_len)

    def tokens(self, index: int) -> list[int]:
        """Return the ids of the question, without its choices."""
        return self[self.caption_ids[index]]["input_ids"]

    def choices(self, id_: str) -> dict[str, Any]:
        """Return a question's record, after checking its choices and targets."""
        record = self[id_]
        lists = [record.get(name) for name in ("input_ids_as", "input_ids_rs")]
        targets = [record.setdefault(name, -1) for name in ("qa_target", "qar_target")]
        are_four = all(isinstance(each, list) and len(each) == 4 for each in lists)
        if not are_four or not all(target in range(-1, 4) for target in targets):
            raise InputError(
                f"{self.db_dir}: question {id_!r} needs four answers and four rationales, and "
                "targets among them. Rebuild the database."
            )
        return record

    @cached_property
    def image_index(self) -> tuple[StringTable, np.ndarray]:
        return index_pairs(self)


class VcrTrueChoices(VcrTxtTokLmdb):
    """For VCR's second pretraining: a text is the question, true answer and true rationale."""

    def __init__(self, db_dir: str | os.PathLike[str], max_txt_len: int = 120) -> None:
        super().__init__(db_dir, max_txt_len)
        self.caption_lens = np.array([len(self.tokens(n)) for n in range(len(self))], np.int32)

    def tokens(self, index: int) -> list[int]:
        record = self.choices(self.caption_ids[index])
        if min(record["qa_target"], record["qar_target"]) < 0:
            raise InputError(
                f"{self.db_dir} has no labels, and pretraining reads the true choices. Name a "
                "database that has them."
            )
        answer = record["input_ids_as"][record["qa_target"]]
        rationale = record["input_ids_rs"][record["qar_target"]]
        return [*record["input_ids"], self.sep, *answer, self.sep, *rationale]

    def row_extras(self, input_ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return the token types. Each SEP has the type of the text before it."""
        is_sep = input_ids == self.sep
        return {"token_types": _SEGMENT_TYPES[(is_sep.cumsum() - is_sep).clip(max=2)]}


def choice_types(*lens: int) -> np.ndarray:
    """Return the token types of CLS question SEP answer SEP [rationale SEP], given the lengths."""
    return np.repeat(_SEGMENT_TYPES[: len(lens)], [*(n + 1 for n in lens[:-1]), lens[-1] + 2])


def is_vcr(db_dir: str | os.PathLike[str]) -> bool:
    """Whether it is a VCR database. An unreadable folder is not, and opening it reports why."""
    return os.path.isfile(Path(db_dir) / VCR_LENGTHS["qa"])


def open_any_text(db_dir: str | os.PathLike[str]) -> TxtTokLmdb:
    """Open a text database with its own task's class, and with no limit on length."""
    if is_vcr(db_dir):
        return VcrTxtTokLmdb(db_dir, -1)
    return (ReTxtTokLmdb if (Path(db_dir) / "refs.json").is_file() else TxtTokLmdb)(db_dir, -1)


def open_captions(db_dir: str | os.PathLike[str], max_txt_len: int) -> TxtTokLmdb:
    """Open any text database as captions for pretraining."""
    return (VcrTrueChoices if is_vcr(db_dir) else TxtTokLmdb)(db_dir, max_txt_len)
