"""Feeding photographs to an extractor, while the next ones are decoded."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from toolz import partition_all

from uniter_data.prepare.extractors import Extractor
from uniter_data.prepare.photograph_inputs import Found, in_folder, in_shards
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted, identity_of
from uniter_data.readers.decoding import read_photograph
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken, SkippedInput


def photograph_source(
    folder: Path,
    files: Mapping[str, str],
    extractor: Extractor,
    batch_size: int,
    boxes: Mapping[str, np.ndarray] | None = None,
) -> ImageSource:
    """`boxes`: key → (n, 4) fractions, whose features are stored after the regions in use."""
    return ImageSource(
        f"{len(files):,} photographs, through {extractor}",
        identity_of(folder / name for name in files.values()),
        len(files),
        lambda wanted: extracted(in_folder(folder, files), wanted, extractor, batch_size, boxes),
        meta={"extractor": extractor.settings.to_dict()},
    )


def streamed_source(
    shards: Sequence[Path], options: ReadOptions, extractor: Extractor, batch_size: int
) -> ImageSource:
    more = f" and {len(shards) - 1:,} more" if len(shards) > 1 else ""
    image_columns = ",".join(options.columns.get("image", ["None"]))
    return ImageSource(
        f"the photographs in {shards[0]}{more}, through {extractor}",
        f"{identity_of(shards)}{image_columns}{options.key_by_content}",
        None,
        lambda wanted: extracted(in_shards(shards, options), wanted, extractor, batch_size),
        meta={"extractor": extractor.settings.to_dict()},
    )


def extracted(
    photographs: Iterator[Found | SkippedInput],
    wanted: Wanted,
    extractor: Extractor,
    batch_size: int,
    boxes: Mapping[str, np.ndarray] | None = None,
) -> ImageEvents:
    """Yield a record for each photograph that is `wanted`, or say why it is broken."""
    skipped: deque[SkippedInput] = deque()

    def load(found: Found, content: bytes | None) -> tuple[Found, np.ndarray] | Broken:
        settings = extractor.settings
        photograph = read_photograph(
            found.where, settings.image_size, content, settings.white_level
        )
        if isinstance(photograph, Broken):
            return photograph
        found = replace(found, origin=found.fingerprinted_origin(), read=None)
        return found, extractor.pixels(photograph)

    def loaded() -> Iterator[tuple[Found, np.ndarray] | Broken]:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            ahead: deque[Future] = deque()
            numbers = count()
            for found in photographs:
                if not isinstance(found, Found):
                    skipped.append(found)
                elif wanted(next(numbers), found.key, found.fingerprinted_origin):
                    ahead.append(pool.submit(load, found, found.read and found.read()))
                if len(ahead) > 2 * batch_size:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    for batch in partition_all(batch_size, loaded()):
        skipped.extend(item for item in batch if isinstance(item, Broken))
        while skipped:
            yield skipped.popleft()
        if good := [item for item in batch if not isinstance(item, Broken)]:
            given = [(boxes or {}).get(found.key) for found, _ in good]
            for (found, _), record in zip(good, extractor([pixels for _, pixels in good], given)):
                yield ImageRecord(found.where, found.key, *record, found.origin)
    yield from skipped
