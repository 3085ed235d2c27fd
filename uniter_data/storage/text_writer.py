"""The writer of text databases."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import lz4.frame
import msgpack

from uniter_data.errors import InputError
from uniter_data.storage.json_files import write_json
from uniter_data.storage.lmdb_store import LmdbWriter
from uniter_data.storage.ownership import LMDB_FILES, TOKENIZER_FILES, FolderKind, Inputs
from uniter_data.storage.staging import StagedFolder
from uniter_data.storage.text_db import TOKENIZER_FOLDER
from uniter_data.storage.versions import FORMAT_VERSION
from uniter_data.vocabulary import Vocabulary

_TEXT_DATABASE = FolderKind(
    "a text database",
    rf"{LMDB_FILES}|(id2len|txt2img|img2txts|meta)\.json|{TOKENIZER_FOLDER}/({TOKENIZER_FILES})?",
    stamped="meta.json",
    required="data.mdb",
)


class TxtTokLmdbWriter:
    """A context manager: the database appears, whole, when the block ends without an error."""

    def __init__(
        self,
        db_dir: str | os.PathLike[str],
        vocabulary: Vocabulary,
        overwrite: bool = False,
        inputs: Inputs = (),
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        self._vocabulary, self._meta = vocabulary, meta or {}
        self._stage = StagedFolder(Path(db_dir), overwrite, kind=_TEXT_DATABASE, inputs=inputs)
        self._store = LmdbWriter(self._stage.path)
        self._id2len: dict[str, int] = {}
        self._txt2img: dict[str, str] = {}

    def add(self, id_: str, input_ids: list[int], img_fname: str, **fields: Any) -> None:
        """`input_ids` are without CLS and SEP; `fields` are kept in the record."""
        if id_ in self._id2len:
            raise InputError(f"{self._stage.target}: two captions have the id {id_!r}. Rename one.")
        record = {"input_ids": input_ids, "img_fname": img_fname, **fields}
        self._store.put(id_, lz4.frame.compress(msgpack.packb(record)))
        self._id2len[id_] = len(input_ids)
        self._txt2img[id_] = img_fname

    def __len__(self) -> int:
        return len(self._id2len)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finish()
        finally:
            self._store.close()
            self._stage.discard()

    def _finish(self) -> None:
        self._store.commit()
        self._store.close()
        folder = self._stage.path
        img2txts: dict[str, list[str]] = {}
        for id_, key in self._txt2img.items():
            img2txts.setdefault(key, []).append(id_)
        write_json(folder / "id2len.json", self._id2len, indent=None)
        write_json(folder / "txt2img.json", self._txt2img, indent=None)
        write_json(folder / "img2txts.json", img2txts, indent=None)
        meta = {"format_version": FORMAT_VERSION, **self._vocabulary.to_meta(), **self._meta}
        write_json(folder / "meta.json", meta)
        self._vocabulary.save_tokenizer(folder / TOKENIZER_FOLDER)
        self._stage.publish()
