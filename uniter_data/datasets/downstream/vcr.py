"""VCR: four answers to a question, and four rationales for the right one."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of, pad_tensors
from uniter_data.datasets.base import CLS_ONLY, DetectFeatTxtTokDataset, Index
from uniter_data.datasets.downstream.items import pad_rows
from uniter_data.errors import InputError
from uniter_data.storage.image_db import ANNOTATED_RULE, DetectFeatLmdb
from uniter_data.storage.image_records import Regions
from uniter_data.storage.joined_images import JoinedImages
from uniter_data.storage.task_dbs import VcrTxtTokLmdb, choice_types
from uniter_data.storage.text_db import keys_in
from uniter_data.vocabulary import Vocabulary

CHOICES = 4


def choice_row(vocabulary: Vocabulary, regions: Regions | None, *texts: Sequence[int]) -> Row:
    """Build one choice's row from `texts`: the question, an answer, and maybe a rationale."""
    ids = [vocabulary.cls, *(id_ for text in texts for id_ in (*text, vocabulary.sep))]
    types = {"token_types": choice_types(*map(len, texts))}
    return Row(np.array(ids), regions, CLS_ONLY, extras=types)


def check_object_count(img_db: DetectFeatLmdb, key: str, objects: int, where: str) -> None:
    if (count := img_db.count(key)) not in (objects, min(objects, ANNOTATED_RULE.num_bb)):
        raise InputError(
            f"{where} has {objects} objects, but {key!r} in {img_db.img_dir} has {count} boxes. "
            "Make that database from these questions, with `uniter prepare-images --boxes`."
        )


class _Questions(DetectFeatTxtTokDataset):
    txt_db: VcrTxtTokLmdb

    def __init__(
        self,
        txt_db: VcrTxtTokLmdb,
        img_db_gt: DetectFeatLmdb | None = None,
        img_db: DetectFeatLmdb | None = None,
    ) -> None:
        databases = [db for db in (img_db_gt, img_db) if db is not None]
        if not databases or not len(txt_db):
            raise InputError("VCR needs some questions, and at least one image database.")
        self.images = JoinedImages(databases, txt_db.image_index[0][0])
        super().__init__(txt_db, cast(DetectFeatLmdb, self.images))
        self.labels = np.zeros((len(txt_db), 2), np.int64)
        annotated = [db for db in databases if db.is_annotated]
        for index, record in enumerate(map(txt_db.choices, txt_db.caption_ids)):
            self.labels[index] = record["qa_target"], record["qar_target"]
            if annotated and isinstance(objects := record.get("objects"), list):
                key = keys_in(self.image_keys[self.image_of[index]])[0]
                check_object_count(annotated[0], key, len(objects), f"The {self.describe(index)}")
        self.label_digest = self.labels.astype(np.int8).tobytes()

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        self.request_regions(indices % len(self.txt_db))
        return [row for index in indices.tolist() for row in self._rows_of(index)]

    def _rows_of(self, index: int) -> list[Row]:
        raise NotImplementedError

    def _choices(self, record: dict[str, Any], regions: Regions, answer: int | None) -> list[Row]:
        """The answers' rows, or the rationales' after an `answer`."""
        given = [record["input_ids"], *([] if answer is None else [record["input_ids_as"][answer]])]
        choices = record["input_ids_as" if answer is None else "input_ids_rs"]
        return [choice_row(self.txt_db.vocabulary, regions, *given, text) for text in choices]

    def _require_labels(self) -> None:
        if self.labels.min() < 0:
            question = self.describe(int(self.labels.min(1).argmin()))
            raise InputError(f"The {question} has no labels. Name a database that has them.")

    def _item(self, row: Row, *more: object) -> Item:
        input_ids, *rest = self._make_item(row.input_ids, row.regions, *more)
        types = torch.from_numpy(row.extras["token_types"])
        return Item.of(self.txt_db.pad, input_ids, types, *rest)

    def describe(self, index: int) -> str:
        return f"question {self.caption_id(index % len(self.txt_db))!r} of {self.txt_db.db_dir}"


