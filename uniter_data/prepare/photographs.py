"""Reading photographs, and feeding them to an extractor."""

import io
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageOps
from toolz import partition_all

from uniter_data.errors import InputError
from uniter_data.files.lines import Broken
from uniter_data.files.records import Aside
from uniter_data.prepare.photograph_inputs import Found, in_folder
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted, identity_of

if TYPE_CHECKING:
    from uniter_data.prepare.extractors import Extractor

MAX_PIXELS = 178_956_970  # where Pillow itself refuses
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_photograph(
    path: Path | str, at_least: int, content: bytes | None = None
) -> Image.Image | Broken:
    """Upright and in RGB. A JPEG is decoded no larger than sides of `at_least` pixels need.

    Given its `content`, `path` only names it.
    """
    try:
        # Naming the formats keeps Pillow from handing a PostScript file to Ghostscript.
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with Image.open(path if content is None else io.BytesIO(content), "r", formats) as image:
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
    elif image.mode in ("I", "F"):
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_bytes(grey: np.ndarray) -> np.ndarray:
    """(h, w) of 32 bits, which say nothing of their range: white is the least of the usual ones."""
    whites = (1, 255, 65535) if grey.dtype.kind == "f" else (255, 65535)
    white = next((white for white in whites if grey.max() <= white * 1.001), None)
    if white is None or grey.min() < 0:
        raise InputError(f"its values, {grey.min():g} to {grey.max():g}, are in no usual range")
    return (grey * (255 / white)).round().astype(np.uint8)


def photograph_source(
    folder: Path,
    files: Mapping[str, str],
    extractor: "Extractor",
    batch_size: int,
    boxes: Mapping[str, np.ndarray] | None = None,
) -> ImageSource:
    """`boxes`: key → (n, 4) fractions, whose features are stored after the regions in use."""
    return ImageSource.of(
        f"{len(files):,} photographs, through {extractor}",
        identity_of(folder / name for name in files.values()),
        len(files),
        lambda wanted: _extracted(in_folder(folder, files), wanted, extractor, batch_size, boxes),
        meta={"extractor": extractor.settings.to_dict()},
    )


def streamed_source(
    shards: Sequence[Path],
    photographs: Callable[[], Iterator[Found | Aside]],
    extractor: "Extractor",
    batch_size: int,
) -> ImageSource:
    more = f" and {len(shards) - 1:,} more" * (len(shards) > 1)
    return ImageSource.of(
        f"the photographs in {shards[0]}{more}, through {extractor}",
        identity_of(iter(shards)),
        None,
        lambda wanted: _extracted(photographs(), wanted, extractor, batch_size),
        meta={"extractor": extractor.settings.to_dict()},
    )


def _extracted(
    photographs: Iterator[Found | Aside],
    wanted: Wanted,
    extractor: "Extractor",
    batch_size: int,
    boxes: Mapping[str, np.ndarray] | None = None,
) -> ImageEvents:
    asides: deque[Aside] = deque()

    def load(found: Found, content: bytes | None) -> tuple[Found, np.ndarray] | Broken:
        photograph = read_photograph(found.where, extractor.settings.image_size, content)
        if isinstance(photograph, Broken):
            return photograph
        return found.fingerprinted(), extractor.pixels(photograph)

    def loaded() -> Iterator[tuple[Found, np.ndarray] | Broken]:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            ahead: deque[Future] = deque()
            numbers = count()
            for found in photographs:
                if not isinstance(found, Found):
                    asides.append(found)
                elif wanted(next(numbers), found.key):
                    ahead.append(pool.submit(load, found, found.read and found.read()))
                if len(ahead) > 2 * batch_size:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    for batch in partition_all(batch_size, loaded()):
        asides.extend(item for item in batch if isinstance(item, Broken))
        while asides:
            yield asides.popleft()
        if good := [item for item in batch if not isinstance(item, Broken)]:
            given = [(boxes or {}).get(found.key) for found, _ in good]
            for (found, _), record in zip(good, extractor([pixels for _, pixels in good], given)):
                yield ImageRecord(found.where, found.key, *record, found.origin)
    yield from asides
