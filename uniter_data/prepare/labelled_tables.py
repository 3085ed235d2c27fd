"""`prepare-task classify`: a table of texts, images and labels, read as captions are."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.archives import shards_among
from uniter_data.files.caption_tables import embedded_rows
from uniter_data.files.captions import Caption, CaptionEvents, CaptionFile, caption
from uniter_data.files.cells import texts_in
from uniter_data.files.columns import IMAGE_COLUMN, Column, as_name, as_text
from uniter_data.files.embedded import Embedded, Photograph
from uniter_data.files.lines import Broken, TextFile
from uniter_data.files.tables import Table, TableRow, open_records

ONE_LABEL, SEVERAL_LABELS, NUMBER = "one label", "several labels", "a number"
MAX_LABELS = 100_000
NO_IMAGE = "-.npz"  # the key in a table that has no images
_ID = Column("id", ("id", "question_id pair_id example_id uid"), "--id_column", required=False)
_TEXT = Column(
    "text",
    ("text", "question sentence hypothesis caption comment"),
    "--text_column",
    is_text=True,
)
_LABEL = Column(
    "label",
    ("label labels gold_label", "class category target answer"),
    "--label_column",
    required=False,
)
_SPLIT = Column("split", ("split",), required=False)


@dataclass(slots=True)
class Example(Caption):
    id: str = ""
    label: str | list[str] | float | None = None

    def record(self) -> tuple[str | None, dict[str, Any]]:
        return self.id, {} if self.label is None else {"label": self.label}

    def shown_label(self) -> str:
        return "" if self.label is None else str(self.label)


@dataclass(kw_only=True)
class LabelledTables:
    """After a reading, `counts` has each label's rows, with None for those that have none."""

    paths: Sequence[Path]
    kind: str = ONE_LABEL
    with_images: bool = True
    id_column: str | None = None
    image_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    label_separator: str | None = None
    decimal_comma: bool = False
    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_lines: int = 0
    sheet: str | None = None
    key_by_content: bool = False
    counts: Counter[Any] = field(default_factory=Counter, init=False)

    def open(self) -> CaptionFile:
        inputs, beside = shards_among(self.paths)
        first, _ = self._table(inputs[0])

        def events() -> CaptionEvents:
            yield from beside
            self.counts, places = Counter(), dict[str, str]()
            number = 0
            for path in inputs:
                table, rows = self._table(path)
                for row in rows:
                    if isinstance(row, TableRow):
                        yield self._example(row, table, number, places)
                    else:
                        yield row
                    number += isinstance(row, TableRow | Broken)

        ids = "" if "id" in first.names else "; ids are row numbers from 0"
        others = ", ".join(repr(n) for n in first.header[:12] if n not in first.names.values())
        labels = "" if "label" in first.names else "; it has no labels, so it is for predicting"
        if labels and others:
            labels += f" (--label_column can choose among {others})"
        return CaptionFile.of(f"{first}{ids}{labels}", events)

    def _table(self, path: Path) -> tuple[Table, Iterator]:
        file = TextFile(path, self.encoding, self.skip_lines, self.sheet)
        label = replace(_LABEL, is_text=self.kind == SEVERAL_LABELS)
        columns = [
            _ID.called(self.id_column),
            _TEXT.called(self.text_column),
            label.called(self.label_column),
            _SPLIT,
        ]
        image = replace(IMAGE_COLUMN, required=self.with_images).called(self.image_column)
        source = open_records(file, [*columns, image], self.delimiter)
        if embedded := Embedded.find(source, file, self.image_column, self.key_by_content):
            table = Table(file, columns, source=source)
            return table, embedded_rows(table, embedded)
        table = Table(file, [*columns, image], source=source)
        return table, table.events()

    def _example(
        self, row: TableRow, table: Table, number: int, places: dict[str, str]
    ) -> Example | Broken:
        image = row.values.get("image", NO_IMAGE)
        photograph = image if isinstance(image, Photograph) else None
        name = photograph.name if photograph else image
        found = caption(row.where, name, row.values["text"], row.values.get("split"), row.fields)
        if isinstance(found, Broken):
            return Broken(row.where, found.problem.replace("caption", "text"))
        id_ = as_name(row.values["id"]) if "id" in table.names else str(number)
        if not id_:
            return Broken(row.where, "it has no id")
        if places.setdefault(id_, row.where) != row.where:
            raise InputError(
                f"{row.where} repeats the id {id_!r} of {places[id_]}. Give each row its own, "
                "choose another --id_column, or rename that column to have the rows numbered."
            )
        try:
            label = self._label(row) if "label" in table.names else None
        except InputError:
            raise
        except ValueError as error:
            return Broken(row.where, str(error))
        names = (
            label if isinstance(label, list) else [NUMBER if isinstance(label, float) else label]
        )
        self.counts.update(names)
        if len(self.counts) > MAX_LABELS:
            raise InputError(
                f"{table.file} is over the limit of {MAX_LABELS:,} different labels. Check "
                "--label_column, or pass --regression if they are amounts."
            )
        return Example(
            row.where, found.image, found.text, found.split, row.fields, photograph, id_, label
        )

    def _label(self, row: TableRow) -> str | list[str] | float | None:
        value = row.values["label"]
        if self.kind == SEVERAL_LABELS:
            return None if value is None else self._labels(value)
        if isinstance(value, list | dict) or re.match(r"\[\s*['\"].*]$", as_text(value)):
            raise InputError(
                f"{row.where}: its label is a list or an object. Pass --multi_label if a row may "
                "have several, or choose another --label_column."
            )
        if not (text := _as_label(value)):
            return None
        return self._number(text, row.where) if self.kind == NUMBER else text

    def _labels(self, value: Any) -> list[str]:
        if isinstance(value, str) and re.fullmatch(r"\[[\d\s,]*]", value.strip()):
            return sorted(set(re.findall(r"\d+", value)))
        items = texts_in(value)
        if items == [value] and isinstance(value, str):
            items = re.split(re.escape(self.label_separator or "") or "[,;|]", value)
        return sorted(set(filter(None, map(_as_label, items))))

    def _number(self, text: str, where: str) -> float:
        if self.decimal_comma:
            text = text.replace(".", "") if "," in text else text
            text = text.replace(",", ".")
        elif re.fullmatch(r"[-+]?[\d.]+(,[\d.]+)+", text):
            raise InputError(
                f"{where}: the comma in {text!r} could mark decimals or thousands. Pass "
                "--decimal_comma for decimals, or remove the commas between thousands."
            )
        try:
            if math.isfinite(number := float(text.replace("−", "-"))):
                return number
        except ValueError:
            pass
        raise ValueError(f"its label {text[:40]!r} is not a number")

    def doubts(self) -> list[str]:
        """Labels that may not be meant as they are read."""
        labels = [label for label in self.counts if label is not None]
        if self.kind == NUMBER or not labels:
            return []
        spellings = defaultdict(list)
        for label in labels:
            bare = "".join(unicodedata.normalize("NFKC", label).casefold().split())
            spellings[re.sub(r"\.0+$", "", bare)].append(label)
        doubts = [
            f"The labels {alike[0]!r} and {alike[1]!r} are kept apart. If they are one, spell "
            "them alike."
            for alike in spellings.values()
            if len(alike) > 1
        ][:5]
        if self.kind == ONE_LABEL:
            parts = ([part.strip() for part in re.split("[,;|]", label)] for label in labels)
            if joined := next((p for p in parts if p[1:] and self.counts.keys() & set(p)), None):
                doubts.append(
                    f"One label joins {joined}. If those are several, pass --multi_label."
                )
            if len(labels) > 20 and all(re.fullmatch(r"[-+]?[\d.,]+", label) for label in labels):
                doubts.append(
                    f"All {len(labels):,} labels are numbers, and each is a class. If they are "
                    "amounts, pass --regression."
                )
        return doubts


def _as_label(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else as_name(value)
