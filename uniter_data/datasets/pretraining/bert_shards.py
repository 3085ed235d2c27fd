"""Already masked BERT examples in `{name}_{start}_{end}.npy` shards, as Hetu writes them."""

import os
import re
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import Index, RowDataset
from uniter_data.datasets.pretraining.masking import IGNORED
from uniter_data.errors import InputError

_SENTENCE_LABEL = "next_sentence_label"
_TOKEN_ARRAYS = ("input_ids", "token_type_ids", "attention_mask", "masked_lm_labels")
BERT_ARRAYS = (*_TOKEN_ARRAYS, _SENTENCE_LABEL)
_FILE_NAME = re.compile(rf"({'|'.join(BERT_ARRAYS)})_(\d+)_(\d+)\.npy", re.I)


def _open(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.dtype.kind not in "iubf" or not array.ndim:
            raise ValueError("it does not hold rows of numbers")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read ({error}). Write or copy it again.") from None
    return array


@lru_cache(maxsize=320)  # each holds a file descriptor
def _mapped(path: Path, modified: int) -> np.ndarray:
    return _open(path)


class BertShardDataset(RowDataset):
    """Items are dicts of the five arrays' rows, padded or cut to `length` if it is given."""

    def __init__(
        self, folder: str | os.PathLike[str], length: int | None = None, pad_id: int = 0
    ) -> None:
        self.folder, self.length, self.pad = Path(folder), length, pad_id
        self._shards = _find_shards(self.folder)
        self._modified = max(
            path.stat().st_mtime_ns for shard in self._shards for path in shard.values()
        )
        self._counts, self._widths = np.array([_shape(shard) for shard in self._shards]).T
        self._ends = self._counts.cumsum()

    def __len__(self) -> int:
        return int(self._ends[-1])

    def sizes(self, seed: int) -> np.ndarray:
        """Use the shards' widths, as true lengths would take a pass over the whole corpus."""
        return np.repeat(self._widths.clip(max=self.length).astype(np.int32), self._counts)

    def row(self, index: int, seed: int) -> Row:
        arrays = self._arrays(index)
        real = arrays["attention_mask"] > 0
        labels, types = arrays["masked_lm_labels"][real], arrays["token_type_ids"][real]
        if not real[0] or not np.isin([*types, arrays[_SENTENCE_LABEL]], (0, 1)).all():
            raise InputError(
                f"The {self.describe(index)} must begin with a real token, and its token types "
                f"and {_SENTENCE_LABEL} must be 0 or 1. Write the shard again."
            )
        masked = np.flatnonzero(labels >= 0)
        extras = {
            "token_types": types,
            "token_positions": np.flatnonzero(real),
            "next_sentence": arrays[_SENTENCE_LABEL][None],
            "words_of_row": np.array([len(masked)]),
        }
        return Row(
            arrays["input_ids"][real], None, np.append(0, masked), labels[masked], extras=extras
        )

    def __getitem__(self, index: Index) -> dict[str, Tensor]:
        arrays = self._arrays(self._split_index(index)[0])
        return {name: torch.as_tensor(array) for name, array in arrays.items()}

    def describe(self, index: int) -> str:
        shard, row = self._locate(index)
        return f"row {row} of {shard['input_ids']}"

    def _locate(self, index: int) -> tuple[dict[str, Path], int]:
        number = int(np.searchsorted(self._ends, index, side="right"))
        return self._shards[number], index - self._ends[number] + self._counts[number]

    def _arrays(self, index: int) -> dict[str, np.ndarray]:
        shard, row = self._locate(index)
        arrays = {
            name: np.array(_mapped(shard[name], self._modified)[row], np.int64)
            for name in BERT_ARRAYS
        }
        arrays[_SENTENCE_LABEL] = arrays[_SENTENCE_LABEL].reshape(())
        if self.length is not None:
            for name, pad in zip(_TOKEN_ARRAYS, (self.pad, 0, 0, IGNORED)):
                arrays[name] = fit_length(arrays[name], self.length, pad)
        return arrays


def fit_length(row: np.ndarray, length: int, pad: int = 0) -> np.ndarray:
    """(T,) → (length,), cut or padded at its end."""
    return np.pad(row[:length], (0, max(0, length - len(row))), constant_values=pad)


class FixedBatches(Dataset):
    """Item i is the i-th whole batch of `dataset`; the remainder is dropped."""

    def __init__(self, dataset: RowDataset, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size

    def __len__(self) -> int:
        return len(self.dataset) // self.batch_size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        first = range(len(self))[index] * self.batch_size
        return default_collate([self.dataset[n] for n in range(first, first + self.batch_size)])


def _find_shards(folder: Path) -> list[dict[str, Path]]:
    found: dict[tuple[int, int], dict[str, Path]] = {}
    for path in folder.glob("*"):
        if match := _FILE_NAME.fullmatch(path.name):
            found.setdefault((int(match[2]), int(match[3])), {})[match[1].lower()] = path.resolve()
    if not found:
        raise InputError(f"{folder} holds no shards such as input_ids_0_200.npy. Check the path.")
    spans = sorted(found)
    for (start, end), shard in found.items():
        if missing := [name for name in BERT_ARRAYS if name not in shard]:
            raise InputError(
                f"{folder} lacks {missing[0]}_{start}_{end}.npy. Copy or write it again."
            )
    # A shard's end is either the next one's start, or the number before that; not a mix of them.
    steps = [following[0] - span[1] for span, following in pairwise(spans)]
    for (span, following), step in zip(pairwise(spans), steps):
        if step not in (0, 1) or step != min(steps, key=abs):
            names = (found[each]["input_ids"].name for each in (span, following))
            raise InputError(
                f"{folder}: there is {'a gap' if step > 0 else 'an overlap'} between "
                f"{' and '.join(names)}. Add what is missing, or remove what is repeated."
            )
    return [found[span] for span in spans]


def _shape(shard: dict[str, Path]) -> tuple[int, int]:
    """Return a shard's number of rows and their width, which all five arrays must agree on."""
    shapes = {name: _open(shard[name]).shape for name in BERT_ARRAYS}
    rows, width = (*shapes["input_ids"], 0)[:2]
    for name, shape in shapes.items():
        full = (rows, 1) if name == _SENTENCE_LABEL else (rows, width)
        may_be_flat = name == _SENTENCE_LABEL or not rows
        if shape != full and not (may_be_flat and shape == (rows,)):
            raise InputError(
                f"{shard[name]} has the shape {shape}, which does not fit "
                f"{shard['input_ids'].name} with {shapes['input_ids']}. Write this shard again."
            )
    return rows, width