class VcrDataset(_Questions):
    """Items: four of (input_ids, txt_type_ids, img_feat, img_pos_feat, attn_masks, target).

    Where the database's task is "qa,qar", all `qa` examples come before the `qar` ones.
    """

    def __init__(
        self,
        txt_db: VcrTxtTokLmdb,
        img_db_gt: DetectFeatLmdb | None = None,
        img_db: DetectFeatLmdb | None = None,
    ) -> None:
        super().__init__(txt_db, img_db_gt, img_db)
        self._require_labels()
        self._kinds = txt_db.task.split(",")
        self._listed = [txt_db.caption_lens]
        if len(self._kinds) > 1:
            answers = VcrTxtTokLmdb(txt_db.db_dir, -1, "qa").id2len
            self._listed.insert(0, np.array([answers[id_] for id_ in txt_db.caption_ids]))

    def __len__(self) -> int:
        return len(self.txt_db) * len(self._kinds)

    @property
    def ids(self) -> list[str]:
        return list(self.txt_db.caption_ids) * len(self._kinds)

    @property
    def lens(self) -> list[int]:
        regions = CHOICES * self.region_counts[self.image_of]
        return np.concatenate([listed + regions for listed in self._listed]).tolist()

    def row_lens(self) -> np.ndarray:
        marks = np.repeat([len(kind) + 1 for kind in self._kinds], len(self.txt_db))  # CLS and SEPs
        return self.lens + CHOICES * marks

    def _rows_of(self, index: int) -> list[Row]:
        kind, question = divmod(index, len(self.txt_db))
        answer, rationale = self.labels[question].tolist()
        given, right = (None, answer) if self._kinds[kind] == "qa" else (answer, rationale)
        rows = self._choices(self.txt_db[self.caption_id(question)], self.regions(question), given)
        for choice, row in enumerate(rows):
            row.extras["labels"] = np.array([int(choice == right)])
        return rows

    def __getitem__(self, index: Index) -> tuple[Item, ...]:
        rows = self._rows_of(self._split_index(index)[0])
        return tuple(self._item(row, torch.from_numpy(row.extras["labels"])) for row in rows)


class VcrEvalDataset(_Questions):
    """Items: the rows as in VcrDataset but for their targets, the id, qa_target and qar_target.

    The four answers come first. The rationales follow the true one for `val`, and each for `test`.
    """

    def __init__(
        self,
        split: str,
        txt_db: VcrTxtTokLmdb,
        img_db_gt: DetectFeatLmdb | None = None,
        img_db: DetectFeatLmdb | None = None,
    ) -> None:
        if split not in ("val", "test"):
            raise ValueError(f"split must be 'val' or 'test', not {split!r}")
        super().__init__(txt_db, img_db_gt, img_db)
        self.split = split
        if split == "val":
            self._require_labels()

    def row_lens(self) -> np.ndarray:
        sets_of_four = 2 if self.split == "val" else 1 + CHOICES
        regions = self.region_counts[self.image_of]
        return sets_of_four * (self.txt_db.caption_lens + CHOICES * (4 + regions))

    def _rows_of(self, index: int) -> list[Row]:
        """Build a question's rows. The first has `true_choices` (1, 2), and the others (0, 2)."""
        record, regions = self.txt_db[self.caption_id(index)], self.regions(index)
        answers = self.labels[index, :1].tolist() if self.split == "val" else range(CHOICES)
        rows = [
            row for answer in (None, *answers) for row in self._choices(record, regions, answer)
        ]
        for number, row in enumerate(rows):
            row.extras["true_choices"] = self.labels[index : index + (number == 0)]
        return rows

    def __getitem__(self, index: Index) -> tuple:
        position, _ = self._split_index(index)
        rows, targets = self._rows_of(position), torch.tensor(self.labels[position, :, None])
        return tuple(map(self._item, rows)), self.caption_id(position), *targets


def _collate(rows: Sequence[tuple]) -> PaddedBatch:
    plain = [Item.of(pad_id_of(rows), row[0], *row[2:]) for row in rows]
    return pad_rows(plain) | {"txt_type_ids": pad_tensors([row[1] for row in rows])}


def vcr_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    rows = [row for item in inputs for row in item]
    return _collate(rows) | {"targets": torch.stack([row[5] for row in rows])}


def vcr_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    items, qids, qa_targets, qar_targets = zip(*inputs)
    targets = {"qa_targets": torch.stack(qa_targets), "qar_targets": torch.stack(qar_targets)}
    return _collate([row for rows in items for row in rows]) | targets | {"qids": list(qids)}
