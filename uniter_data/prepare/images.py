"""`prepare-images`: from photographs, feature files or shards to an image database."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.visual_genome import read_phrases
from uniter_data.prepare.extractors import ExtractorSettings, GridExtractor, load_extractor
from uniter_data.prepare.feature_files import merged_source, npz_source, tsv_source
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.photographs import photograph_source
from uniter_data.prepare.skipping import Skipper
from uniter_data.prepare.sources import ImageSource, identity_of, image_files, keyed_files
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.image_writer import DetectFeatLmdbWriter


@dataclass(kw_only=True)
class ImageJob:
    sources: Sequence[Path]
    output_dir: Path
    extractor: ExtractorSettings = field(default_factory=ExtractorSettings)
    boxes: Path | None = None  # Visual Genome regions to take features for as well
    image_data: Path | None = None
    batch_size: int = 32
    shard: tuple[int, int] | None = None  # (index from 0, number of shards)
    rule: RegionRule | None = None  # if given, it also cuts sources that choose their own regions
    compress: bool = False
    overwrite: bool = False


@dataclass
class ImageSummary:
    images: int
    continued: int  # those that an interrupted run had done


def open_image_source(job: ImageJob, skipper: Skipper) -> ImageSource:
    for path in job.sources:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if all(any(path.glob("*/data.mdb")) for path in job.sources):
        return merged_source([DetectFeatLmdb(path) for path in job.sources])
    if len(job.sources) > 1:
        raise InputError(
            "Several sources can be given only to merge image databases. Prepare each source "
            "into its own folder, then merge those."
        )
    (path,) = job.sources
    if path.is_file():
        return tsv_source(TextFile(path))
    names = image_files(path)
    features = [name for name in names if name.lower().endswith(".npz")]
    if not names:
        raise InputError(f"{path} holds no photographs and no .npz files. Check the path.")
    if len(features) == len(names):
        return npz_source(path, keyed_files(path, names))
    if features:
        raise InputError(
            f"{path} holds both photographs and .npz files, such as {features[0]}. "
            "Put them in separate folders."
        )
    files = keyed_files(path, names)
    extractor = load_extractor(job.extractor)
    if job.boxes is None:
        return photograph_source(path, files, extractor, job.batch_size)
    if not isinstance(extractor, GridExtractor) or job.rule is not None:
        raise InputError(
            "--boxes needs a backbone, not a detector, and no region flags. Leave one out."
        )
    boxes = _given_boxes(job.boxes, job.image_data, KeyMatcher(files, path), skipper)
    source = photograph_source(path, files, extractor, job.batch_size, boxes)
    return replace(source, identity=source.identity + identity_of(iter([job.boxes])))


def _given_boxes(
    path: Path, image_data: Path | None, matcher: KeyMatcher, skipper: Skipper
) -> dict[str, np.ndarray]:
    """Key → (n, 4) fractions."""
    corners: dict[str, array] = defaultdict(lambda: array("f"))
    find = lru_cache(maxsize=16)(matcher.find)
    for row in read_phrases(path, image_data):
        if isinstance(row, Broken):
            skipper.skip(row)
        elif key := find(row.image):
            corners[key].extend(row.corners)
    if not corners:
        raise InputError(f"No box of {path} belongs to one of the photographs. Check --boxes.")
    return {key: np.array(values).reshape(-1, 4) for key, values in corners.items()}


def prepare_images(
    job: ImageJob,
    source: ImageSource,
    skipper: Skipper,
    advance: Callable[[int], None] = lambda count: None,
) -> ImageSummary:
    # A database to merge may be made of links into the output.
    stores = [store for path in job.sources for store in path.glob("*/data.mdb")]
    index, shards = job.shard or (0, 1)
    meta = source.meta | ({"shard": [index, shards]} if job.shard else {})
    with DetectFeatLmdbWriter(
        job.output_dir,
        job.rule or RegionRule(),
        compress=job.compress,
        meta=meta,
        overwrite=job.overwrite,
        job=source.identity,
        inputs=[*job.sources, *stores, job.boxes, job.image_data, job.extractor.name],
    ) as writer:
        continued = len(writer)
        advance(continued)
        for record in source.read(lambda n, key: n % shards == index and key not in writer):
            advance(1)
            if isinstance(record, Broken):
                skipper.skip(record)
                continue
            try:
                writer.add(record.key, record.arrays, None if job.rule else record.count)
            except InputError as error:
                raise InputError(f"{record.where}: {error}") from None
        if not len(writer) and not job.shard:
            raise InputError(f"No image of {job.sources[0]} could be read. Check the files.")
        return ImageSummary(len(writer), continued)
