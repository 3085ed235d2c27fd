"""Whether data fits its tokenizer and a model. A misfit would give figures, and wrong ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_layout import check_fractions
from uniter_data.storage.text_db import TxtTokLmdb

Extractor = Mapping[str, Any]  # as a database or a checkpoint records it
UNKNOWN_WEIGHTS = "unknown"  # of a local extractor whose digest was never taken
_HIGH_UNKNOWN_SHARE, _HOPELESS_UNKNOWN_SHARE = 0.05, 0.5
_SAMPLED_CAPTIONS, _SAMPLED_IMAGES = 2000, 64
_OTHER_TOKENIZER = "a --tokenizer for their language, such as bert-base-multilingual-cased"


def check_known_tokens(unknown: int, tokens: int, tokenizer: str | None) -> None:
    if unknown > _HOPELESS_UNKNOWN_SHARE * tokens:
        raise InputError(
            f"{unknown:,} of {tokens:,} tokens are unknown to {tokenizer}. Pass "
            f"{_OTHER_TOKENIZER}, or --allow_unknown_tokens."
        )


def unknown_tokens(where: object, unknown: int, tokens: int, tokenizer: str | None) -> list[str]:
    if not unknown or unknown < _HIGH_UNKNOWN_SHARE * tokens:
        return []
    return [
        f"{where}: {unknown:,} of {tokens:,} tokens are unknown to {tokenizer}. The model cannot "
        f"learn those words, and they count as mistakes. Run prepare-text with {_OTHER_TOKENIZER}."
    ]


def text_warnings(txt_db: TxtTokLmdb) -> list[str]:
    """Warn if many tokens in a sample of the captions are unknown to the tokenizer."""
    places = np.linspace(0, len(txt_db) - 1, min(len(txt_db), _SAMPLED_CAPTIONS), dtype=int)
    captions = []
    for place in places.tolist():
        with suppress(InputError):  # which is an error once the caption is used
            captions.append(txt_db[txt_db.caption_ids[place]]["input_ids"])
    unknown = sum(ids.count(txt_db.vocabulary.unk) for ids in captions)
    where = f"{txt_db.db_dir}, in a sample" if len(captions) < len(txt_db) else txt_db.db_dir
    return unknown_tokens(where, unknown, sum(map(len, captions)), txt_db.vocabulary.name)


def check_boxes(img_db: DetectFeatLmdb) -> None:
    """Check that the first images' boxes are fractions, as another program may not have."""
    for key in islice(img_db, _SAMPLED_IMAGES):
        try:
            boxes = img_db.arrays(key, ("features", "norm_bb"))["norm_bb"]
        except InputError:  # which is an error once the image is used
            continue
        check_fractions(boxes, f"{img_db.img_dir}: the boxes of {key!r}")


def same_extractor(first: Extractor, second: Extractor) -> bool:
    """Compare two extractors. Local ones go by a digest of their weights, as folders move."""
    names, digests = ([each.get(key) for each in (first, second)] for key in ("name", "weights"))
    if all(digests) and UNKNOWN_WEIGHTS not in digests:
        is_one_model = digests[0] == digests[1]
    elif any(digests) or any(Path(str(name)).is_absolute() for name in names):
        is_one_model = Path(str(names[0])).name == Path(str(names[1])).name
    else:
        is_one_model = names[0] == names[1]
    settings = (first.keys() | second.keys()) - {"name", "weights"}
    return is_one_model and all(first.get(key) == second.get(key) for key in settings)


def describe_extractor(extractor: Extractor) -> str:
    return ", ".join(f"{key} {value}" for key, value in extractor.items())


def check_extractor(
    img_db: DetectFeatLmdb, expected: Sequence[Extractor], source: object, escape: str = ""
) -> None:
    """Refuse features from none of the `expected` extractors. Imported features pass."""
    stored = img_db.meta.get("extractor")
    if stored and expected and not any(same_extractor(stored, other) for other in expected):
        raise InputError(
            f"{img_db.img_dir} has features of another extractor ({describe_extractor(stored)}) "
            f"than {source} ({'; '.join(map(describe_extractor, expected))}). Run prepare-images "
            f"for both with the same --extractor, --grid, --image_size and --pooled{escape}."
        )
