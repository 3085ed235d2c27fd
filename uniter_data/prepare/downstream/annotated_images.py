"""`prepare-images --boxes` for referring and VCR: a region for each annotation, and no other."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.files.columns import Column, as_text
from uniter_data.files.json_streams import json_items
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside, Passed
from uniter_data.files.tables import Table, json_kind
from uniter_data.prepare.downstream.coco_boxes import read_instances, top_keys
from uniter_data.prepare.downstream.vcr import IMAGE_COLUMNS, vcr_keys
from uniter_data.prepare.extractors import Extractor
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.photographs import photograph_source
from uniter_data.prepare.sources import ImageEvents, ImageRecord, ImageSource, Wanted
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
    """x1, y1, x2, y2 in pixels, (n, 4). No box is dropped, as that would shift the others."""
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
    """None for a file that is neither COCO's instances nor VCR's questions."""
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
    more = Column("metadata", ("metadata_fn",)), Column("objects", ("objects",))
    seen: dict[str, str] = {}
    for row in Table(file, [*IMAGE_COLUMNS, *more]):
        if isinstance(row, Broken):
            yield row
            continue
        key, name = vcr_keys(row)[0], row.text("metadata")
        is_new = key not in seen
        if seen.setdefault(key, row.text("image")) != row.text("image"):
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
        corners, objects = (
            box_fractions(metadata.get("boxes"), size, str(found)),
            row.values["objects"],
        )
        if metadata.get("names", objects) != objects or len(corners) != len(objects or ()):
            raise InputError(
                f"{row.where}: its objects are not those of the {len(corners)} boxes in {found}. "
                "Name the metadata that goes with these questions."
            )
        yield BoxedImage(row.where, key, row.text("image"), corners)


def annotated_source(
    boxed: Iterator[BoxedImage | Broken],
    folder: Path,
    files: Mapping[str, str],
    extractor: Extractor,
    batch_size: int,
) -> ImageSource:
    """`files` are the folder's photographs by their usual keys."""
    matcher, asides = KeyMatcher(files, folder), list[Aside]()
    names, corners = dict[str, str](), dict[str, np.ndarray]()
    for image in boxed:
        if isinstance(image, Broken):
            asides.append(image)
        elif found := matcher.find(image.file_name):
            names[image.key], corners[image.key] = files[found], image.corners
        else:
            asides.append(Broken(image.where, f"its photograph {image.file_name!r} is absent"))
    if not names:
        raise InputError(f"None of the annotated photographs is in {folder}. Check --boxes.")
    unused = set(files.values()) - set(names.values())
    asides += [Passed(str(folder / name), "without annotations") for name in sorted(unused)]
    source = photograph_source(folder, names, extractor, batch_size, corners)

    def events(wanted: Wanted) -> ImageEvents:
        yield from asides
        for event in (source.events or source.read)(wanted):
            if isinstance(event, ImageRecord):  # the extractor's own regions come first
                arrays = {name: array[event.count :] for name, array in event.arrays.items()}
                event = replace(event, arrays=arrays, count=len(corners[event.key]))
            yield event

    description = f"the boxes of {len(names):,} photographs, through {extractor.settings.name}"
    made = ImageSource.of(description, source.identity, source.total, events, meta=source.meta)
    return replace(made, layout=ANNOTATED_RULE)
