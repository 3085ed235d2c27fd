"""Loading and collating on one core, against a plain reading of the format."""

import random
from functools import partial
from statistics import median
from typing import get_args

import lz4.frame
import msgpack
import msgpack_numpy
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.data import databases, english_captions
from benchmarks.measure import Setting, interleaved, ratio
from uniter.config.masking import scheme_of
from uniter.config.schema import MaskedUnit, MaskingKeys
from uniter.runtime.device import keep_freed_memory
from uniter_data import (
    BlindMlmDataset,
    DetectFeatLmdb,
    MlmDataset,
    RowDataset,
    TxtTokLmdb,
    pack_rows,
)
from uniter_data.batching.padding import PaddedBatch
from uniter_data.batching.plan import plan_epoch


def plain_item(txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, id_: str) -> tuple[torch.Tensor, ...]:
    """Decodes each record whole, and converts what it uses to float32."""
    record = msgpack.unpackb(lz4.frame.decompress(txt_db.store.get(id_)))
    ids, labels = record["input_ids"], [-1] * len(record["input_ids"])
    for position in [n for n in range(len(ids)) if random.random() < 0.15] or [0]:
        labels[position], draw = ids[position], random.random()
        if draw < 0.9:
            ids[position] = txt_db.mask if draw < 0.8 else random.randrange(*txt_db.v_range)
    key = record["img_fname"]
    arrays = msgpack.unpackb(img_db.store.get(key), object_hook=msgpack_numpy.decode)
    features, boxes = (
        torch.tensor(arrays[name][: img_db.name2nbb[key]]).float()
        for name in ("features", "norm_bb")
    )
    boxes = torch.cat([boxes, boxes[:, 4:5] * boxes[:, 5:]], dim=1)
    attended = torch.ones(len(ids) + 2 + len(features), dtype=torch.long)
    return txt_db.combine_inputs(ids), features, boxes, attended, torch.tensor([-1, *labels, -1])


def plain_collate(items: list[tuple[torch.Tensor, ...]]) -> PaddedBatch:
    names = ("input_ids", "img_feat", "img_pos_feat", "attn_masks", "txt_labels")
    batch = {
        name: pad_sequence(list(column), batch_first=True, padding_value=-(name == "txt_labels"))
        for name, column in zip(names, zip(*items))
    }
    max_len = batch["input_ids"].size(1)
    index = torch.arange(batch["attn_masks"].size(1)).repeat(len(items), 1)
    for row, (ids, features, *_) in zip(index, items):
        row[len(ids) : len(ids) + len(features)] = torch.arange(max_len, max_len + len(features))
    return batch | {"gather_index": index, "position_ids": torch.arange(max_len)[None]}


def run(setting: Setting) -> list[str]:
    torch.set_num_threads(1)
    txt_path, img_path = databases(setting)
    txt_db, img_db = TxtTokLmdb(txt_path), DetectFeatLmdb(img_path)
    dataset, ids = MlmDataset(txt_db, img_db), list(txt_db.id2len)
    plan: list[np.ndarray] = plan_epoch(dataset.sizes(0), 10240, seed=0)

    def ours() -> None:
        for indices in plan:
            pack_rows(dataset.rows(indices, 0))

    def plain() -> None:
        for indices in plan:
            plain_collate([plain_item(txt_db, img_db, ids[index]) for index in indices])

    lines = []
    for allocator in ("the default allocator", "freed memory kept, as in CPU training"):
        times = interleaved({"ours": ours, "plain": plain}, setting.repeats)
        rates = {name: f"{len(ids) / median(seconds):,.0f}" for name, seconds in times.items()}
        lines.append(
            f"with {allocator}: {ratio(times['plain'], times['ours'])} the plain loader, "
            f"{rates['ours']} against {rates['plain']} examples/s"
        )
        keep_freed_memory()
    return lines


def masking(setting: Setting) -> list[str]:
    """Loading under each scheme against the default. The captions are English, in real tokens."""
    torch.set_num_threads(1)
    keep_freed_memory()
    txt_db = TxtTokLmdb(english_captions(setting))
    img_db, lines = DetectFeatLmdb(databases(setting)[1]), []
    schemes = {
        f"{unit}{', ' + words if words else ''}": scheme_of(
            MaskingKeys(masking=unit, mask_words=words, mask_words_share=0.8), txt_db.vocabulary
        )
        for words in (None, "content")
        for unit in get_args(MaskedUnit)
    }
    for title, make in (
        ("with images", partial(MlmDataset, txt_db, img_db)),
        ("blind", partial(BlindMlmDataset, txt_db)),
    ):
        datasets = {name: make(scheme=scheme) for name, scheme in schemes.items()}
        plan = plan_epoch(datasets["token"].sizes(0), 10240, seed=0)
        # Batch by batch, as the differences are smaller than the machine's drift over an epoch.
        rounds = [
            interleaved({n: partial(_load, d, indices) for n, d in datasets.items()}, 1)
            for _ in range(setting.repeats)
            for indices in plan
        ]
        for name in list(datasets)[1:]:
            speed = median(times["token"][0] / times[name][0] for times in rounds)
            lines.append(f"{title}, {name}: {speed:.2f}× the default's speed")
    return lines


def _load(dataset: RowDataset, indices: np.ndarray) -> None:
    pack_rows(dataset.rows(indices, 0))
