"""`prepare-text`, `check` and the start of a run, extrapolated to the size of UNITER's corpus."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.data import caption_lengths, region_counts
from benchmarks.measure import Setting, in_own_process
from uniter_data import RegionRule
from uniter_data.storage.array_records import encode_msgpack
from uniter_data.storage.lmdb_store import LmdbWriter

CAPTIONS, IMAGES = 9_500_000, 4_200_000
SHARES = (0.002, 0.2)  # of those, that are measured


def _write(setting: Setting, share: float) -> None:
    """Features are 2 wide, to spare the disk. Keys are spelled as in UNITER's databases."""
    folder = setting.folder / f"corpus_{share}"
    captions, counts, rule = int(share * CAPTIONS), region_counts(int(share * IMAGES)), RegionRule()
    keys = [f"gcc_train_{number:012}.npz" for number in range(len(counts))]
    widths = {"features": 2, "norm_bb": 6, "soft_labels": 2}
    records = {
        count: encode_msgpack({name: np.full((count, n), 0.5, "f2") for name, n in widths.items()})
        for count in set(counts)
    }
    (lmdb := folder / "img" / rule.folder_name).mkdir(parents=True)
    writer = LmdbWriter(lmdb)
    for key, count in zip(keys, counts):
        writer.put(key, records[count])
    writer.commit()
    writer.close()
    (folder / "img" / rule.count_file).write_text(json.dumps(dict(zip(keys, counts.tolist()))))
    with (folder / "captions.csv").open("w") as table:
        table.write("image,caption\n")
        for number, length in enumerate(caption_lengths(captions).tolist()):
            table.write(f"{keys[number * len(keys) // captions][:-4]}.jpg,{'dog ' * length}\n")


def _measured(folder: Path, *command: str) -> tuple[float, float]:
    """Seconds, and the peak GB with mapped pages, from a cold disk."""
    os.sync()
    for file in folder.rglob("*.mdb"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    uniter = [sys.executable, "-m", "uniter", *command]
    with subprocess.Popen(uniter, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"uniter {command[0]} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def run(setting: Setting) -> list[str]:
    dataset = {"db": "txt", "img": "img", "tasks": ["itm", "mlm", "mrfr", "mrckl"]}
    keys = {"model_config": "tiny", "output_dir": "run", "num_train_steps": 1}
    (config := setting.folder / "corpus.json").write_text(
        json.dumps(keys | {"train_datasets": dataset})
    )
    commands = {
        "prepare-text": ["prepare-text", "captions.csv", "--img_db", "img", "--output_dir", "txt"],
        "check": ["check", "--txt_db", "txt", "--img_db", "img"],
        "one update of four tasks": ["pretrain", "--config", str(config)],
    }
    figures = []
    for share in SHARES:
        in_own_process(_write, setting, share)  # a child starts with its parent's peak memory
        folder = setting.folder / f"corpus_{share}"
        figures.append([_measured(folder, *command) for command in commands.values()])
    small, large = np.array(figures)
    whole = small + (large - small) * (1 - SHARES[0]) / (SHARES[1] - SHARES[0])
    return [
        f"{name}: {own[0]:.0f} s and {own[1]:.2f} GB at a fifth; "
        f"{far[0]:.0f} s and {far[1]:.1f} GB extrapolated"
        for name, own, far in zip(commands, large, whole)
    ]
