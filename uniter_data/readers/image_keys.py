"""From an image's name to its key, the same way for photographs and for captions."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from uniter_data.errors import InputError
from uniter_data.readers.delimited import FINAL_IMAGE_SUFFIX
from uniter_data.readers.images import ImageRef

# How UNITER's released databases, and COCO itself, spell a numbered image.
_RELEASED = re.compile(r"(?:(flickr30k|coco|vg|gcc|sbu)(?:_[a-z]+\d*)?_|(?=0\d{11}$))0*(\d+)")


def path_of(name: str) -> str:
    """`name` with forward slashes, composed accents, and `.npz` for its image suffix."""
    name = unicodedata.normalize("NFC", name.replace("\\", "/"))
    if "/" in name:
        name = "/".join(part for part in name.split("/") if part not in ("", "."))
    return FINAL_IMAGE_SUFFIX.sub("", name) + ".npz"


def _tails(path: str) -> Iterator[str]:
    """Yield a path's endings, shortest first: `c`, `b/c`, `a/b/c`."""
    parts = path.split("/")
    return ("/".join(parts[-length:]) for length in range(1, len(parts) + 1))


class ImageKeys:
    """A key is the file's name. Files of one name keep as many folders as tell them apart."""

    def __init__(self, names: Iterable[str]) -> None:
        by_file_name = _Index((path.rpartition("/")[2], path) for path in map(path_of, names))
        self._longer: dict[str, str] = {}
        for paths in by_file_name.shared():
            sharing: dict[str, int] = defaultdict(int)
            for path in paths:
                for tail in _tails(path):
                    sharing[tail] += 1
            for path in paths:
                self._longer[path] = next((t for t in _tails(path) if sharing[t] == 1), path)

    def __call__(self, name: str) -> str:
        path = path_of(name)
        return self._longer.get(path) or path.rpartition("/")[2]


class Namesakes:
    """Refuses two different photographs of one name in a stream. A repeat is allowed."""

    def __init__(self) -> None:
        self._seen: dict[str, int | None] = {}

    def is_new(self, where: str, photograph: ImageRef) -> bool:
        key, mark = photograph.key or path_of(photograph.name), photograph.fingerprint
        is_new = key not in self._seen
        if self._seen.setdefault(key, mark) != mark:
            fix = (
                "Name one folder of photographs above them all"
                if photograph.key
                else "Pass --key_by_content to both prepare-images and prepare-text"
            )
            raise InputError(
                f"{where}: an earlier photograph is also called {photograph.name!r}. {fix}, or "
                "prepare the inputs into separate databases."
            )
        return is_new


class KeyMatcher:
    """Finds an image among existing keys, whatever its letter case, folders or released name."""

    def __init__(self, keys: Iterable[str], source: object) -> None:
        self._source, self._keys = source, dict.fromkeys(keys)

    # Most names are found as they are, and millions of keys make these indices large.
    @cached_property
    def _loose(self) -> "_Index":
        """The keys by each lower-case ending of their path, other than the key itself."""
        tails = ((tail, key) for key in self._keys for tail in _tails(path_of(key).casefold()))
        return _Index((tail, key) for tail, key in tails if tail != key)

    @cached_property
    def _by_number(self) -> "_Index":
        return _Index((found[2], key) for key in self._keys if (found := _numbered(key)))

    def find(self, name: str, own_key: str | None = None) -> str | None:
        """Return the key for `name`. `own_key` is the shortest form of it that is unique."""
        if name in self._keys:
            return name
        tails = [tail for tail in _tails(path_of(name)) if len(tail) >= len(own_key or "")]
        for tail in reversed(tails):
            if tail in self._keys:
                return tail
            # Without its folders, a name must not match a key that has different ones.
            folded = tail.casefold()
            found = self._loose[folded] + ([folded] if folded in self._keys else [])
            if found := [
                key for key in found if tail == tails[-1] or key.count("/") == tail.count("/")
            ]:
                return self._only(name, found)
        if "/" not in (own_key or "") and (numbered := _numbered(name)):
            family, is_released, number = numbered
            return self._only(
                name,
                [
                    key
                    for key in self._by_number[number]
                    for key_family, key_is_released, _ in filter(None, [_numbered(key)])
                    if (is_released or key_is_released)
                    and (family is None or key_family in (None, family))
                ],
            )
        return None

    def _only(self, name: str, keys: list[str]) -> str | None:
        if len(keys) > 1:
            raise InputError(
                f"The image {name!r} could be {keys[0]!r} or {keys[1]!r} in {self._source}. "
                "Name it in full."
            )
        return keys[0] if keys else None


class _Index:
    """From a name to its keys. Nearly every name has one, which then needs no list."""

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        self._first: dict[str, str] = {}
        self._others: dict[str, dict[str, None]] = {}
        for name, key in entries:
            if self._first.setdefault(name, key) != key:
                self._others.setdefault(name, {})[key] = None

    def __getitem__(self, name: str) -> list[str]:
        return [self._first[name], *self._others.get(name, ())] if name in self._first else []

    def shared(self) -> Iterator[list[str]]:
        """The keys of each name that has several."""
        return map(self.__getitem__, self._others)


def _numbered(name: str) -> tuple[str | None, bool, str] | None:
    """The data set, whether it is a released spelling, and the number. `007` alone is not `7`."""
    stem = path_of(name).rpartition("/")[2].removesuffix(".npz").casefold()
    if match := _RELEASED.fullmatch(stem):
        return match[1], True, match[2]
    return (None, False, stem.lstrip("0") or "0") if stem.isdecimal() else None
