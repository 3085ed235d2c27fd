"""Phrases of captions with their boxes: from a table, or from Flickr30k Entities' folders."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from uniter_data.errors import InputError
from uniter_data.readers.cells import parsed, without_numpy_types
from uniter_data.readers.columns import IMAGE, Column, as_text, cell, is_blank
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.images import ImageRef
from uniter_data.readers.lines import TextFile
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.records import Broken, Passed, SkippedInput
from uniter_data.readers.visual_genome import box_corners
from uniter_data.words import UNSPACED

WITHOUT_BOX, OTHER_IMAGES = "phrases without a box", "files of other images"
_TEXT = Column("text", ("text caption sentence",), required=True, is_text=True)
_PHRASE = Column("phrase", ("phrase",), required=True)
_BOXES = Column("boxes", ("boxes", "box bboxes bbox"))
_CORNERS = (("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"))
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_MOST_FRACTION = 1.02  # boxes that were drawn by hand may cross the edge
_ENTITY = re.compile(r"\[/EN#(\d+)((?:/[^/\s\]]+)*) ([^\]]*)\]")


@dataclass(slots=True)
class GroundedPhrase:
    where: str
    image: ImageRef
    text: str
    span: tuple[int, int]  # the phrase's characters in `text`
    boxes: np.ndarray  # (K, 4): x1, y1, x2, y2 as fractions of the image
    fields: Mapping[str, Any]  # its row's other columns

    @property
    def phrase(self) -> str:
        return self.text[slice(*self.span)]


Events = Iterator[GroundedPhrase | SkippedInput]


def open_phrases(
    path: Path, options: ReadOptions, is_wanted: Callable[[ImageRef], bool]
) -> tuple[str, Events]:
    """Return how `path` is read, and its phrases. Files of unwanted images may be passed over."""
    if path.is_dir():
        return f"{path} as Flickr30k Entities", _entities(path, options.encoding, is_wanted)
    reader = ExampleReader([path], [IMAGE, _TEXT, _PHRASE, _BOXES], options)
    if "boxes" not in reader.first.names and not _corners_in(dict.fromkeys(reader.first.header, 0)):
        raise InputError(
            f"{path} has no column of boxes. Call it boxes, name it with --boxes_column, or give "
            "the four columns x1, y1, x2 and y2."
        )
    events = (_of_row(e) if isinstance(e, Example) else e for e in reader.events())
    return f"{path} as {reader}", events


def _of_row(row: Example) -> GroundedPhrase | SkippedInput:
    try:
        text, phrase = (
            unicodedata.normalize("NFC", t) for t in (row.text, as_text(row.cell("phrase")))
        )
        for name, value in (("image", row.images), ("text", text), ("phrase", phrase)):
            if not value:
                raise ValueError(f"it has no {name}")
        boxes = _boxes_in(row.cell("boxes") if row.has("boxes") else row.fields)
        if not boxes:
            return Passed(row.where, WITHOUT_BOX)
        span = _span_of(phrase, text, _start_of(row))
        corners = np.stack([_as_fractions(box, row) for box in boxes])
    except InputError:
        raise
    except ValueError as error:
        return Broken(row.where, str(error))
    others = {name: row.fields[name] for name in row.table.other_columns if name in row.fields}
    return GroundedPhrase(row.where, row.images[0], text, span, corners, others)


def _start_of(row: Example) -> int | None:
    """The place of the phrase's first character, in the text as it is read."""
    start, typed = as_text(cell(row.fields, "start")), str(row.cell("text"))
    if not re.fullmatch(r"\d+(\.0*)?", start):
        return None
    return len(unicodedata.normalize("NFC", typed[: int(float(start))].lstrip()))


def _span_of(phrase: str, text: str, start: int | None) -> tuple[int, int]:
    """Find the phrase as whole words: as it is written if possible, or else in any letter case."""
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    if not UNSPACED.search(phrase):
        pattern = rf"(?<!\w){pattern}(?!\w)"
    exact, loose = (
        [m.span(1) for m in re.finditer(f"(?=({pattern}))", text, f)] for f in (0, re.I)
    )
    if not loose:
        raise ValueError(f"its phrase {phrase[:60]!r} is not among the words of its text")
    spans = (exact or loose) if start is None else [s for s in loose if s[0] == start] or loose
    if len(spans) > 1:
        raise ValueError(
            f"its phrase {phrase[:60]!r} is in its text {len(spans)} times, and no column `start` "
            "has the place of its first character, from 0"
        )
    return spans[0]


def _corners_in(fields: Mapping[str, Any]) -> list[Any] | None:
    found = ([cell(fields, name) for name in names] for names in _CORNERS)
    return next((values for values in found if None not in values), None)


