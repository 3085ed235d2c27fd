"""What the readers of caption files share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ijson

from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.tables import as_text
from uniter_data.storage.json_files import json_stream

MAX_CAPTION_CHARACTERS = 10_000


@dataclass(slots=True)
class Caption:
    where: str
    image: str
    text: str
    split: str | None = None


Captions = Iterator[Caption | Broken]


@dataclass(frozen=True)
class CaptionFile:
    description: str
    read: Callable[[], Captions]


def caption(where: str, image: Any, text: Any, split: Any = None) -> Caption | Broken:
    image, text = as_text(image), as_text(text)
    if not image or not text:
        return Broken(where, f"it has no {'caption' if image else 'image'}")
    if len(text) > MAX_CAPTION_CHARACTERS:
        return Broken(
            where, f"its caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters"
        )
    return Caption(where, image, text, as_text(split) or None)


def json_objects(file: TextFile, prefix: str) -> Iterator[dict[str, Any]]:
    """The objects at an ijson `prefix`, streamed. Anything else there is an empty one."""
    with json_stream(file.path) as stream:
        for item in ijson.items(stream, prefix, use_float=True):
            yield item if isinstance(item, dict) else {}


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [v if isinstance(v, dict) else {} for v in value] if isinstance(value, list) else []


def vg_image_id(region: dict[str, Any], image: dict[str, Any]) -> Any:
    return region.get("image_id", image.get("id", image.get("image_id")))
