"""A fine-tuned classifier in use: its memory over a long table, and its time in ONNX Runtime."""

import csv
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

import uniter
from benchmarks.measure import Setting, in_own_process, interleaved, memory_mb, ratio
from benchmarks.seeds import command
from uniter.checkpoints.hub.onnx_file import in_onnx_runtime
from uniter.checkpoints.hub.processing_uniter import UniterProcessor
from uniter_data import Regions

_ROWS = (1_000, 10_000)
_TRAINING_ROWS, _CALLS = 64, 50
_TEXT = "A brown dog runs across the grass with a ball in its mouth ."
_EXTRACTOR = ("--image_size=56",)  # the default one, with few pixels but the usual 17 regions


def table_memory(setting: Setting) -> list[str]:
    """Each row has a label and a photograph of its own. Each size has a process of its own."""
    run = _classifier(setting, "tiny")
    peaks = [in_own_process(_peak, setting, run, _table(setting, rows)) for rows in _ROWS]
    figures = ", ".join(f"{rows:,} rows: {peak:,.0f} MB" for rows, peak in zip(_ROWS, peaks))
    return [f"{figures}; {peaks[1] / peaks[0]:.2f}×"]


def _peak(setting: Setting, run: Path, table: Path) -> float:
    command("predict", "--checkpoint", run, "--input", table, "--output_dir", table.with_suffix(""))
    return memory_mb("VmHWM")


def onnx(setting: Setting) -> list[str]:
    """One example, from its text and regions to its probabilities. No photograph is extracted."""
    return [_one_example(setting, size) for size in ("tiny", "small", "base")]


def _one_example(setting: Setting, size: str) -> str:
    run, export = _classifier(setting, size), setting.folder / f"onnx-{size}"
    command("export", "--format=onnx", "--checkpoint", run, "--output_dir", export)
    model, processor = uniter.load(run), UniterProcessor.from_pretrained(export)
    regions, logits_of = (
        model.runner.images.regions(_photograph(setting, 0)),
        in_onnx_runtime(export),
    )
    assert isinstance(regions, Regions)
    arrays = {"features": regions.features, "boxes": regions.boxes}

    def ours() -> torch.Tensor:
        return torch.tensor(list(model.predict(_TEXT, regions).probabilities.values()))

    def theirs() -> torch.Tensor:
        return logits_of(processor(text=_TEXT, regions=arrays))[0].softmax(0)

    works = {
        "ours": lambda: [ours() for _ in range(_CALLS)],
        "onnx": lambda: [theirs() for _ in range(_CALLS)],
    }
    times = interleaved(works, setting.repeats)
    each = ", ".join(f"{name} {1000 * median(own) / _CALLS:.1f} ms" for name, own in times.items())
    return (
        f"{size}: {each}; {ratio(times['ours'], times['onnx'])} our speed; probabilities within "
        f"{(ours() - theirs()).abs().max():.1g}"
    )


def _classifier(setting: Setting, size: str) -> Path:
    img_db, txt_db, run = (
        setting.folder / name for name in ("photos-img", "photos-rows", f"classify-{size}")
    )
    if not txt_db.exists():
        table = _table(setting, _TRAINING_ROWS)
        command("prepare-images", table.parent / "photos", *_EXTRACTOR, "--output_dir", img_db)
        command("prepare-task", "classify", table, "--img_db", img_db, "--output_dir", txt_db)
    data = "--train_txt_db", txt_db, "--train_img_db", img_db, "--output_dir", run
    keys = "--num_train_steps=2", "--train_batch_size=320", "--n_workers=0"
    command("finetune", "--task=classify", "--model_config", size, *data, *keys)
    return run


def _table(setting: Setting, rows: int) -> Path:
    with (table := setting.folder / f"table-{rows}.csv").open("w", newline="") as file:
        lines = ((_photograph(setting, n), _TEXT, f"class {n % 10}") for n in range(rows))
        csv.writer(file).writerows([("image", "text", "label"), *lines])
    return table


def _photograph(setting: Setting, number: int) -> Path:
    if not (file := setting.folder / f"photos/{number}.jpg").exists():
        file.parent.mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((320, 240)).save(file)
    return file
