"""The reader of text databases."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, compress, count, islice, repeat, starmap
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack
import numpy as np
import torch

from uniter_data.errors import InputError, MissingRecordError
from uniter_data.storage.json_files import json_map_chunks, read_json_map
from uniter_data.storage.lmdb_store import LmdbReader, read_appends
from uniter_data.storage.origins import check_same_files
from uniter_data.storage.staging import check_finished
from uniter_data.storage.string_table import StringTable
from uniter_data.storage.versions import check_format_version
from uniter_data.vocabulary import Vocabulary

TOKENIZER_FOLDER = "tokenizer"
NO_IMAGE = "-.npz"  # the `img_fname` of a row that has none
_BETWEEN_KEYS = "\t"


def keys_in(image_set: str) -> list[str]:
    """Split an entry of `image_sets` into its image keys."""
    return image_set.split(_BETWEEN_KEYS) if image_set else []


def keys_of(img_fname: Any) -> list[str]:
    """List the image keys in a record's `img_fname`, which names none, one or several."""
    keys = img_fname if isinstance(img_fname, list | tuple) else [img_fname]
    return [key for key in keys if isinstance(key, str) and key != NO_IMAGE]


def as_img_fname(keys: list[str]) -> str | list[str]:
    return keys if len(keys) > 1 else next(iter(keys), NO_IMAGE)


