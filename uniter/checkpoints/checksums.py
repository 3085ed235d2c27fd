"""A checkpoint's checksums, in the format that `sha256sum --check` reads."""

import hashlib
import re
from collections.abc import Container, Sequence
from pathlib import Path

CHECKSUMS = "SHA256SUMS"
_LINE = r"([0-9a-f]{64})  ([\w.-]+)\n"


def write_checksums(folder: Path, names: Sequence[str]) -> None:
    (folder / CHECKSUMS).write_text("".join(f"{_digest(folder / n)}  {n}\n" for n in names))


def altered_file(folder: Path, last: str, only: Container[str] | None = None) -> str | None:
    """The first file that differs from its checksum. A whole list ends with `last`.

    Older checkpoints have no list, and pass.
    """
    if not (folder / CHECKSUMS).exists():
        return None
    text = (folder / CHECKSUMS).read_bytes().decode("ascii", errors="replace")
    if not (re.fullmatch(f"({_LINE})+", text) and text.endswith(f"  {last}\n")):
        return CHECKSUMS
    for digest, name in re.findall(_LINE, text):
        is_wanted = only is None or name in only
        if is_wanted and not ((folder / name).is_file() and _digest(folder / name) == digest):
            return name
    return None


def _digest(path: Path) -> str:
    # Each block hands the interpreter's lock back and forth, so small ones would slow training.
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(16 << 20):
            digest.update(block)
    return digest.hexdigest()
