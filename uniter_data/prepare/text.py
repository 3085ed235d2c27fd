"""`prepare-text` and `prepare-task`: from entries to text databases."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise, permutations
from pathlib import Path
from typing import Any, cast

import numpy as np
from toolz import partition_all

from uniter_data.errors import InputError, suggest
from uniter_data.fit import check_known_tokens
from uniter_data.prepare.entries import Entry, EntrySource, storable
from uniter_data.prepare.held_out import HeldOut, Units
from uniter_data.prepare.known_captions import KnownCaptions, MeantFiles
from uniter_data.prepare.selection import UNSELECTED, LeftOut, Selection, Selector
from uniter_data.readers.columns import cell, plain
from uniter_data.readers.records import Broken
from uniter_data.readers.skipping import KNOWN, Samples, Skipper
from uniter_data.repeats import Repeats
from uniter_data.storage.lmdb_store import check_key
from uniter_data.storage.origins import folders_of, origins_stamp
from uniter_data.storage.ownership import Inputs
from uniter_data.storage.text_db import TxtTokLmdb, as_img_fname
from uniter_data.storage.text_writer import TxtTokLmdbAppender, TxtTokLmdbWriter, written_together
from uniter_data.vocabulary import Vocabulary

SETTINGS = "prepared_with"  # in meta.json: what appending must do alike
REPEATED, WIDESPREAD = "repeated pairs", "on too many images"
_TOKENIZED_AT_ONCE = 4096
_OWN_FIELDS = ("input_ids", "img_fname", "raw", "id_")
Tokenized = tuple[Entry, list[str], list[int]]  # with its image keys, and its token ids


@dataclass(kw_only=True)
class TextJob:
    output_dir: Path
    vocabulary: Vocabulary
    selection: Selection = field(default_factory=Selection)
    held_out: HeldOut | None = None
    keep_columns: Sequence[str] = ()
    dedupe: bool = False
    max_images_per_caption: int | None = None
    allow_unknown_tokens: bool = False
    overwrite: bool = False
    append: bool = False
    inputs: Inputs = ()  # which may not be overwritten

    @property
    def folders(self) -> list[Path]:
        return [self.output_dir, self.held_out.output_dir] if self.held_out else [self.output_dir]

    def settings_of(self, folder: Path) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "keep_columns": list(self.keep_columns),
            "dedupe": self.dedupe,
            "max_images_per_caption": self.max_images_per_caption,
        }
        if held_out := self.held_out:
            (other,) = set(self.folders) - {folder}
            side = "validation" if folder == self.output_dir else "training"
            settings[side] = os.path.relpath(other.resolve(), folder.resolve().parent)
            settings |= {"val_fraction": held_out.fraction, "seed": held_out.seed}
            settings["by_group"] = held_out.by_group
        return settings


@dataclass
class Written:
    """What one database got."""

    rows: int = 0
    keys: set[str] = field(default_factory=set)
    classes: Counter[str] = field(default_factory=Counter)
    unlabelled: int = 0


@dataclass
class TextSummary:
    written: list[Written]  # for each of the job's folders
    left_out: LeftOut = field(default_factory=LeftOut)
    tokens: int = 0
    unknown_tokens: int = 0
    samples: Samples = field(default_factory=Samples)  # each a Tokenized


def prepare_text(
    source: EntrySource, job: TextJob, skipper: Skipper, advance: Callable[[int], None]
) -> TextSummary:
    """Write the job's databases. In each, entries without ids are numbered from 0, in order."""
    if job.vocabulary.mask < 0:
        raise InputError(f"The tokenizer {job.vocabulary.name} has no mask token. Choose another.")
    _check_apart(job.folders)
    with written_together(_writer(source, job, folder) for folder in job.folders) as writers:
        preparation = _Preparation(source, job, writers)
        preparation.survey(skipper.strict)
        summary = preparation.write(skipper, advance)
        for folder, writer in zip(job.folders, writers):
            is_unused = not len(writer) or (job.append and not skipper.left_out[KNOWN])
            if is_unused and not (job.append and any(each.rows for each in summary.written)):
                why = _why_empty(job.selection, summary.left_out, skipper)
                raise InputError(f"No caption is left for {folder}. {why}")
            writer.side_files = source.side_files(writer.ids)
        if not job.allow_unknown_tokens:
            check_known_tokens(summary.unknown_tokens, summary.tokens, job.vocabulary.name)
    return summary


