"""Visual Genome's regions, each a phrase and a box."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.readers.columns import as_name, as_text
from uniter_data.readers.json_streams import json_objects
from uniter_data.readers.layouts import regions_of
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import Broken

_OVERSHOOT = 0.02  # boxes that were drawn by hand often cross the edge by a few pixels


@dataclass(slots=True)
class Phrase:
    where: str
    image: str
    text: str
    corners: np.ndarray  # (4,): x1, y1, x2, y2 as fractions of the image


def box_corners(box: Sequence[Any], size: Sequence[Any]) -> np.ndarray:
    """x, y, width, height in an image of `size` → fractions (4,). ValueError says what is wrong."""
    try:
        x, y, width, height, image_width, image_height = map(float, (*box, *size))
    except (TypeError, ValueError):
        raise ValueError("its box needs the numbers x, y, width and height") from None
    if not (width > 0 and height > 0 and image_width > 0 and image_height > 0):
        raise ValueError("its box, or its image, has no area")
    corners = np.array([x, y, x + width, y + height]) / ([image_width, image_height] * 2)
    inside = corners.clip(0, 1)
    if not (np.abs(corners - inside).max() <= _OVERSHOOT and (inside[2:] > inside[:2]).all()):
        raise ValueError(
            f"its box ({x:g}, {y:g}, {width:g} by {height:g}) is outside its image of "
            f"{image_width:g} by {image_height:g}"
        )
    return inside


def read_phrases(path: Path, image_data: Path | None) -> Iterator[Phrase | Broken]:
    """Image sizes come from beside the regions, `image_data`, or an *image_data.json nearby."""
    file = TextFile(path)
    image_data = image_data or next(iter(sorted(path.parent.glob("*image_data.json"))), None)
    listed = json_objects(TextFile(image_data), "item") if image_data else ()
    sizes = {
        as_text(i.get("image_id", i.get("id"))): (i.get("width"), i.get("height")) for i in listed
    }
    for where, image, region in (r for r in regions_of(file) if not isinstance(r, Broken)):
        where += f" (region_id {region['region_id']})" if "region_id" in region else ""
        name, text = as_name(region["image_id"]), as_text(region.get("phrase"))
        if not (name and text):
            yield Broken(where, f"it has no {'caption' if name else 'image'}")
            continue
        size = (image["width"], image.get("height")) if "width" in image else sizes.get(name)
        if size is None:
            raise InputError(
                f"{where}: the size of image {name!r} is unknown. Put Visual Genome's "
                "image_data.json beside the file, or name it as image_data."
            )
        try:
            box = [region.get(key) for key in ("x", "y", "width", "height")]
            yield Phrase(where, name, text, box_corners(box, size))
        except ValueError as error:
            yield Broken(where, str(error))
