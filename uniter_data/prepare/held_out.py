"""`--val_fraction`: which rows go to the validation database."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from uniter_data.errors import InputError
from uniter_data.prepare.entries import Entry
from uniter_data.randomness import derive_seed
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.image_identity import twins_among

_NO_KEY = "\0"  # begins the name of a group or a text, as it does no key
_SEEDS = 2**63


@dataclass(frozen=True)
class HeldOut:
    output_dir: Path
    fraction: float
    seed: int = 0
    stratify: bool = False
    by_group: bool = False


class Units:
    """Sets of rows that may not be parted: they share an image, a copy of one, or a group.

    Rows that have neither stay together if their text is the same. A unit goes by its least name,
    so the order of the rows has no say.
    """

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._classes: dict[str, set[str]] = defaultdict(set)
        self._fingerprints: dict[str, int] = {}

    def add(self, entry: Entry, keys: list[str]) -> None:
        first, *others = _names(entry, keys)
        self.join(first, *others)
        if entry.classes:
            self._classes[first].update(entry.classes)
        for image, key in zip(entry.images, keys):
            if image.fingerprint is not None:
                self._fingerprints[key] = image.fingerprint

    def join(self, *names: str) -> None:
        roots = {self.of_name(name) for name in names}
        self._parents.update(dict.fromkeys(roots, min(roots)))

    def join_twins(self, img_db: DetectFeatLmdb | None) -> None:
        """Join copies of an image, found by stored features or else by the input's photographs."""
        if img_db is not None:
            twins = twins_among(img_db, filter(img_db.__contains__, self._parents))
        else:
            firsts: dict[int, str] = {}
            twins = {key: firsts.setdefault(mark, key) for key, mark in self._fingerprints.items()}
        for key, first in twins.items():
            self.join(key, first)

    def of_name(self, name: str) -> str:
        while (parent := self._parents.get(name, name)) != name:
            self._parents[name] = name = self._parents[parent]
        return name

    def of(self, entry: Entry, keys: list[str]) -> str:
        return self.of_name(_names(entry, keys)[0])

    def chosen(self, held_out: HeldOut) -> set[str]:
        """Choose the units for validation."""
        roots = (name for name, parent in self._parents.items() if name == parent)
        order = sorted(roots, key=lambda unit: (derive_seed(held_out.seed, unit), unit))
        if len(order) == 1:
            what = "group" if held_out.by_group else "image or text"
            raise InputError(f"One {what} cannot be split in two. Leave out --val_fraction.")
        if not held_out.stratify:
            return set(order[: _share(len(order), held_out.fraction)])
        classes: dict[str, set[str]] = defaultdict(set)
        for name, own in self._classes.items():
            classes[self.of_name(name)] |= own
        if not classes:
            raise InputError("--stratify needs classes, and no row has one. Leave it out.")
        if chosen := _stratified(order, classes, held_out.fraction):
            return chosen
        raise InputError(
            "No class has two images or groups, one for each side. Leave out --stratify."
        )

    def chosen_beside(
        self, held_out: HeldOut, training: Iterable[str], validation: Iterable[str]
    ) -> set[str]:
        """Choose as `chosen` does, but keep the keys of `training` and `validation` in place."""
        trained, chosen = set(map(self.of_name, training)), set(map(self.of_name, validation))
        roots = (name for name, parent in self._parents.items() if name == parent)
        limit = held_out.fraction * _SEEDS
        return (
            chosen | {unit for unit in roots if derive_seed(held_out.seed, unit) < limit} - trained
        )


def _names(entry: Entry, keys: list[str]) -> list[str]:
    group = [f"{_NO_KEY}group {entry.group}"] if entry.group else []
    return [*keys, *group] or [f"{_NO_KEY}text {entry.text}"]


def _share(count: int, fraction: float) -> int:
    """Return how many of `count` to hold out, so that each side gets at least one."""
    return max(1, min(count - 1, round(fraction * count))) if count > 1 else 0


def _stratified(order: list[str], classes: dict[str, set[str]], fraction: float) -> set[str]:
    """Hold out a share of each class in turn, the rarest first, as it has the least choice."""
    units_of: dict[str, list[str]] = defaultdict(list)
    for unit in order:
        for name in classes.get(unit) or [_NO_KEY]:
            units_of[name].append(unit)
    chosen, settled, trained = set[str](), set[str](), set[str]()
    for name in sorted(units_of, key=lambda name: (len(units_of[name]), name)):
        units = units_of[name]
        if trained.isdisjoint(units):
            trained.update([unit for unit in units if unit not in chosen][-1:])
        lacking = _share(len(units), fraction) - len(chosen.intersection(units))
        chosen.update(_first(lacking, [u for u in units if u not in settled], trained))
        if chosen.isdisjoint(units):  # better a rarer class over its share than this one absent
            chosen.update(_first(1, units, trained))
        settled.update(units)
    return chosen


def _first(count: int, units: list[str], taken: Collection[str]) -> list[str]:
    return [unit for unit in units if unit not in taken][: max(0, count)]
