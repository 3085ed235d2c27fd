"""Start-up time and memory at 1 and 10 million captions, and what a loader worker adds."""

import json
import multiprocessing
import time
from pathlib import Path

import lz4.frame
import msgpack
import numpy as np
from toolz import partition_all

from benchmarks.data import VOCABULARY, caption_lengths, mlm_config, region_counts
from benchmarks.measure import Setting, in_own_process, memory_mb, ratio
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_data import RegionRule
from uniter_data.storage.array_records import encode_msgpack
from uniter_data.storage.lmdb_store import LmdbWriter

SIZES = (1_000_000, 10_000_000)


def run(setting: Setting) -> list[str]:
    for captions in SIZES:
        in_own_process(_write, setting, captions)
    rounds = [[in_own_process(_start, setting, n) for n in SIZES] for _ in range(setting.repeats)]
    (small_s, small_mb, _), (large_s, large_mb, workers) = (zip(*runs) for runs in zip(*rounds))
    early, late = in_own_process(_worker_over_an_epoch, setting, SIZES[0])
    return [
        f"first batch: {max(small_s):.1f} s at 1M, {max(large_s):.1f} s at 10M, "
        f"{ratio(large_s, small_s)}",
        f"peak memory: {max(small_mb):,.0f} MB at 1M, {max(large_mb):,.0f} MB at 10M, "
        f"{ratio(large_mb, small_mb)}",
        f"a worker's private memory: {max(workers):.0f} MB at 10M after 500 batches; over an epoch "
        f"of 1M, {early:.0f} MB after a tenth and {late:.0f} MB at the end",
    ]


def _write(setting: Setting, captions: int) -> None:
    """Five captions to an image. Records repeat and features are 2 wide, to spare the disk."""
    txt_db, img_db = _paths(setting, captions)
    rule = RegionRule()
    lens, counts = caption_lengths(captions).tolist(), region_counts(captions // 5).tolist()
    keys = [f"image_{number:012}.npz" for number in range(len(counts))]
    texts = {n: lz4.frame.compress(msgpack.packb({"input_ids": [999] * n})) for n in set(lens)}
    images = {
        n: encode_msgpack({"features": np.ones((n, 2), "f2"), "norm_bb": np.ones((n, 6), "f2")})
        for n in set(counts)
    }
    for folder, records in (
        (txt_db, ((f"{n:08}", texts[length]) for n, length in enumerate(lens))),
        (img_db / rule.folder_name, zip(keys, map(images.__getitem__, counts))),
    ):
        folder.mkdir(parents=True)
        writer = LmdbWriter(folder)
        for key, value in records:
            writer.put(key, value)
        writer.commit()
        writer.close()
    for path, entries in (
        (txt_db / "id2len.json", (f'"{n:08}": {length}' for n, length in enumerate(lens))),
        (txt_db / "txt2img.json", (f'"{n:08}": "{keys[n // 5]}"' for n in range(captions))),
        (img_db / rule.count_file, (f'"{key}": {count}' for key, count in zip(keys, counts))),
    ):
        path.write_text("{" + ", ".join(map(", ".join, partition_all(10_000, entries))) + "}")
    (txt_db / "meta.json").write_text(json.dumps(VOCABULARY.to_meta()))


def _paths(setting: Setting, captions: int) -> tuple[Path, Path]:
    return setting.folder / f"many_txt_{captions}", setting.folder / f"many_img_{captions}"


def _start(setting: Setting, captions: int) -> tuple[float, float, float]:
    """Seconds to the first batch, the peak MB with mapped pages, and a worker's private MB."""
    started = time.perf_counter()
    config = mlm_config(*_paths(setting, captions), "tiny", n_workers=1)
    updates = build_trainer(config, Engine(), None).updates()
    next(updates)
    seconds = time.perf_counter() - started
    for _ in range(500):
        next(updates)
    return seconds, memory_mb("VmHWM"), _worker_mb()


def _worker_over_an_epoch(setting: Setting, captions: int) -> tuple[float, float]:
    config = mlm_config(*_paths(setting, captions), "tiny", n_workers=1)
    updates = build_trainer(config, Engine(), None).updates()
    sizes, seen = [], 0
    for share in (0.1, 1.0):
        while seen < share * captions:
            seen += next(updates)[0].examples
        sizes.append(_worker_mb())
    return sizes[0], sizes[1]


def _worker_mb() -> float:
    """Pages that the worker alone has written; the database's are the kernel's to drop."""
    (worker,) = multiprocessing.active_children()
    return memory_mb("Private_Dirty", str(worker.pid), "smaps_rollup")
