"""COCO's instances.json: each image's annotated boxes, in the order of its regions."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ijson

from uniter_data.errors import InputError
from uniter_data.readers.json_streams import json_entries, json_objects, streamed
from uniter_data.readers.lines import TextFile

ORDER_KEY = "iid_to_ann_ids"
_IMAGE_FIELDS = ("id", "file_name", "width", "height")
_BOX_FIELDS = ("id", "area", "bbox", "image_id", "category_id", "iscrowd")
_NUMBERS = ("id", "image_id", "width", "height")


def top_keys(file: TextFile) -> Iterator[str]:
    """Yield the outermost keys of a JSON object, reading only as far as needed."""
    events = streamed(file, ijson.parse)
    return (value for prefix, event, value in events if not prefix and event == "map_key")


@dataclass
class Instances:
    """COCO's images and annotations, both by id. Each image has its `ann_ids`."""

    images: dict[int, dict[str, Any]]
    annotations: dict[int, dict[str, Any]]


def read_instances(file: TextFile, order: Path | None) -> Instances:
    """Read COCO's instances. Boxes keep the annotations' order, unless `order` gives one."""
    images: dict[int, dict[str, Any]] = {}
    for number, image in enumerate(map(_with_numbers, json_objects(file, "images.item")), 1):
        own: dict[str, Any] = {name: image.get(name) for name in _IMAGE_FIELDS} | {"ann_ids": []}
        if not (_is_id(own["id"]) and _are_numbers([own["width"], own["height"]], least=1)):
            raise InputError(f"{file}, image {number} needs a whole id, a width and a height.")
        images[own["id"]] = own
    annotations = {}
    for number, box in enumerate(map(_with_numbers, json_objects(file, "annotations.item")), 1):
        is_whole = _is_id(box.get("id")) and _is_id(box.get("image_id"))
        if not (is_whole and _are_numbers(box.get("bbox")) and len(box["bbox"]) == 4):
            raise InputError(f"{file}, annotation {number} needs an id, an image_id and a bbox.")
        if box["id"] in annotations or box["image_id"] not in images:
            raise InputError(
                f"{file}, annotation {number} repeats an id, or is of an image that is not listed. "
                "Correct it."
            )
        annotations[box["id"]] = {name: box[name] for name in _BOX_FIELDS if name in box}
        images[box["image_id"]]["ann_ids"].append(box["id"])
    if not annotations:
        raise InputError(f"{file} has no `images` with `annotations`. Name COCO's instances.json.")
    if order is not None:
        _reorder(images, order, file)
    return Instances(images, annotations)


def _reorder(images: dict[int, dict[str, Any]], order: Path, instances: TextFile) -> None:
    listed = dict(json_entries(TextFile(order), ORDER_KEY))
    if not listed:
        raise InputError(f"{order} has no {ORDER_KEY}. Check the path, or leave it out.")
    for id_, image in images.items():
        ids = listed.get(str(id_), [])
        if not (isinstance(ids, list) and all(ann_id in image["ann_ids"] for ann_id in ids)):
            raise InputError(
                f"{order} gives image {id_} annotations that it does not have in {instances}. Name "
                "the files of one data set."
            )
        image["ann_ids"] = ids


def _with_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """Restore COCO's numbers, where a converter has written "640" or 7.0."""
    mended = {name: _number(fields[name]) for name in _NUMBERS if name in fields}
    if isinstance(box := fields.get("bbox"), list):
        mended["bbox"] = [_number(side) if isinstance(side, str) else side for side in box]
    return fields | mended


def _number(value: Any) -> Any:
    with suppress(ValueError):
        if isinstance(value, str):
            value = int(value) if value.isdecimal() else float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _are_numbers(values: Any, least: float = -1e9) -> bool:
    return isinstance(values, list) and all(
        type(value) in (int, float) and least <= value < 1e9 for value in values
    )
