"""`prepare-images --append`: what the database holds already, and whether a source suits it."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError
from uniter_data.fit import describe_extractor, same_extractor
from uniter_data.prepare.sources import ImageSource
from uniter_data.storage.image_db import open_any_layout
from uniter_data.storage.image_writer import DetectFeatLmdbAppender, DetectFeatLmdbWriter
from uniter_data.storage.origins import Origin, read_origins


def open_appender(folder: Path, source: ImageSource, job: str) -> DetectFeatLmdbAppender:
    img_db = open_any_layout(folder)
    stored, new = (meta.get("extractor", {}) for meta in (img_db.meta, source.meta))
    if not same_extractor(stored, new):
        old, now = (describe_extractor(each) or "imported" for each in (stored, new))
        raise InputError(
            f"The features of {folder} ({old}) are of another extractor than the new ones ({now}). "
            "Prepare those into a database of their own."
        )
    if img_db.is_annotated != (source.layout is not None):
        raise InputError(
            f"Only one of {folder} and the new images has annotated boxes. Pass --boxes as it was "
            "made with, or prepare a new database."
        )
    return DetectFeatLmdbAppender(img_db, job)


class KnownImages:
    """The images that a database holds already. There are none unless the writer appends."""

    def __init__(self, writer: DetectFeatLmdbWriter) -> None:
        self._appender = writer if isinstance(writer, DetectFeatLmdbAppender) else None
        self._origins: dict[str, Origin] = {}
        if self._appender is not None:  # a killed append may have left those of absent images
            img_db = self._appender.img_db
            self._origins = {k: origin for k, origin in read_origins(img_db.img_dir) if k in img_db}

    def has_photograph(self, key: str, origin: Callable[[], Origin]) -> bool:
        """Whether the photograph is stored, judging by its file, so that it is not extracted.

        A key may have grown by a folder since, as a new photograph has the same file name.
        """
        for known in dict.fromkeys([key, key.rpartition("/")[2]]):
            if stored := self._origins.get(known):
                found = origin()
                is_same = found.fingerprint is not None and found.fingerprint == stored.fingerprint
                if is_same and (known == key or found.name == stored.name):
                    return True
        return False

    def has_regions(self, key: str, arrays: Mapping[str, np.ndarray], count: int | None) -> bool:
        if self._appender is None:
            return False
        if key not in self._appender.img_db:
            shorter = key.rpartition("/")[2]
            is_known = shorter in self._appender.img_db
            return is_known and self._appender.is_stored(shorter, arrays, count)
        if not self._appender.is_stored(key, arrays, count):
            raise InputError(
                f"{self._appender.img_db.img_dir} has another image under the key {key!r}. Rename "
                "the new one, or prepare the database anew."
            )
        return True
