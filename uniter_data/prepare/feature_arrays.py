"""From the arrays that other tools write to an image's record, whatever they call them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from uniter_data.errors import InputError
from uniter_data.readers.columns import plain
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.image_layout import BOX_SLACK, RegionRule, check_fractions, norm_boxes

_NAMES = {
    "id": "image_id image_ids img_id img_ids id ids key keys image_name image_names file_name",
    "features": "features feature feat feats x image_features box_features roi_features",
    "norm_bb": "norm_bb spatial_features normalized_boxes",
    "boxes": "boxes bbox bboxes image_bb",
    "width": "image_w img_w image_width width widths w",
    "height": "image_h img_h image_height height heights h",
    "count": "num_boxes num_bbox nbb",
    "conf": "conf objects_conf obj_conf scores",
    "soft_labels": "soft_labels cls_prob class_probs",
    "spans": "pos_boxes",
}
_ROLES = {plain(name): role for role, names in _NAMES.items() for name in names.split()}
SCALARS = f"{_NAMES['width']} {_NAMES['height']}".split()
SPELLINGS = [
    name for role in _NAMES if role not in ("id", "count", "spans") for name in _NAMES[role].split()
]


def role_of(name: str) -> str | None:
    return _ROLES.get(plain(name))


def image_arrays(named: Mapping[str, Any]) -> Arrays:
    """Make a record, or raise ValueError. Boxes are x1, y1, x2, y2; pixels need a size."""
    found = {role_of(name): np.asarray(value) for name, value in named.items()}
    boxes = found.get("norm_bb", found.get("boxes"))
    if "features" not in found or boxes is None:
        raise ValueError(f"the array {'norm_bb' if 'features' in found else 'features'} is missing")
    if boxes.ndim != 2 or boxes.dtype.kind not in "fiu" or boxes.shape[1] not in (4, 6):
        raise ValueError(f"its boxes have the shape {boxes.shape}, not 4 numbers for each region")
    has_size = "width" in found and "height" in found
    if "norm_bb" not in found and has_size and boxes.max(initial=0) > 1 + BOX_SLACK:
        size = np.array([found["width"].item(), found["height"].item()], float)
        if not size.min() > 0:
            raise ValueError("its width and height must be positive")
        boxes = boxes[:, :4] / np.tile(size, 2)
    others: Arrays = {role: found[role] for role in ("conf", "soft_labels") if role in found}
    norm_bb = norm_boxes(boxes) if boxes.shape[1] == 4 else boxes
    return {"features": found["features"], "norm_bb": norm_bb, **others}


def non_finite_array(arrays: Mapping[str, np.ndarray]) -> str | None:
    """The first array with a NaN or an infinity, by a name for messages."""
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return {"norm_bb": "boxes", "conf": "confidences"}.get(name, name)
    return None


def check_imported_boxes(norm_bb: np.ndarray) -> None:
    """Refuse imported boxes (n, 6) that are not fractions of the image."""
    other_way = (
        ", or give them as boxes (x1, y1, x2, y2) beside image_w and image_h. In a TSV, a header "
        "row settles which of the two comes first"
    )
    check_fractions(norm_bb, "its boxes (norm_bb)", other_way)


def confident_first(arrays: Mapping[str, np.ndarray], rule: RegionRule) -> Mapping[str, np.ndarray]:
    """Move the regions that `rule` keeps to the front, in order, as a database uses the first."""
    if "conf" not in arrays or arrays["conf"].size != len(arrays["features"]):
        return arrays
    with np.errstate(over="ignore"):
        conf = arrays["conf"].reshape(-1).astype(np.float16)  # as it will be stored
    ranked, kept = np.argsort(-conf, kind="stable"), rule.count(len(conf), conf)
    order = np.concatenate([np.sort(ranked[:kept]), ranked[kept:]])
    return {name: array[order] for name, array in arrays.items()}


def as_imported(arrays: Mapping[str, np.ndarray], rule: RegionRule) -> tuple[Arrays, int]:
    """Return the arrays that `prepare-images` would store, and how many regions are in use."""
    check_imported_boxes(arrays["norm_bb"])
    with np.errstate(over="ignore"):
        stored = {name: a.astype(np.float16) for name, a in confident_first(arrays, rule).items()}
    if name := non_finite_array(stored):
        raise InputError(f"its {name} hold values that float16 cannot. Scale them down.")
    rows = len(stored["features"])
    # A database in the default layout keeps every region of a file that has no confidences.
    keeps_all = "conf" not in stored and rule == RegionRule()
    return stored, rows if keeps_all else rule.count(rows, stored.get("conf"))
