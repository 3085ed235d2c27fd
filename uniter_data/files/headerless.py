"""Caption files with no header, such as Flickr token files and Conceptual Captions."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from uniter_data.files.captions import (
    CaptionFile,
    Captions,
    caption,
)
from uniter_data.files.delimited import IMAGE_SUFFIX, fit_to_width, splitter
from uniter_data.files.lines import Broken, TextFile

_IMAGE_NAME = re.compile(rf"\S+#\d+|.+{IMAGE_SUFFIX}(#\d+)?", re.I)
_URL = re.compile(r"https?://\S+", re.I)


class _Columns(NamedTuple):
    """The layout of a file without a header."""

    format: str  # cc, where a URL stands for the image, or flickr
    delimiter: str
    width: int
    image: int
    text: int

    def fitted(self, fields: list[str]) -> list[str]:
        return fit_to_width(fields, self.width, self.delimiter, self.text == self.width - 1)


def _columns_of(line: str, delimiter: str) -> _Columns | None:
    """Where one field is an image's name or a URL, and one other is clearly the caption."""
    fields = splitter(delimiter).split(line)
    if (
        _IMAGE_NAME.fullmatch(fields[0].strip())
        and len(pair := fit_to_width(fields, 2, delimiter, True)) == 2
    ):
        fields = pair
    elif delimiter == " ":
        return None
    fields = [field.strip() for field in fields]
    if delimiter == " " and re.search(r"[,;|\t]", fields[0]):
        return None
    images = [
        n for n, field in enumerate(fields) if _URL.match(field) or _IMAGE_NAME.fullmatch(field)
    ]
    texts = [
        n for n, field in enumerate(fields) if n not in images and any(map(str.isalpha, field))
    ]
    texts = [n for n in texts if " " in fields[n]] or texts
    if len(images) != 1 or len(texts) != 1:
        return None
    format = "cc" if _URL.match(fields[images[0]]) else "flickr"
    return _Columns(format, delimiter, len(fields), images[0], texts[0])


def open_headerless(
    file: TextFile, head: Sequence[str], delimiters: Sequence[str], formats: Sequence[str]
) -> CaptionFile | None:
    found = [(line, _columns_of(line, delimiter)) for delimiter in delimiters for line in head]
    votes = Counter(columns for _, columns in found if columns and columns.format in formats)
    if not votes:
        return None
    ((columns, count),) = votes.most_common(1)
    # Lines before the first that names an image are a title.
    names_image = _URL if columns.format == "cc" else _IMAGE_NAME
    first = next(line for line in head if names_image.search(line))
    if 2 * count < len(head) - head.index(first):
        return None

    def read() -> Captions:
        lines = dropwhile(lambda numbered: numbered[1] != first, file.lines())
        records = splitter(columns.delimiter).records(lines)
        rows = ((number, fields) for number, fields in records if "".join(fields).strip())
        for row, (number, fields) in enumerate(rows):
            where, fields = f"{file}, line {number}", columns.fitted(fields)
            if len(fields) != columns.width:
                yield Broken(where, f"it has {len(fields)} fields, not {columns.width}")
            else:
                image = re.sub(r"#\d+$", "", fields[columns.image])
                yield caption(where, row if columns.format == "cc" else image, fields[columns.text])

    if columns.format == "cc":
        return CaptionFile("Conceptual Captions, with images named by row number from 0", read)
    return CaptionFile("a Flickr token file: image names and captions, with no header", read)
