"""The images of a row: named in its cells, or held in them. Every command names them alike."""

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from uniter_data.errors import InputError
from uniter_data.readers.archives import Member, is_photograph
from uniter_data.readers.cells import parsed
from uniter_data.readers.columns import CAPTION_NUMBER, IMAGE, Column, as_name, cell, names_in
from uniter_data.readers.delimited import IMAGE_SUFFIX
from uniter_data.readers.records import RecordSource

FAILED = "failed downloads"
FINGERPRINTED_BYTES = 4096
_KEY = IMAGE.preferring("key", series="")
_NOT_ONE_PLAIN_NAME = re.compile(r"[\[({#,;|\s]")
_NUMBER_AT_END = re.compile(CAPTION_NUMBER + "$", re.I)
_BETWEEN_FILES = re.compile(rf"({IMAGE_SUFFIX})[,;|\s]+", re.I)
_FILE = re.compile(rf".+{IMAGE_SUFFIX}", re.I)
_PATH_KEYS = ("path", "file_name", "filename", "image", "name")


class ImageRef(NamedTuple):
    """What an input says of one image."""

    name: str
    fingerprint: int | None = None  # where the input holds the photograph
    key: str | None = None  # where the input settles it
    other_names: tuple[str, ...] = ()  # under which a database may hold it
    content: bytes | None = None  # the photograph, where the command asked for it


def fingerprint(start: bytes, size: int) -> int:
    """Hash a photograph's size and first bytes, to tell those of one name apart cheaply."""
    return size << 32 | zlib.crc32(start[:FINGERPRINTED_BYTES])


def content_name(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def member_photograph(
    member: Member, by_content: bool, key: str | None = None, with_content: bool = False
) -> ImageRef:
    content = member.read(member.size if by_content or with_content else FINGERPRINTED_BYTES)
    name = content_name(content) if by_content else member.name
    mark = fingerprint(content, member.size)
    return ImageRef(name, mark, key, content=content if with_content else None)


def has_failed(fields: Mapping[str, Any]) -> bool:
    """Whether this is img2dataset's row for a URL that it could not fetch."""
    return "error_message" in fields and fields.get("status", "success") != "success"


def _content_of(value: Any) -> bytes | None:
    """Return the bytes in a cell, if any. Hugging Face stores a photograph as {bytes, path}."""
    content = value.get("bytes") if isinstance(value, dict) else value
    return content if isinstance(content, bytes) else None


def holds_photographs(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(is_photograph(_content_of(item) or b"") for item in items)


@dataclass(frozen=True)
class ImageCells:
    """How a table's cells give its images."""

    photograph_columns: Sequence[str] = ()
    name_column: str | None = None  # names the photograph beside it
    by_content: bool = False
    with_content: bool = False

    def __str__(self) -> str:
        named_by = f"by {self.name_column!r}" if self.name_column else "by their paths or content"
        columns = " and ".join(map(repr, self.photograph_columns))
        return f"photographs in {columns}, named {'by content' if self.by_content else named_by}"

    @classmethod
    def find(
        cls,
        source: RecordSource,
        where: object,
        image: Column,
        by_content: bool,
        with_content: bool,
    ) -> "ImageCells":
        """Find the columns that hold and name photographs. --image_column may choose either."""
        header = list(source.head[0]) if source.head else []
        held = [
            name
            for name in header
            if any(holds_photographs(row.get(name)) for row in source.head)
            or (name in ("jpg", "png", "webp") and "error_message" in header)
        ]
        chosen = image.candidates(names_in(source.head)) if image.chosen else []
        if not held or (image.chosen and not chosen):
            return cls((), None, by_content, with_content)
        by_content |= len(held) > 1
        if chosen and chosen[0] in held:
            held, chosen = chosen, []
        elif len(held) > 1:
            if not (image.takes_several and set(image.series_in(held)) == set(held)):
                raise InputError(
                    f"{where}: both {held[0]!r} and {held[1]!r} hold photographs. "
                    "Choose with --image_column."
                )
            held = image.series_in(held)
        names = [name for name in header if any(_name_in(row.get(name)) for row in source.head)]
        name_column = next(iter(chosen or _KEY.candidates(names)), None)
        return cls(held, name_column, by_content, with_content)

    def images_in(self, value: Any, fields: Mapping[str, Any]) -> list[ImageRef]:
        """List the images in one cell of the row `fields`, or raise ValueError with the cause."""
        if type(value) is str and not _NOT_ONE_PLAIN_NAME.search(value):  # as nearly all are
            return [ImageRef(name)] if (name := as_name(value)) else []
        value = parsed(value)
        if isinstance(value, str):
            value = _names_in(value)
        if isinstance(value, list):
            name = self._given_name(fields) if len(value) == 1 else ""
            found = [self._image(item, name) for item in value]
        else:
            found = [self._image(value, self._given_name(fields))]
        return [image for image in found if image]

    def _given_name(self, fields: Mapping[str, Any]) -> str:
        return as_name(cell(fields, self.name_column)) if self.name_column else ""

    def _image(self, value: Any, given_name: str) -> ImageRef | None:
        if isinstance(value, ImageRef):
            return value
        content, name = _content_of(value), _name_in(value)
        if isinstance(value, dict):
            name = next(filter(None, (as_name(value.get(key)) for key in _PATH_KEYS)), "")
            if not (name or "bytes" in value):
                raise ValueError("its image is an object; --image_column COLUMN.KEY reads one key")
        if not content or (name and isinstance(value, bytes)):  # a name may be stored as bytes
            return ImageRef(_NUMBER_AT_END.sub("", name)) if name else None
        name = given_name if self.name_column else name
        name = content_name(content) if self.by_content or not name else name
        mark = fingerprint(content, len(content))
        return ImageRef(name, mark, content=content if self.with_content else None)


def _name_in(value: Any) -> str:
    return "" if holds_photographs(value) else as_name(value)


def _names_in(text: str) -> list[str]:
    """Split a cell into file names by their suffixes, as a name may hold a space or a comma."""
    text = text.strip()
    inner = text[1:-1].strip() if text[:1] + text[-1:] in ("[]", "()", "{}") else text
    names = [name.strip() for name in _BETWEEN_FILES.sub("\\1\n", inner).split("\n") if name]
    return names if all(map(_FILE.fullmatch, names)) else [text]
