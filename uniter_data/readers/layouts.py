"""Published JSON layouts whose rows are nested, or joined from two lists, as flat records."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from uniter_data.readers.columns import Column, as_name, names_in
from uniter_data.readers.json_streams import json_objects, objects_in
from uniter_data.readers.lines import HEAD_LINES, TextFile
from uniter_data.readers.records import Broken, Events, Record, RecordSource


def json_layout(file: TextFile, kind: str | None) -> str | None:
    """The name of the layout that a JSON `list` or `map` is in, if it is in one."""
    if kind == "list":
        return "vg" if "regions" in next(json_objects(file, "item"), {}) else None
    if kind == "map":
        image = next(json_objects(file, "images.item"), {})
        if "filename" in image and isinstance(image.get("sentences"), list):
            return "karpathy"
        notes = islice(json_objects(file, "annotations.item"), HEAD_LINES)
        return "coco" if any({"image_id", "caption"} <= note.keys() for note in notes) else None
    return None


def joined_annotations(file: TextFile, chosen: Sequence[str]) -> RecordSource | None:
    """COCO's shape with any content, if the `chosen` columns are its annotations'.

    There, `image_id` is an entry of `images`, and need not be in the file's name.
    """
    image, note = (next(json_objects(file, f"{key}.item"), {}) for key in ("images", "annotations"))
    if not ({"id", "file_name"} <= image.keys() and "image_id" in note):
        return None
    names = names_in([note | {"file_name": ""}])
    if not all(Column("", chosen=(name,)).candidates(names) for name in chosen):
        return None
    return RecordSource("COCO annotations", partial(_coco, file), roles={"image": "file_name"})


def open_layout(file: TextFile, layout: str) -> RecordSource:
    description, events, image, text = LAYOUTS[layout]
    roles = {"image": image, "text": text}
    return RecordSource(description, partial(events, file), roles=roles, is_a_layout=True)


def _coco(file: TextFile) -> Events:
    images = json_objects(file, "images.item")
    names = {as_name(image.get("id")): image.get("file_name") for image in images}
    has_names = any(names.values())
    for number, note in enumerate(json_objects(file, "annotations.item"), 1):
        image_id = as_name(note.get("image_id"))
        name = names.get(image_id) if has_names else image_id
        yield Record(f"{file}, annotation {number}", note | {"file_name": name})


def _karpathy(file: TextFile) -> Events:
    for number, image in enumerate(json_objects(file, "images.item"), 1):
        for sentence in objects_in(image.get("sentences")) or [{}]:
            yield Record(f"{file}, image {number}", image | sentence)


def regions_of(file: TextFile) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]] | Broken]:
    """Yield each Visual Genome region's place, its image, and the region with its `image_id`."""
    for number, image in enumerate(json_objects(file, "item"), 1):
        if not (regions := objects_in(image.get("regions"))):
            yield Broken(f"{file}, image {number}", "it has no regions")
        image_id = {"image_id": image.get("id", image.get("image_id"))}
        for place, region in enumerate(regions, 1):
            yield f"{file}, image {number}, region {place}", image, image_id | region


def _visual_genome(file: TextFile) -> Events:
    for found in regions_of(file):
        yield found if isinstance(found, Broken) else Record(found[0], found[2])


# Each one's description, its records, and its columns of images and of text.
LAYOUTS: dict[str, tuple[str, Callable[[TextFile], Events], str, str]] = {
    "coco": ("COCO captions", _coco, "file_name", "caption"),
    "karpathy": ("Karpathy splits", _karpathy, "filename", "raw"),
    "vg": ("Visual Genome regions", _visual_genome, "image_id", "phrase"),
}
