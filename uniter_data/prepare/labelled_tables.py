"""`prepare-task classify`: rows with a label, and with a text, images, or both."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from uniter_data.datasets.downstream.labelled import NUMBER, ONE_LABEL, SEVERAL_LABELS, Spellings
from uniter_data.errors import InputError
from uniter_data.prepare.entries import Entries, Entry, EntrySource, InputFiles, entry_of
from uniter_data.prepare.label_cells import (
    SEPARATORS,
    Numbers,
    as_label,
    as_truth,
    is_list,
    listed_labels,
)
from uniter_data.readers.columns import (
    ID,
    IMAGE,
    LABEL,
    NO_COLUMN,
    TEXT,
    as_name,
    cell,
    is_blank,
    plain,
)
from uniter_data.readers.examples import Example, ExampleReader
from uniter_data.readers.records import Broken, Notice
from uniter_data.readers.tables import Table

MAX_LABELS = 100_000
_FEW_CLASSES = 20
_NUMERAL, _FRACTION = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?"), re.compile(r"[.,]\d*[1-9]")
Label = str | list[str] | float | None


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    multi_label: bool = False
    single_label: bool = False  # even where the labels look like lists or amounts
    regression: bool = False
    label_separator: str | None = None
    decimal_comma: bool = False
    similar_labels: str | None = None
    known_labels: Collection[str] | None = None  # those of the model that is to predict


class LabelledTables:
    def __init__(self, files: InputFiles, options: LabelOptions) -> None:
        if options.multi_label + options.regression + options.single_label > 1:
            raise InputError("Pass only one of --single_label, --multi_label and --regression.")
        if options.label_separator and not options.multi_label:
            raise InputError("--label_separator needs --multi_label. Pass both, or neither.")
        self._options, self._reader = options, self._open(files, options)
        may_be_marked = options.multi_label or options.single_label
        if may_be_marked and (columns := _marked_columns(self._reader.first, options)):
            for table in self._reader.tables():
                if odd := sorted({*_marked_columns(table, options)} - {*columns}):
                    raise InputError(
                        f"{table.path} has the label {odd[0]!r}, and {files.paths[0]} has no such "
                        "column. Add it there, or choose the labels with --label_column."
                    )
            chosen = {**files.options.columns, "label": columns}
            files = replace(files, options=replace(files.options, columns=chosen))
            self._reader = self._open(files, options)
        has_columns = len(self._reader.first.names.get("label", ())) > 1
        self._kind = NUMBER if options.regression else ONE_LABEL
        if options.multi_label or (has_columns and not options.single_label):
            self._kind = SEVERAL_LABELS

    @staticmethod
    def _open(files: InputFiles, options: LabelOptions) -> ExampleReader:
        label = replace(LABEL, names=(*LABEL.names, "class category target answer", "cls"))
        return files.reader(
            ID,
            TEXT.preferring("text", required=False),
            replace(label, is_text=options.multi_label, takes_several=not options.regression),
            replace(IMAGE, required=files.has_images, takes_several=True),
        )

    def open(self) -> EntrySource:
        first, description = self._reader.first, str(self._reader)
        if "id" not in first.names:
            description += "; ids are " + (
                "its keys" if first.source.has_keys else "row numbers from 0"
            )
        if "label" not in first.names:
            description += "; it has no labels, so it is for predicting"
            if others := ", ".join(map(repr, first.other_columns[:12])):
                description += f" (--label_column can choose among {others})"
        elif self._are_vectors:
            description += "; labels are marked by position, from 0"
        task = {"name": "classify", "kind": self._kind}
        if self._options.similar_labels:  # it also settles a spelling that is not the model's
            task["similar_labels"] = self._options.similar_labels
        numbering, meta = self._reader.numbering, {"task": task}
        return EntrySource(
            description, self._events, numbering, meta, noun="rows", allows_empty_text=True
        )

    def _events(self) -> Entries:
        first = self._reader.first
        first_cells = first.first_cells(first.names.get("label", [""])[0])
        spellings, numbers = Spellings(), Numbers(self._options.decimal_comma, first_cells)
        places, seen, most_in_a_row, table = dict[str, str](), set[str](), 0, None
        for example in self._reader.events():
            if not isinstance(example, Example):
                yield example
                continue
            if example.table is not table:
                self._check_text_is_read(table := example.table)
                yield from self._unused_inputs(table)
            if example.id in places:
                raise InputError(
                    f"{example.where} repeats the id {example.id!r} of {places[example.id]}. Give "
                    f"each row its own, or pass another --id_column: {NO_COLUMN} numbers the rows."
                )
            places[example.id] = example.where
            try:
                label = self._label(example, numbers)
            except InputError:
                raise
            except ValueError as error:
                yield Broken(example.where, str(error))
                continue
            label = spellings.settle_all(label, self._options.similar_labels, example.where)
            classes = (
                label if isinstance(label, list) else [label] if isinstance(label, str) else []
            )
            seen.update(classes)
            most_in_a_row = max(most_in_a_row, len(classes))
            if len(seen) > MAX_LABELS:
                raise InputError(
                    f"{table.path} is over the limit of {MAX_LABELS:,} different labels. Check "
                    "--label_column, or pass --regression if they are amounts."
                )
            yield _entry(example, label, classes)
        if self._kind == ONE_LABEL and not self._options.single_label:
            _check_classes(seen)
        elif (
            self._kind == SEVERAL_LABELS
            and most_in_a_row == 1
            and not self._options.label_separator
        ):
            _check_separator(seen)

    def _check_text_is_read(self, table: Table) -> None:
        """A table need have no text, but its text may not go unread for its column's name."""
        if "text" in table.names or self._reader.options.columns.get("text"):
            return
        if unread := table.unread_text_columns():
            raise InputError(
                f"{table.path} has no text column by its usual names, but {unread[0]!r} holds "
                f"sentences. Pass --text_column {shlex.quote(unread[0])}, or --text_column "
                f"{NO_COLUMN} to go without text."
            )
        if not table.has_images:
            known = ", ".join(repr(name[:40]) for name in table.header[:12])
            raise InputError(
                f"{table.path} has no text or image column among {known}. Choose with "
                "--text_column or --image_column."
            )

    def _unused_inputs(self, table: Table) -> Iterator[Notice]:
        images = [n for n in table.other_columns if re.fullmatch(rf"({IMAGE.series})\d", plain(n))]
        for role, unused in (("text", table.unread_text_columns()), ("image", images)):
            if unused and role in table.names and not self._reader.options.columns.get(role):
                both = shlex.quote(",".join([*table.names[role], *unused]))
                yield Notice(
                    f"{table.path}: {unused[0]!r} is not read. --{role}_column {both} reads it too."
                )

    def _label(self, example: Example, numbers: Numbers) -> Label:
        value, columns = example.cell("label"), example.table.names.get("label", ())
        if self._kind == NUMBER and not is_list(value):
            return numbers.read(value, example.where, example.table.is_sheet)
        if len(columns) > 1:
            marks = [cell(example.fields, name) for name in columns]
            if self._columns_hold_names:
                names: list[str] | None = [
                    name for each in marks for name in listed_labels(each)
                ] or None
            else:
                names = _marked(columns, [self._unsigned(mark, example.where) for mark in marks])
        elif value is None:
            return None
        elif self._are_vectors:
            marks = listed_labels(value, self._options.label_separator)
            names = _marked(list(map(str, range(len(marks)))), marks)
        elif self._kind == SEVERAL_LABELS:
            names = listed_labels(value, self._options.label_separator)
            if len(names) > 2 and None not in map(as_truth, names):
                raise InputError(
                    f"{example.where}: its labels look like a vector of 0 and 1, but not all rows "
                    "have one of this length. Correct them, or list each row's labels."
                )
        elif self._options.single_label and is_list(value) and len(listed_labels(value)) < 2:
            names = listed_labels(value)
        elif is_list(value) and not (self._options.single_label and isinstance(value, str)):
            raise InputError(
                f"{example.where}: its label is a list or an object. Pass --multi_label if a row "
                "may have several, or choose another --label_column."
            )
        else:
            return as_label(value) or None
        if names is None or self._kind == SEVERAL_LABELS:
            return names and sorted(set(names))
        if len(names) > 1:
            raise InputError(f"{example.where} has {len(names)} labels. Pass --multi_label.")
        return next(iter(names), None)

    def _unsigned(self, mark: Any, where: str) -> Any:
        """Read a mark of -1 as 0. It is refused if other cells have 0, as it may mean unsure."""
        if not _is_minus_one(mark):
            return mark
        if self._has_zeros:
            raise InputError(f"{where} has the mark -1, and other cells have 0. Make it 0 or 1.")
        return 0

    @cached_property
    def _has_zeros(self) -> bool:
        rows = (row for row in self._reader.events() if isinstance(row, Example))
        marks = (cell(row.fields, name) for row in rows for name in row.table.names["label"])
        return any(as_truth(mark) is False for mark in marks)

    @cached_property
    def _columns_hold_names(self) -> bool:
        """Whether the label columns hold labels' names, as label1 and label2 may, or marks."""
        first = self._reader.first
        cells = (as_name(c) for name in first.names["label"] for c in first.first_cells(name))
        names = set(filter(None, cells))
        are_words = all(as_truth(n) is None and not _NUMERAL.fullmatch(n) for n in names)
        return are_words and any(len(name) > 1 for name in names) and len(names) > 1

    @cached_property
    def _are_vectors(self) -> bool:
        """Whether every label is an equally long list of 0 and 1, as [0, 1] alone does not tell."""
        if not (self._options.multi_label or self._options.single_label):
            return False
        lengths = set()
        for example in self._reader.events():
            if isinstance(example, Example) and not is_blank(value := example.cell("label")):
                try:
                    marks = listed_labels(value, self._options.label_separator)
                except ValueError:
                    continue
                lengths.add(len(marks))
                is_map = isinstance(value, dict) or (self._kind == ONE_LABEL and not is_list(value))
                if is_map or len(lengths) > 1 or len(marks) < 2 or None in map(as_truth, marks):
                    return False
        return bool(lengths)


