"""Reading every record of a text database."""

from array import array

from uniter.inspection.findings import Findings, Kind, say_histogram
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
from uniter_data.doubts import unknown_tokens
from uniter_data.storage.task_dbs import annotated_key

_REBUILD = "Rebuild the database with `uniter prepare-text`."
_EMPTY = Kind("databases without captions", "Name another one.", True)
_UNREADABLE = Kind("captions in id2len.json that are missing or damaged", _REBUILD, True)
_STALE_LENGTH = Kind("stale lengths in id2len.json", _REBUILD, True)
_STALE_IMAGE = Kind("stale entries in txt2img.json", "Delete that file.", True)
_BAD_TOKEN = Kind("captions with ids outside the vocabulary", _REBUILD, True)
_UNLISTED = Kind("captions that a stale id2len.json leaves out", "Training skips them.", False)
_STALE_GROUP = Kind("stale entries in img2txts.json", "Delete that file.", False)


def keys_in(
    txt_db: TxtTokLmdb, img_db: DetectFeatLmdb, captions_of: dict[str, list[str]]
) -> dict[str, list[str]]:
    """`captions_of`, for the images that `img_db` should hold, and under its keys."""
    if isinstance(txt_db, VcrTxtTokLmdb):
        is_annotated = img_db.is_annotated
        return {k: ids for k, ids in captions_of.items() if k.startswith("vcr_gt_") == is_annotated}
    if isinstance(txt_db, ReTxtTokLmdb):  # whose dataset also holds the boxes to the annotations
        keys = ReEvalDataset(txt_db, img_db, has_annotated_boxes(txt_db, img_db)).image_keys
        return dict(zip(keys, captions_of.values()))
    return captions_of


def scan_text(txt_db: TxtTokLmdb, findings: Findings) -> dict[str, list[str]]:
    """Prints a summary, and returns image key → caption ids as the records have them."""
    path, vocabulary = txt_db.db_dir, txt_db.vocabulary
    listed_images = txt_db.txt2img if (path / "txt2img.json").exists() else {}
    captions_of: dict[str, list[str]] = {}
    lens, unknown, words = array("i"), 0, vocabulary.size + txt_db.extra_words
    with ProgressBar("captions", len(txt_db)) as bar:
        for id_, listed_length in txt_db.id2len.items():
            bar.advance()
            try:
                record = txt_db[id_]
            except InputError:
                findings.add(path, _UNREADABLE, repr(id_))
                continue
            ids, image = record["input_ids"], record.get("img_fname")
            lens.append(len(ids))
            unknown += ids.count(vocabulary.unk)
            if len(ids) != listed_length and not isinstance(txt_db, VcrTxtTokLmdb):
                findings.add(path, _STALE_LENGTH, repr(id_))
            if not all(isinstance(token, int) and 0 <= token < words for token in ids):
                findings.add(path, _BAD_TOKEN, repr(id_))
            if listed_images.get(id_, image) != image:
                findings.add(path, _STALE_IMAGE, repr(id_))
            if isinstance(txt_db, ReTxtTokLmdb):
                image = annotated_key(txt_db.image_of_sentence(id_)["id"])
            for key in image if isinstance(image, list) else [image]:
                if isinstance(key, str):
                    captions_of.setdefault(key, []).append(id_)
    for id_ in txt_db.store:
        if id_ not in txt_db.id2len:
            findings.add(path, _UNLISTED, repr(id_))
    if (path / "img2txts.json").exists():
        for image in {**txt_db.img2txts, **captions_of}:
            if sorted(txt_db.img2txts.get(image, ())) != sorted(captions_of.get(image, ())):
                findings.add(path, _STALE_GROUP, repr(image))
    if not any(lens):
        findings.add(path, _EMPTY, str(path))

    say(f"{path}: {len(lens):,} captions of {len(captions_of):,} images, {sum(lens):,} tokens")
    say(f"  tokenizer: {vocabulary.name}; unknown tokens: {unknown / max(1, sum(lens)):.2%}")
    findings.doubts += unknown_tokens(path, unknown, sum(lens), vocabulary.name)
    say_histogram("tokens in a caption", lens)
    return captions_of
