"""A text database as records, so that it can be merged, cut, cleaned or scored like any table."""

from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.readers.images import ImageRef
from uniter_data.readers.records import Events, Record, RecordSource
from uniter_data.storage.origins import Origin, read_origins
from uniter_data.storage.task_dbs import open_any_text
from uniter_data.storage.text_db import TxtTokLmdb, keys_of

# Where UNITER's databases and ours keep a record's text.
_TEXT_FIELDS = ("raw", "caption", "sentence2", "question", "sentence", "sent", "text")


def is_text_database(path: Path) -> bool:
    return (path / "data.mdb").is_file() or (path / "id2len.json").is_file()


class StoredRecords(RecordSource):
    """A record's `img_fname` holds ImageRefs, and any other field is as it is stored."""

    def __init__(self, path: Path) -> None:
        self.txt_db = open_any_text(path)
        if type(self.txt_db) is not TxtTokLmdb:
            raise InputError(
                f"{path} is for referring or vcr, whose side files only prepare-task can write. "
                "Name the files that it was made from."
            )
        super().__init__("a text database", self._events, has_keys=True, is_a_layout=True)
        texts = (name for name in _TEXT_FIELDS if any(name in fields for fields in self.head))
        self.roles = {"image": "img_fname", "text": next(texts, _TEXT_FIELDS[0])}

    def _events(self) -> Events:
        path = self.txt_db.db_dir
        origins = dict(read_origins(path))

        def image(key: str) -> ImageRef:
            _, name, fingerprint = origins.get(key) or Origin("", key)
            return ImageRef(name, fingerprint, key)

        for id_ in self.txt_db.caption_ids:
            fields: dict[str, Any] = self.txt_db[id_]
            fields["img_fname"] = list(map(image, keys_of(fields.get("img_fname"))))
            yield Record(f"{path}, caption {id_!r}", fields, id_)
