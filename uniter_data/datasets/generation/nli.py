"""Natural language inference as prompts whose continuation is the label."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, PaddedBatch, pad_id_of
from uniter_data.datasets.base import Index, RowDataset
from uniter_data.datasets.generation.prefix import as_vocabulary
from uniter_data.datasets.generation.text_pairs import TextPairs, filled, padded_with_mask
from uniter_data.errors import InputError
from uniter_data.readers.columns import LABEL, TEXT, Column
from uniter_data.readers.examples import ExampleReader
from uniter_data.readers.options import ReadOptions

NLI_LABELS = ("entailment", "neutral", "contradiction")
_COLUMNS = [
    Column("premise", ("premise sentence1",), required=True, has_flag=False, is_text=True),
    TEXT.preferring("hypothesis sentence2", noun="hypothesis", has_flag=False),
    LABEL.preferring("gold_label", "label", required=True, has_flag=False),
]
_SPELLINGS = {
    spelling: number
    for number, word in enumerate(NLI_LABELS)
    for spelling in (word, str(number), f"{number}.0")
}
_UNLABELLED = ("-", "-1", "-1.0")
_NO_LOSS = -100  # what transformers' models ignore


def nli_prompt(premise: str, hypothesis: str) -> str:
    return f"mnli hypothesis: {hypothesis} premise: {premise} target:"


def nli_label(text: str) -> int:
    """Generated text → 0, 1 or 2, and -1 for anything else."""
    return NLI_LABELS.index(text.strip()) if text.strip() in NLI_LABELS else -1


class NliDataset(TextPairs):
    """Items: input_ids and the label's number. Unless `training`, the ids stop after `target:`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        training: bool = True,
        **table_options: Any,
    ) -> None:
        reader = ExampleReader([Path(path)], _COLUMNS, ReadOptions(**table_options), ())
        vocabulary = as_vocabulary(tokenizer)
        self.training, self.unlabelled = training, 0
        self.labels: list[int] = []
        super().__init__(Path(path), vocabulary, self._pairs(reader), vocabulary.cls)
        if self.unlabelled:
            self.note = f"{path}: {self.unlabelled:,} rows without a label are left out."

    def _pairs(self, reader: ExampleReader) -> Iterator[tuple[str, str, str]]:
        for row in reader.examples():
            is_unnamed = row.table.source.class_names and row.cell("label") is None
            label = "-" if is_unnamed else filled(row, "label")
            spelling = unicodedata.normalize("NFKC", label).lower().rstrip(".")
            if label in _UNLABELLED:
                self.unlabelled += 1
                continue
            if spelling not in _SPELLINGS:
                raise InputError(
                    f"{row.where}: the label {label!r} is unknown. "
                    f"Use {', '.join(NLI_LABELS)}, or 0, 1, 2."
                )
            self.labels.append(_SPELLINGS[spelling])
            prompt = nli_prompt(filled(row, "premise"), filled(row, "text"))
            yield row.where, prompt, f" {NLI_LABELS[self.labels[-1]]}"

    def answered(self, index: int) -> list[int]:
        return [*self.sources[index], *self.targets[index], self.end]

    def __getitem__(self, index: Index) -> Item:
        position, _ = self._split_index(index)
        ids = self.answered(position) if self.training else self.sources[position]
        return Item.of(self.pad, torch.tensor(ids), self.labels[position])


def nli_collate(inputs: Sequence[tuple]) -> PaddedBatch:
    """input_ids and attention_mask, padded on the right, and label (n,)."""
    ids, labels = zip(*inputs)
    input_ids, attention_mask = padded_with_mask(ids, pad_id_of(inputs))
    return {"input_ids": input_ids, "attention_mask": attention_mask, "label": torch.tensor(labels)}


class NliBlocks(RowDataset):
    """Whole prompts with their answers, in order, in blocks of `block_size` tokens.

    Items are dicts of (block_size,): input_ids, attention_mask, position_ids (from 0 in each
    example), example_ids (-1 at padding) and labels (-100 but for the answers). As rows, a
    block's examples are separate, and cannot see each other.
    """

    def __init__(self, dataset: NliDataset, block_size: int = 256) -> None:
        self.dataset, self.block_size = dataset, block_size
        self._firsts, used = [], block_size
        for index, size in enumerate(dataset.sizes(0).tolist()):
            if size > block_size:
                raise InputError(
                    f"The {dataset.describe(index)} takes {size} tokens, more than "
                    f"a block of {block_size}. Raise block_size."
                )
            if used + size > block_size:
                self._firsts.append(index)
                used = 0
            used += size
        self._firsts.append(len(dataset))

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def examples(self, block: int) -> range:
        return range(self._firsts[block], self._firsts[block + 1])

    def sizes(self, seed: int) -> np.ndarray:
        return np.full(len(self), self.block_size)

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        return [
            self.dataset.row(n, seed) for block in indices.tolist() for n in self.examples(block)
        ]

    def __getitem__(self, index: Index) -> dict[str, Tensor]:
        fillers = {"input_ids": self.dataset.pad, "attention_mask": 0, "position_ids": 0}
        fillers |= {"example_ids": -1, "labels": _NO_LOSS}
        block = {name: torch.full((self.block_size,), value) for name, value in fillers.items()}
        start = 0
        for example in self.examples(self._split_index(index)[0]):
            ids = torch.tensor(self.dataset.answered(example))
            prompt = len(self.dataset.sources[example])
            span = slice(start, start + len(ids))
            block["input_ids"][span], block["position_ids"][span] = ids, torch.arange(len(ids))
            block["attention_mask"][span], block["example_ids"][span] = 1, example
            block["labels"][span][prompt:] = ids[prompt:]
            start += len(ids)
        return block
