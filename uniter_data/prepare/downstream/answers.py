"""VQA's answers: their official normal form, their scores, and the list that numbers them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.files.json_streams import json_items
from uniter_data.files.lines import TextFile

ANSWERS_FILE = "ans2label.json"
_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_SCORES = (0.3, 0.6, 0.9, 1.0)
_NUMBERS = "zero one two three four five six seven eight nine ten"
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha was were wo "
    "would should",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'ll": "how it somebody someone something they what who why you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
    "n't've": "could had might should would",
    "'d've": "he it she somebody someone something there they we who you",
    "": "ma'am o'clock 'twas y'all y'all'll y'all'd've 'ow's'at",
}


def _replacements() -> dict[str, str]:
    """A contraction that lacks one apostrophe gets it back."""
    whole = [stem + ending for ending, stems in _CONTRACTED.items() for stem in stems.split()]
    mended = {w[:n] + w[n + 1 :]: w for w in whole for n, mark in enumerate(w) if mark == "'"}
    digits = {word: str(number) for number, word in enumerate(_NUMBERS.split())}
    # The official table has this one the wrong way round, and the published answers follow it.
    return mended | digits | {"none": "0", "somebody'd": "somebodyd"}


_REPLACEMENTS = _replacements()


@lru_cache(maxsize=1 << 16)
def normalise_answer(answer: str) -> str:
    has_number_comma, text = re.search(r"\d,\d", answer) is not None, answer
    for mark in _MARKS:
        is_deleted = has_number_comma or f"{mark} " in answer or f" {mark}" in answer
        text = text.replace(mark, "" if is_deleted else " ")
    words = re.sub(r"\.(?!\d)", "", text).lower().split()
    return " ".join(_REPLACEMENTS.get(w, w) for w in words if w not in ("a", "an", "the"))


def scored_answers(given: Sequence[str]) -> dict[str, float]:
    """By how many people gave each. A question's only answer is right."""
    counts = Counter(map(normalise_answer, given))
    return {a: 1.0 if len(given) == 1 else _SCORES[min(n, 4) - 1] for a, n in counts.items()}


def read_answers(path: Path) -> list[str]:
    """From a JSON map of answer to number, or its inverse, or a list in that order."""
    (content,) = json_items(TextFile(path), "")
    if isinstance(content, dict) and all(type(value) is str for value in content.values()):
        content = {answer: int(n) if n.isdecimal() else None for n, answer in content.items()}
    if isinstance(content, dict) and all(type(value) is int for value in content.values()):
        is_complete = sorted(content.values()) == list(range(len(content)))
        content = sorted(content, key=content.__getitem__) if is_complete else None
    are_texts = isinstance(content, list) and all(type(answer) is str for answer in content)
    if not (are_texts and 0 < len(content) == len(set(content))):
        raise InputError(
            f"{path} must give each answer its own number, from 0 and without gaps, as in "
            '{"yes": 0, "no": 1}. Check the file.'
        )
    return content
