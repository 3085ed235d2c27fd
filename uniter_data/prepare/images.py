"""`prepare-images`: from photographs, feature files or shards to an image database."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.files.archives import shards_among
from uniter_data.files.containers import container_of
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Passed
from uniter_data.files.visual_genome import read_phrases
from uniter_data.prepare.downstream.annotated_images import annotated_source, read_boxed_images
from uniter_data.prepare.extractors import (
    Extractor,
    ExtractorSettings,
    GridExtractor,
    load_extractor,
    regions_in_use,
)
from uniter_data.prepare.feature_arrays import check_fractions, confident_first
from uniter_data.prepare.feature_files import merged_source, npz_source, tsv_source
from uniter_data.prepare.feature_hdf5 import hdf5_source
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.photograph_inputs import SHARD_KINDS, in_shards
from uniter_data.prepare.photographs import photograph_source, streamed_source
from uniter_data.prepare.skipping import BROKEN, Examples, Skipper
from uniter_data.prepare.sources import (
    ImageRecord,
    ImageSource,
    identity_of,
    joined_source,
    keyed_files,
    listed_images,
)
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.image_writer import DetectFeatLmdbWriter


@dataclass(kw_only=True)
class ImageJob:
    sources: Sequence[Path]
    output_dir: Path
    extractor: ExtractorSettings = field(default_factory=ExtractorSettings)
    boxes: Path | None = None  # Visual Genome's regions, COCO's instances, or VCR's questions
    image_data: Path | None = None
    batch_size: int = 32
    shard: tuple[int, int] | None = None  # (index from 0, number of shards)
    rule: RegionRule | None = None  # if given, it also cuts sources that choose their own regions
    compress: bool = False
    overwrite: bool = False
    feature_dtype: str = "float32"  # of a TSV's payload
    image_ids: Path | None = None  # names the rows of an HDF5 file
    image_column: str | None = None  # of a table that holds photographs
    key_by_content: bool = False
    box_order: Path | None = None  # iid_to_ann_ids, for COCO's `boxes`
    metadata_dir: Path | None = None  # for VCR's


@dataclass
class ImageSummary:
    images: int
    continued: int  # those that an interrupted run had done
    examples: Examples = field(default_factory=Examples)  # each: where, key, regions


def open_image_source(job: ImageJob, skipper: Skipper) -> ImageSource:
    databases = [path for path in job.sources if any(path.glob("*/data.mdb"))]
    if len(databases) == len(job.sources):
        return merged_source([DetectFeatLmdb(path) for path in databases])
    if databases:
        raise InputError(
            f"{databases[0]} is an image database, and merges only with others. Prepare each "
            "source into its own folder, then merge those."
        )
    inputs, others = shards_among(job.sources)
    folders = {path: _folder_files(path, others) for path in inputs if path.is_dir()}
    shards = [path for path in inputs if path not in folders and container_of(path) in SHARD_KINDS]
    photographs = [
        path for path, files in folders.items() if not _is_npz(next(iter(files.values())))
    ]
    if job.boxes is None and (job.box_order or job.metadata_dir):
        raise InputError("--box_order and --metadata_dir go with --boxes. Pass that too.")
    if not shards and not photographs:
        if job.boxes is not None:
            raise InputError("--boxes needs photographs, and these are features. Leave it out.")
        return joined_source([_features(job, path, folders.get(path)) for path in inputs], others)
    if features := [path for path in inputs if path not in {*shards, *photographs}]:
        raise InputError(
            f"{features[0]} holds no photographs, but {[*shards, *photographs][0]} does. "
            "Prepare them separately."
        )
    if job.boxes is not None and (shards or len(photographs) > 1):
        raise InputError("--boxes needs the photographs in one folder. Name that.")
    for shard in shards[:1]:  # a wrong file is refused before the extractor is fetched
        next(in_shards([shard], job.image_column, job.key_by_content), None)
    extractor = load_extractor(job.extractor)
    sources = [_photographs(job, path, folders[path], extractor, skipper) for path in photographs]
    if shards:
        stream = partial(in_shards, shards, job.image_column, job.key_by_content)
        source = streamed_source(shards, stream, extractor, job.batch_size)
        source.identity += f"{job.image_column}{job.key_by_content}"
        sources.append(source)
    return joined_source(sources, others)


def _is_npz(name: str) -> bool:
    return name.lower().endswith(".npz")


def _folder_files(folder: Path, others: list[Passed]) -> dict[str, str]:
    """Key → relative path. The folder's remaining files join `others`."""
    names, passed = listed_images(folder)
    if not names and any(file.where.endswith("_info.npy") for file in passed):
        raise InputError(
            f"{folder} is in MMF's layout, whose _info.npy files are pickles and could run code. "
            "Save each image as an .npz with features, bbox, image_w and image_h."
        )
    if not names:
        raise InputError(
            f"{folder} holds no photographs, .npz files or shards. Check the path, or name the "
            "TSV or HDF5 files themselves."
        )
    features = list(filter(_is_npz, names))
    if 0 < len(features) < len(names):
        raise InputError(
            f"{folder} holds both photographs and .npz files, such as {features[0]}. "
            "Put them in separate folders."
        )
    others += passed
    return keyed_files(folder, names)


