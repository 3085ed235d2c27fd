"""From an image's name to its key, the same way for photographs and for captions."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

from uniter_data.errors import InputError
from uniter_data.files.delimited import IMAGE_SUFFIX
from uniter_data.files.embedded import Photograph

_SUFFIX = re.compile(IMAGE_SUFFIX + "$", re.I)
# How UNITER's released databases, and COCO itself, spell a numbered image.
_RELEASED = re.compile(r"(?:(flickr30k|coco|vg|gcc|sbu)(?:_[a-z]+\d*)?_|(?=0\d{11}$))0*(\d+)")


def path_of(name: str) -> str:
    """`name` with forward slashes, composed accents, and `.npz` for its image suffix."""
    name = unicodedata.normalize("NFC", name.replace("\\", "/"))
    if "/" in name:
        name = "/".join(part for part in name.split("/") if part not in ("", "."))
    return _SUFFIX.sub("", name) + ".npz"


def _tails(path: str) -> Iterator[str]:
    """`c`, `b/c`, `a/b/c`."""
    parts = path.split("/")
    return ("/".join(parts[-length:]) for length in range(1, len(parts) + 1))


class ImageKeys:
    """A key is the file's name. Files of one name keep as many folders as tell them apart."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        by_file_name: dict[str, set[str]] = defaultdict(set)
        for name in names:
            path = path_of(name)
            by_file_name[path.rpartition("/")[2]].add(path)
        self._longer: dict[str, str] = {}
        for paths in (paths for paths in by_file_name.values() if len(paths) > 1):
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
    """A stream of photographs may repeat one, but not give its name to another."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}

    def is_new(self, where: str, photograph: Photograph) -> bool:
        key, mark = photograph.key or path_of(photograph.name), photograph.fingerprint
        is_new = key not in self._seen
        if self._seen.setdefault(key, mark) != mark:
            fix = (
                "Name one folder above them all"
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
        self._source = source
        self._keys: set[str] = set()
        self._loose: dict[str, list[str]] = defaultdict(list)
        self._numbered: dict[str, list[tuple[str | None, bool, str]]] = defaultdict(list)
        for key in keys:
            self._keys.add(key)
            for tail in _tails(path_of(key).casefold()):
                self._loose[tail].append(key)
            if numbered := _numbered(key):
                self._numbered[numbered[2]].append((*numbered[:2], key))

    def find(self, name: str, own_key: str | None = None) -> str | None:
        """`own_key` is the shortest form of `name` that is not also another image's."""
        if name in self._keys:
            return name
        tails = [tail for tail in _tails(path_of(name)) if len(tail) >= len(own_key or "")]
        for tail in reversed(tails):
            if tail in self._keys:
                return tail
            # Without its folders, a name must not match a key that has different ones.
            found = self._loose.get(tail.casefold(), [])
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
                    for key_family, key_is_released, key in self._numbered.get(number, [])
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


def _numbered(name: str) -> tuple[str | None, bool, str] | None:
    """The data set, whether it is a released spelling, and the number. `007` alone is not `7`."""
    stem = path_of(name).rpartition("/")[2].removesuffix(".npz").casefold()
    if match := _RELEASED.fullmatch(stem):
        return match[1], True, match[2]
    return (None, False, stem.lstrip("0") or "0") if stem.isdecimal() else None
