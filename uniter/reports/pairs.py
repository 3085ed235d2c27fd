"""`check --report`: sampled captions under their photographs, where a wrong pairing shows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uniter.outputs import claim_file
from uniter.reports.pages import box_percentages, thumbnail_url, write_page
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb
from uniter_data.datasets.pretraining.masking import IGNORED
from uniter_data.datasets.pretraining.mlm import MaskedCaptions
from uniter_data.prepare.photograph_inputs import stored_photographs
from uniter_data.readers.archives import image_files
from uniter_data.readers.decoding import read_photograph
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.readers.records import Broken
from uniter_data.storage.origins import Origin, read_origins
from uniter_data.storage.text_db import keys_of

_TITLE = "Captions and their images"
_CARDS, _SHOWN_BOXES, _THUMBNAIL = 24, 20, 400
Masked = Sequence[tuple[str, MaskedCaptions]]  # datasets that mask words, with their names


@dataclass(frozen=True)
class PairsReport:
    path: Path
    image_dir: Path | None = None  # by default, photographs are sought where they were read

    def __post_init__(self) -> None:
        check_image_dir(self.image_dir)
        claim_file(self.path, "check")

    def write(
        self,
        databases: Sequence[tuple[TxtTokLmdb | None, DetectFeatLmdb | None]],
        notes: Sequence[str],
        masked: Masked = (),
    ) -> None:
        sections = {}
        for txt_db, img_db in databases:
            paths = (txt_db and txt_db.db_dir, img_db and img_db.img_dir)
            heading = " with ".join(str(path) for path in paths if path)
            if heading and heading not in sections:
                sections[heading] = _cards(txt_db, img_db, self.image_dir)
                for name, dataset in masked:
                    if txt_db and dataset.txt_db.db_dir == txt_db.db_dir:
                        _add_masks(sections[heading], name, dataset)
        lacks_photographs = any(
            card["boxes"] and not card["photo"] for cards in sections.values() for card in cards
        )
        values = {"sections": sections, "notes": notes, "lacks_photographs": lacks_photographs}
        write_page(self.path, "pairs.html", title=_TITLE, most_boxes=_SHOWN_BOXES, **values)


def check_image_dir(image_dir: Path | None) -> None:
    if image_dir and not image_dir.is_dir():
        raise InputError(f"--image_dir {image_dir} is not a folder. Check the path.")


def _cards(
    txt_db: TxtTokLmdb | None, img_db: DetectFeatLmdb | None, image_dir: Path | None
) -> list[dict[str, Any]]:
    """Sample captions, or without `txt_db` images, evenly: a wrong pairing may begin anywhere."""
    every = txt_db.caption_ids if txt_db else list(img_db or ())
    places = np.linspace(0, len(every) - 1, min(len(every), _CARDS)).round().astype(int)
    names = [every[place] for place in places.tolist()]
    cards = [
        {"boxes": [], "masks": [], "photo": None, "regions": None, **_text(txt_db, name)}
        for name in names
    ]
    if img_db is not None:
        photos = dict(photo_thumbnails(img_db, {c["image"]: c["image"] for c in cards}, image_dir))
        for card in cards:
            card["regions"], card["photo"] = 0, photos.get(card["image"])
            with suppress(InputError):  # the page says that it is missing or damaged
                boxes = img_db.regions(card["image"]).boxes
                card["regions"], card["boxes"] = len(boxes), box_percentages(boxes[:_SHOWN_BOXES])
    return cards


def _add_masks(cards: list[dict[str, Any]], name: str, dataset: MaskedCaptions) -> None:
    """Give each card its caption's pieces as the model reads them, each with any true token."""
    by_id, vocabulary = {card["id"]: card for card in cards}, dataset.txt_db.vocabulary
    for index, id_ in enumerate(dataset.txt_db.caption_ids):
        if id_ in by_id:
            with suppress(InputError):  # the card says that it is damaged
                tokens = np.array(dataset.tokens(index), np.int64)
                ids, labels = dataset.masked(tokens, np.array([len(tokens)]), np.array([index]), 0)
                true, read = vocabulary.pieces(tokens.tolist()), vocabulary.shown(ids.tolist())
                pieces = zip(true, read, (labels != IGNORED).tolist())
                by_id[id_]["masks"].append((name, list(pieces)))


def _text(txt_db: TxtTokLmdb | None, name: str) -> dict[str, Any]:
    if txt_db is None:
        return {"id": None, "text": "", "image": name}
    try:
        record, text = txt_db[name], txt_db.text(name)
    except (InputError, TypeError):
        record, text = {}, "(damaged)"
    return {"id": name, "text": text, "image": next(iter(keys_of(record.get("img_fname"))), "")}


def photo_thumbnails(
    img_db: DetectFeatLmdb, keys: Mapping[str, str], image_dir: Path | None
) -> Iterator[tuple[str, str]]:
    """Yield image keys with their thumbnails. `keys` maps each to its name under `image_dir`."""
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
