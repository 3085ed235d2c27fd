"""The unpadded batch that training uses, whatever the task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uniter_data.batching.gather import concat_ranges, joined_order, starts
from uniter_data.storage.image_records import Regions


class Batch(dict[str, Any]):
    """B rows laid end to end: T tokens, of which L are text, with R stored regions and N outputs.

    `batch.targets` and `batch["targets"]` are the same. A batch has only the fields that its rows
    give it, and also the rows' `extras`, so test with `"targets" in batch`.
    """

    token_ids: Tensor  # (L,)
    token_positions: Tensor  # (L,), from 0 in each row
    token_types: Tensor  # (L,) rows of the type embedding, where not all are 0
    region_features: Tensor  # (R, d); rows that share an image store it once
    region_boxes: Tensor  # (R, 7)
    region_mask: Tensor  # (R,) bool: the regions whose features are hidden
    region_marked: Tensor  # (R,) bool: the region that a question is about
    region_types: Tensor  # (R,) rows of the type embedding, where not all are 1
    token_source: Tensor  # (T,) gathers [all text, all regions] into row order
    attention_order: Tensor  # (T,); a token sees those whose order is at most its own
    row_lens: Tensor  # (B,) text and regions together
    txt_lens: Tensor  # (B,)
    row_examples: Tensor  # (B,) `Row.example`, numbered from 0
    row_groups: Tensor  # (B,) `Row.group`, numbered from 0
    outputs: Tensor  # (N,) the tokens whose states the encoder returns; without it, all T
    targets: Tensor  # (N, ...)
    target_is_real: Tensor  # (N,) bool, only at a static shape
    has_fillers: bool  # only at a static shape
    max_row_len: int
    max_txt_len: int
    max_num_bb: int
    max_outputs: int  # in one row

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This batch has no {name}. It has {', '.join(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __or__(self, other: Mapping[str, Any]) -> "Batch":  # type: ignore[override]
        return Batch({**self, **other})

    def copy(self) -> "Batch":
        return Batch(self)


@dataclass(slots=True)
class Row:
    """One sequence for the encoder: L text tokens, then R regions."""

    input_ids: np.ndarray  # (L,), with CLS and SEP
    regions: Regions | None = None  # rows that share this object share its storage in the batch
    outputs: np.ndarray | None = None  # (N,) ascending positions that the loss reads; None: all
    targets: np.ndarray | None = None  # joined along the first axis into batch["targets"]
    region_mask: np.ndarray | None = None  # (R,) bool: features to hide
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # joined like `targets`
    # Give each of these to all rows of a dataset, or to none.
    example: int | None = None  # the index that the row comes from, where one gives several
    group: int | None = None  # neighbours with the same one are scored together
    region_types: np.ndarray | None = None  # (R,) rows of the type embedding; None: all 1


def box_features(boxes: np.ndarray) -> np.ndarray:
    """(R, 6) → float32 (R, 7), with the area last."""
    # torch converts float16 many times faster than numpy.
    floats = torch.tensor(boxes).float().numpy()
    return np.concatenate([floats, floats[:, 4:5] * floats[:, 5:6]], axis=1)


def pack_rows(rows: Sequence[Row]) -> Batch:
    """Lay `rows` end to end."""
    txt_lens = np.array([len(row.input_ids) for row in rows])
    num_bbs = np.array([0 if row.regions is None else len(row.regions.boxes) for row in rows])
    row_lens = txt_lens + num_bbs
    batch: dict[str, Any] = {
        "token_ids": np.concatenate([row.input_ids for row in rows], dtype=np.int64),
        "token_positions": concat_ranges(0, txt_lens),
        "txt_lens": txt_lens,
        "row_lens": row_lens,
        "max_txt_len": int(txt_lens.max()),
        "max_num_bb": int(num_bbs.max()),
        "max_row_len": int(row_lens.max()),
    }
    if num_bbs.any():
        img_starts = txt_lens.sum() + _store_regions(rows, batch)
        batch["token_source"] = joined_order(starts(txt_lens), txt_lens, img_starts, num_bbs)
    if outputs := [row.outputs for row in rows if row.outputs is not None]:
        counts = np.array([len(positions) for positions in outputs])
        batch["outputs"] = np.concatenate(outputs) + np.repeat(starts(row_lens), counts)
        batch["max_outputs"] = int(counts.max())
    if targets := [row.targets for row in rows if row.targets is not None]:
        batch["targets"] = np.concatenate(targets)
    for name in ("example", "group"):
        if getattr(rows[0], name) is not None:
            batch[f"row_{name}s"] = _numbered([getattr(row, name) for row in rows])
    for name in rows[0].extras:
        batch[name] = np.concatenate([row.extras[name] for row in rows])
    return Batch(
        (name, torch.from_numpy(value) if isinstance(value, np.ndarray) else value)
        for name, value in batch.items()
    )


def _numbered(values: list[int]) -> np.ndarray:
    """(B,), from 0, and one higher at each change: [7, 7, 3] gives [0, 0, 1]."""
    return np.cumsum(np.diff(values, prepend=values[0]) != 0)


def _store_regions(rows: Sequence[Row], batch: dict[str, Any]) -> np.ndarray:
    """Add each distinct image to `batch` once; returns (B,), where each row's regions begin."""
    images: list[Regions] = []
    masks: list[np.ndarray] = []
    types: list[np.ndarray] = []
    start_of: dict[int, int] = {}
    img_starts = [0] * len(rows)
    total = 0
    for number, row in enumerate(rows):
        if row.regions is None:
            continue
        is_own = row.region_mask is not None or "region_marked" in row.extras
        if row.region_types is not None:
            is_own = True
            types.append(row.region_types)
        if is_own or id(row.regions) not in start_of:
            start_of[id(row.regions)] = total
            total += len(row.regions.boxes)
            images.append(row.regions)
            if row.region_mask is not None:
                masks.append(row.region_mask)
        img_starts[number] = start_of[id(row.regions)]
    batch["region_features"] = _join_features([image.features for image in images], total)
    batch["region_boxes"] = box_features(np.concatenate([image.boxes for image in images]))
    if masks:
        batch["region_mask"] = np.concatenate(masks)
    if types:
        batch["region_types"] = np.concatenate(types, dtype=np.int64)
    return np.array(img_starts)


def _join_features(features: list[np.ndarray], total: int) -> torch.Tensor:
    if torch.utils.data.get_worker_info() is None:
        return torch.from_numpy(np.concatenate(features))
    # Writing straight into shared memory saves the worker a second copy of the largest tensor.
    like = torch.from_numpy(features[0][:0].copy())
    storage = torch.UntypedStorage._new_shared(total * like.shape[1] * like.element_size())
    joined = like.set_(storage).view(total, -1)
    np.concatenate(features, out=joined.numpy())
    return joined
