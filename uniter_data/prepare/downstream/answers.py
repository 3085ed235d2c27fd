"""VQA's answers: their official normal form, their scores, and the list that numbers them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError
from uniter_data.prepare.label_cells import as_label, is_list, listed_labels
from uniter_data.readers.cells import parsed
from uniter_data.readers.columns import plain
from uniter_data.readers.json_streams import json_items
from uniter_data.readers.lines import TextFile

ANSWERS_FILE = "ans2label.json"
_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_SCORES = (0.3, 0.6, 0.9, 1.0)
_ANSWER_KEYS = ("answer", "answers", "ids", "labels", "label", "text")
_SCORE_KEYS = ("score", "scores", "weight", "weights", "count", "counts")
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
    """Map words to their official forms: digits, and contractions with their apostrophes."""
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


class Speller:
    """Gives the one form under which an answer counts.

    The official form drops signs and articles, which would join A+ and A-. So it is used only for
    VQA's own layout, and to find an answer in a given list that lacks it as it is.
    """

    def __init__(self, listed: Collection[str] | None) -> None:
        self._listed = None if listed is None else set(listed)

    def __call__(self, answer: str, is_official: bool) -> str:
        if is_official:
            return normalise_answer(answer)
        lower = " ".join(answer.lower().split())
        if self._listed is None:
            return lower
        as_listed = next(filter(self._listed.__contains__, (answer.strip(), lower)), None)
        return as_listed or normalise_answer(answer) or lower


def answers_in(value: Any, scores: Any) -> list[str] | dict[str, float]:
    """Each person's answer, or else answers with their scores. ValueError says what is wrong.

    `scores` is the cell beside it that may hold those.
    """
    value, scores = parsed(value), _numbers(scores)
    if isinstance(value, str) and is_list(value):  # of numbers, which `parsed` leaves as text
        value = listed_labels(value)
    if isinstance(value, dict):
        fields = {plain(str(key)): item for key, item in value.items()}
        if isinstance(listed := _first_of(fields, _ANSWER_KEYS), list):
            value, scores = listed, _first_of(fields, _SCORE_KEYS)
        elif all(type(item) in (int, float) or item is None for item in value.values()):
            given = {answer: score for answer, score in value.items() if score is not None}
            value, scores = list(given), list(given.values())
        else:
            value = [value]
    items = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, list) and len(item) == 2 for item in items):
        items, scores = ([pair[place] for pair in items] for place in (0, 1))
    elif items and all(isinstance(item, dict) for item in items):
        objects = [{plain(str(key)): inner for key, inner in item.items()} for item in items]
        if any(_first_of(fields, _ANSWER_KEYS) is None for fields in objects):
            raise ValueError("its answer is an object; --label_column COLUMN.KEY reads one key")
        items = [_first_of(fields, _ANSWER_KEYS) for fields in objects]
        scores = [_first_of(fields, _SCORE_KEYS) for fields in objects]
    answers = [item if isinstance(item, str) else as_label(item) for item in items]
    if not isinstance(scores, list) or all(score is None for score in scores):
        return list(filter(None, answers))
    if len(scores) != len(answers) or not all(type(s) in (int, float) and s >= 0 for s in scores):
        raise ValueError("it has not one score for each answer")
    if max(scores) <= 1:
        return {answer: float(score) for answer, score in zip(answers, scores) if answer}
    if not all(score % 1 == 0 for score in scores):
        raise ValueError("its scores are neither within 0 to 1 nor counts of people")
    return {answer: _score_of(int(count)) for answer, count in zip(answers, scores) if count}


def _first_of(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _numbers(value: Any) -> list[Any] | None:
    """Read a list of numbers, or a printed one, which `parsed` would leave as text."""
    if isinstance(value, str) and value.strip().startswith("["):
        return list(map(float, re.findall(r"[^][,\s]+", value)))
    return value if isinstance(value, list) else None


def _score_of(people: int) -> float:
    return _SCORES[min(people, len(_SCORES)) - 1]


def scored_answers(
    given: list[str] | dict[str, float], spell: Callable[[str], str]
) -> dict[str, float]:
    """Score each answer as given, or else by how many people gave it. A lone answer gets 1."""
    if isinstance(given, dict):
        scores: dict[str, float] = {}
        for answer, score in given.items():
            scores[spell(answer)] = max(score, scores.get(spell(answer), 0))
        return scores
    counts = Counter(map(spell, given))
    return {answer: 1.0 if len(given) == 1 else _score_of(n) for answer, n in counts.items()}


def read_answers(path: Path) -> list[str]:
    """Read the answers from a JSON list, a map of answer to number, or the inverse map."""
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
