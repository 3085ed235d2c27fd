"""The private memory that reading BERT shards takes, for 4 shards and for 40."""

from pathlib import Path

import numpy as np

from benchmarks.measure import Setting, in_own_process, memory_mb, ratio
from uniter_data import BertShardDataset

ROWS, WIDTH = 10_000, 128


def run(setting: Setting) -> list[str]:
    folders = [_write(setting.folder / f"shards_{count}", count) for count in (4, 40)]
    rounds = [[in_own_process(_read, setting, f) for f in folders] for _ in range(setting.repeats)]
    few, many = zip(*rounds)
    size = sum(path.stat().st_size for path in folders[1].iterdir()) / 1e6
    return [
        f"private memory for 40 shards ({size:,.0f} MB) is {ratio(many, few)} that for 4: "
        f"{max(many):.1f} against {max(few):.1f} MB"
    ]


def _write(folder: Path, shards: int) -> Path:
    folder.mkdir()
    ones = np.ones((ROWS, WIDTH), np.int32)
    names = ("input_ids", "token_type_ids", "attention_mask", "masked_lm_labels")
    arrays = dict.fromkeys(names, ones) | {"next_sentence_label": ones[:, 0]}
    for number in range(shards):
        for name, array in arrays.items():
            np.save(folder / f"{name}_{number}_{number + 1}.npy", array)
    return folder


def _read(setting: Setting, folder: Path) -> float:
    """The whole process's anonymous MB, after every tenth row has been read."""
    dataset = BertShardDataset(folder)
    for index in range(0, len(dataset), 10):
        dataset.row(index, seed=0)
    return memory_mb("RssAnon")
