"""RefCOCO's layout: its refs, COCO's instances, and maybe the order of each image's boxes."""

import pickle
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from uniter_data.datasets.downstream.referring import check_annotated_boxes
from uniter_data.errors import InputError
from uniter_data.files.captions import CaptionFile, json_objects, objects_in
from uniter_data.files.columns import as_text
from uniter_data.files.containers import open_bytes
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.records import Aside
from uniter_data.files.tables import TableRow
from uniter_data.prepare.downstream.annotations import (
    Annotation,
    TaskFiles,
    annotation,
    whole_number,
    without_repeats,
)
from uniter_data.prepare.downstream.coco_boxes import ORDER_KEY, read_instances, top_keys
from uniter_data.storage.task_dbs import annotated_key, detected_key

_KINDS = {ORDER_KEY: "order", "images": "instances", "annotations": "instances"}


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


def _kind(file: TextFile) -> str | None:
    with open_bytes(file.path) as content:
        start = content.read(4096).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1]
    if start != b"{":
        return "JSON refs" if start == b"[" else "pickled refs"
    return next(filter(None, map(_KINDS.get, top_keys(file))), None)


class RefFiles:
    """The files may come in any order."""

    def __init__(self, files: TaskFiles, splits: Sequence[str]) -> None:
        given = [TextFile(path, files.encoding) for path in files.paths]
        kinds = {_kind(file): file for file in given}
        refs = kinds.get("JSON refs") or kinds.get("pickled refs")
        if refs is None or "instances" not in kinds or len(given) != 2 + ("order" in kinds):
            raise InputError(
                "referring needs one file of refs, such as refs(unc).p, and one instances.json. A "
                f"third may give {ORDER_KEY}. Name those."
            )
        self._files, self._file, self._boxes = files, refs, kinds["instances"]
        is_json = "JSON refs" in kinds
        self._refs = objects_in(
            list(json_objects(refs, "item")) if is_json else _unpickled(refs.path)
        )
        found = sorted({as_text(ref.get("split")) for ref in self._refs} - {""})
        if len(found) > 1 and not splits:
            raise InputError(f"{refs} has the splits {', '.join(found)}. Choose with --split.")
        self._instances = read_instances(
            self._boxes, kinds["order"].path if "order" in kinds else None
        )
        self._refs_by_sentence: dict[str, dict[str, Any]] = {}

    def open(self) -> CaptionFile:
        description = f"{len(self._refs):,} refs, with the boxes of {self._boxes}"
        source = CaptionFile.of(description, lambda: without_repeats(self._events()))
        return replace(source, side_files=self._side_files)

    def _events(self) -> Iterator[Annotation | Aside]:
        for number, ref in enumerate(self._refs, 1):
            where, sentences = f"{self._file}, ref {number}", objects_in(ref.get("sentences"))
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
        own, img_db = annotated_key(image["id"]), self._files.images.img_db
        if img_db is not None and own in img_db:
            fractions = np.array([box["bbox"]]) / ([image["width"], image["height"]] * 2)
            places = np.array([image["ann_ids"].index(box["id"])])
            check_annotated_boxes(img_db, own, len(image["ann_ids"]), places, fractions, where)
        return self._files.images.find(own, detected_key(image["id"]), as_text(image["file_name"]))

    def _sentence(
        self,
        where: str,
        ref: dict[str, Any],
        sentence: dict[str, Any],
        box: dict[str, Any],
        key: str,
    ) -> Annotation | Broken:
        fields = {
            "sent_id": whole_number(sentence.get("sent_id")),
            "sent": as_text(sentence.get("sent")) or as_text(sentence.get("raw")),
            "ref_id": whole_number(ref.get("ref_id")),
            "ann_id": box["id"],
            "image_id": box["image_id"],
            "bbox": box["bbox"],
            "split": as_text(ref.get("split")),
        }
        row = TableRow(where, {"id": fields["sent_id"]}, fields)
        found = annotation(row, key, fields["sent"], " ".join(f"{n:g}" for n in box["bbox"]))
        if isinstance(found, Annotation):
            raw = {"raw": as_text(sentence.get("raw")), "category_id": box.get("category_id")}
            self._refs_by_sentence.setdefault(found.id, fields | raw)
        return found

    def _side_files(self, ids: Collection[str]) -> dict[str, Any]:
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
