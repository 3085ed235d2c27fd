"""What kind of file a path is, by its first bytes."""

import gzip
import importlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from uniter_data.errors import InputError, check_readable

_GZIP = b"\x1f\x8b"
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",  # the stream form, in which Hugging Face saves
    b"PK\x03\x04": "zip",
    b"\xd0\xcf\x11\xe0": "xls",
    b"\x89HDF": "hdf5",
    b"BZh91AY": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x80\x04\x95": "pickle",
    b"\x80\x05\x95": "pickle",
}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is under gzip."""
    check_readable(path)
    with path.open("rb") as file:
        if file.peek(2)[:2] != _GZIP:
            yield file
            return
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise damaged(path, error) from None


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is cut short or damaged ({cause}). Copy it again, or leave it out.")


def container_of(path: Path) -> str:
    """Return a file's kind by its first bytes: one of `_SIGNATURES`, "tar" or "text"."""
    with open_bytes(path) as file:
        start = file.read(263)
    if start[257:] in (b"ustar\0", b"ustar "):
        return "tar"
    return next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), "text")


def import_extra(module: str, extra: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(
            f"Reading {path} needs {package}. Run `pip install {package}`, or in the checkout "
            f"`pip install '.[{extra}]'`."
        ) from None
