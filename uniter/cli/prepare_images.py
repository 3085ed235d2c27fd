"""`uniter prepare-images`."""

import argparse
import re
from pathlib import Path

from uniter.cli.arguments import Parser, positive, region_options


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        nargs="+",
        help="folders or shards of photographs; .npz, TSV or HDF5 features; or databases to merge",
    )
    parser.flag("output_dir", "the new image database", type=Path, required=True)
    parser.flag("extractor", "a Hugging Face name or folder", default="facebook/dinov2-small")
    parser.flag("grid", "N, for N×N cells (default: 4)", type=positive)
    parser.flag("image_size", "in pixels (default: 224, or 800 for DETR)", type=positive)
    parser.flag("boxes", "COCO's instances, VCR's questions, or Visual Genome's regions", type=Path)
    parser.flag("image_data", "the image sizes that go with --boxes", type=Path)
    parser.flag("box_order", "a file of iid_to_ann_ids, for COCO's boxes", type=Path)
    parser.flag("metadata_dir", "VCR's box files, if not beside the photographs", type=Path)
    parser.flag("batch_size", "photographs at a time", type=positive, default=32)
    parser.flag("shard", "I/N: do only part I of N; merge the N results afterwards", type=_shard)
    types = ["float16", "float32", "float64"]
    parser.flag("feature_dtype", "of a TSV's features", choices=types, default="float32")
    parser.flag("image_ids", "the names of an HDF5 file's rows", type=Path)
    parser.key_flags()
    parser.region_flags()
    parser.writing_flags()


def run(args: argparse.Namespace) -> None:
    from uniter.execution.device import keep_freed_memory
    from uniter.terminal import ProgressBar, say, say_examples, warn
    from uniter_data import RegionRule
    from uniter_data.prepare.extractors import ExtractorSettings
    from uniter_data.prepare.images import ImageJob, open_image_source, prepare_images
    from uniter_data.prepare.skipping import Skipper

    options = region_options(args)
    job = ImageJob(
        sources=args.source,
        output_dir=args.output_dir,
        extractor=ExtractorSettings(args.extractor, args.grid or 0, args.image_size or 0),
        boxes=args.boxes,
        image_data=args.image_data,
        box_order=args.box_order,
        metadata_dir=args.metadata_dir,
        batch_size=args.batch_size,
        shard=args.shard,
        compress=options.pop("compress", False),
        rule=RegionRule(**options) if options else None,
        overwrite=args.overwrite,
        feature_dtype=args.feature_dtype,
        image_ids=args.image_ids,
        image_column=args.image_column,
        key_by_content=args.key_by_content,
    )
    keep_freed_memory()
    skipper = Skipper(warn, args.strict)
    source = open_image_source(job, skipper)
    say(f"Reading {source.description}.")
    index, shards = job.shard or (0, 1)
    with ProgressBar("images", source.total and len(range(index, source.total, shards))) as bar:
        summary = prepare_images(job, source, skipper, bar.advance)
    if summary.continued:
        say(f"Continued an interrupted run, which had done {summary.continued:,} images.")
    if skipper.count:
        say(f"Broken files or rows left out: {skipper.count:,}.")
    say(skipper.account(summary.images))
    say(f"Wrote {summary.images:,} images to {args.output_dir}. {source.hint}".strip())
    say_examples(summary.examples)


def _shard(text: str) -> tuple[int, int]:
    """Shard N/N is shard 0/N, so job arrays may count from 0 or from 1."""
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N")
    return int(match[1]) % int(match[2]), int(match[2])
