"""`prepare-text` and `prepare-images`."""

import contextlib
import io
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.data import caption_lengths, image_arrays
from benchmarks.measure import Setting, in_own_process, interleaved, memory_mb, ratio, seconds_of
from uniter.cli.main import main
from uniter.runtime.device import keep_freed_memory
from uniter_data.prepare.extractors import ExtractorSettings, load_extractor
from uniter_data.prepare.images import ImageJob, prepare_images
from uniter_data.prepare.photographs import photograph_source, streamed_source
from uniter_data.prepare.sources import keyed_files
from uniter_data.readers.archives import image_files
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.skipping import Skipper
from uniter_data.tokenization import DEFAULT_TOKENIZER, load_tokenizer

CAPTIONS = 1_000_000
PHOTOGRAPHS = 128


def _command(setting: Setting, *args: object) -> tuple[float, float]:
    """Its seconds and its peak MB."""

    def call() -> None:
        output = ["--output_dir", str(setting.folder / str(args[0])), "--overwrite"]
        with contextlib.redirect_stdout(io.StringIO()):
            assert main([*map(str, args), *output]) == 0

    return seconds_of(call), memory_mb("VmHWM")


def captions(setting: Setting) -> list[str]:
    words = sorted(word for word in load_tokenizer(DEFAULT_TOKENIZER).get_vocab() if word.isalpha())
    lens = caption_lengths(CAPTIONS).tolist()
    drawn = map(
        words.__getitem__, np.random.default_rng(0).integers(len(words), size=sum(lens)).tolist()
    )
    path = setting.folder / "captions.csv"
    with path.open("w", encoding="utf-8") as file:
        file.write("image,caption\n")
        for number, length in enumerate(lens):
            file.write(f"{number // 5:012}.jpg,{' '.join(next(drawn) for _ in range(length))}\n")
    runs = [in_own_process(_command, setting, "prepare-text", path) for _ in range(setting.repeats)]
    rates = [CAPTIONS / seconds for seconds, _ in runs]
    return [
        f"{median(rates):,.0f} captions/s ({min(rates):,.0f} to {max(rates):,.0f}), and at most "
        f"{max(peak for _, peak in runs):,.0f} MB for {CAPTIONS:,}"
    ]


def features(setting: Setting) -> list[str]:
    folders = {count: setting.folder / f"npz_{count}" for count in (500, 5000)}
    for count, folder in folders.items():
        folder.mkdir()
        for number, arrays in enumerate(image_arrays(count)):
            np.savez(folder / f"{number}.npz", allow_pickle=False, **arrays)
    rounds = [
        [
            in_own_process(_command, setting, "prepare-images", folder)[1]
            for folder in folders.values()
        ]
        for _ in range(setting.repeats)
    ]
    few, many = zip(*rounds)
    return [f"peak memory for 5,000 images is {ratio(many, few)} that for 500: {max(many):,.0f} MB"]


def _photographs(folder: Path) -> Path:
    """Of Flickr's usual size."""
    folder.mkdir(exist_ok=True)
    generator = np.random.default_rng(0)
    for number in range(PHOTOGRAPHS):
        coarse = Image.fromarray(generator.integers(256, size=(94, 125, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(folder / f"{number}.jpg", quality=90)
    return folder


def _tar_shard(photographs: Path, samples: int) -> Path:
    path, text = photographs.with_name(f"{samples}.tar"), photographs.with_name("caption.txt")
    text.write_text("A dog runs across a field of tall grass .")
    with tarfile.open(path, "w") as shard:
        for number in range(samples):
            shard.add(photographs / f"{number % PHOTOGRAPHS}.jpg", f"{number:09}.jpg")
            shard.add(text, f"{number:09}.txt")
    return path


def tar(setting: Setting) -> list[str]:
    """One shard, so that nothing is freed between shards."""
    photographs = _photographs(setting.folder / "photographs")
    shards, lines = [_tar_shard(photographs, samples) for samples in (500, 5000)], []
    for command, *flags in (["prepare-text"], ["prepare-images", "--grid=2", "--image_size=28"]):
        rounds = [
            [in_own_process(_command, setting, command, shard, *flags)[1] for shard in shards]
            for _ in range(setting.repeats)
        ]
        few, many = zip(*rounds)
        lines.append(
            f"{command}: peak memory for 5,000 samples is {ratio(many, few)} that for 500: "
            f"{max(many):,.0f} MB"
        )
    return lines


def extraction(setting: Setting) -> list[str]:
    """From JPEG files, or a tar of them, to a finished database, against the model alone."""
    keep_freed_memory()
    folder = _photographs(setting.folder / "photographs")
    shards = [_tar_shard(folder, PHOTOGRAPHS)]
    extractor = load_extractor(ExtractorSettings(grid=3, image_size=126))
    job = ImageJob(sources=[folder], output_dir=setting.folder / "extracted", overwrite=True)
    ready = extractor.normalised(np.zeros((job.batch_size, 126, 126, 3), np.uint8))
    model = extractor.model.requires_grad_(False)

    def ours() -> None:
        files = keyed_files(folder, image_files(folder))
        prepare_images(job, photograph_source(folder, files, extractor, job.batch_size), Skipper())

    def from_tar() -> None:
        source = streamed_source(shards, ReadOptions(), extractor, job.batch_size)
        prepare_images(job, source, Skipper())

    def bare() -> None:
        for _ in range(PHOTOGRAPHS // job.batch_size):
            model(ready)

    times = interleaved({"a folder": ours, "a tar": from_tar, "bare": bare}, setting.repeats)
    return [
        f"from {name}: {ratio(times['bare'], times[name])} the bare model's rate, "
        f"{PHOTOGRAPHS / median(times[name]):.0f} images/s"
        for name in ("a folder", "a tar")
    ]


def appending(setting: Setting) -> list[str]:
    """Ten photographs, named beside the 8,000 that a database has, against those ten alone."""
    folder, ten = _photographs(setting.folder / "photographs"), setting.folder / "ten"
    grown, stored = setting.folder / "grown", setting.folder / "stored"
    flags = ["--grid=2", "--image_size=28"]  # so that the extractor hides no other cost
    for made in (grown, ten):
        made.mkdir()
    for number in range(8000):
        (grown / f"{number}.jpg").hardlink_to(folder / f"{number % PHOTOGRAPHS}.jpg")

    def seconds(*args: object) -> float:
        command = [sys.executable, "-m", "uniter", "prepare-images", *map(str, args), *flags]
        return seconds_of(partial(subprocess.run, command, check=True, capture_output=True))

    seconds(grown, "--output_dir", stored)
    rounds = []
    for turn in range(setting.repeats):
        for number in range(10):
            (grown / f"new_{turn}_{number}.jpg").hardlink_to(folder / f"{number}.jpg")
            shutil.copy(folder / f"{number}.jpg", ten)
        alone = seconds(ten, "--output_dir", setting.folder / "alone", "--overwrite")
        rounds.append((seconds(grown, "--output_dir", stored, "--append"), alone))
    appended, prepared = zip(*rounds)
    return [f"{ratio(appended, prepared)} the time of preparing the ten: {median(appended):.1f} s"]
