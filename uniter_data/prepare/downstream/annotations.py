"""What the six published tasks share: a record keeps its row's fields, and ids do not repeat."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from uniter_data.prepare.entries import Entries, Entry, entry_of, storable
from uniter_data.readers.columns import as_name
from uniter_data.readers.examples import Example, ExampleEvents, ExampleReader
from uniter_data.readers.images import ImageRef
from uniter_data.readers.records import Broken, Passed, SkippedInput

_OWN_FIELDS = ("input_ids", "img_fname", "target", "id_", "self", "")


def annotated(example: Example, label: str | None, **added: Any) -> Entry | Broken:
    """Make an entry whose record has the row's fields, less photographs, and the `added` ones."""
    left_out = (*_OWN_FIELDS, *example.table.image_cells.photograph_columns)
    fields = {name: value for name, value in example.fields.items() if name not in left_out}
    classes = None if label is None else [label]
    stored: Mapping[str, Any] = storable(fields) | added
    return entry_of(
        example,
        example.text,
        id=example.id,
        stored=stored,
        classes=classes,
        shown_label=label or "",
    )


def under_published_name(key: str, own: ImageRef | None = None) -> ImageRef:
    """An image that a database may hold under UNITER's `key`, or under its `own` name."""
    if own is None:
        return ImageRef(key)
    if own.fingerprint is not None:  # prepare-images reads the same file, and names it alike
        return own._replace(other_names=(key,))
    return ImageRef(key, other_names=(own.name, *own.other_names))


def each_once(events: ExampleEvents, read: Callable[[Example], Entry | SkippedInput]) -> Entries:
    return without_repeats(read(event) if isinstance(event, Example) else event for event in events)


def without_repeats(events: Iterable[Entry | SkippedInput]) -> Entries:
    seen: dict[str | None, int] = {}
    for event in events:
        if isinstance(event, Entry):
            names = (image.name for image in event.images)
            content, is_new = hash((*names, event.text, event.shown_label)), event.id not in seen
            if seen.setdefault(event.id, content) != content:
                event = Broken(event.where, f"an earlier, different row has its id {event.id!r}")
            elif not is_new:
                event = Passed(event.where, "repeated rows")
        yield event


def described(reader: ExampleReader, label_role: str = "label") -> str:
    is_labelled = label_role in reader.first.names
    return str(reader) + ("" if is_labelled else "; it has no labels, so it is for predicting")


def whole_number(value: Any) -> int | None:
    text = as_name(value)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 19 else None