def _boxes_in(value: Any) -> list[list[float]]:
    """Read one box or several, as lists, objects or text. ValueError says what is wrong."""
    if isinstance(value, str) and "{" in value:
        value = parsed(value)
    if isinstance(value, dict):
        if (corners := _corners_in(value)) is None:
            raise ValueError("a box of it lacks one of x1, y1, x2 and y2")
        value = [] if all(map(is_blank, corners)) else corners
    if is_blank(value):
        return []
    if isinstance(value, str):
        text = without_numpy_types(value).replace("array", "").replace("tensor", "")
        if re.sub(rf"{_NUMBER}|[][()\s,;]", "", text):
            raise ValueError("its boxes are not numbers")
        value = list(filter(None, (re.findall(_NUMBER, part) for part in re.split(r"[])]", text))))
    if isinstance(value, list) and all(isinstance(item, list | dict) for item in value):
        return [box for item in value for box in _boxes_in(item)]
    if not isinstance(value, list) or len(value) % 4:
        raise ValueError("a box of it is not the four numbers x1, y1, x2, y2")
    return np.reshape(list(map(_number, value)), (-1, 4)).tolist()


def _number(value: Any) -> float:
    if not re.fullmatch(_NUMBER, text := as_text(value).replace(",", ".")):
        raise ValueError(f"{str(value)[:20]!r} is no number, as a box and a size need")
    return float(text)


def _as_fractions(box: list[float], row: Example) -> np.ndarray:
    x1, y1, x2, y2 = box
    if x2 < x1 or y2 < y1:
        raise InputError(
            f"{row.where}: the box {box} ends before it begins, so these may be x, y, width and "
            "height. Give each box as its corners x1, y1, x2, y2."
        )
    size = [1.0, 1.0]
    if max(box) > _MOST_FRACTION:
        found = (
            [cell(row.fields, f"{p}{side}") for side in ("width", "height")]
            for p in ("image_", "img_", "")
        )
        given = next((sides for sides in found if not any(map(is_blank, sides))), None)
        if given is None:
            raise InputError(
                f"{row.where}: the box {box} is in pixels, but the row lacks its image's width "
                "and height. Add those columns, or give fractions of the image."
            )
        size = list(map(_number, given))
    return box_corners((x1, y1, x2 - x1, y2 - y1), size)


def _entities(folder: Path, encoding: str, is_wanted: Callable[[ImageRef], bool]) -> Events:
    inside = {path.name.casefold(): path for path in folder.iterdir() if path.is_dir()}
    if not inside.keys() >= {"sentences", "annotations"}:
        raise InputError(
            f"{folder} lacks the folders Sentences and Annotations of Flickr30k Entities. Name the "
            "folder that holds both, or a table of phrases."
        )
    for file in sorted(inside["sentences"].glob("[!.]*.txt")):
        if not is_wanted(image := ImageRef(f"{file.stem}.jpg")):
            yield Passed(str(file), OTHER_IMAGES)
            continue
        annotations = inside["annotations"] / f"{file.stem}.xml"
        try:
            boxes = _entity_boxes(annotations)
        except (OSError, ValueError, ElementTree.ParseError) as error:
            yield Broken(str(annotations), f"it cannot be read ({error})")
            continue
        for number, line in TextFile(file, encoding).lines():
            where, line = f"{file}, line {number}", unicodedata.normalize("NFC", line.strip())
            text = _ENTITY.sub(r"\3", line)
            for match in _ENTITY.finditer(line):
                if not boxes.get(match[1]):
                    yield Passed(where, WITHOUT_BOX)
                    continue
                start = len(_ENTITY.sub(r"\3", line[: match.start()]))
                span, fields = (start, start + len(match[3])), {"type": match[2].split("/")[1:]}
                yield GroundedPhrase(where, image, text, span, np.stack(boxes[match[1]]), fields)


def _entity_boxes(file: Path) -> dict[str, list[np.ndarray]]:
    """Each entity's boxes, by its number. The file counts pixels from 1, with both ends in."""
    root, boxes = ElementTree.parse(file).getroot(), defaultdict(list)
    size = [_number(root.findtext(f"size/{side}")) for side in ("width", "height")]
    for entity in root.iterfind("object[bndbox]"):
        corners = np.array([_number(entity.findtext(f"bndbox/{n}")) for n in _CORNERS[1]])
        corners = ((corners - [1, 1, 0, 0]) / (size * 2)).clip(0, 1)
        for name in entity.iterfind("name") if (corners[2:] > corners[:2]).all() else ():
            boxes[as_text(name.text)].append(corners)
    return boxes
