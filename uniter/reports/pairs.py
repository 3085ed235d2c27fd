"""`check --report`: sampled captions under their photographs, where a wrong pairing shows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uniter.reports.pages import box_percentages, thumbnail_url, write_page_as
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.files.lines import Broken
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.photograph_inputs import stored_photographs
from uniter_data.prepare.photographs import read_photograph
from uniter_data.prepare.sources import image_files
from uniter_data.storage.origins import Origin, read_origins

_TITLE = "Captions and their images"
_CARDS, _SHOWN_BOXES, _THUMBNAIL = 24, 20, 400


@dataclass(frozen=True)
class PairsReport:
    path: Path
    image_dir: Path | None = None  # by default, photographs are sought where they were read

    def __post_init__(self) -> None:
        if self.image_dir and not self.image_dir.is_dir():
            raise InputError(f"--image_dir {self.image_dir} is not a folder. Check the path.")
        if self.path.exists() and not self._is_ours():
            raise InputError(f"{self.path} exists, and is not such a report. Name a new file.")

    def _is_ours(self) -> bool:
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return f"<title>{_TITLE}</title>".encode() in file.read(1000)

    def write(
        self,
        databases: Sequence[tuple[TxtTokLmdb | None, DetectFeatLmdb | None]],
        notes: Sequence[str],
    ) -> None:
        sections = {}
        for txt_db, img_db in databases:
            paths = (txt_db and txt_db.db_dir, img_db and img_db.img_dir)
            heading = " with ".join(str(path) for path in paths if path)
            if heading and heading not in sections:
                sections[heading] = self._cards(txt_db, img_db)
        lacks_photographs = any(
            card["boxes"] and not card["photo"] for cards in sections.values() for card in cards
        )
        values = {"sections": sections, "notes": notes, "lacks_photographs": lacks_photographs}
        write_page_as(
            self.path, "pairs.html", {"title": _TITLE, "most_boxes": _SHOWN_BOXES} | values
        )

    def _cards(self, txt_db: TxtTokLmdb | None, img_db: DetectFeatLmdb | None) -> list[dict]:
        """From first to last, as a shift may begin anywhere."""
        names = txt_db.caption_ids if txt_db else list(img_db or ())
        return image_cards(txt_db, img_db, [names[n] for n in _places(len(names))], self.image_dir)


def image_cards(
    txt_db: TxtTokLmdb | None,
    img_db: DetectFeatLmdb | None,
    names: Sequence[str],
    image_dir: Path | None,
) -> list[dict[str, Any]]:
    """For a page: these captions, or without `txt_db` these images, with photographs and boxes."""
    cards = [{"boxes": [], "photo": None, "regions": None, **_text(txt_db, name)} for name in names]
    if img_db is not None:
        photos = dict(photo_thumbnails(img_db, {c["image"]: c["image"] for c in cards}, image_dir))
        for card in cards:
            card["regions"], card["photo"] = 0, photos.get(card["image"])
            with suppress(InputError):  # the page says that it is missing or damaged
                boxes = img_db.regions(card["image"]).boxes
                card["regions"], card["boxes"] = len(boxes), box_percentages(boxes[:_SHOWN_BOXES])
    return cards


def _text(txt_db: TxtTokLmdb | None, name: str) -> dict[str, Any]:
    if txt_db is None:
        return {"id": None, "text": "", "image": name}
    try:
        record, text = txt_db[name], txt_db.text(name)
    except (InputError, TypeError):
        record, text = {}, "(damaged)"
    image = record.get("img_fname", "")
    return {"id": name, "text": text, "image": str(image[0] if isinstance(image, list) else image)}


def photo_thumbnails(
    img_db: DetectFeatLmdb, keys: Mapping[str, str], image_dir: Path | None
) -> Iterator[tuple[str, str]]:
    """`keys` gives each one's file name, to seek under `image_dir`."""
    origins = {key: origin for key, origin in read_origins(img_db.img_dir) if key in keys}
    if image_dir:
        names = (name for name in image_files(image_dir) if not name.endswith(".npz"))
        files = KeyMatcher(names, image_dir)
        for key in keys:
            with suppress(InputError):  # two files could be meant
                if name := files.find(keys[key]):
                    origins[key] = Origin(str(image_dir), name)
    for key, content in stored_photographs(origins):
        picture = read_photograph(key, _THUMBNAIL, content)
        if not isinstance(picture, Broken):
            yield key, thumbnail_url(picture, _THUMBNAIL)


def _places(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _CARDS)).round().astype(int).tolist()