def _entry(example: Example, label: Label, classes: list[str]) -> Entry | Broken:
    shown = ", ".join(label) or "none" if isinstance(label, list) else str(label)
    labelled = {"stored": {"label": label}, "classes": classes, "shown_label": shown}
    own: dict[str, Any] = {} if label is None else labelled
    return entry_of(example, example.text, is_pair=False, id=example.id, **own)


def _is_minus_one(mark: Any) -> bool:
    return as_name(mark) in ("-1", "-1.0")


def _marked(names: Sequence[str], marks: Sequence[Any]) -> list[str] | None:
    """The names whose mark is 1. None where all of the marks are empty."""
    for name, mark in zip(names, marks):
        if as_truth(mark) is None and not is_blank(mark):
            raise ValueError(f"its {name[:40]!r} is {str(mark)[:40]!r}, and must be 0 or 1")
    is_labelled = not all(map(is_blank, marks))
    return [name for name, mark in zip(names, marks) if as_truth(mark)] if is_labelled else None


def _marked_columns(table: Table, options: LabelOptions) -> list[str]:
    """Return the columns of 0 and 1 that serve as labels, in a table with no label column."""

    def is_marked(name: str) -> bool:
        marks = [mark for mark in table.first_cells(name) if not is_blank(mark)]
        return bool(marks) and all(as_truth(m) is not None or _is_minus_one(m) for m in marks)

    others = [] if "label" in table.names else table.other_columns
    if options.known_labels is not None:
        others = [name for name in others if name in options.known_labels]
    if len(marked := list(filter(is_marked, others))) < 2:
        return []
    if marked != others and options.known_labels is None:
        raise InputError(
            f"{table.path} has no label column, but several of 0 and 1. If they are the labels, "
            f"pass --label_column {shlex.quote(','.join(marked))}; for a table without labels, "
            f"leave out --{'multi' if options.multi_label else 'single'}_label."
        )
    return marked


