"""The names that an image database's LMDB folder can have, and what each means."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uniter_data.errors import InputError, check_readable

MAX_REGIONS = 10_000
BOX_SLACK = 0.1  # detectors let boxes cross the edge a little
_COMPRESSED = "_compressed"


def check_region_count(count: int, image: str) -> None:
    """Refuse too many regions, as attention's time and memory grow with their square."""
    if count > MAX_REGIONS:
        raise InputError(
            f"{image} has {count:,} regions, over the limit of {MAX_REGIONS:,}. Keep fewer."
        )


def norm_boxes(corners: np.ndarray) -> np.ndarray:
    """(n, 4) fractions x1, y1, x2, y2 → (n, 6), with w and h."""
    return np.concatenate([corners, corners[:, 2:] - corners[:, :2]], axis=1)


def as_panel(norm_bb: np.ndarray, place: int, panels: int) -> np.ndarray:
    """Move an image's boxes (n, 6) to its `place` among equally wide panels of one picture."""
    boxes = norm_bb.astype(np.float32)
    boxes[:, [0, 2]] += place
    boxes[:, [0, 2, 4]] /= panels
    return boxes.astype(norm_bb.dtype)


def are_fractions(norm_bb: np.ndarray) -> bool:
    """Whether the boxes (n, 6) are fractions of the image. NaN is left to another check."""
    return not ((norm_bb < -BOX_SLACK) | (norm_bb > 1 + BOX_SLACK)).any()


def check_fractions(norm_bb: np.ndarray, whose: str, other_way: str = "") -> None:
    """Refuse boxes (n, 6) that are not fractions of the image."""
    if not are_fractions(norm_bb):
        raise InputError(
            f"{whose} go from {norm_bb.min():g} to {norm_bb.max():g}, and must be fractions of "
            f"the image. Divide pixels by its width and height{other_way}."
        )


@dataclass(frozen=True)
class RegionRule:
    """How many of an image's regions are used. `conf_th` -1 means the first `num_bb`."""

    conf_th: float = 0.2
    max_bb: int = 100
    min_bb: int = 10
    num_bb: int = 36

    @property
    def is_fixed(self) -> bool:
        return self.conf_th == -1

    @property
    def folder_name(self) -> str:
        return f"feat_{self._suffix}"

    @property
    def count_file(self) -> str:
        return f"nbb_{self._suffix}.json"

    @property
    def _suffix(self) -> str:
        if self.is_fixed:
            return f"numbb{self.num_bb}"
        return f"th{self.conf_th}_max{self.max_bb}_min{self.min_bb}"

    def count(self, rows: int, conf: np.ndarray | None) -> int:
        """The regions to use of a record with `rows` of them. conf: (rows, 1)."""
        if self.is_fixed:
            return min(rows, self.num_bb)
        confident = rows if conf is None else int((conf > self.conf_th).sum())
        return min(rows, self.max_bb, max(self.min_bb, confident, 1))


def find_lmdb(img_dir: Path, rule: RegionRule, compress: bool | None) -> tuple[Path, RegionRule]:
    """The LMDB folder to open, and the rule that holds for it."""
    if not img_dir.is_dir():
        raise InputError(f"The image database {img_dir} is not a folder. Check the path.")
    for name in (rule.folder_name, "all"):
        for folder in img_dir.glob(f"{name}*"):
            check_readable(folder)
    suffixes = {None: ["", _COMPRESSED], False: [""], True: [_COMPRESSED]}[compress]
    wanted = [name + suffix for name in (rule.folder_name, "all") for suffix in suffixes]
    present = sorted(file.parent.name for file in img_dir.glob("*/data.mdb"))
    for name in wanted:
        if name in present:
            return img_dir / name, rule
    if len(present) == 1 and rule == RegionRule() and compress is None:
        return img_dir / present[0], rule_in_name(present[0])
    if present:
        raise InputError(
            f"{img_dir} holds {', '.join(present)}, but not {wanted[0]}. "
            "Set conf_th, max_bb, min_bb, num_bb and compressed_db to match one of them."
        )
    fix = "Check the path, or copy the database again."
    if (img_dir / "data.mdb").exists():
        fix = "Name the folder above this one, unless it is a text database."
    raise InputError(f"{img_dir} is not an image database: no {wanted[0]}/data.mdb. {fix}")


def is_compressed(folder: Path) -> bool:
    return folder.name.endswith(_COMPRESSED)


def lmdb_name(rule: RegionRule, keep_all: bool, compress: bool) -> str:
    return ("all" if keep_all else rule.folder_name) + (_COMPRESSED if compress else "")


def rule_in_name(name: str) -> RegionRule:
    if match := re.match(r"feat_th(\d+(?:\.\d+)?)_max(\d+)_min(\d+)", name):
        conf_th = float(match[1]) if "." in match[1] else int(match[1])
        return RegionRule(conf_th, int(match[2]), int(match[3]))
    if match := re.match(r"feat_numbb(\d+)", name):
        return RegionRule(conf_th=-1, num_bb=int(match[1]))
    return RegionRule()
