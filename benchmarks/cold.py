"""Loading random images from a file that has been dropped from the kernel's cache."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import lmdb
import numpy as np
import psutil
import torch

from benchmarks.data import CLASSES, FEATURE_WIDTH, VOCABULARY
from benchmarks.measure import Setting, ratio
from uniter.runtime.device import keep_freed_memory
from uniter_data import (
    DetectFeatLmdb,
    DetectFeatLmdbWriter,
    MlmDataset,
    TxtTokLmdb,
    TxtTokLmdbWriter,
    pack_rows,
)

# A turn reads so small a share that read-ahead seldom brings in an image that is wanted later.
IMAGES, READ, BATCH, REGIONS, THREADS = 20_000, 1_000, 200, 36, 16
Reader = Callable[[list[np.ndarray]], None]


def _write(txt_db: Path, img_db: Path) -> None:
    generator = np.random.default_rng(0)
    widths = {"features": FEATURE_WIDTH, "norm_bb": 6, "conf": 1, "soft_labels": CLASSES}
    arrays = {name: generator.random((REGIONS, n)).astype("f2") for name, n in widths.items()}
    with DetectFeatLmdbWriter(img_db) as images, TxtTokLmdbWriter(txt_db, VOCABULARY) as texts:
        for number in range(IMAGES):
            images.add(f"{number}.npz", arrays, REGIONS)
            texts.add(str(number), [999] * 12, f"{number}.npz")


def _ours(dataset: MlmDataset, batches: list[np.ndarray]) -> None:
    for indices in batches:
        pack_rows(dataset.rows(indices, 0))


def _as_uniter(folder: Path, batches: list[np.ndarray]) -> None:
    """py-lmdb with read-ahead, which has read a whole record when `get` returns."""
    env = lmdb.open(str(folder), readonly=True, lock=False, readahead=True)
    with env, env.begin(buffers=True) as txn:
        for number in np.concatenate(batches):
            txn.get(f"{number}.npz".encode())


def _pread(file: Path, starts: np.ndarray, batches: list[np.ndarray]) -> None:
    """Only the features' bytes, from places that are known, with nothing decoded or joined."""
    with file.open("rb") as opened, ThreadPoolExecutor(THREADS) as pool:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        read = partial(os.pread, opened.fileno(), REGIONS * FEATURE_WIDTH * 2)
        sum(map(len, pool.map(read, starts[np.concatenate(batches)].tolist())))


def _from_cold(
    img_db: DetectFeatLmdb, read: Reader, batches: list[np.ndarray]
) -> tuple[float, float]:
    """Images a second, and the KiB that the disk read for each."""
    img_db.store.forget_pages()  # the kernel drops no page that is mapped
    with (img_db.store.folder / "data.mdb").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, started = psutil.Process().io_counters().read_bytes, time.perf_counter()
    read(batches)
    seconds, after = time.perf_counter() - started, psutil.Process().io_counters().read_bytes
    return READ / seconds, (after - before) / READ / 1024


def run(setting: Setting) -> list[str]:
    torch.set_num_threads(1)
    keep_freed_memory()
    txt_path, img_path = setting.folder / "cold_txt", setting.folder / "cold_img"
    if not img_path.exists():
        _write(txt_path, img_path)
    img_db = DetectFeatLmdb(img_path)
    folder = img_db.store.folder
    starts = img_db.store.locate_all(f"{number}.npz" for number in range(IMAGES))[:, 0]
    readers: dict[str, Reader] = {
        "ours": partial(_ours, MlmDataset(TxtTokLmdb(txt_path), img_db)),
        "UNITER's setting": partial(_as_uniter, folder),
        f"{THREADS} threads of pread": partial(_pread, folder / "data.mdb", starts),
    }
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in readers}
    generator = np.random.default_rng(0)
    for _ in range(setting.repeats):
        for name, read in readers.items():  # other images for each, as a disk may cache too
            batches = list(generator.choice(IMAGES, (READ // BATCH, BATCH), replace=False))
            turns[name].append(_from_cold(img_db, read, batches))
    if not all(size for _, size in turns["ours"]):
        return [f"not run: {setting.folder} is not on a local disk; set TMPDIR to one that is"]
    lines, ours = [], [rate for rate, _ in turns["ours"]]
    for name, figures in turns.items():
        rates, sizes = zip(*figures)
        lead = "" if name == "ours" else f"; ours is {ratio(ours, rates)} that"
        lines.append(
            f"{name}: {median(rates):,.0f} images/s, {median(sizes):,.0f} KiB for each{lead}"
        )
    return lines
