"""`prepare-text`: from a caption file to a text database."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path

from toolz import partition_all

from uniter_data.errors import InputError
from uniter_data.files.captions import Caption, CaptionFile
from uniter_data.files.lines import Broken, TextFile
from uniter_data.prepare.image_keys import ImageKeys, KeyMatcher, path_of
from uniter_data.prepare.skipping import Skipper
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.ownership import Inputs
from uniter_data.storage.text_writer import TxtTokLmdbWriter
from uniter_data.vocabulary import Vocabulary

_TOKENIZED_AT_ONCE = 4096


@dataclass
class TextSummary:
    captions: int = 0
    images: int = 0
    unselected: int = 0
    without_image: Counter[str] = field(default_factory=Counter)  # captions by absent image
    unused_listed: int = 0  # images of the list that have no caption
    splits: set[str] = field(default_factory=set)


@dataclass
class Selection:
    splits: Sequence[str] = ()
    image_list: TextFile | None = None
    img_db: DetectFeatLmdb | None = None


def prepare_text(
    source: CaptionFile,
    output_dir: Path,
    vocabulary: Vocabulary,
    selection: Selection,
    skipper: Skipper,
    overwrite: bool = False,
    advance: Callable[[int], None] = lambda count: None,
    inputs: Inputs = (),
) -> TextSummary:
    """Captions are numbered from 0 in the file's order."""
    if vocabulary.mask < 0:
        raise InputError(f"The tokenizer {vocabulary.name} has no mask token. Choose another.")
    encode, summary = vocabulary.encoder, TextSummary()
    keys = set()
    with (
        TxtTokLmdbWriter(output_dir, vocabulary, overwrite, [vocabulary.name, *inputs]) as writer,
        ThreadPoolExecutor(1) as tokenizing,
    ):
        chunks = partition_all(_TOKENIZED_AT_ONCE, _selected(source, selection, skipper, summary))
        started = (
            (chunk, tokenizing.submit(encode, [caption.text for caption, _ in chunk]))
            for chunk in chunks
        )
        # One chunk is tokenized while the one before is written and the next is read.
        for (chunk, encoded), _ in pairwise(chain(started, [((), Future())])):
            for (caption, key), ids in zip(chunk, encoded.result()):
                if ids:
                    writer.add(str(len(writer)), ids, key, raw=caption.text)
                    keys.add(key)
                else:
                    skipper.skip(Broken(caption.where, "its caption has no tokens"))
            advance(len(chunk))
        if not len(writer):
            raise InputError(
                f"No caption is left for {output_dir}. {_why_empty(selection, summary)}"
            )
        summary.captions, summary.images = len(writer), len(keys)
    return summary


def _selected(
    source: CaptionFile, selection: Selection, skipper: Skipper, summary: TextSummary
) -> Iterator[tuple[Caption, str]]:
    splits = {name.strip().casefold() for names in selection.splits for name in names.split(",")}
    listed = _listed_names(selection.image_list) if selection.image_list else None
    in_list = None if listed is None else KeyMatcher(listed, selection.image_list)
    stored = (
        None if selection.img_db is None else KeyMatcher(selection.img_db, selection.img_db.img_dir)
    )
    keys: ImageKeys | None = None
    used: set[str] = set()

    @lru_cache(maxsize=1024)
    def look_up(name: str) -> tuple[bool, str | None]:
        """Whether the image is selected, and its key."""
        nonlocal keys
        if keys is None and "/" in path_of(name):  # only then can two images share a name
            keys = ImageKeys(row.image for row in source.read() if isinstance(row, Caption))
        key = path_of(name) if keys is None else keys(name)
        if in_list is not None:
            if (entry := in_list.find(name, key)) is None:
                return False, None
            used.add(entry)
        return True, key if stored is None else stored.find(name, key)

    for row in source.read():
        if isinstance(row, Broken):
            skipper.skip(row)
            continue
        if row.split is not None:
            summary.splits.add(row.split.casefold())
        in_split = not splits or (row.split or "").casefold() in splits
        is_selected, key = look_up(row.image) if in_split else (False, None)
        if not is_selected:
            summary.unselected += 1
        elif key is not None:
            yield row, key
        elif skipper.strict:
            skipper.skip(Broken(row.where, f"its image {row.image!r} is not in the image database"))
        else:
            summary.without_image[row.image] += 1
    summary.unused_listed = len(listed or ()) - len(used)
    if unknown := sorted(splits - summary.splits):
        known = (
            f"It has {', '.join(sorted(summary.splits))}." if summary.splits else "Use --images."
        )
        raise InputError(f"The caption file has no split called {unknown[0]!r}. {known}")


def _listed_names(file: TextFile) -> list[str]:
    names = (line.strip(' \t,;"') for _, line in file.lines())
    return list(dict.fromkeys(path_of(name) for name in names if name))


def _why_empty(selection: Selection, summary: TextSummary) -> str:
    if summary.without_image and selection.img_db is not None:
        example = next(iter(summary.without_image))
        return (
            f"None of their images, such as {example!r}, is in {selection.img_db.img_dir}, whose "
            f"keys look like {next(iter(selection.img_db), '')!r}. Check --img_db."
        )
    if summary.unselected:
        return f"--images and --split select none of the {summary.unselected:,}. Check them."
    return "Check the file and its format."
