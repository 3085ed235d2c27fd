"""Reading the phrases to ablate, and finding their images."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from uniter.config.commands import AblationOptions
from uniter.evaluation.groups import check_groups
from uniter.terminal import say, say_examples, warn
from uniter_data import DetectFeatLmdb, InputError, Vocabulary
from uniter_data.datasets.pretraining.ablation import Phrases
from uniter_data.prepare.entries import MAX_TEXT_CHARACTERS
from uniter_data.prepare.pairing import NamedImages
from uniter_data.prepare.selection import UNSELECTED, WITHOUT_IMAGE
from uniter_data.readers.images import ImageRef
from uniter_data.readers.lines import TextFile
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.phrases import GroundedPhrase, open_phrases
from uniter_data.readers.records import Broken
from uniter_data.readers.skipping import Samples, Skipper

MAX_PHRASES = 2_000_000
# Flickr8k calls a photograph by its number and a code, and Entities by the number alone.
_FLICKR_NAME = re.compile(r"(?:.*/)?(\d+)(_[0-9a-f]{10})?(?:\.\w+)?")


def read_phrases(
    job: AblationOptions,
    options: ReadOptions,
    img_db: DetectFeatLmdb,
    vocabulary: Vocabulary,
    is_quiet: bool,
) -> Phrases:
    key_of, samples = _image_finder(img_db), Samples()
    skipper = Skipper((lambda text: None) if is_quiet else warn, job.strict)
    listed = job.images and {key_of(ImageRef(n)) for n in TextFile(job.images).listed_names()}

    def is_wanted(image: ImageRef) -> bool:
        return key_of(image) is not None and (not listed or key_of(image) in listed)

    if job.images and not (listed and listed - {None}):
        raise InputError(f"{job.images} lists no image of {job.img_db}. Check both.")
    description, events = open_phrases(job.input, options, is_wanted)
    phrases: list[tuple[GroundedPhrase, str]] = []
    for phrase in events:
        if not isinstance(phrase, GroundedPhrase):
            skipper.take(phrase)
        elif (key := key_of(phrase.image)) is None or not is_wanted(phrase.image):
            skipper.left_out[UNSELECTED if listed else WITHOUT_IMAGE] += 1
        elif len(phrase.text) > MAX_TEXT_CHARACTERS:
            skipper.skip(
                Broken(phrase.where, f"its text is over {MAX_TEXT_CHARACTERS:,} characters")
            )
        elif not vocabulary.encoder([phrase.phrase])[0]:
            skipper.skip(Broken(phrase.where, "its phrase has no tokens"))
        elif len(phrases) == MAX_PHRASES:
            raise InputError(f"{job.input} is over the limit of {MAX_PHRASES:,} phrases. Cut it.")
        else:
            phrases.append((phrase, key))
            start, end = phrase.span
            marked = f"{phrase.text[:start]}[{phrase.phrase}]{phrase.text[end:]}"
            samples.offer((phrase.where, key, marked))
    if not phrases:
        raise InputError(
            f"{job.input} has no usable phrase about an image of {job.img_db}. "
            f"{skipper.account(0)} Check both."
        )
    for name in job.group_by:
        check_groups((fields_of(*each) for each in phrases), name, job.input, "")
    if not is_quiet:
        say(f"Reading {description}.")
        say(skipper.account(len(phrases)))
        say_examples(samples)
    return Phrases(phrases, img_db, vocabulary)


def fields_of(phrase: GroundedPhrase, key: str) -> dict[str, Any]:
    own = {"image": key, "text": phrase.text, "phrase": phrase.phrase, "start": phrase.span[0]}
    return own | dict(phrase.fields) | own


def _image_finder(img_db: DetectFeatLmdb) -> Callable[[ImageRef], str | None]:
    named = NamedImages(img_db)

    @cache
    def by_flickr_number() -> dict[str, str]:
        return {m[1]: m[0] for m in map(_FLICKR_NAME.fullmatch, img_db) if m and m[2]}

    @cache
    def key_of(image: ImageRef) -> str | None:
        if (key := named.find(image)) is not None:
            return key
        match = _FLICKR_NAME.fullmatch(image.name)
        return by_flickr_number().get(match[1]) if match and not match[2] else None

    return key_of