def group_by_image(captions: Iterable[tuple[str, Any]]) -> dict[str, list[str]]:
    """Map each image key to its captions' ids, given pairs of an id and an `img_fname`."""
    grouped: dict[str, list[str]] = {}
    for id_, image in captions:
        for key in image if isinstance(image, list | tuple) else [image]:
            grouped.setdefault(key, []).append(id_)
    return grouped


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
        self._checked_images: set[Path] = set()
        self._read_lengths()

    def _read_lengths(self, most_rows: int | None = None) -> None:
        path = self.db_dir / self.lengths_file
        self.caption_ids = StringTable()
        self.listed_rows = self.too_long = self.shortened = 0
        self._most_tokens: int | None = None
        kept_lens = [np.zeros(0, np.int32)]
        for chunk in json_map_chunks(path):
            if most_rows is not None:
                chunk = dict(islice(chunk.items(), most_rows - self.listed_rows))
            if not chunk:
                continue
            self.listed_rows += len(chunk)
            is_whole = set(map(type, chunk.values())) == {int}
            lens = np.array(list(chunk.values()) if is_whole else [-1])
            if lens.dtype.kind != "i" or lens.min() < 0:
                raise InputError(f"{path} must map ids to lengths. Rebuild the database.")
            keep = (lens <= self.max_txt_len) | (self.max_txt_len == -1)
            self.caption_ids.extend(compress(chunk, keep.tolist()))
            kept_lens.append(lens[keep].astype(np.int32))
            self.too_long += len(keep) - int(keep.sum())
        self.caption_lens = np.concatenate(kept_lens)

    @property
    def earlier_rows(self) -> list[int]:
        """How many rows it listed before each time that it was appended to."""
        return read_appends(self.db_dir).get("rows", [])

    def keep_first(self, rows: int) -> None:
        """Use only the first `rows`, as before an append. Call this before anything is read."""
        self._read_lengths(rows)

    def _later_ids(self, ids: Iterable[str]) -> set[str]:
        """Return the `ids` that an append added after opening, or that a killed append left."""
        if self.listed_rows not in self.earlier_rows:
            return set()
        listed = chain.from_iterable(json_map_chunks(self.db_dir / self.lengths_file))
        return set(ids).difference(islice(listed, self.listed_rows))

    def check_goes_with(self, img_dir: Path) -> None:
        """Check that `img_dir` holds the files that the captions name, if both record that."""
        if img_dir not in self._checked_images:
            check_same_files(self.db_dir, self.meta.get("paired_with"), img_dir)
            self._checked_images.add(img_dir)

    def keep(self, is_kept: np.ndarray) -> None:
        """Leave out the other captions. is_kept: (captions,) bool."""
        self.caption_ids = StringTable(compress(self.caption_ids, is_kept.tolist()))
        self.caption_lens = self.caption_lens[is_kept]
        for cached in ("id2len", "image_index", "image_sets"):
            vars(self).pop(cached, None)

    def cut_to(self, most_tokens: int) -> None:
        """Truncate `tokens` and `caption_lens` from now on. `shortened` counts those cut."""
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
        """Return a caption as it was written, or else decode its tokens."""
        record = self[id_]
        return str(record.get("raw") or self.vocabulary.decode(record["input_ids"])).strip()

    def row_extras(self, input_ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return the extras of a pretraining row with these ids (L,)."""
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
        if (path := self.db_dir / "txt2img.json").exists():
            images = read_json_map(path)
        else:
            images = {id_: self[id_].get("img_fname") for id_ in self.store}
        for id_ in self._later_ids(images):
            del images[id_]
        return images

    @cached_property
    def img2txts(self) -> dict[str, list[str]]:
        if (path := self.db_dir / "img2txts.json").exists():
            listed = read_json_map(path)
            if self.listed_rows not in self.earlier_rows:
                return listed
        return group_by_image(self.txt2img.items())

    @cached_property
    def image_index(self) -> tuple[StringTable, np.ndarray]:
        """The distinct image keys, and for each caption its image's number among them."""
        numbers: dict[str, int] = defaultdict(count().__next__)
        image_of = np.fromiter(map(numbers.__getitem__, self._image_keys()), np.int32, len(self))
        return StringTable(numbers), image_of

    @cached_property
    def image_sets(self) -> tuple[StringTable, np.ndarray]:
        """As `image_index`, where a row has any number of images. `keys_in` reads an entry."""
        listed = (pair for run in self.listed_images() for pair in zip(*run))
        sets = (
            _BETWEEN_KEYS.join(keys_of(keys or self[id_].get("img_fname"))) for id_, keys in listed
        )
        numbers: dict[str, int] = defaultdict(count().__next__)
        set_of = np.fromiter(map(numbers.__getitem__, sets), np.int32, len(self))
        return StringTable(numbers), set_of

    def listed_images(self) -> Iterator[tuple[list[str], list[Any]]]:
        """Runs of consecutive caption ids, with what txt2img.json has for each, or None."""
        self.store.check_unchanged()
        path = self.db_dir / "txt2img.json"
        chunks = json_map_chunks(path) if path.exists() else iter(())
        # The two side files are nearly always in one order, and then little waits here.
        done, waiting = 0, dict[str, Any]()
        for entries in filter(None, chunks):
            if not self.caption_ids.continues_with(done, ids := list(entries)):
                waiting = entries
                break
            yield ids, list(entries.values())
            done += len(ids)
        for ids in self.caption_ids.chunks(done):
            while ids[-1] not in waiting and (chunk := next(chunks, None)) is not None:
                waiting.update(chunk)
            keys = list(map(waiting.pop, ids, repeat(None)))
            if None in keys:
                for chunk in chunks:
                    waiting.update(chunk)
                keys = [waiting.pop(id_, key) for id_, key in zip(ids, keys)]
            yield ids, keys

    def _image_keys(self) -> Iterator[str]:
        return chain.from_iterable(starmap(self._single_images, self.listed_images()))

    def _single_images(self, ids: list[str], listed: list[Any]) -> list[str]:
        if set(map(type, listed)) == {str}:
            return listed
        keys: list[Any] = [key or self[id_].get("img_fname") for id_, key in zip(ids, listed)]
        for id_, key in zip(ids, keys):
            if not isinstance(key, str):
                raise InputError(
                    f"{self.db_dir}: caption {id_!r} does not name one image. "
                    "Use this database without images, or rebuild it."
                )
        return keys