def _writer(source: EntrySource, job: TextJob, folder: Path) -> TxtTokLmdbWriter:
    img_db = job.selection.img_db
    stamp = None if img_db is None else origins_stamp(img_db.img_dir)
    if job.append:
        return TxtTokLmdbAppender(folder, stamp)
    meta = {**source.meta, SETTINGS: job.settings_of(folder)}
    meta |= {"paired_with": stamp} if stamp else {}
    inputs = [job.vocabulary.name, *job.inputs]
    return TxtTokLmdbWriter(folder, job.vocabulary, job.overwrite, inputs, meta)


class _Preparation:
    """Cleaning and splitting depend on all rows, so a `survey` of the input precedes writing."""

    def __init__(
        self, source: EntrySource, job: TextJob, writers: Sequence[TxtTokLmdbWriter]
    ) -> None:
        self._source, self._job, self._writers = source, job, writers
        self._existing = [cast(TxtTokLmdbAppender, w).txt_db for w in writers if job.append]
        self._files = MeantFiles(self._existing)
        self._selector = Selector(source, job.selection, self._files.keys_by_name)
        self._is_repeat = self._is_widespread = np.zeros(0, bool)
        self._units, self._held_out_units = Units(), set[str]()

    def _quietly(self, strict: bool) -> Iterator[tuple[Entry, list[str]]]:
        return self._selector.entries(Skipper(lambda text: None, strict), LeftOut())

    def survey(self, strict: bool) -> None:
        job = self._job
        if job.dedupe or job.max_images_per_caption:
            self._find_repeats(_tokenized(self._quietly(strict), job.vocabulary))
        if job.held_out is None:
            return
        for number, (entry, keys) in enumerate(self._quietly(strict)):
            if not self._why_cleaned(number):
                self._units.add(entry, keys)
        sides = [set(txt_db.image_sets[0]) for txt_db in self._existing]
        for key in chain(*sides):
            self._units.join(key)
        self._units.join_twins(job.selection.img_db)
        if job.append:
            self._held_out_units = self._units.chosen_beside(job.held_out, *sides)
        else:
            self._held_out_units = self._units.chosen(job.held_out)

    def _find_repeats(self, rows: Iterable[Tokenized]) -> None:
        repeats = Repeats(self._job.vocabulary.unk)
        for txt_db in self._existing:
            sets, set_of = txt_db.image_sets
            for index, image in enumerate(set_of.tolist()):
                repeats.add(txt_db.tokens(index), (sets[image], None), partial(_raw, txt_db, index))
        existing = len(repeats)
        for entry, keys, ids in rows:
            stored = entry.stored or {}
            label = stored.get("label", stored.get("target"))  # with another, it is no repeat
            pair = "\t".join(keys), None if label is None else str(label)
            repeats.add(ids, pair, partial(str, entry.text))
        is_repeat, images = (values[existing:] for values in repeats.count())
        self._is_repeat = is_repeat & self._job.dedupe
        self._is_widespread = images > (self._job.max_images_per_caption or len(repeats))

    def _why_cleaned(self, number: int) -> str | None:
        if number >= len(self._is_repeat):
            return None
        if self._is_widespread[number]:
            return WIDESPREAD
        return REPEATED if self._is_repeat[number] else None

    def write(self, skipper: Skipper, advance: Callable[[int], None]) -> TextSummary:
        job, known = self._job, KnownCaptions(self._existing)
        summary = TextSummary([Written() for _ in self._writers])
        kept = _KeptColumns(job.keep_columns)
        selected = self._selector.entries(skipper, summary.left_out)
        for number, row in enumerate(_tokenized(selected, job.vocabulary, advance)):
            entry, keys, ids = row
            if not (ids or self._source.allows_empty_text):
                skipper.skip(Broken(entry.where, "its caption has no tokens"))
                continue
            if not job.selection.match_by_name:
                self._files.check(entry, keys)
            record = _record(row, kept)
            is_known = job.append and known.has(entry, record)
            if why := KNOWN if is_known else self._why_cleaned(number):
                skipper.left_out[why] += 1
                continue
            side = (
                bool(self._held_out_units) and self._units.of(entry, keys) in self._held_out_units
            )
            self._add(row, record, self._writers[side], summary.written[side])
            summary.samples.offer(row)
            summary.tokens += len(ids)
            if job.vocabulary.unk is not None:
                summary.unknown_tokens += ids.count(job.vocabulary.unk)
        kept.check_all_seen()
        return summary

    def _add(
        self, row: Tokenized, record: dict[str, Any], writer: TxtTokLmdbWriter, written: Written
    ) -> None:
        entry, keys, _ = row
        id_ = entry.id or writer.next_id()
        check_key(id_, entry.where)
        writer.add(id_, **record)
        for image, key in zip(entry.images, keys):
            if key not in written.keys:
                check_key(key, entry.where)
                written.keys.add(key)
                names_a_file = image.fingerprint is not None or folders_of(image.name)
                if names_a_file and not self._job.selection.match_by_name:
                    writer.note_origin(key, image.name, image.fingerprint)
        written.rows += 1
        if entry.classes is None:
            written.unlabelled += 1
        else:
            written.classes.update(entry.classes)


