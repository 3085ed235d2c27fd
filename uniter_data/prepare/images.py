"""`prepare-images`: from photographs, feature files or shards to an image database."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.prepare.downstream.annotated_images import annotated_source, read_boxed_images
from uniter_data.prepare.extractors import (
    Extractor,
    ExtractorSettings,
    GridExtractor,
    Placement,
    load_extractor,
    regions_in_use,
)
from uniter_data.prepare.feature_arrays import (
    check_imported_boxes,
    confident_first,
    non_finite_array,
)
from uniter_data.prepare.feature_files import merged_source, npz_source
from uniter_data.prepare.feature_hdf5 import hdf5_source
from uniter_data.prepare.feature_tsv import tsv_source
from uniter_data.prepare.known_images import KnownImages, open_appender
from uniter_data.prepare.named_files import is_feature_file
from uniter_data.prepare.photograph_inputs import SHARD_KINDS, in_shards
from uniter_data.prepare.photographs import photograph_source, streamed_source
from uniter_data.prepare.sources import (
    ImageRecord,
    ImageSource,
    identity_of,
    joined_source,
    keyed_files,
)
from uniter_data.readers.archives import listed_images, shards_among
from uniter_data.readers.containers import container_of
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.readers.lines import TextFile
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken, Passed
from uniter_data.readers.skipping import BROKEN, KNOWN, Samples, Skipper
from uniter_data.readers.visual_genome import read_phrases
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.image_writer import DetectFeatLmdbWriter
from uniter_data.storage.lmdb_store import check_key
from uniter_data.storage.origins import Origin

CUT = "cut_to_layout"  # in meta.json: region flags were given, though with their default values


@dataclass(kw_only=True)
class ImageJob:
    sources: Sequence[Path]
    output_dir: Path
    extractor: ExtractorSettings = field(default_factory=ExtractorSettings)
    placement: Placement | None = None  # of the extractor
    boxes: Path | None = None  # Visual Genome's regions, COCO's instances, or VCR's questions
    image_data: Path | None = None
    batch_size: int = 32
    shard: tuple[int, int] | None = None  # (index from 0, number of shards)
    rule: RegionRule | None = None  # if given, it also cuts sources that choose their own regions
    compress: bool = False
    overwrite: bool = False
    append: bool = False
    feature_dtype: str | None = None  # of a TSV's payload
    image_ids: Path | None = None  # names the rows of an HDF5 file
    reading: ReadOptions = field(default_factory=ReadOptions)  # of shards
    box_order: Path | None = None  # iid_to_ann_ids, for COCO's `boxes`
    metadata_dir: Path | None = None  # for VCR's


@dataclass
class ImageSummary:
    images: int
    continued: int  # those that an interrupted run had done
    samples: Samples = field(default_factory=Samples)  # each: where, key, regions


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
        path for path, files in folders.items() if not is_feature_file(next(iter(files.values())))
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
        next(in_shards([shard], job.reading), None)
    extractor = load_extractor(job.extractor, job.placement)
    sources = [_photographs(job, path, folders[path], extractor, skipper) for path in photographs]
    if shards:
        sources.append(streamed_source(shards, job.reading, extractor, job.batch_size))
    return joined_source(sources, others)


def _folder_files(folder: Path, others: list[Passed]) -> dict[str, str]:
    """Map each image's key to its relative path. The remaining files are added to `others`."""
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
    features = list(filter(is_feature_file, names))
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
    if is_feature_file(path.name):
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
    """Read Visual Genome's boxes, and map each image's key to their (n, 4) fractions."""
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
    index, shards = job.shard or (0, 1)
    with _writer(job, source) as writer:
        summary, known = ImageSummary(0, len(writer)), KnownImages(writer)
        advance(len(writer))

        def wanted(number: int, key: str, origin: Callable[[], Origin] | None = None) -> bool:
            if number % shards != index:
                skipper.left_out["other shards"] += 1
            elif origin and known.has_photograph(key, origin):
                skipper.left_out[KNOWN] += 1
                advance(1)
            else:
                return key not in writer
            return False

        for record in source.events(wanted):
            advance(isinstance(record, ImageRecord | Broken))
            if not isinstance(record, ImageRecord):
                skipper.take(record)
                continue
            if name := non_finite_array(record.arrays):
                skipper.skip(Broken(record.where, f"its {name} hold NaN or infinity"))
                continue
            check_key(record.key, record.where)
            try:
                regions = _add(writer, known, record, source, job.rule)
            except InputError as error:
                raise InputError(f"{record.where}: {error} {source.hint}".strip()) from None
            if regions is None:
                skipper.left_out[KNOWN] += 1
            else:
                summary.samples.offer((record.where, record.key, regions))
        if not (len(writer) or job.shard or skipper.left_out[KNOWN]):
            fix = source.hint or "Check the files."
            raise InputError(f"No image of {job.sources[0]} could be read. {fix}")
        summary.images = len(writer)
        return summary


def _writer(job: ImageJob, source: ImageSource) -> DetectFeatLmdbWriter:
    precision = job.placement.precision if job.placement else "fp32"
    identity = source.identity + ("" if precision == "fp32" else precision)
    if job.append:
        return open_appender(job.output_dir, source, identity)
    meta = source.meta | ({"shard": list(job.shard)} if job.shard else {})
    meta |= {CUT: True} if job.rule == RegionRule() else {}
    # A database to merge may be made of links into the output.
    stores = [store for path in job.sources for store in path.glob("*/data.mdb")]
    side_inputs = [job.boxes, job.image_data, job.box_order, job.metadata_dir, job.image_ids]
    return DetectFeatLmdbWriter(
        job.output_dir,
        job.rule or source.layout or RegionRule(),
        compress=job.compress,
        meta=meta,
        overwrite=job.overwrite,
        job=identity,
        inputs=[*job.sources, *stores, *side_inputs, job.extractor.name],
    )


def _add(
    writer: DetectFeatLmdbWriter,
    known: KnownImages,
    record: ImageRecord,
    source: ImageSource,
    rule: RegionRule | None,
) -> str | None:
    """Returns what was stored, in words, or None for an image that the database had."""
    arrays, count = record.arrays, None if rule else record.count
    if source.is_imported:
        check_imported_boxes(arrays["norm_bb"])
        arrays = confident_first(arrays, rule or RegionRule()) if count is None else arrays
    if known.has_regions(record.key, arrays, count):
        return None
    if record.origin:
        writer.note_origin(record.key, record.origin)
    writer.add(record.key, arrays, count)
    regions = regions_in_use((dict(arrays), count), rule or RegionRule())
    box = ", ".join(f"{corner:.2f}" for corner in arrays["norm_bb"][regions - 1, :4].tolist())
    return f"{regions} regions, {arrays['features'].shape[1]:,} wide; last box {box}"
