"""Naming the photographs that a table holds, alike for captions and for features."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from uniter_data.errors import InputError
from uniter_data.files.archives import Member, is_photograph
from uniter_data.files.columns import IMAGE_COLUMN, as_name, cell, names_in
from uniter_data.files.records import RecordSource

FAILED = "failed downloads"
FINGERPRINTED_BYTES = 4096
_KEY = replace(IMAGE_COLUMN, names=("key", *IMAGE_COLUMN.names))


@dataclass(frozen=True, slots=True)
class Photograph:
    """One that an input holds, as opposed to one that it only names."""

    name: str
    fingerprint: int
    key: str | None = None  # where it is shorter than the name


def fingerprint(start: bytes, size: int) -> int:
    """Tells photographs of one name apart, without reading terabytes to do so."""
    return size << 32 | zlib.crc32(start[:FINGERPRINTED_BYTES])


def content_name(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def member_photograph(member: Member, by_content: bool, key: str | None = None) -> Photograph:
    content = member.read(member.size if by_content else FINGERPRINTED_BYTES)
    name = content_name(content) if by_content else member.name
    return Photograph(name, fingerprint(content, member.size), key)


def has_failed(fields: Mapping[str, Any]) -> bool:
    """img2dataset keeps a row for each URL that it could not fetch."""
    return "error_message" in fields and fields.get("status", "success") != "success"


def content_of(value: Any) -> bytes | None:
    """Hugging Face stores a photograph as {bytes, path}."""
    content = value.get("bytes") if isinstance(value, dict) else value
    return content if isinstance(content, bytes) else None


@dataclass(frozen=True)
class Embedded:
    """The column of photographs, and the column that names them, if one does."""

    column: str
    name_column: str | None
    by_content: bool

    def __str__(self) -> str:
        named_by = f"by {self.name_column!r}" if self.name_column else "by their paths or content"
        return (
            f"photographs in {self.column!r}, named {'by content' if self.by_content else named_by}"
        )

    @classmethod
    def find(
        cls, source: RecordSource, where: object, chosen: str | None, by_content: bool
    ) -> "Embedded | None":
        """`chosen` is --image_column, which may be either of the two columns."""
        header = list(source.head[0]) if source.head else []
        columns = [
            name
            for name in header
            if any(is_photograph(content_of(row.get(name)) or b"") for row in source.head)
            or (name in ("jpg", "png", "webp") and "error_message" in header)
        ]
        if not columns:
            return None
        named = IMAGE_COLUMN.called(chosen).candidates(names_in(source.head)) if chosen else []
        if chosen and not named:
            raise InputError(
                f"{where} has no column {chosen!r}, but {', '.join(map(repr, header[:12]))}. "
                "Correct --image_column."
            )
        if named and named[0] in columns:
            columns, named = named, []
            by_content |= sum(bool(content_of(value)) for value in source.head[0].values()) > 1
        if len(columns) > 1:
            raise InputError(
                f"{where}: both {columns[0]!r} and {columns[1]!r} hold photographs. "
                "Choose with --image_column."
            )
        plain = [name for name in header if any(as_name(row.get(name)) for row in source.head)]
        return cls(columns[0], next(iter(named or _KEY.candidates(plain)), None), by_content)

    def photograph(self, fields: Mapping[str, Any]) -> Photograph | None:
        value = fields.get(self.column)
        if not (content := content_of(value)):
            return None
        if self.name_column:
            name = as_name(cell(fields, self.name_column))
        else:
            name = as_name(value.get("path")) if isinstance(value, dict) else ""
        name = content_name(content) if self.by_content or not name else name
        return Photograph(name, fingerprint(content, len(content)))
