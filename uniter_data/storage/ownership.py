"""Telling a folder that we wrote from one that holds anything else, before it is removed."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.storage.json_files import read_json_map

LMDB_FILES = r"(data|lock)\.mdb|appends\.json"  # any reader that locks leaves the second behind
TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|vocab\.(txt|json)|merges\.txt|bpe\.codes"
    r"|chat_template\.jinja"
)
UNFINISHED = "UNFINISHED"
INNER_STAGE, INNER_REPLACED = ".uniter.partial", ".uniter.replaced"
_NOT_CONTENT = (UNFINISHED, INNER_STAGE, INNER_REPLACED, "lost+found")  # a new volume has the last
Inputs = Iterable[str | Path | None]  # what a command reads; a name on the hub is no file


class OccupiedError(InputError):
    """A target that holds something which we may not remove."""


@dataclass(frozen=True)
class FolderKind:
    """What one command writes into its output folder."""

    name: str  # for messages, with its article
    entries: str  # a pattern for each path inside; a folder's ends in a slash
    stamped: str  # the JSON file in which we record format_version
    required: str  # a glob that matches exactly one file

    def stranger_in(self, folder: Path) -> Path | None:
        return find_stranger(folder, lambda name: bool(re.fullmatch(self.entries, name)))

    def check_replaceable(self, folder: Path) -> None:
        found = len(list(folder.glob(self.required)))
        if not found or not _is_stamped(folder / self.stamped):
            raise OccupiedError(
                f"{folder} is not {self.name} that this program wrote, so it is kept. "
                "Name a new folder."
            )
        check_no_stranger(folder, self.stranger_in(folder))
        if found > 1:
            raise OccupiedError(
                f"{folder} holds {found} of {self.required}, and this command writes one, so it is "
                "kept. Name a new folder."
            )


def content_of(folder: Path) -> list[Path]:
    """List a folder, without the entries of staging or the file system. It need not exist."""
    return [e for e in folder.iterdir() if e.name not in _NOT_CONTENT] if folder.is_dir() else []


def find_stranger(folder: Path, is_own: Callable[[str], bool], prefix: str = "") -> Path | None:
    """Return the first entry that we did not write, at any depth. A link is never ours."""
    for entry in folder.iterdir() if prefix else content_of(folder):
        name = prefix + entry.name + ("/" if entry.is_dir() else "")
        if entry.is_symlink() or not is_own(name):
            return entry
        if entry.is_dir() and (inner := find_stranger(entry, is_own, name)):
            return inner
    return None


def check_no_stranger(folder: Path, stranger: Path | None) -> None:
    if stranger is not None:
        raise OccupiedError(
            f"{folder} holds {stranger.relative_to(folder)}, which this command does not write, so "
            "it is kept. Move that out, or name a new folder."
        )


def check_holds_no_input(output: Path, inputs: Inputs) -> None:
    if not output.exists():
        return
    for given in filter(None, inputs):
        path = Path(given).expanduser()
        if path.exists() and any(map(output.samefile, [path, *path.resolve().parents])):
            raise OccupiedError(
                f"Writing {output} would remove the input {given}. Name a new place for the output."
            )


def _is_stamped(file: Path) -> bool:
    try:
        return "format_version" in read_json_map(file)
    except InputError:
        return False
