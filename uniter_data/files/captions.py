"""What the readers of caption files share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from uniter_data.files.columns import as_name, as_text
from uniter_data.files.embedded import Photograph
from uniter_data.files.json_streams import json_items
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside

MAX_CAPTION_CHARACTERS = 10_000


@dataclass(slots=True)
class Caption:
    where: str
    image: str
    text: str
    split: str | None = None
    fields: Mapping[str, Any] | None = None  # the whole record that it comes from
    photograph: Photograph | None = None  # where it comes with the caption

    def record(self) -> tuple[str | None, dict[str, Any]]:
        """Its own id, if it has one, and any fields that its record needs."""
        return None, {}

    def shown_label(self) -> str:
        return ""


Captions = Iterator[Caption | Broken]
CaptionEvents = Iterator[Caption | Aside]
# From a database's ids to more JSON files for it, by name. None stands for a usual one it lacks.
SideFiles = Callable[[Collection[str]], Mapping[str, Any]]


@dataclass
class Numbering:
    """Images are named by row number. Reading fills in what casts doubt on the count."""

    first_row: int | None  # None unless the user has settled it
    rows: int = 0
    titles: int = 0
    first_without_url: str | None = None  # where the first row is, if it has no URL
    url_column: str = ""


@dataclass(frozen=True)
class CaptionFile:
    description: str
    read: Callable[[], Captions]
    events: Callable[[], CaptionEvents] | None = None  # `read`, with all that it passes over
    numbering: Numbering | None = None
    side_files: SideFiles | None = None

    @classmethod
    def of(
        cls,
        description: str,
        events: Callable[[], CaptionEvents],
        numbering: Numbering | None = None,
    ) -> "CaptionFile":
        def read() -> Captions:
            return (event for event in events() if isinstance(event, Caption | Broken))

        return cls(description, read, events, numbering)


def caption(
    where: str, image: Any, text: Any, split: Any = None, fields: Mapping[str, Any] | None = None
) -> Caption | Broken:
    image, text = as_name(image), as_text(text)
    if not image or not text:
        return Broken(where, f"it has no {'caption' if image else 'image'}")
    if len(text) > MAX_CAPTION_CHARACTERS:
        return Broken(
            where, f"its caption is over the limit of {MAX_CAPTION_CHARACTERS:,} characters"
        )
    return Caption(where, image, text, as_text(split) or None, fields)


def json_objects(file: TextFile, prefix: str) -> Iterator[dict[str, Any]]:
    """The objects at an ijson `prefix`, streamed. Anything else there is an empty one."""
    return (item if isinstance(item, dict) else {} for item in json_items(file, prefix))


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [v if isinstance(v, dict) else {} for v in value] if isinstance(value, list) else []


def vg_image_id(region: dict[str, Any], image: dict[str, Any]) -> Any:
    return region.get("image_id", image.get("id", image.get("image_id")))