def _check_classes(labels: Collection[str]) -> None:
    """Refuse classes that look like joined labels or amounts. Whole numbers pass."""
    or_classes = "or --single_label if each is a class"
    for label in sorted(labels):
        parts = [part.strip() for part in re.split(SEPARATORS, label)]
        are_marks = len(marks := listed_labels(label)) > 2 and None not in map(as_truth, marks)
        words = label.split()
        is_spaced = len(words) > 1 and all(
            w in labels or (w.isdecimal() and len(w) < 3) for w in words
        )
        if are_marks or is_spaced or (len(parts) > 1 and any(part in labels for part in parts)):
            is_amount = re.fullmatch(r"[-+]?\d+,\d+", label)
            flags = "--multi_label" + (", --regression with --decimal_comma" if is_amount else "")
            raise InputError(f"The label {label!r} joins others. Pass {flags}, {or_classes}.")
    if len(labels) > _FEW_CLASSES and all(map(_NUMERAL.fullmatch, labels)):
        for label in filter(_FRACTION.search, sorted(labels)):
            raise InputError(
                f"All {len(labels):,} labels are numbers, such as {label}. Pass --regression, "
                f"{or_classes}."
            )


def _check_separator(labels: Collection[str]) -> None:
    """Refuse labels that seem joined by another separator, where no row has several."""
    for separator in " /+&":
        parts = {label: {part.strip() for part in label.split(separator)} for label in labels}
        counts = Counter(part for own in parts.values() for part in own)
        for label in sorted(labels):
            if len(parts[label]) > 1 and any(counts[part] > 1 for part in parts[label]):
                raise InputError(
                    f"No row has several labels, but {label!r} seems to join others. Pass "
                    f"--label_separator '{separator}', or if it is one label, --label_separator ,"
                )
