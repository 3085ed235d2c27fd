"""SNLI-VE and NLVR2: a statement about one photograph, or about two."""

import re

from uniter_data.datasets.downstream.vqa import VE_LABELS
from uniter_data.errors import InputError
from uniter_data.files.captions import CaptionFile
from uniter_data.files.columns import Column, as_name
from uniter_data.files.lines import Broken
from uniter_data.files.records import Aside, Passed
from uniter_data.files.tables import Table, TableRow
from uniter_data.prepare.downstream.annotations import (
    PHOTOGRAPH,
    Annotation,
    TaskFiles,
    annotation,
    each_once,
)

_LABEL = Column("label", ("gold_label", "label"), "--label_column", required=False)
_VE_COLUMNS = (
    Column("id", ("pair_id",), "--id_column"),
    Column("text", ("sentence2 hypothesis",), "--text_column", is_text=True),
    Column("Flickr id", ("flickr30k_id flikr30k_id", "caption_id"), required=False),
    PHOTOGRAPH,
    _LABEL,
)
_NLVR2_COLUMNS = (
    Column("id", ("identifier",), "--id_column"),
    Column("text", ("sentence",), "--text_column", is_text=True),
    _LABEL,
)
_TRUTHS = {"true": 1, "false": 0, "1": 1, "0": 0}


def open_ve(files: TaskFiles) -> CaptionFile:
    tables = files.tables(*_VE_COLUMNS)
    for table in tables:
        if not table.names.keys() & {"Flickr id", "image"}:
            raise InputError(
                f"{table.file} names no photographs. Call that column Flickr30K_ID, or choose it "
                "with --image_column."
            )

    def read(row: TableRow) -> Annotation | Aside:
        label, flickr_id = _label(row), as_name(row.values.get("Flickr id"))
        if label == "-":
            return Passed(row.where, "no agreed label")
        if label.isdecimal():
            raise InputError(
                f"{row.where}: the label is a number, and data sets number them differently. Spell "
                f"them out, as {', '.join(VE_LABELS)}."
            )
        if label and label not in VE_LABELS:
            return Broken(row.where, f"its label {label[:40]!r} is none of {', '.join(VE_LABELS)}")
        match = re.fullmatch(r"(\d{1,18})(\.jpg)?(#\d+)?", flickr_id, re.A | re.I)
        if flickr_id.startswith("vg_"):  # SNLI took some premises from Visual Genome
            return Passed(row.where, "not from Flickr30k")
        published = f"flickr30k_{int(match[1]):012}.npz" if match else flickr_id.partition("#")[0]
        added: dict = {"image_id": int(match[1])} if match else {}
        if label:
            added["target"] = {"labels": [VE_LABELS.index(label)], "scores": [1.0]}
        image = files.images.find(published, row.text("image"))
        return annotation(row, image, row.values["text"], label, **added)

    return CaptionFile.of(_described(tables[0]), lambda: each_once(tables, read))


def open_nlvr2(files: TaskFiles) -> CaptionFile:
    tables = files.tables(*_NLVR2_COLUMNS)

    def read(row: TableRow) -> Annotation | Aside:
        label, id_ = _label(row), as_name(row.values["id"])
        if label and label not in _TRUTHS:
            return Broken(row.where, f"its label {label[:40]!r} is neither True nor False")
        if not (match := re.fullmatch(r"(.+-\d+-\d+)-\d+", id_)):
            return Broken(row.where, f"its identifier {id_[:40]!r} is not like dev-850-0-0")
        names = (f"{match[1]}-img{side}.npz" for side in (0, 1))
        keys = [files.images.find(f"nlvr2_{name}", name) for name in names]
        image = next(filter(files.images.lacks, keys), keys[0])  # an absent one leaves the row out
        target = _TRUTHS.get(label)
        return annotation(row, image, row.values["text"], label, img_fname=keys, target=target)

    return CaptionFile.of(_described(tables[0]), lambda: each_once(tables, read))


def _label(row: TableRow) -> str:
    value = row.values.get("label")
    return (str(value) if isinstance(value, bool) else as_name(value)).casefold()


def _described(table: Table) -> str:
    return f"{table}" + "; it has no labels, so it is for predicting" * ("label" not in table.names)
