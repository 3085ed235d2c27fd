"""The reader of text databases."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack
import numpy as np
import torch
from toolz import partition_all

from uniter_data.errors import InputError, MissingRecordError
from uniter_data.storage.json_files import read_json_map, stream_json_map
from uniter_data.storage.lmdb_store import LmdbReader
from uniter_data.storage.staging import check_finished
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.versions import check_format_version
from uniter_data.vocabulary import Vocabulary

TOKENIZER_FOLDER = "tokenizer"


class TxtTokLmdb:
    """Tokenized captions by id. Those longer than `max_txt_len` are left out; -1 keeps all.

    `caption_ids`, `caption_lens` and `image_index` are the compact forms that training uses;
    the dicts `id2len`, `txt2img` and `img2txts` are built only when asked for.
    """

    lengths_file = "id2len.json"
    extra_words, text_types = 0, 1  # beyond the tokenizer's, and in the type embedding

    def __init__(self, db_dir: str | os.PathLike[str], max_txt_len: int = 60) -> None:
        self.db_dir = Path(db_dir)
        self.max_txt_len = max_txt_len
        if not self.db_dir.is_dir():
            raise InputError(f"The text database {db_dir} is not a folder. Check the path.")
        check_finished(self.db_dir)
        for name in ("data.mdb", "meta.json", self.lengths_file):
            if not (self.db_dir / name).is_file():
                raise InputError(
                    f"{db_dir} is not a whole text database: {name} is missing. "
                    "Check the path, or copy the database again."
                )
        self.store = LmdbReader(self.db_dir)
        self.meta = read_json_map(self.db_dir / "meta.json")
        check_format_version(self.meta, self.db_dir)
        self.vocabulary = Vocabulary.from_meta(
            self.meta, self.db_dir / "meta.json", self.db_dir / TOKENIZER_FOLDER
        )
        self.cls_, self.sep = self.vocabulary.cls, self.vocabulary.sep
        self.mask, self.pad = self.vocabulary.mask, self.vocabulary.pad
        self.v_range = list(self.vocabulary.v_range)
        self._read_lengths()

    def _read_lengths(self) -> None:
        path = self.db_dir / self.lengths_file
        self.caption_ids = StringTable()
        self.too_long = self.shortened = 0
        self._most_tokens: int | None = None
        kept_lens = [np.zeros(0, np.int32)]
        for chunk in partition_all(4096, stream_json_map(path)):
            lens = np.array([length for _, length in chunk])
            if lens.dtype.kind != "i" or lens.min() < 0:
                raise InputError(f"{path} must map ids to lengths. Rebuild the database.")
            keep = (lens <= self.max_txt_len) | (self.max_txt_len == -1)
            self.caption_ids.extend(compress((id_ for id_, _ in chunk), keep.tolist()))
            kept_lens.append(lens[keep].astype(np.int32))
            self.too_long += len(keep) - int(keep.sum())
        self.caption_lens = np.concatenate(kept_lens)

    def keep(self, is_kept: np.ndarray) -> None:
        """Leave out the other captions. is_kept: (captions,) bool."""
        self.caption_ids = StringTable(compress(self.caption_ids, is_kept.tolist()))
        self.caption_lens = self.caption_lens[is_kept]
        for cached in ("id2len", "image_index"):
            vars(self).pop(cached, None)

    def cut_to(self, most_tokens: int) -> None:
        """From now on, `tokens` and `caption_lens` end there. `shortened` counts the longer."""
        self.shortened = int((self.caption_lens > most_tokens).sum())
        self.caption_lens, self._most_tokens = self.caption_lens.clip(max=most_tokens), most_tokens

    def __len__(self) -> int:
        return len(self.caption_ids)

    def __getitem__(self, id_: str) -> dict[str, Any]:
        value = self.store.get(id_)
        if value is None:
            raise MissingRecordError(
                f"{self.db_dir}: there is no caption {id_!r} in data.mdb. "
                "If id2len.json lists it, rebuild the database."
            )
        try:
            record = msgpack.unpackb(lz4.frame.decompress(value), strict_map_key=False)
            if not isinstance(record["input_ids"], list):
                raise TypeError("input_ids is not a list")
        except (RuntimeError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{self.db_dir}: caption {id_!r} is damaged ({error}). Rebuild the database."
            ) from None
        return record

    def tokens(self, index: int) -> list[int]:
        """The ids of caption number `index`, which must have the length that was listed."""
        id_ = self.caption_ids[index]
        tokens = self[id_]["input_ids"]
        if self.shortened:
            tokens = tokens[: self._most_tokens]
        if len(tokens) != self.caption_lens.item(index):
            raise InputError(
                f"{self.db_dir}: caption {id_!r} has {len(tokens)} tokens, but id2len.json says "
                f"{self.caption_lens[index]}. That file is stale: rebuild the database."
            )
        return tokens

    def text(self, id_: str) -> str:
        """As it was written, or else as its tokens spell it."""
        record = self[id_]
        return str(
            record.get("raw") or "".join(map(self.vocabulary.piece, record["input_ids"]))
        ).strip()

    def row_extras(self, input_ids: np.ndarray) -> dict[str, np.ndarray]:
        """What a pretraining row of these ids (L,) carries beside them."""
        return {}

    def combine_inputs(self, *id_lists: Iterable[int]) -> torch.Tensor:
        """CLS, then each list followed by SEP."""
        combined = [self.cls_]
        for ids in id_lists:
            combined += [*ids, self.sep]
        return torch.tensor(combined)

    @cached_property
    def id2len(self) -> dict[str, int]:
        return dict(zip(self.caption_ids, self.caption_lens.tolist()))

    @cached_property
    def txt2img(self) -> dict[str, Any]:
        path = self.db_dir / "txt2img.json"
        if path.exists():
            return read_json_map(path)
        return {id_: self[id_].get("img_fname") for id_ in self.store}

    @cached_property
    def img2txts(self) -> dict[str, list[str]]:
        path = self.db_dir / "img2txts.json"
        if path.exists():
            return read_json_map(path)
        grouped: dict[str, list[str]] = {}
        for id_, key in self.txt2img.items():
            grouped.setdefault(key, []).append(id_)
        return grouped

    @cached_property
    def image_index(self) -> tuple[StringTable, np.ndarray]:
        """The distinct image keys, and for each caption its image's number among them."""
        numbers: dict[str, int] = {}
        image_of = np.fromiter(
            (numbers.setdefault(key, len(numbers)) for key in self._image_keys()), np.int32
        )
        return StringTable(numbers), image_of

    def _image_keys(self) -> Iterator[str]:
        path = self.db_dir / "txt2img.json"
        entries = stream_json_map(path) if path.exists() else iter(())
        # The two side files are nearly always in one order, and then nothing waits here.
        passed: dict[str, Any] = {}
        for id_ in self.caption_ids:
            key = passed.pop(id_, None)
            if key is None:
                for listed_id, listed_key in entries:
                    if listed_id == id_:
                        key = listed_key
                        break
                    passed[listed_id] = listed_key
                else:
                    key = self[id_].get("img_fname")
            if not isinstance(key, str):
                raise InputError(
                    f"{self.db_dir}: caption {id_!r} does not name one image. "
                    "Use this database without images, or rebuild it."
                )
            yield key
