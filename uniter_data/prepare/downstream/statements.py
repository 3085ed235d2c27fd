"""SNLI-VE and NLVR2: a statement about one photograph, or about two."""

import re
from dataclasses import replace

from uniter_data.datasets.downstream.vqa import VE_LABELS
from uniter_data.errors import InputError
from uniter_data.prepare.downstream.annotations import (
    annotated,
    described,
    each_once,
    under_published_name,
)
from uniter_data.prepare.entries import Entry, EntrySource, InputFiles
from uniter_data.prepare.label_cells import as_truth
from uniter_data.readers.columns import ID, LABEL, OPTIONAL_IMAGE, TEXT, Column, as_name, is_blank
from uniter_data.readers.examples import Example
from uniter_data.readers.images import ImageRef
from uniter_data.readers.records import Broken, Passed, SkippedInput

_LABEL = LABEL.preferring("gold_label", "label")
_FLICKR_ID = Column("Flickr id", ("flickr30k_id flikr30k_id", "caption_id"), has_flag=False)


def open_ve(files: InputFiles) -> EntrySource:
    id_, text = ID.preferring("pair_id"), TEXT.preferring("sentence2 hypothesis")
    reader = files.reader(id_, text, _FLICKR_ID, OPTIONAL_IMAGE, _LABEL, uses_all=True)
    return EntrySource(described(reader), lambda: each_once(reader.events(), _entailment))


def _entailment(example: Example) -> Entry | SkippedInput:
    where = example.where
    if not (example.has("Flickr id") or example.has("image")):
        raise InputError(
            f"{example.table.path} names no photographs. Call that column Flickr30K_ID, or choose "
            "it with --image_column."
        )
    label, flickr_id = as_name(example.cell("label")).casefold(), as_name(example.cell("Flickr id"))
    if label == "-":
        return Passed(where, "no agreed label")
    if label.isdecimal():
        raise InputError(
            f"{where}: the label is a number, and data sets number them differently. Spell them "
            f"out, as {', '.join(VE_LABELS)}."
        )
    if label not in VE_LABELS and not is_blank(example.cell("label")):
        return Broken(where, f"its label {label[:40]!r} is none of {', '.join(VE_LABELS)}")
    if flickr_id.startswith("vg_"):  # SNLI took some premises from Visual Genome
        return Passed(where, "not from Flickr30k")
    match = re.fullmatch(r"(\d{1,18})(\.jpg)?(#\d+)?", flickr_id, re.A | re.I)
    if published := f"flickr30k_{int(match[1]):012}.npz" if match else flickr_id.partition("#")[0]:
        example.images = [under_published_name(published, *example.images)]
    added: dict = {"image_id": int(match[1])} if match else {}
    if label:
        added["target"] = {"labels": [VE_LABELS.index(label)], "scores": [1.0]}
    return annotated(example, label or None, **added)


def open_nlvr2(files: InputFiles) -> EntrySource:
    id_, text = ID.preferring("identifier"), TEXT.preferring("sentence")
    images = replace(OPTIONAL_IMAGE, names=("images",), takes_several=True)
    label = replace(_LABEL, names=(*_LABEL.names, "answer"))
    reader = files.reader(id_, text, images, label, uses_all=True)
    return EntrySource(described(reader), lambda: each_once(reader.events(), _comparison))


def _comparison(example: Example) -> Entry | SkippedInput:
    where, value = example.where, example.cell("label")
    if (truth := as_truth(value)) is None and not is_blank(value):
        return Broken(where, f"its label {str(value)[:40]!r} is neither True nor False")
    if match := re.fullmatch(r"(.+-\d+-\d+)-\d+", example.id):
        names = [f"{match[1]}-img{side}.npz" for side in (0, 1)]
        own = example.images if len(example.images) == 2 else list(map(ImageRef, names))
        example.images = [under_published_name(f"nlvr2_{n}", image) for n, image in zip(names, own)]
    elif not example.has("image"):
        raise InputError(
            f"{where}: its id {example.id[:40]!r} is not like dev-850-0-0, and so names no images. "
            "Choose their two columns, as in --image_column left,right."
        )
    if len(example.images) != 2:
        return Broken(where, f"it has {len(example.images)} images, not two")
    if truth is None:
        return annotated(example, None, target=None)
    return annotated(example, str(truth).lower(), target=int(truth))