def _raw(txt_db: TxtTokLmdb, index: int) -> str:
    return txt_db[txt_db.caption_ids[index]].get("raw", "")


def _record(row: Tokenized, kept: "_KeptColumns") -> dict[str, Any]:
    entry, keys, ids = row
    stored = entry.stored or {}
    record: dict[str, Any] = {"input_ids": ids, "img_fname": as_img_fname(keys)}
    if entry.text or "input_ids" not in stored:  # a database may keep only ids
        record["raw"] = entry.text
    return {**record, **kept.of(entry), **stored}


def _check_apart(folders: Sequence[Path]) -> None:
    for one, other in permutations((folder.resolve() for folder in folders), 2):
        if one.is_relative_to(other):
            raise InputError("--val_output_dir must lie beside --output_dir. Name another folder.")


def _tokenized(
    selected: Iterator[tuple[Entry, list[str]]],
    vocabulary: Vocabulary,
    advance: Callable[[int], None] = lambda count: None,
) -> Iterator[Tokenized]:
    def encode(chunk: Sequence[tuple[Entry, list[str]]]) -> list[list[int]]:
        stored = [entry.stored.get("input_ids") if entry.stored else None for entry, _ in chunk]
        texts = [entry.text for (entry, _), ids in zip(chunk, stored) if ids is None]
        encoded = iter(vocabulary.encoder(texts) if texts else ())
        return [next(encoded) if ids is None else ids for ids in stored]

    with ThreadPoolExecutor(1) as tokenizing:
        chunks = partition_all(_TOKENIZED_AT_ONCE, selected)
        started = ((chunk, tokenizing.submit(encode, chunk)) for chunk in chunks)
        # One chunk is tokenized while the one before is written and the next is read.
        for (chunk, encoded), _ in pairwise(chain(started, [((), Future())])):
            for (entry, keys), ids in zip(chunk, encoded.result()):
                yield entry, keys, ids
            advance(len(chunk))


class _KeptColumns:
    def __init__(self, names: Sequence[str]) -> None:
        if own := [name for name in names if name in _OWN_FIELDS]:
            raise InputError(
                f"Records have a {own[0]!r} of their own. Leave it out of --keep_columns."
            )
        self._names, self._unseen = names, set(names)
        self._example: Sequence[str] = ()

    def of(self, entry: Entry) -> dict[str, Any]:
        """Return the entry's kept cells by column, with None for one that is absent."""
        if not self._names:
            return {}
        self._example = self._example or list(entry.fields)
        values = {name: cell(entry.fields, name) for name in self._names}
        if self._unseen:
            present = set(map(plain, entry.fields))
            self._unseen = {
                n for n in self._unseen if values[n] is None and plain(n) not in present
            }
        return {name: storable(value) for name, value in values.items()}

    def check_all_seen(self) -> None:
        for name in sorted(self._unseen) if self._example else ():
            fix = suggest(name, self._example)
            raise InputError(f"No row has the column {name!r} of --keep_columns. {fix}")


def _why_empty(selection: Selection, left_out: LeftOut, skipper: Skipper) -> str:
    if left_out.namesake:
        return left_out.namesake
    if left_out.without_image and selection.img_db is not None:
        example = next(iter(left_out.without_image))
        return (
            f"None of their images, such as {example!r}, is in {selection.img_db.img_dir}, whose "
            f"keys look like {next(iter(selection.img_db), '')!r}. Check --img_db."
        )
    if skipper.left_out[WIDESPREAD]:
        return "Raise --max_images_per_caption."
    if unselected := skipper.left_out[UNSELECTED]:
        return f"--images and --split select none of the {unselected:,}. Check them."
    return "Check the file and its format."
