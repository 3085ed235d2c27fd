"""The writer of text databases."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import lz4.frame
import msgpack

from uniter_data.errors import InputError
from uniter_data.storage.json_files import read_json_map, write_json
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
_SIDE_FILES = "side_files"  # in meta.json: those of a task, which tells them from a user's own


def _kind(folder: Path) -> FolderKind:
    try:
        names = [re.escape(str(n)) for n in read_json_map(folder / "meta.json")[_SIDE_FILES]]
    except (InputError, KeyError, TypeError):
        names = []
    return replace(_TEXT_DATABASE, entries="|".join([_TEXT_DATABASE.entries, *names]))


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
        self._stage = StagedFolder(Path(db_dir), overwrite, kind=_kind(Path(db_dir)), inputs=inputs)
        self._store = LmdbWriter(self._stage.path)
        self._id2len: dict[str, int] = {}
        self._txt2img: dict[str, str | list[str]] = {}
        self.side_files: Mapping[str, Any] = {}  # JSON by name; None leaves a usual one out

    def add(
        self, id_: str, input_ids: list[int], img_fname: str | list[str], **fields: Any
    ) -> None:
        """`input_ids` are without CLS and SEP; `fields` are kept in the record."""
        if id_ in self._id2len:
            raise InputError(f"{self._stage.target}: two captions have the id {id_!r}. Rename one.")
        record = {"input_ids": input_ids, "img_fname": img_fname, **fields}
        self._store.put(id_, lz4.frame.compress(msgpack.packb(record)))
        self._id2len[id_] = len(input_ids)
        self._txt2img[id_] = img_fname

    @property
    def ids(self) -> Collection[str]:
        return self._id2len.keys()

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
        for id_, keys in self._txt2img.items():
            for key in [keys] if isinstance(keys, str) else keys:
                img2txts.setdefault(key, []).append(id_)
        usual = {"id2len": self._id2len, "txt2img": self._txt2img, "img2txts": img2txts}
        files = {f"{name}.json": content for name, content in usual.items()} | dict(self.side_files)
        for name, content in files.items():
            if content is not None:
                write_json(folder / name, content, indent=None)
        meta = {"format_version": FORMAT_VERSION, **self._vocabulary.to_meta(), **self._meta}
        if added := [name for name, content in self.side_files.items() if content is not None]:
            meta[_SIDE_FILES] = added
        write_json(folder / "meta.json", meta)
        self._vocabulary.save_tokenizer(folder / TOKENIZER_FOLDER)
        self._stage.publish()
