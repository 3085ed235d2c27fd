"""A checkpoint's checksums, in the format that `sha256sum --check` reads."""

import hashlib
import re
from collections.abc import Container, Sequence
from pathlib import Path

from uniter_data.storage.staging import staged_file

CHECKSUMS = "SHA256SUMS"
_LINE = r"([0-9a-f]{64})  ([\w.-]+)\n"


def write_checksums(folder: Path, names: Sequence[str]) -> None:
    (folder / CHECKSUMS).write_text("".join(f"{file_digest(folder / n)}  {n}\n" for n in names))


def listed_checksums(folder: Path) -> dict[str, str]:
    """Each file's digest, by its name. Older checkpoints list none."""
    file = folder / CHECKSUMS
    text = file.read_bytes().decode("ascii", errors="replace") if file.exists() else ""
    return {name: digest for digest, name in re.findall(_LINE, text)}


def drop_checksum(folder: Path, dropped: str) -> None:
    if dropped in (listed := listed_checksums(folder)):
        with staged_file(folder / CHECKSUMS) as path:
            path.write_text(
                "".join(f"{d}  {name}\n" for name, d in listed.items() if name != dropped)
            )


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
        if is_wanted and not ((folder / name).is_file() and file_digest(folder / name) == digest):
            return name
    return None


def file_digest(path: Path) -> str:
    # Each block hands the interpreter's lock back and forth, so small ones would slow training.
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(16 << 20):
            digest.update(block)
    return digest.hexdigest()
