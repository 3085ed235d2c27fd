"""From a config's masking keys, and a dataset's options, to the way its captions are masked."""

import zlib
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from uniter.config.files import validated
from uniter.config.schema import MaskingKeys
from uniter_data import InputError, Vocabulary
from uniter_data.datasets.pretraining.masking import MaskingScheme
from uniter_data.readers.word_lists import read_words
from uniter_data.words import ContentWords, WordList

CONTENT = "content"
KEYS = tuple(key.name for key in fields(MaskingKeys))
WORD_KEYS = tuple(name for name in KEYS if name != "mrm_prob")


def masking_keys(
    config: Mapping[str, Any], options: Mapping[str, Any], training: bool, where: str = "The config"
) -> MaskingKeys:
    """Validation masks as UNITER does, at rates of its own, so that all runs' figures compare."""
    if training:
        values = {name: config[name] for name in KEYS if name in config}
    else:
        values = {name: config[f"val_{name}"] for name in KEYS if f"val_{name}" in config}
    own = {name: options[name] for name in KEYS if name in options}
    keys = validated(values | own, MaskingKeys, where)
    if keys.mask_replace_prob + keys.random_replace_prob > 1 + 1e-9:
        raise InputError(
            f"{where}: mask_replace_prob ({keys.mask_replace_prob}) and random_replace_prob "
            f"({keys.random_replace_prob}) add up to more than 1. Lower one of them."
        )
    turns_words_off = "mask_words" in own and "mask_words_share" not in own
    if not keys.mask_words and keys.mask_words_share != 1 and not turns_words_off:
        raise InputError(f"{where}: mask_words_share needs mask_words. Name a file, or {CONTENT}.")
    return keys


def scheme_of(keys: MaskingKeys, vocabulary: Vocabulary) -> MaskingScheme:
    shares = {name: v for name, v in asdict(keys).items() if name.endswith("replace_prob")}
    if not keys.mask_words:
        words = None if keys.masking == "token" else vocabulary.words
        return MaskingScheme(keys.masking, words, **shares)
    words, entries = vocabulary.words, _entries(keys.mask_words)
    listed = ContentWords(words) if entries is None else WordList(words, entries)
    return MaskingScheme(keys.masking, words, listed, keys.mask_words_share, **shares)


def described_words(mask_words: str | None) -> str | None:
    """Name a list by its content, so that a run notices when it changes, but not when it moves."""
    if not mask_words:
        return None
    if (entries := _entries(mask_words)) is None:
        return CONTENT
    checksum = zlib.crc32(str(sorted({entry.casefold() for entry in entries})).encode())
    return f"a list of {len(entries):,} ({checksum:08x})"


def _entries(mask_words: str) -> list[str] | None:
    if mask_words.strip().lower() == CONTENT:
        return None
    if not Path(mask_words).is_file():
        raise InputError(f"mask_words is {mask_words!r}. Name a file of words, or {CONTENT}.")
    return read_words(Path(mask_words))
