"""Made-up databases with the sizes of real ones."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Setting
from uniter.config.files import parse_config
from uniter.config.schema import TrainingConfig
from uniter_data import DetectFeatLmdbWriter, TxtTokLmdbWriter, Vocabulary

# How many of Flickr30k's images have 10, 11, ... regions in UNITER's released features.
_REGIONS = """71 55 116 176 270 337 426 570 742 821 1011 1120 1193 1310 1348 1337 1428 1309 1383
1330 1289 1174 1143 1121 1027 959 881 846 781 718 664 569 559 538 419 365 327 329 279 229 217 177
161 120 110 89 75 56 47 36 21 21 24 17 12 3 6 4 4 2 5 2 2 0 0 0 0 0 0 1 0 0 0 0 0 0 0 0 0 0 0 1"""
# How many of Flickr8k's captions have 1, 2, ... tokens under bert-base-cased.
_LENGTHS = """0 7 19 123 366 807 1790 2502 2928 3418 3522 3554 3323 2938 2437 1898 1516 1017 848
564 425 294 219 136 105 80 46 44 24 14 14 5 7 4 5 1 4 0 0 0 1"""
_SPREAD_SHARE = 0.05
VOCABULARY = Vocabulary(None, 101, 102, 103, 100, 0, (106, 28996), 28996)
FEATURE_WIDTH, CLASSES = 2048, 1601


def _draw(histogram: str, first: int, last: int, count: int) -> np.ndarray:
    """UNITER's other data sets reach its limits, so a small share is spread evenly up to `last`."""
    counted = np.array(histogram.split(), float)
    weights = np.full(last - first + 1, _SPREAD_SHARE / (last - first + 1))
    weights[: len(counted)] += (1 - _SPREAD_SHARE) * counted / counted.sum()
    generator = np.random.default_rng(first)
    return first + generator.choice(len(weights), count, p=weights / weights.sum())


def region_counts(images: int) -> np.ndarray:
    return _draw(_REGIONS, 10, 100, images)


def caption_lengths(captions: int) -> np.ndarray:
    return _draw(_LENGTHS, 1, 60, captions)


def image_arrays(images: int) -> Iterator[dict[str, np.ndarray]]:
    """Each image's arrays, as in a released database."""
    generator = np.random.default_rng(0)
    widths = {"norm_bb": 6, "features": FEATURE_WIDTH, "conf": 1, "soft_labels": CLASSES}
    pool = {name: generator.random((400, width)).astype("f2") for name, width in widths.items()}
    for number, count in enumerate(region_counts(images)):
        yield {name: rows[number % 300 :][:count] for name, rows in pool.items()}


def databases(setting: Setting, images: int = 2000) -> tuple[Path, Path]:
    """A text and an image database, with five captions to an image."""
    txt_db, img_db = setting.folder / f"txt_{images}", setting.folder / f"img_{images}"
    if not txt_db.exists():
        with DetectFeatLmdbWriter(img_db) as image_writer:
            for number, arrays in enumerate(image_arrays(images)):
                image_writer.add(f"{number}.npz", arrays, len(arrays["features"]))
        generator = np.random.default_rng(0)
        with TxtTokLmdbWriter(txt_db, VOCABULARY) as writer:
            for number, length in enumerate(caption_lengths(5 * images)):
                ids = generator.integers(*VOCABULARY.v_range, length).tolist()
                writer.add(str(number), ids, f"{number // 5}.npz")
    return txt_db, img_db


def english_captions(setting: Setting, images: int = 2000) -> Path:
    """A text database for the same images: runs of words from our docs, in BERT's tokens."""
    pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    words = re.findall(r"\b[A-Za-z]+\b", " ".join(page.read_text() for page in pages))
    lengths, vocabulary = caption_lengths(5 * images), Vocabulary.load("bert-base-cased")
    firsts = np.random.default_rng(0).integers(len(words) - lengths)
    texts = [" ".join(words[first : first + length]) for first, length in zip(firsts, lengths)]
    with TxtTokLmdbWriter(setting.folder / "english", vocabulary) as writer:
        for number, (ids, length) in enumerate(zip(vocabulary.encoder(texts), lengths)):
            writer.add(str(number), ids[:length], f"{number // 5}.npz")
    return setting.folder / "english"


def mlm_config(txt_db: Path, img_db: Path, size: str, /, **overrides: Any) -> TrainingConfig:
    dataset = {"db": [str(txt_db)], "img": [str(img_db)], "tasks": ["mlm"]}
    values = {"output_dir": "unused", "model_config": size, "train_datasets": [dataset]}
    return parse_config(values | overrides)
