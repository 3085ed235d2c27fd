"""RefCOCO's layout: its refs, COCO's instances, and maybe the order of each image's boxes."""

import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from toolz import groupby

from uniter_data.datasets.downstream.referring import check_annotated_boxes
from uniter_data.errors import InputError
from uniter_data.prepare.downstream.annotations import whole_number, without_repeats
from uniter_data.prepare.downstream.coco_boxes import ORDER_KEY, read_instances, top_keys
from uniter_data.prepare.entries import Entries, Entry, EntrySource, InputFiles
from uniter_data.prepare.pairing import NamedImages
from uniter_data.readers.columns import TEXT, Column, as_name, as_text
from uniter_data.readers.containers import open_bytes
from uniter_data.readers.examples import Example
from uniter_data.readers.images import ImageRef
from uniter_data.readers.json_records import json_kind
from uniter_data.readers.json_streams import json_objects, objects_in
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import Broken, SkippedInput
from uniter_data.storage.task_dbs import annotated_key, detected_key

_KINDS = {ORDER_KEY: "order", "images": "instances", "annotations": "instances"}
# In a table, each row has a box's sentences. lmms-lab's have the box's id as their question_id.
_COLUMNS = (
    Column("id", ("ann_id", "question_id")),
    TEXT.preferring("sentences", "answer", takes_several=True),
    Column("box", ("bbox",), has_flag=False),
    Column("file", ("file_name",), has_flag=False),
)
_PICKLE_STARTS = (b"\x80", b"(l", b"]")
_SAME_BOX_PIXELS = 0.51


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"it names {module}.{name}, and loading that could run code")


def _unpickled(path: Path) -> Any:
    with open_bytes(path) as file:
        try:
            return _PlainUnpickler(file, encoding="utf-8", errors="replace").load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            cause = error if isinstance(error, InputError) else type(error).__name__
            raise InputError(
                f"{path} is neither JSON nor a pickle of plain lists and dicts ({cause}). Copy it "
                "again, or save the refs as JSON."
            ) from None


def _kind(path: Path, encoding: str) -> str:
    if path.is_dir() or (file := TextFile(path, encoding)).container != "text":
        return "table"
    with open_bytes(path) as content:
        if content.read(2).startswith(_PICKLE_STARTS) or path.suffix in (".p", ".pkl"):
            return "pickle"
    if (kind := json_kind(file.head())) == "list":
        sentences = next(json_objects(file, "item"), {}).get("sentences")
        return "refs" if any(objects_in(sentences)) else "table"
    if kind == "map":
        return next(filter(None, map(_KINDS.get, top_keys(file))), "table")
    return "table"


