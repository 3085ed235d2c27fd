"""Reading every record of a text database. A caption takes a few bytes, and an image some more."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from uniter.checks.findings import Findings, Kind, say_histogram
from uniter.terminal import ProgressBar, say
from uniter_data import (
    DetectFeatLmdb,
    InputError,
    ReEvalDataset,
    ReTxtTokLmdb,
    TxtTokLmdb,
    VcrTxtTokLmdb,
)
from uniter_data.datasets.downstream.referring import has_annotated_boxes
from uniter_data.fit import unknown_tokens
from uniter_data.repeats import Repeats
from uniter_data.storage.json_files import json_map_chunks
from uniter_data.storage.task_dbs import annotated_key, task_of
from uniter_data.storage.text_db import NO_IMAGE, keys_of

_REBUILD = "Rebuild the database with `uniter prepare-text`."
_EMPTY = Kind("databases without captions", "Name another one.", True)
_UNREADABLE = Kind("captions in id2len.json that are missing or damaged", _REBUILD, True)
_STALE_LENGTH = Kind("stale lengths in id2len.json", _REBUILD, True)
_STALE_IMAGE = Kind("stale entries in txt2img.json", "Delete that file.", True)
_BAD_TOKEN = Kind("captions with ids outside the vocabulary", _REBUILD, True)
_UNLISTED = Kind("captions that a stale id2len.json leaves out", "Training skips them.", False)
_STALE_GROUP = Kind("stale entries in img2txts.json", "Delete that file.", False)
_MANY_IMAGES = 10
_HASH_BITS = (1 << 40) - 1  # so that sums of millions fit 64 bits


class UsedImages:
    """The image keys that a database's records name, in their order."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.first_captions = array("q")  # for each image, an index
        self.id_sums = array("q")  # for each image, a checksum of its captions' ids in any order

    def add(self, key: str, index: int, id_: str) -> None:
        number = self.numbers.setdefault(key, len(self.numbers))
        if number == len(self.id_sums):
            self.first_captions.append(index)
            self.id_sums.append(0)
        self.id_sums[number] += hash(id_) & _HASH_BITS


def keys_in(
    txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, named: UsedImages
) -> Iterable[tuple[str, int]]:
    """The keys that `img_db` should hold, each with the index of its first caption."""
    firsts = zip(named.numbers, named.first_captions)
    if isinstance(txt_db, VcrTxtTokLmdb):
        is_annotated = img_db.is_annotated
        return ((key, n) for key, n in firsts if key.startswith("vcr_gt_") == is_annotated)
    if isinstance(txt_db, ReTxtTokLmdb):  # whose dataset also holds the boxes to the annotations
        keys = ReEvalDataset(txt_db, img_db, has_annotated_boxes(txt_db, img_db)).image_keys
        return zip(keys, named.first_captions)
    return firsts


def scan_text(txt_db: TxtTokLmdb, findings: Findings) -> UsedImages:
    """Check every record, print a summary, and return the images that the records name."""
    path, vocabulary, named = txt_db.db_dir, txt_db.vocabulary, UsedImages()
    lens: Counter[int] = Counter()
    repeats = Repeats(vocabulary.unk)
    counted = array("i")  # the index of each caption that `repeats` counts
    unknown, words = 0, vocabulary.size + txt_db.extra_words
    lists_lengths = not isinstance(txt_db, VcrTxtTokLmdb)
    listed = chain.from_iterable(zip(*run) for run in txt_db.listed_images())
    with ProgressBar("captions", len(txt_db)) as bar:
        for index, (id_, listed_image) in enumerate(listed):
            bar.advance()
            try:
                record = txt_db[id_]
            except InputError:
                findings.add(path, _UNREADABLE, repr(id_))
                continue
            ids, image = record["input_ids"], record.get("img_fname")
            lens[len(ids)] += 1
            unknown += ids.count(vocabulary.unk)
            if lists_lengths and len(ids) != txt_db.caption_lens.item(index):
                findings.add(path, _STALE_LENGTH, repr(id_))
            if not all(isinstance(token, int) and 0 <= token < words for token in ids):
                findings.add(path, _BAD_TOKEN, repr(id_))
            else:
                repeats.add(ids, str(image), partial(record.get, "raw"))
                counted.append(index)
            if listed_image not in (None, image):
                findings.add(path, _STALE_IMAGE, repr(id_))
            if isinstance(txt_db, ReTxtTokLmdb):
                image = annotated_key(txt_db.image_of_sentence(id_)["id"])
            for key in keys_of(image):
                named.add(key, index, id_)
    # Until an append ends, the records and side files may be ahead of id2len.json.
    is_appending = txt_db.listed_rows in txt_db.earlier_rows
    if lens.total() != len(txt_db.store) and not is_appending:
        for id_ in txt_db.store:
            if id_ not in txt_db.id2len:
                findings.add(path, _UNLISTED, repr(id_))
    for key in () if is_appending else _stale_groups(txt_db, named):
        findings.add(path, _STALE_GROUP, repr(key))
    tokens = sum(length * count for length, count in lens.items())
    task = task_of(txt_db) if lens else None
    if not (tokens or task == "classify"):
        findings.add(path, _EMPTY, str(path))

    say(f"{path}: {lens.total():,} captions of {len(named.numbers):,} images, {tokens:,} tokens")
    say(f"  tokenizer: {vocabulary.name}; unknown tokens: {unknown / max(1, tokens):.2%}")
    findings.data_warnings += unknown_tokens(path, unknown, tokens, vocabulary.name)
    if counted and task in (None, "retrieval"):  # a task's questions are meant to repeat
        _say_repeats(txt_db, repeats, counted)
    say_histogram("tokens in a caption", lens)
    return named


def _say_repeats(txt_db: TxtTokLmdb, repeats: Repeats, indices: Sequence[int]) -> None:
    is_repeat, images = repeats.count()
    fix = "; `prepare-text --dedupe` drops them" if is_repeat.any() else ""
    say(f"  repeated pairs of caption and image: {is_repeat.sum():,}{fix}")
    count, such_as = (images > _MANY_IMAGES).sum(), ""
    if count:
        text = txt_db.text(txt_db.caption_ids[indices[int(images.argmax())]])[:60]
        such_as = f", such as {text!r} on {images.max():,}; --max_images_per_caption drops them"
    say(f"  captions whose text stands on over {_MANY_IMAGES} images: {count:,}{such_as}")


def _stale_groups(txt_db: TxtTokLmdb, named: UsedImages) -> Iterator[str]:
    """The images for which img2txts.json lists other captions than the records do."""
    if not (path := txt_db.db_dir / "img2txts.json").exists():
        return
    is_listed = bytearray(len(named.numbers))
    for key, ids in chain.from_iterable(chunk.items() for chunk in json_map_chunks(path)):
        expected = 0
        if (number := named.numbers.get(key)) is not None:
            is_listed[number], expected = True, named.id_sums[number]
        if key == NO_IMAGE:
            continue
        if not isinstance(ids, list) or sum(hash(str(n)) & _HASH_BITS for n in ids) != expected:
            yield key
    yield from (key for key, found in zip(named.numbers, is_listed) if not found)
