"""Reading photographs, and feeding a folder of them to an extractor."""

import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps
from toolz import partition_all

from uniter_data.files.lines import Broken
from uniter_data.prepare.sources import ImageRecord, ImageSource, Records, Wanted, identity_of

if TYPE_CHECKING:
    from uniter_data.prepare.extractors import Extractor

MAX_PIXELS = 178_956_970  # where Pillow itself refuses
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_photograph(path: Path, at_least: int) -> Image.Image | Broken:
    """Upright and in RGB. A JPEG is decoded no larger than sides of `at_least` pixels need."""
    try:
        # Naming the formats keeps Pillow from handing a PostScript file to Ghostscript.
        Image.init()
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            image.draft("RGB", (2 * at_least, 2 * at_least))
            return as_rgb(image)
    except Image.DecompressionBombError:
        return Broken(str(path), f"it is over the limit of {MAX_PIXELS:,} pixels")
    except Exception as error:  # each decoder has its own ways to fail
        cause = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        return Broken(str(path), f"it cannot be read as a photograph ({cause})")


def as_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip these, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def photograph_source(
    folder: Path,
    files: Mapping[str, str],
    extractor: "Extractor",
    batch_size: int,
    boxes: Mapping[str, np.ndarray] | None = None,
) -> ImageSource:
    """`boxes`: key → (n, 4) fractions, whose features are stored after the regions in use."""

    def load(key: str) -> tuple[str, np.ndarray | Broken]:
        photograph = read_photograph(folder / files[key], extractor.settings.image_size)
        return key, photograph if isinstance(photograph, Broken) else extractor.pixels(photograph)

    def loaded(keys: Iterable[str]) -> Iterator[tuple[str, np.ndarray | Broken]]:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            ahead: deque[Future] = deque()
            for key in keys:
                ahead.append(pool.submit(load, key))
                if len(ahead) > 2 * batch_size:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def read(wanted: Wanted) -> Records:
        keys = (key for number, key in enumerate(files) if wanted(number, key))
        for batch in partition_all(batch_size, loaded(keys)):
            yield from (pixels for _, pixels in batch if isinstance(pixels, Broken))
            if good := {key: pixels for key, pixels in batch if not isinstance(pixels, Broken)}:
                given = [(boxes or {}).get(key) for key in good]
                for key, (arrays, count) in zip(good, extractor(list(good.values()), given)):
                    yield ImageRecord(str(folder / files[key]), key, arrays, count)

    identity = identity_of(folder / name for name in files.values())
    description = f"{len(files):,} photographs, through {extractor}"
    meta = {"extractor": extractor.settings.to_dict()}
    return ImageSource(description, identity, len(files), read, meta)
