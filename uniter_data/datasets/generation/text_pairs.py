"""Sequence to sequence, from a table of source and target texts."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from toolz import partition_all
from torch import Tensor

from uniter_data.batching.packing import Row
from uniter_data.batching.padding import Item, pad_id_of, pad_tensors
from uniter_data.datasets.base import Index, RowDataset
from uniter_data.datasets.generation.prefix import TokenLists, as_vocabulary, prefix_row, token_id
from uniter_data.errors import InputError
from uniter_data.readers.columns import TEXT, Column, as_text
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken
from uniter_data.storage.string_table import StringTable
from uniter_data.vocabulary import Vocabulary


def filled(example: Example, role: str) -> str:
    if text := example.text if role == "text" else as_text(example.cell(role)):
        return text
    noun = next(str(column) for column in example.table.columns if column.role == role)
    raise Broken(example.where, f"its {noun} is empty").as_error()


class TextPairs(RowDataset):
    """Tokenized (source, target) texts, the source being the prefix."""

    def __init__(
        self, path: Path, vocabulary: Vocabulary, pairs: Iterable[tuple[str, str, str]], begin: int
    ) -> None:
        """`pairs`: where each comes from, its source and its target."""
        self.path, self.begin, self.end, self.pad = path, begin, vocabulary.sep, vocabulary.pad
        self.sources, self.targets = TokenLists(), TokenLists()
        self.source_texts, self.target_texts, self._places = (StringTable() for _ in range(3))
        for chunk in partition_all(4096, pairs):
            places, sources, targets = zip(*chunk)
            self._places.extend(place.removeprefix(f"{path}, ") for place in places)
            self.source_texts.extend(sources)
            self.target_texts.extend(targets)
            self.sources.extend(vocabulary.encoder(sources))
            self.targets.extend(vocabulary.encoder(targets))
        if not len(self):
            raise InputError(f"{path} has no rows to use. Name another file.")

    def __len__(self) -> int:
        return len(self.sources)

    def sizes(self, seed: int) -> np.ndarray:
        return self.sources.lens + self.targets.lens + 1

    def row(self, index: int, seed: int) -> Row:
        return prefix_row(self.sources[index], [self.begin, *self.targets[index], self.end])

    def describe(self, index: int) -> str:
        return f"pair at {self._places[index]} of {self.path}"


class Seq2SeqDataset(TextPairs):
    """Items: input_ids and target_ids, each closed by the end token.

    `begin_token` (True for the tokenizer's own) goes before the target, and costs no token its
    place. The trainer always has one, and no end token after the source.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        source_column: str = "X",
        target_column: str = "y",
        begin_token: bool | int | str | None = None,
        **table_options: Any,
    ) -> None:
        columns = [replace(TEXT, noun="source"), Column("target", is_text=True)]
        chosen = {"text": [source_column], "target": [target_column]}
        options = ReadOptions(columns=chosen, **table_options)
        reader = ExampleReader([Path(path)], columns, options, kept=())
        vocabulary = as_vocabulary(tokenizer)
        pairs = (
            (row.where, filled(row, "text"), filled(row, "target")) for row in reader.examples()
        )
        self._shows_begin = begin_token is not None and begin_token is not False
        if begin_token is None or isinstance(begin_token, bool):
            begin_token = vocabulary.cls
        super().__init__(Path(path), vocabulary, pairs, token_id(vocabulary, begin_token))

    def __getitem__(self, index: Index) -> Item:
        position, _ = self._split_index(index)
        source = [*self.sources[position], self.end]
        begin = [self.begin] if self._shows_begin else []
        target = [*begin, *self.targets[position], self.end]
        return Item.of(self.pad, torch.tensor(source), torch.tensor(target))


def padded_with_mask(sequences: Sequence[Tensor], pad_id: int) -> tuple[Tensor, Tensor]:
    """n × (T,) → ids and mask, both (n, max T). The pad id may also be a real token."""
    return pad_tensors(sequences, pad=pad_id), pad_tensors([torch.ones_like(s) for s in sequences])


def seq2seq_collate(inputs: Sequence[tuple]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(input_ids, input_mask, target_ids, target_mask)."""
    sources, targets = zip(*inputs)
    pad_id = pad_id_of(inputs)
    return *padded_with_mask(sources, pad_id), *padded_with_mask(targets, pad_id)
