"""`prepare-text`: from captions to a text database."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise, permutations
from pathlib import Path
from typing import Any

from toolz import partition_all

from uniter_data.errors import InputError, suggest
from uniter_data.files.captions import Caption, CaptionFile
from uniter_data.files.columns import cell, plain
from uniter_data.files.lines import Broken
from uniter_data.prepare.selection import Selection, Selector, TextSummary
from uniter_data.prepare.skipping import Skipper
from uniter_data.randomness import derive_seed
from uniter_data.storage.ownership import Inputs
from uniter_data.storage.text_writer import TxtTokLmdbWriter
from uniter_data.vocabulary import Vocabulary

__all__ = ["HeldOut", "Selection", "TextSummary", "prepare_text"]

_TOKENIZED_AT_ONCE = 4096
_OWN_FIELDS = ("input_ids", "img_fname", "raw", "id_")


@dataclass(frozen=True)
class HeldOut:
    """A share of the images, whose captions go to a second database."""

    output_dir: Path
    fraction: float
    seed: int = 0

    def among(self, keys: set[str]) -> set[str]:
        """The choice does not depend on the order of the captions."""
        if len(keys) == 1:
            raise InputError("One image cannot be split in two. Leave out --val_fraction.")
        count = max(1, min(len(keys) - 1, round(self.fraction * len(keys))))
        return set(sorted(keys, key=lambda key: (derive_seed(self.seed, key), key))[:count])


def prepare_text(
    source: CaptionFile,
    output_dir: Path,
    vocabulary: Vocabulary,
    selection: Selection,
    skipper: Skipper,
    overwrite: bool = False,
    advance: Callable[[int], None] = lambda count: None,
    inputs: Inputs = (),
    held_out: HeldOut | None = None,
    keep_columns: Sequence[str] = (),
    meta: Mapping[str, Any] | None = None,
) -> TextSummary:
    """In each database, captions without ids are numbered from 0 in the input's order."""
    if vocabulary.mask < 0:
        raise InputError(f"The tokenizer {vocabulary.name} has no mask token. Choose another.")
    folders = [output_dir, held_out.output_dir] if held_out else [output_dir]
    _check_apart(folders)
    kept, summary, inputs = _KeptColumns(keep_columns), TextSummary(), [vocabulary.name, *inputs]
    with ExitStack() as stack:
        writers = [
            stack.enter_context(TxtTokLmdbWriter(folder, vocabulary, overwrite, inputs, meta))
            for folder in folders
        ]
        selector, keys, val_keys = Selector(source, selection), set(), set()
        if held_out:
            unreported = Skipper(lambda text: None, skipper.strict)
            val_keys = held_out.among({k for _, k in selector.captions(unreported, TextSummary())})
        for caption, key, ids in _tokenized(
            selector.captions(skipper, summary), vocabulary, advance
        ):
            if not ids:
                skipper.skip(Broken(caption.where, "its caption has no tokens"))
                continue
            writer = writers[key in val_keys]
            id_, fields = caption.record()
            ids = fields.get("input_ids", ids)  # VCR's tags are tokens of their own
            own: dict[str, Any] = {"input_ids": ids, "img_fname": key, "raw": caption.text}
            writer.add(id_ or str(len(writer)), **own | kept.of(caption) | fields)
            keys.add(key)
            summary.pairs.offer((caption, key))
            summary.tokens += len(ids)
            summary.unknown_tokens += 0 if vocabulary.unk is None else ids.count(vocabulary.unk)
        for folder, writer in zip(folders, writers):
            if not len(writer):
                raise InputError(
                    f"No caption is left for {folder}. {_why_empty(selection, summary)}"
                )
            writer.side_files = source.side_files(writer.ids) if source.side_files else {}
        kept.check_all_seen()
        summary.captions, summary.images = sum(map(len, writers)), len(keys)
        summary.held_out = summary.captions - len(writers[0]), len(keys & val_keys)
    return summary


def _check_apart(folders: Sequence[Path]) -> None:
    for one, other in permutations((folder.resolve() for folder in folders), 2):
        if one.is_relative_to(other):
            raise InputError("--val_output_dir must lie beside --output_dir. Name another folder.")


def _tokenized(
    captions: Iterator[tuple[Caption, str]], vocabulary: Vocabulary, advance: Callable[[int], None]
) -> Iterator[tuple[Caption, str, list[int]]]:
    with ThreadPoolExecutor(1) as tokenizing:
        started = (
            (chunk, tokenizing.submit(vocabulary.encoder, [caption.text for caption, _ in chunk]))
            for chunk in partition_all(_TOKENIZED_AT_ONCE, captions)
        )
        # One chunk is tokenized while the one before is written and the next is read.
        for (chunk, encoded), _ in pairwise(chain(started, [((), Future())])):
            for (caption, key), ids in zip(chunk, encoded.result()):
                yield caption, key, ids
            advance(len(chunk))


class _KeptColumns:
    def __init__(self, names: Sequence[str]) -> None:
        if own := [name for name in names if name in _OWN_FIELDS]:
            raise InputError(
                f"Records have a {own[0]!r} of their own. Leave it out of --keep_columns."
            )
        self._names, self._unseen = names, set(names)
        self._example: Sequence[str] = ()

    def of(self, caption: Caption) -> dict[str, Any]:
        """None for a cell that is absent. What msgpack lacks, such as a date, becomes text."""
        if not self._names:
            return {}
        fields = caption.fields or {}
        self._example = self._example or list(fields)
        values = {name: cell(fields, name) for name in self._names}
        if self._unseen:
            present = set(map(plain, fields))
            self._unseen = {
                n for n in self._unseen if values[n] is None and plain(n) not in present
            }
        return {name: storable(value) for name, value in values.items()}

    def check_all_seen(self) -> None:
        for name in sorted(self._unseen):
            fix = suggest(name, self._example) if self._example else "Leave it out."
            raise InputError(f"No row has the column {name!r} of --keep_columns. {fix}")


def storable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(storable, value))
    if isinstance(value, dict):
        return {storable(str(key)): storable(inner) for key, inner in value.items()}
    if (
        value is None
        or isinstance(value, float | bytes)
        or (type(value) is str and value.isascii())
    ):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value
    return str(value).encode(errors="backslashreplace").decode()


def _why_empty(selection: Selection, summary: TextSummary) -> str:
    if summary.namesake:
        return summary.namesake
    if summary.without_image and selection.img_db is not None:
        example = next(iter(summary.without_image))
        return (
            f"None of their images, such as {example!r}, is in {selection.img_db.img_dir}, whose "
            f"keys look like {next(iter(selection.img_db), '')!r}. Check --img_db."
        )
    if summary.unselected:
        return f"--images and --split select none of the {summary.unselected:,}. Check them."
    return "Check the file and its format."
