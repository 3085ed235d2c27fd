"""Questions with scored answers: VQA, and visual entailment."""

import hashlib
from array import array
from collections.abc import Sequence

import numpy as np
import torch

from uniter_data.batching.packing import Batch, Row
from uniter_data.batching.padding import Item
from uniter_data.datasets.base import DetectFeatTxtTokDataset, Index, TxtTokDataset
from uniter_data.datasets.downstream.items import (
    CLS_ONLY,
    WithIds,
    pad_rows,
    row_item,
    stacked,
    without_ids,
)
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb

VE_LABELS = ("contradiction", "entailment", "neutral")


class AnswerTargets:
    """Every record's `target`, in flat arrays. With `answers`, it is numbered anew."""

    def __init__(self, txt_db: TxtTokLmdb, answers: Sequence[str] | None = None) -> None:
        numbers = {answer: number for number, answer in enumerate(answers or ())}
        labels, scores, ends = array("q"), array("f"), array("q", [0])
        self.is_labelled = np.zeros(len(txt_db), bool)
        for index, id_ in enumerate(txt_db.caption_ids):
            if (target := (record := txt_db[id_]).get("target")) is not None:
                try:
                    if numbers:
                        known = {
                            numbers[a]: s
                            for a, s in record["scored_answers"].items()
                            if a in numbers
                        }
                        target = {"labels": list(known), "scores": list(known.values())}
                    labels.extend(target["labels"] or ())
                    scores.extend(target["scores"] or ())
                    if len(labels) != len(scores):
                        raise ValueError
                except (KeyError, TypeError, ValueError):
                    raise InputError(
                        f"{txt_db.db_dir}: the target of {id_!r} is not a list of labels with "
                        "their scores. Make the database with `uniter prepare-task`."
                    ) from None
                self.is_labelled[index] = True
            ends.append(len(labels))
        self.labels, self.scores, self._ends = np.array(labels), np.array(scores), np.array(ends)

    def dense(self, index: int, answers: int) -> np.ndarray:
        """(answers,)."""
        own, target = slice(*self._ends[index : index + 2]), np.zeros(answers, np.float32)
        target[self.labels[own]] = self.scores[own]
        return target

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(a.tobytes() for a in (self.labels, self.scores))).digest()


class BlindVqaDataset(TxtTokDataset):
    def __init__(
        self,
        num_answers: int,
        txt_db: TxtTokLmdb,
        *images: DetectFeatLmdb,
        answers: Sequence[str] | None = None,
    ) -> None:
        super().__init__(txt_db, *images)
        self.num_answers, self.targets = num_answers, AnswerTargets(txt_db, answers)
        self.is_labelled = self.targets.is_labelled
        self.label_digest, labels = self.targets.digest(), self.targets.labels
        if len(labels) and not 0 <= labels.min() <= labels.max() < num_answers:
            raise InputError(
                f"{txt_db.db_dir} has answers numbered {labels.min()} to {labels.max():,}, but "
                f"there are {num_answers:,}. Pass the list that it was made with as --answers."
            )

    def row(self, index: int, seed: int) -> Row:
        extras = {
            "answer_scores": self.targets.dense(index, self.num_answers)[None],
            "labelled": self.targets.is_labelled[[index]],
        }
        return Row(self.framed(self.tokens(index)), self.regions(index), CLS_ONLY, extras=extras)

    def describe(self, index: int) -> str:
        return f"example {self.caption_id(index)!r} of {self.txt_db.db_dir}"


class VqaDataset(BlindVqaDataset, DetectFeatTxtTokDataset):
    """Items: input_ids, img_feat, img_pos_feat, attn_masks, and target (answers) or None."""

    def __init__(
        self,
        num_answers: int,
        txt_db: TxtTokLmdb,
        img_db: DetectFeatLmdb,
        answers: Sequence[str] | None = None,
    ) -> None:
        super().__init__(num_answers, txt_db, img_db, answers=answers)

    def __getitem__(self, index: Index) -> Item:
        row = self.row(*self._split_index(index))
        target = torch.from_numpy(row.extras["answer_scores"][0])
        return row_item(self.txt_db, row, target if row.extras["labelled"][0] else None)


class VqaEvalDataset(WithIds, VqaDataset):
    pass


class VeDataset(VqaDataset):
    def __init__(self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb) -> None:
        super().__init__(len(VE_LABELS), txt_db, img_db)


class VeEvalDataset(WithIds, VeDataset):
    pass


def vqa_collate(inputs: Sequence[tuple]) -> Batch:
    return pad_rows(inputs) | {"targets": stacked([item[4] for item in inputs])}


def vqa_eval_collate(inputs: Sequence[tuple]) -> Batch:
    qids, items = without_ids(inputs)
    return vqa_collate(items) | {"qids": qids}


ve_collate, ve_eval_collate = vqa_collate, vqa_eval_collate