def _features(job: ImageJob, path: Path, files: Mapping[str, str] | None) -> ImageSource:
    if files is not None:
        return npz_source(path, files)
    if _is_npz(path.name):
        return npz_source(path.parent, keyed_files(path.parent, [path.name]))
    if container_of(path) == "hdf5":
        return hdf5_source(path, job.image_ids)
    return tsv_source(TextFile(path), job.feature_dtype)


def _photographs(
    job: ImageJob, folder: Path, files: Mapping[str, str], extractor: Extractor, skipper: Skipper
) -> ImageSource:
    if job.boxes is None:
        return photograph_source(folder, files, extractor, job.batch_size)
    if not isinstance(extractor, GridExtractor) or job.rule is not None:
        raise InputError(
            "--boxes needs a backbone, not a detector, and no region flags. Leave one out."
        )
    if boxed := read_boxed_images(job.boxes, folder, job.box_order, job.metadata_dir):
        source = annotated_source(boxed, folder, files, extractor, job.batch_size)
    else:
        boxes = _given_boxes(job.boxes, job.image_data, KeyMatcher(files, folder), skipper)
        source = photograph_source(folder, files, extractor, job.batch_size, boxes)
    read = identity_of(filter(None, (job.boxes, job.box_order)))
    return replace(source, identity=source.identity + read)


def _given_boxes(
    path: Path, image_data: Path | None, matcher: KeyMatcher, skipper: Skipper
) -> dict[str, np.ndarray]:
    """Key → (n, 4) fractions."""
    corners: dict[str, array] = defaultdict(lambda: array("f"))
    find = lru_cache(maxsize=16)(matcher.find)
    for row in read_phrases(path, image_data):
        if isinstance(row, Broken):
            skipper.skip(row)
            skipper.left_out[BROKEN] -= 1  # the account is of images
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
        job.rule or source.layout or RegionRule(),
        compress=job.compress,
        meta=meta,
        overwrite=job.overwrite,
        job=source.identity,
        inputs=[
            *job.sources,
            *stores,
            job.boxes,
            job.image_data,
            job.box_order,
            job.metadata_dir,
            job.image_ids,
            job.extractor.name,
        ],
    ) as writer:
        summary = ImageSummary(0, len(writer))
        advance(len(writer))

        def wanted(number: int, key: str) -> bool:
            skipper.left_out["other shards"] += number % shards != index
            return number % shards == index and key not in writer

        for record in (source.events or source.read)(wanted):
            advance(isinstance(record, ImageRecord | Broken))
            if not isinstance(record, ImageRecord):
                skipper.take(record)
                continue
            try:
                regions = _add(writer, record, source, job.rule)
            except InputError as error:
                raise InputError(f"{record.where}: {error} {source.hint}".strip()) from None
            summary.examples.offer((record.where, record.key, regions))
        if not len(writer) and not job.shard:
            fix = source.hint or "Check the files."
            raise InputError(f"No image of {job.sources[0]} could be read. {fix}")
        summary.images = len(writer)
        return summary


def _add(
    writer: DetectFeatLmdbWriter, record: ImageRecord, source: ImageSource, rule: RegionRule | None
) -> str:
    """Returns what was stored, in words."""
    arrays, count = record.arrays, None if rule else record.count
    if source.is_imported:
        check_fractions(arrays["norm_bb"])
        arrays = confident_first(arrays, rule or RegionRule()) if count is None else arrays
    if record.origin:
        writer.note_origin(record.key, record.origin)
    writer.add(record.key, arrays, count)
    regions = regions_in_use((dict(arrays), count), rule or RegionRule())
    box = ", ".join(f"{corner:.2f}" for corner in arrays["norm_bb"][regions - 1, :4].tolist())
    return f"{regions} regions, {arrays['features'].shape[1]:,} wide; last box {box}"
