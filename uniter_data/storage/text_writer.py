"""The writer of text databases."""

import os
import re
import shutil
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import lz4.frame
import msgpack
import numpy as np

from uniter_data.errors import InputError, naming_full_disk
from uniter_data.storage.json_files import read_json_map, write_json, write_json_map
from uniter_data.storage.lmdb_append import append_records, check_appendable
from uniter_data.storage.lmdb_store import LmdbWriter, check_key
from uniter_data.storage.origins import ORIGINS, Origin, append_origins
from uniter_data.storage.ownership import LMDB_FILES, TOKENIZER_FILES, FolderKind, Inputs
from uniter_data.storage.staging import StagedFolder, publish_together
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.text_db import (
    TOKENIZER_FOLDER,
    TxtTokLmdb,
    as_img_fname,
    group_by_image,
    keys_in,
)
from uniter_data.storage.versions import FORMAT_VERSION
from uniter_data.vocabulary import Vocabulary

_TEXT_DATABASE = FolderKind(
    "a text database",
    rf"{LMDB_FILES}|(id2len|txt2img|img2txts|meta)\.json|origins\.jsonl"
    rf"|{TOKENIZER_FOLDER}/({TOKENIZER_FILES})?",
    stamped="meta.json",
    required="data.mdb",
)
_ORIGINS_AT_ONCE = 4096
_SIDE_FILES = "side_files"  # in meta.json: those of a task, which tells them from a user's own


def _kind(folder: Path) -> FolderKind:
    try:
        names = [re.escape(str(n)) for n in read_json_map(folder / "meta.json")[_SIDE_FILES]]
    except (InputError, KeyError, TypeError):
        names = []
    return replace(_TEXT_DATABASE, entries="|".join([_TEXT_DATABASE.entries, *names]))


