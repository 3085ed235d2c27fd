"""Caption files with no header, such as Flickr token files and Conceptual Captions.

Their columns are called 1, 2 and so on.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from uniter_data.errors import InputError
from uniter_data.files.caption_tables import CaptionOptions, table_captions
from uniter_data.files.captions import CaptionFile
from uniter_data.files.columns import IMAGE_NAME, URL, shape_of
from uniter_data.files.delimited import fit_to_width, splitter
from uniter_data.files.grids import Grid
from uniter_data.files.lines import TextFile
from uniter_data.files.records import RecordSource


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
    """Where one field names an image, and one other is clearly the caption."""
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
    for wanted in (formats, ["ids"] * ("flickr" in formats)):
        if votes := Counter(layout for _, layout in found if layout and layout.format in wanted):
            best = max(votes, key=lambda layout: votes[layout] - _oddities(head, layout))
            first = min(place for place, layout in found if layout == best)
            fitting = sum(len(best.cells(line)) == best.width for line in head[first:])
            agreeing = fitting if best.format != "ids" else votes[best]
            if 2 * agreeing >= len(head) - first:
                return best
    return None


def _oddities(head: Sequence[str], layout: _Layout) -> int:
    """Cut at a caption's comma, a line leaves the true separator in what passes for a name."""
    rows = (cells for cells in map(layout.cells, head) if len(cells) > layout.image)
    names = (cells[layout.image] for cells in rows)
    return sum(bool(re.search(r'[,;|\t"]', name) and not URL.fullmatch(name)) for name in names)


def _chosen(
    head: Sequence[str], delimiters: Sequence[str], image: int, text: int
) -> _Layout | None:
    """The separator that most often gives one width, wide enough for these two columns."""
    widths = Counter(
        (delimiter, len(splitter(delimiter).split(line)))
        for delimiter in sorted(delimiters, key=lambda delimiter: delimiter != "\t")
        for line in head
        if delimiter != " " or len(delimiters) == 1
    )
    for (delimiter, width), _ in widths.most_common():
        if width > max(image, text):
            return _Layout("flickr", delimiter, width, image, text)
    return None


def headerless_records(
    file: TextFile,
    head: Sequence[str],
    delimiters: Sequence[str],
    formats: Sequence[str],
    image: int | None = None,
    text: int | None = None,
    counts_first_line: bool = False,
) -> RecordSource | None:
    """Its roles are caption, and image or url. `image` and `text` are columns, from 0."""
    layout = _voted(head, delimiters, formats)
    if image is not None and text is not None and (not layout or layout.width <= max(image, text)):
        layout = _chosen(head, delimiters, image, text)
    if layout is None or layout.width <= max(image or 0, text or 0):
        return None
    layout = layout._replace(text=layout.text if text is None else text)
    titles, header = _above_rows(file, head, layout, counts_first_line)
    if header and text is None and not _is_only_prose(head, layout):
        return None  # the header says which is the caption, in words that we do not know
    names = [str(number) for number in range(1, layout.width + 1)]
    grid = Grid(file, layout.delimiter, names, titles, header, layout.text == layout.width - 1)
    roles = {"url" if layout.format == "cc" else "image": names[layout.image]}
    description = (
        "Conceptual Captions" if layout.format == "cc" else "a Flickr token file, or one like it"
    )
    return RecordSource(description, grid.events, names, roles | {"caption": names[layout.text]})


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
    """It has the width of the `sure` records. Is it a title that happens to hold a separator?"""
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


def open_headerless(
    file: TextFile, head: Sequence[str], delimiters: Sequence[str], formats: Sequence[str]
) -> CaptionFile | None:
    source = headerless_records(file, head, delimiters, formats)
    return table_captions(file, source, CaptionOptions()) if source else None
