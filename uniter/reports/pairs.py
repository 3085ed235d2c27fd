"""`check --report`: sampled captions under their photographs, where a wrong pairing shows."""

from collections.abc import Iterator, Sequence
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
        cards: list[dict[str, Any]] = [
            {"id": id_, "text": text, "image": key, "boxes": [], "photo": None, "regions": None}
            for id_, text, key in _sampled(txt_db, img_db)
        ]
        if img_db is not None:
            photos = dict(self._photos(img_db, {card["image"] for card in cards}))
            for card in cards:
                card["regions"], card["photo"] = 0, photos.get(card["image"])
                with suppress(InputError):  # the notes name what is missing or damaged
                    boxes = img_db.regions(card["image"]).boxes
                    card["regions"] = len(boxes)
                    card["boxes"] = box_percentages(boxes[:_SHOWN_BOXES])
        return cards

    def _photos(self, img_db: DetectFeatLmdb, keys: set[str]) -> Iterator[tuple[str, str]]:
        origins = {key: origin for key, origin in read_origins(img_db.img_dir) if key in keys}
        if self.image_dir:
            names = (name for name in image_files(self.image_dir) if not name.endswith(".npz"))
            files = KeyMatcher(names, self.image_dir)
            for key in keys:
                with suppress(InputError):  # two files could be meant
                    if name := files.find(key):
                        origins[key] = Origin(str(self.image_dir), name)
        for key, content in stored_photographs(origins):
            picture = read_photograph(key, _THUMBNAIL, content)
            if not isinstance(picture, Broken):
                yield key, thumbnail_url(picture, _THUMBNAIL)


def _sampled(
    txt_db: TxtTokLmdb | None, img_db: DetectFeatLmdb | None
) -> Iterator[tuple[str | None, str, str]]:
    """From first to last, as a shift may begin anywhere. Each: a caption's id, text and image."""
    if txt_db is None:
        keys = list(img_db or ())
        yield from ((None, "", keys[place]) for place in _places(len(keys)))
        return
    for place in _places(len(txt_db)):
        with suppress(InputError, TypeError):
            record = txt_db[id_ := txt_db.caption_ids[place]]
            text = record.get("raw") or "".join(map(txt_db.vocabulary.piece, record["input_ids"]))
            yield id_, str(text).strip(), str(record.get("img_fname", ""))


def _places(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _CARDS)).round().astype(int).tolist()