class TxtTokLmdbWriter:
    """A context manager: the database appears, whole, when the block ends without an error."""

    _appends = False

    def __init__(
        self,
        db_dir: str | os.PathLike[str],
        vocabulary: Vocabulary,
        overwrite: bool = False,
        inputs: Inputs = (),
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        self._vocabulary, self._meta = vocabulary, meta or {}
        folder = Path(db_dir)
        self._stage = StagedFolder(folder, overwrite, _kind(folder), inputs, self._appends)
        with self._stage.discarded_on_failure():
            self._store = LmdbWriter(self._stage.path, shown=self._stage.target)
        self.ids, self._lens = StringTable(), array("i")
        # Each distinct `img_fname` has a number, so that a caption costs a few bytes.
        self._images: dict[str | tuple[str, ...], int] = {}
        self._image_of = array("i")
        self._origins: dict[str, Origin] = {}  # not yet written
        self.side_files: Mapping[str, Any] = {}  # JSON by name; None leaves a usual one out

    def next_id(self) -> str:
        """Return the id for a caption that has none of its own."""
        return str(len(self))

    def add(
        self, id_: str, input_ids: list[int], img_fname: str | list[str], **fields: Any
    ) -> None:
        """`input_ids` are without CLS and SEP; `fields` are kept in the record."""
        check_key(id_, self._stage.target)
        if id_ in self._store:
            raise InputError(f"{self._stage.target}: two captions have the id {id_!r}. Rename one.")
        record = {"input_ids": input_ids, "img_fname": img_fname, **fields}
        self._store.put(id_, lz4.frame.compress(msgpack.packb(record)))
        self._list(id_, len(input_ids), img_fname)

    def _list(self, id_: str, length: int, img_fname: str | list[str]) -> None:
        self.ids.append(id_)
        self._lens.append(length)
        image = img_fname if isinstance(img_fname, str) else tuple(img_fname)
        self._image_of.append(self._images.setdefault(image, len(self._images)))

    def note_origin(self, key: str, name: str, fingerprint: int | None) -> None:
        """Record which file `key` stands for, so that no other of that name can replace it."""
        self._origins[key] = Origin("", name, fingerprint)
        if len(self._origins) == _ORIGINS_AT_ONCE:
            self._write_origins()

    def _write_origins(self) -> None:
        if self._origins:
            with naming_full_disk(self._stage.target):
                append_origins(self._stage.path, self._origins)
        self._origins = {}

    def __len__(self) -> int:
        return len(self._lens)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                _publish([self])
        finally:
            self._close()

    def _close(self) -> None:
        self._store.close()
        self._stage.discard()

    def _complete(self) -> None:
        folder, images = self._stage.path, list(self._images)
        usual = {
            "id2len.json": zip(self.ids, self._lens),
            "txt2img.json": zip(self.ids, map(images.__getitem__, self._image_of)),
            "img2txts.json": self._captions_by_image(),
        }
        added = {name: value for name, value in self.side_files.items() if value is not None}
        meta = {"format_version": FORMAT_VERSION, **self._vocabulary.to_meta(), **self._meta}
        with naming_full_disk(self._stage.target):
            self._write_origins()
            self._store.commit()
            self._store.close()
            for name in usual.keys() - self.side_files.keys():
                write_json_map(folder / name, usual[name])
            for name, content in added.items():
                write_json(folder / name, content, indent=None)
            write_json(folder / "meta.json", meta | ({_SIDE_FILES: list(added)} if added else {}))
            self._vocabulary.save_tokenizer(folder / TOKENIZER_FOLDER)

    def _captions_by_image(self) -> Iterator[tuple[str, list[str]]]:
        if any(isinstance(image, tuple) for image in self._images):
            images = map(list(self._images).__getitem__, self._image_of)
            yield from group_by_image(zip(self.ids, images)).items()
            return
        image_of = np.asarray(self._image_of)
        captions = map(self.ids.__getitem__, np.argsort(image_of, kind="stable").data)
        for image, count in zip(self._images, np.bincount(image_of).data):
            yield str(image), list(islice(captions, count))


class TxtTokLmdbAppender(TxtTokLmdbWriter):
    """Adds captions to the database `txt_db`, whose rows are those that id2len.json lists.

    That file is replaced last, so a kill leaves the database as it was, or whole.
    """

    _appends = True

    def __init__(self, db_dir: Path, paired_with: str | None) -> None:
        check_appendable(db_dir)
        super().__init__(db_dir, TxtTokLmdb(db_dir, 0).vocabulary)
        self._paired_with = paired_with
        with self._stage.discarded_on_failure():
            self.txt_db = TxtTokLmdb(db_dir, -1)  # now that no other process may change it
            sets, set_of = self.txt_db.image_sets
            images = [as_img_fname(keys_in(each)) for each in sets]
            for id_, length, image in zip(
                self.txt_db.caption_ids, self.txt_db.caption_lens.tolist(), set_of.data
            ):
                self._list(id_, length, images[image])
            if (db_dir / ORIGINS).is_file():
                shutil.copyfile(db_dir / ORIGINS, self._stage.path / ORIGINS)
        numbers = (int(id_) + 1 for id_ in self.ids if id_.isascii() and id_.isdecimal())
        self._skipped_numbers = max(0, max(numbers, default=0) - len(self))

    def next_id(self) -> str:
        return str(len(self) + self._skipped_numbers)

    def _append(self) -> None:
        stage, meta = self._stage, dict(self.txt_db.meta)
        if len(self) == len(self.txt_db):
            return
        if meta.get("paired_with") != self._paired_with:
            meta.pop("paired_with", None)
        with naming_full_disk(stage.target):
            write_json(stage.path / "meta.json", meta)
            append_records(stage.target, stage.path, len(self.txt_db))
            stage.replace_files(
                "meta.json", ORIGINS, "txt2img.json", "img2txts.json", "id2len.json"
            )


@contextmanager
def written_together(writers: Iterable[TxtTokLmdbWriter]) -> Iterator[Sequence[TxtTokLmdbWriter]]:
    """Use several writers as one context manager: all of the databases appear, or none."""
    with ExitStack() as stack:
        opened = []
        for writer in writers:
            stack.callback(writer._close)
            opened.append(writer)
        yield opened
        _publish(opened)


def _publish(writers: Sequence[TxtTokLmdbWriter]) -> None:
    for writer in writers:
        writer._complete()
    for writer in writers:
        if isinstance(writer, TxtTokLmdbAppender):
            writer._append()
    publish_together([writer._stage for writer in writers if not writer._appends])
