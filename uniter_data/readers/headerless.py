"""Caption files with no header, such as Flickr token files and Conceptual Captions.

Their columns are called 1, 2 and so on.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uniter_data.errors import InputError
from uniter_data.readers.columns import IMAGE_NAME, URL, shape_of
from uniter_data.readers.delimited import fit_to_width, splitter
from uniter_data.readers.grids import DelimitedFile
from uniter_data.readers.lines import TextFile
from uniter_data.readers.records import RecordSource


class _Layout(NamedTuple):
    format: str  # cc, where a URL stands for the image; flickr; or ids, for names with no suffix
    delimiter: str
    width: int
    image: int
    text: int

    def cells(self, line: str) -> list[str]:
        fields = splitter(self.delimiter).split(line)
        return fit_to_width(fields, self.width, self.delimiter, self.text == self.width - 1)

    def names_image(self, line: str) -> bool:
        cells = self.cells(line)
        return len(cells) > self.image and shape_of(cells[self.image]) in ("URL", "file")


def _layout_of(line: str, delimiter: str) -> _Layout | None:
    """Return a line's layout, if one field names an image and one is clearly the caption."""
    fields = splitter(delimiter).split(line)
    pair = fit_to_width(list(fields), 2, delimiter, True)
    if len(pair) == 2 and IMAGE_NAME.fullmatch(pair[0]):
        fields = pair
    elif delimiter == " ":
        return None
    fields = [field.strip() for field in fields]
    if delimiter == " " and re.search(r"[,;|\t]", fields[0]):
        return None
    images = [n for n, field in enumerate(fields) if shape_of(field) in ("URL", "file")]
    texts = [
        n for n, field in enumerate(fields) if n not in images and any(map(str.isalpha, field))
    ]
    texts = [n for n in texts if " " in fields[n]] or texts
    if not images and len(pair) == 2 and " " in pair[1]:
        has_id = shape_of(pair[0]) in ("number", "code") and not re.search(r"[,;|\t]", pair[0])
        return _Layout("ids", delimiter, 2, 0, 1) if has_id else None
    if len(images) != 1 or len(texts) != 1:
        return None
    format = "cc" if URL.match(fields[images[0]]) else "flickr"
    return _Layout(format, delimiter, len(fields), images[0], texts[0])


def _voted(
    head: Sequence[str], delimiters: Sequence[str], formats: Sequence[str]
) -> _Layout | None:
    found = [
        (place, _layout_of(line, delimiter))
        for delimiter in delimiters
        for place, line in enumerate(head)
    ]
    for wanted in (formats, ["ids"] if "flickr" in formats else []):
        if votes := Counter(layout for _, layout in found if layout and layout.format in wanted):
            best = max(votes, key=lambda layout: votes[layout] - _oddities(head, layout))
            first = min(place for place, layout in found if layout == best)
            fitting = sum(len(best.cells(line)) == best.width for line in head[first:])
            agreeing = fitting if best.format != "ids" else votes[best]
            if 2 * agreeing >= len(head) - first:
                return best
    return None


def _oddities(head: Sequence[str], layout: _Layout) -> int:
    """Count names that hold a separator, as they do when a line is cut at a caption's comma."""
    rows = (cells for cells in map(layout.cells, head) if len(cells) > layout.image)
    names = (cells[layout.image] for cells in rows)
    return sum(bool(re.search(r'[,;|\t"]', name) and not URL.fullmatch(name)) for name in names)


def _widest(head: Sequence[str], delimiters: Sequence[str], needed: int) -> tuple[str, int] | None:
    """Return the commonest pair of a separator and a width of at least `needed` columns."""
    widths = Counter(
        (delimiter, len(splitter(delimiter).split(line)))
        for delimiter in delimiters
        for line in head
        if delimiter != " " or len(delimiters) == 1
        if needed > 1 or not splitter(delimiter).is_prose(line, ())
    )
    fitting = [(delimiter, width) for delimiter, width in widths if width >= needed]
    return max(fitting, key=lambda f: (widths[f], f[1] > 1, f[0] == "\t"), default=None)


