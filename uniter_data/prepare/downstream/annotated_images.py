"""`prepare-images --boxes` for referring and VCR: a region for each annotation, and no other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.prepare.downstream.coco_boxes import read_instances, top_keys
from uniter_data.prepare.downstream.vcr import IMAGE_COLUMNS, vcr_keys
from uniter_data.prepare.extractors import Extractor
from uniter_data.prepare.photographs import photograph_source
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted
from uniter_data.readers.columns import Column, as_text
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.readers.json_records import json_kind
from uniter_data.readers.json_streams import json_items
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import Broken, Passed, SkippedInput
from uniter_data.storage.image_db import ANNOTATED_RULE
from uniter_data.storage.task_dbs import annotated_key

_OVERSHOOT, _THINNEST = 0.1, 1e-3  # of the image's side


@dataclass(slots=True)
class BoxedImage:
    where: str
    key: str
    file_name: str
    corners: np.ndarray  # (n, 4) fractions


def box_fractions(corners: Any, size: Sequence[Any], where: str) -> np.ndarray:
    """Turn (n, 4) pixel corners into fractions. None is dropped, as that would shift others."""
    try:
        with np.errstate(all="ignore"):
            fractions = np.array(corners, float)[:, :4] / np.tile(np.array(size, float), 2)
    except (TypeError, ValueError, IndexError):
        raise InputError(f"{where} needs boxes of four numbers, a width and a height.") from None
    is_inside = (np.abs(fractions - fractions.clip(0, 1)) <= _OVERSHOOT).all(1)
    if not (is_good := is_inside & (fractions[:, 2:] >= fractions[:, :2]).all(1)).all():
        raise InputError(
            f"{where}: box {is_good.argmin()} is inside out, or outside the image of {size[0]} by "
            f"{size[1]}. Check the size, and which numbers a box is given by."
        )
    starts = fractions[:, :2].clip(0, 1 - _THINNEST)
    return np.hstack([starts, fractions[:, 2:].clip(starts + _THINNEST, 1)])


def read_boxed_images(
    path: Path, folder: Path, order: Path | None, metadata_dir: Path | None
) -> Iterator[BoxedImage | Broken] | None:
    """Read COCO's instances or VCR's questions. Returns None for any other file."""
    file = TextFile(path)
    if (kind := json_kind(file.head())) == "list":
        return None
    telling = (key for key in top_keys(file) if key in ("images", "annot_id"))
    if kind == "map" and next(telling, None) != "annot_id":  # one question is a map too
        return _coco_images(file, order)
    return _vcr_images(file, [metadata_dir] if metadata_dir else [folder, path.parent])


def _coco_images(file: TextFile, order: Path | None) -> Iterator[BoxedImage]:
    instances = read_instances(file, order)
    for id_, image in instances.images.items():
        if boxes := [instances.annotations[ann_id]["bbox"] for ann_id in image["ann_ids"]]:
            where, corners = f"{file}, image {id_}", [[x, y, x + w, y + h] for x, y, w, h in boxes]
            fractions = box_fractions(corners, (image["width"], image["height"]), where)
            yield BoxedImage(where, annotated_key(id_), as_text(image["file_name"]), fractions)


def _vcr_images(file: TextFile, folders: Sequence[Path]) -> Iterator[BoxedImage | Broken]:
    more = (
        Column(name, (name,), required=True, has_flag=False) for name in ("metadata_fn", "objects")
    )
    seen: dict[str, str] = {}
    for row in ExampleReader([file.path], [*IMAGE_COLUMNS, *more]).events():
        if isinstance(row, Example) and not row.images:
            row = Broken(row.where, "it has no image")
        if isinstance(row, Broken):
            yield row
        if not isinstance(row, Example):
            continue
        key, photograph = vcr_keys(row)[0], row.images[0].name
        name = as_text(row.cell("metadata_fn"))
        is_new = key not in seen
        if seen.setdefault(key, photograph) != photograph:
            raise InputError(f"{row.where}: {seen[key]!r} has its photograph's name. Rename one.")
        if not is_new:
            continue
        if not (found := next((f / name for f in folders if (f / name).is_file()), None)):
            raise InputError(
                f"{row.where}: {name!r} is not in {folders[0]}. Pass its folder as --metadata_dir."
            )
        metadata = next(iter(json_items(TextFile(found), "")))
        metadata = metadata if isinstance(metadata, dict) else {}
        size = metadata.get("width"), metadata.get("height")
        corners = box_fractions(metadata.get("boxes"), size, str(found))
        objects = row.cell("objects")
        if metadata.get("names", objects) != objects or len(corners) != len(objects or ()):
            raise InputError(
                f"{row.where}: its objects are not those of the {len(corners)} boxes in {found}. "
                "Name the metadata that goes with these questions."
            )
        yield BoxedImage(row.where, key, photograph, corners)


def annotated_source(
    boxed: Iterator[BoxedImage | Broken],
    folder: Path,
    files: Mapping[str, str],
    extractor: Extractor,
    batch_size: int,
) -> ImageSource:
    """Extract a region for each annotated box. `files` are the photographs by usual key."""
    matcher, skipped = KeyMatcher(files, folder), list[SkippedInput]()
    names, corners = dict[str, str](), dict[str, np.ndarray]()
    for image in boxed:
        if isinstance(image, Broken):
            skipped.append(image)
        elif found := matcher.find(image.file_name):
            names[image.key], corners[image.key] = files[found], image.corners
        else:
            skipped.append(Broken(image.where, f"its photograph {image.file_name!r} is absent"))
    if not names:
        raise InputError(f"None of the annotated photographs is in {folder}. Check --boxes.")
    unused = set(files.values()) - set(names.values())
    skipped += [Passed(str(folder / name), "without annotations") for name in sorted(unused)]
    source = photograph_source(folder, names, extractor, batch_size, corners)

    def events(wanted: Wanted) -> ImageEvents:
        yield from skipped
        for event in source.events(wanted):
            if isinstance(event, ImageRecord):  # the extractor's own regions come first
                arrays = {name: array[event.count :] for name, array in event.arrays.items()}
                event = replace(event, arrays=arrays, count=len(corners[event.key]))
            yield event

    description = f"the boxes of {len(names):,} photographs, through {extractor.settings.name}"
    return replace(source, description=description, events=events, layout=ANNOTATED_RULE)