class RefFiles:
    """Reads the refs, the instances and the order of boxes, from files given in any order."""

    def __init__(self, files: InputFiles) -> None:
        encoding = files.options.encoding
        kinds = groupby(lambda path: _kind(path, encoding), files.paths)
        instances, order = (kinds.pop(name, []) for name in ("instances", "order"))
        tables, refs = kinds.pop("table", []), [path for paths in kinds.values() for path in paths]
        if len(instances) != 1 or len(order) > 1 or len(refs) + bool(tables) != 1:
            raise InputError(
                "referring needs one file of refs, such as refs(unc).p, or tables of boxes with "
                "their sentences; and the instances.json that has the other boxes to choose among. "
                f"A third file may give {ORDER_KEY}. Name those."
            )
        self._boxes = TextFile(instances[0], encoding)
        self._instances = read_instances(self._boxes, next(iter(order), None))
        self._img_db = next(iter(files.img_dbs), None)
        self._images = None if self._img_db is None else NamedImages(self._img_db)
        self._refs: list[tuple[str, dict[str, Any]] | SkippedInput] = []
        if tables:
            self._refs += self._refs_in_tables(replace(files, paths=tables))
        else:
            file = TextFile(refs[0], encoding)
            read = _unpickled(file.path) if "pickle" in kinds else list(json_objects(file, "item"))
            self._refs += [(f"{file}, ref {n}", ref) for n, ref in enumerate(objects_in(read), 1)]
        self._refs_by_sentence: dict[str, dict[str, Any]] = {}

    def open(self) -> EntrySource:
        refs = sum(isinstance(ref, tuple) for ref in self._refs)
        return EntrySource(
            f"{refs:,} refs, with the boxes of {self._boxes}",
            lambda: without_repeats(self._events()),
            side_files=self._side_files,
        )

    def _refs_in_tables(self, files: InputFiles) -> Iterator[tuple[str, dict] | SkippedInput]:
        """Turn tables' rows into refs like RefCOCO's, with sentences numbered from 0."""
        sent_ids = count()
        for number, row in enumerate(files.reader(*_COLUMNS).events()):
            if not isinstance(row, Example):
                yield row
            elif (box := self._box_of(row)) is None:
                yield Broken(row.where, f"its box is none of those in {self._boxes}")
            else:
                sentences = [{"sent_id": next(sent_ids), "sent": text} for text in row.texts]
                ref = {"ref_id": number, "ann_id": box["id"], "image_id": box["image_id"]}
                yield row.where, ref | {"sentences": sentences, "split": row.split}

    def _box_of(self, row: Example) -> dict[str, Any] | None:
        """Find a row's annotation by its id, or else its file. Any bbox that it has must agree."""
        annotations, name = self._instances.annotations, as_name(row.cell("file"))
        ids = [whole_number(row.id)] if row.has("id") else []
        given = np.array(re.findall(r"-?[\d.]+", str(row.cell("box"))), float)
        if len(given) == 4:
            ids += self._boxes_by_file.get(name, [])
        for box in (annotations[id_] for id_ in ids if id_ in annotations):
            if len(given) != 4 or np.allclose(box["bbox"], given, 0, _SAME_BOX_PIXELS):
                return box
        return None

    @cached_property
    def _boxes_by_file(self) -> dict[str, list[int | None]]:
        return {image["file_name"]: image["ann_ids"] for image in self._instances.images.values()}

    def _events(self) -> Entries:
        for found in self._refs:
            if not isinstance(found, tuple):
                yield found
                continue
            (where, ref), sentences = found, objects_in(found[1].get("sentences"))
            ann_id = whole_number(ref.get("ann_id"))
            box = None if ann_id is None else self._instances.annotations.get(ann_id)
            image = self._instances.images[box["image_id"]] if box else {"ann_ids": []}
            if box is None or box["id"] not in image["ann_ids"]:
                problem = f"its ann_id is not among its image's boxes in {self._boxes}"
            elif whole_number(ref.get("image_id")) != image["id"]:
                problem = f"its ann_id is a box of another image in {self._boxes}"
            else:
                key = self._image_key(where, image, box)
                yield from (self._sentence(where, ref, each, box, key) for each in sentences)
                problem = "" if sentences else "it has no sentences"
            if problem:
                yield from [Broken(where, problem)] * max(1, len(sentences))

    def _image_key(self, where: str, image: dict[str, Any], box: dict[str, Any]) -> str:
        own, img_db = annotated_key(image["id"]), self._img_db
        if img_db is not None and own in img_db:
            fractions = np.array([box["bbox"]]) / ([image["width"], image["height"]] * 2)
            places = np.array([image["ann_ids"].index(box["id"])])
            check_annotated_boxes(img_db, own, len(image["ann_ids"]), places, fractions, where)
        others = filter(None, (detected_key(image["id"]), as_text(image["file_name"])))
        return (self._images and self._images.find(ImageRef(own, other_names=tuple(others)))) or own

    def _sentence(
        self,
        where: str,
        ref: dict[str, Any],
        sentence: dict[str, Any],
        box: dict[str, Any],
        key: str,
    ) -> Entry | Broken:
        fields: dict[str, Any] = {
            "sent_id": whole_number(sentence.get("sent_id")),
            "sent": as_text(sentence.get("sent")) or as_text(sentence.get("raw")),
            "ref_id": whole_number(ref.get("ref_id")),
            "ann_id": box["id"],
            "image_id": box["image_id"],
            "bbox": box["bbox"],
            "split": as_text(ref.get("split")),
        }
        if not fields["sent"] or fields["sent_id"] is None:
            return Broken(where, f"it has no {'id' if fields['sent'] else 'text'}")
        id_, shown = str(fields["sent_id"]), " ".join(f"{n:g}" for n in box["bbox"])
        raw = {"raw": as_text(sentence.get("raw")), "category_id": box.get("category_id")}
        self._refs_by_sentence.setdefault(id_, fields | raw)
        return Entry(
            where,
            fields["sent"],
            [ImageRef(key)],
            fields,
            fields["split"],
            id=id_,
            stored=fields,
            classes=[],
            shown_label=shown,
        )

    def _side_files(self, ids: Iterable[str]) -> dict[str, Any]:
        refs: dict[tuple, dict[str, Any]] = {}
        for own in map(self._refs_by_sentence.__getitem__, ids):
            ref = {n: own[n] for n in ("ref_id", "ann_id", "image_id", "category_id", "split")}
            ref = refs.setdefault(
                (own["ref_id"], own["ann_id"]), ref | {"sent_ids": [], "sentences": []}
            )
            ref["sent_ids"].append(own["sent_id"])
            sentence = {name: own[name] for name in ("sent_id", "sent", "raw")}
            ref["sentences"].append(sentence | {"tokens": own["sent"].split()})
        used = dict.fromkeys(ref["image_id"] for ref in refs.values())
        images = [self._instances.images[id_] for id_ in used]
        boxes = [self._instances.annotations[id_] for image in images for id_ in image["ann_ids"]]
        return {
            "refs.json": list(refs.values()),
            "images.json": images,
            "annotations.json": boxes,
            "categories.json": list(json_objects(self._boxes, "categories.item")),
            "txt2img.json": None,
            "img2txts.json": None,
        }