def headerless_records(
    file: TextFile,
    head: Sequence[str],
    delimiters: Sequence[str],
    formats: Sequence[str],
    chosen: Mapping[str, Sequence[int]],
    counts_first_line: bool,
) -> RecordSource | None:
    """Open a file with no header. `chosen` has the user's columns by role, counted from 1."""
    image, text = (chosen[role][0] - 1 if role in chosen else None for role in ("image", "text"))
    needed = max((number for numbers in chosen.values() for number in numbers), default=0)
    layout = _voted(head, delimiters, formats)
    if chosen and (layout is None or layout.width < needed):
        if (widest := _widest(head, delimiters, needed)) is None:
            return None
        if image is None or text is None:
            return _records(file, *widest, 0, None, text, {})
        layout = _Layout("flickr", *widest, image, text)
    if layout is None:
        return None
    layout = layout._replace(text=layout.text if text is None else text)
    titles, header = _above_rows(file, head, layout, counts_first_line)
    if header and text is None and not _is_only_prose(head, layout):
        return None  # the header says which is the caption, in words that we do not know
    roles = {"url" if layout.format == "cc" else "image": layout.image, "text": layout.text}
    taken = {number - 1 for numbers in chosen.values() for number in numbers}
    roles = {role: place for role, place in roles.items() if role in chosen or place not in taken}
    return _records(file, layout.delimiter, layout.width, titles, header, layout.text, roles)


def _records(
    file: TextFile,
    delimiter: str,
    width: int,
    titles: int,
    header: list[str] | None,
    text: int | None,
    roles: Mapping[str, int],
) -> RecordSource:
    names = [str(number) for number in range(1, width + 1)]
    delimited = DelimitedFile(file, delimiter, names, titles, header, text == width - 1)
    description = "a Flickr token file, or one like it" if roles else "a table without a header"
    return RecordSource(
        "Conceptual Captions" if "url" in roles else description,
        delimited.events,
        names,
        {role: names[place] for role, place in roles.items()},
    )


def _above_rows(
    file: TextFile, head: Sequence[str], layout: _Layout, counts_first_line: bool
) -> tuple[int, list[str] | None]:
    """How many lines cannot be records, and the header that follows them, if one does."""
    sure = [line for line in head if layout.names_image(line)]
    for place, line in enumerate(head):
        cells = layout.cells(line)
        is_bare_id = layout.format == "ids" and shape_of(line.strip('" ')) in ("number", "code")
        if layout.names_image(line) or is_bare_id:
            return place, None
        if len(cells) != layout.width or layout.delimiter == " ":
            continue
        name, words = cells[layout.image], cells[layout.text]
        if shape_of(words) == shape_of(name) == "word" and (sure or layout.format == "ids"):
            return place, cells
        if layout.format == "cc" and name and not counts_first_line:
            number = file.number_of(line)
            raise InputError(
                f"{file}, line {number} has no URL, and could be a title or the first row; images "
                f"go by row number here. Pass --skip_lines {number} for a title, or --first_row 0."
            )
        if (name or words) if layout.format == "cc" else _may_be_record(line, sure, layout):
            return place, None
    return 0, None


def _may_be_record(line: str, sure: Sequence[str], layout: _Layout) -> bool:
    """Whether a line as wide as the `sure` records is one, and not a title with a separator."""
    cells = layout.cells(line)
    name, words = cells[layout.image], cells[layout.text]
    if not sure:
        return " " not in name
    if words.isdecimal() or splitter(layout.delimiter).is_prose(line, sure):
        return False
    return " " not in name or any(" " in layout.cells(row)[layout.image] for row in sure)


def _is_only_prose(head: Sequence[str], layout: _Layout) -> bool:
    """Whether the caption's column holds sentences, and no other column holds words."""
    rows = [layout.cells(line) for line in head if layout.names_image(line)]
    columns = zip(*(row for row in rows if len(row) == layout.width))
    shapes = [set(map(shape_of, filter(None, column))) for column in columns]
    wordy = [found for found in shapes if found & {None, "word"}]
    return len(wordy) == 1 and None in wordy[0]
