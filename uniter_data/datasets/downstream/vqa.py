"""Questions with scored answers: VQA, and visual entailment."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch
from uniter_data.datasets.base import CLS_ONLY, DetectFeatTxtTokDataset, Index
from uniter_data.datasets.downstream.items import WithIds, collate_with_ids, pad_rows, stacked
from uniter_data.datasets.downstream.prompts import PromptableDataset
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb

VE_LABELS = ("contradiction", "entailment", "neutral")


def answer_target(scores: Mapping[str, float], numbers: Mapping[str, int]) -> dict[str, list]:
    """Build a record's `target` from those of the scored answers that have a number."""
    known = {numbers[answer]: score for answer, score in scores.items() if answer in numbers}
    return {"labels": list(known), "scores": list(known.values())}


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
                        target = answer_target(record["scored_answers"], numbers)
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
        """Return an example's score for every answer: (answers,)."""
        own, target = slice(*self._ends[index : index + 2]), np.zeros(answers, np.float32)
        target[self.labels[own]] = self.scores[own]
        return target

    def unanswered(self) -> list[int]:
        """The labelled examples whose answers are all outside the list."""
        return np.flatnonzero(self.is_labelled & (np.diff(self._ends) == 0)).tolist()

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(a.tobytes() for a in (self.labels, self.scores))).digest()


class BlindVqaDataset(PromptableDataset):
    _noun = "example"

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
        is_labelled = row.extras["labelled"][0]
        return self._make_item(row.input_ids, row.regions, target if is_labelled else None)


class VqaEvalDataset(WithIds, VqaDataset):
    pass


class VeDataset(VqaDataset):
    def __init__(self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb) -> None:
        super().__init__(len(VE_LABELS), txt_db, img_db)


class VeEvalDataset(WithIds, VeDataset):
    pass


def vqa_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return pad_rows(inputs) | {"targets": stacked([item[4] for item in inputs])}


def vqa_eval_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    return collate_with_ids(vqa_collate, inputs)


ve_collate, ve_eval_collate = vqa_collate, vqa_eval_collate
