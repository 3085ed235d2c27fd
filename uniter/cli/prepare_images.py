"""`uniter prepare-images`."""

import argparse
import re
from pathlib import Path

from uniter.cli.arguments import Parser, options_from, positive
from uniter.cli.reading import add_column_flags, read_options
from uniter.config.commands import ModelOptions, RegionOptions


def add_prepare_images_flags(parser: Parser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        nargs="+",
        help="folders or shards of photographs; .npz, TSV or HDF5 features; or databases to merge",
    )
    parser.flag("output_dir", "the new image database", type=Path, required=True)
    parser.flag("extractor", "a Hugging Face name or folder (default: facebook/dinov2-small)")
    parser.flag("grid", "N, for N×N cells (default: 4)", type=positive)
    parser.flag("image_size", "in pixels (default: 224, or 800 for DETR)", type=positive)
    parser.flag("white_level", "of pictures with over 8 bits, as 4095 for 12", type=positive)
    parser.flag("pooled", "take the whole image from SigLIP's pooling head", action="store_true")
    parser.flag("boxes", "COCO's instances, VCR's questions, or Visual Genome's regions", type=Path)
    parser.flag("image_data", "the image sizes that go with --boxes", type=Path)
    parser.flag("box_order", "a file of iid_to_ann_ids, for COCO's boxes", type=Path)
    parser.flag("metadata_dir", "VCR's box files, if not beside the photographs", type=Path)
    parser.flag("batch_size", "photographs at a time", type=positive, default=32)
    parser.flag("shard", "I/N: do only part I of N; merge the N results afterwards", type=_shard)
    types = ["float16", "float32", "float64"]
    parser.flag("feature_dtype", "of a TSV's features (default: float32)", choices=types)
    parser.flag("image_ids", "the names of an HDF5 file's rows", type=Path)
    parser.flags_of(ModelOptions, "precision")
    add_column_flags(parser, "image")
    parser.flags_of(RegionOptions)
    parser.writing_flags(can_append=True)


def run_prepare_images(args: argparse.Namespace) -> None:
    from uniter.runtime.device import compute_on, keep_freed_memory
    from uniter.terminal import ProgressBar, say, say_examples, warn
    from uniter_data import RegionRule
    from uniter_data.prepare.extractors import DEFAULT_EXTRACTOR, ExtractorSettings
    from uniter_data.prepare.images import ImageJob, open_image_source, prepare_images
    from uniter_data.prepare.recorded_settings import with_recorded_image_settings
    from uniter_data.readers.skipping import Skipper

    options = options_from(args, RegionOptions).region_options
    name = args.extractor or ("" if args.append else DEFAULT_EXTRACTOR)
    job = options_from(
        args,
        ImageJob,
        sources=args.source,
        extractor=ExtractorSettings(
            name,
            args.grid or 0,
            args.image_size or 0,
            white_level=args.white_level or 0,
            pooled=args.pooled,
        ),
        placement=compute_on(None, args.precision),
        compress=options.pop("compress", False),
        rule=RegionRule(**options) if options else None,
        reading=read_options(args),
    )
    if job.append:
        job = with_recorded_image_settings(job, options)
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
    say(f"{'Added' if job.append else 'Wrote'} {summary.images:,} images to {args.output_dir}.")
    say_examples(summary.samples)


def _shard(text: str) -> tuple[int, int]:
    """Shard N/N is shard 0/N, so job arrays may count from 0 or from 1."""
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N")
    return int(match[1]) % int(match[2]), int(match[2])
