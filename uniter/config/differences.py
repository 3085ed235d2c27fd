"""How the settings that decide two runs' weights differ, in words."""

from collections.abc import Collection, Mapping
from typing import Any

BATCHES = "ranks × gradient_accumulation_steps"
# For a run that is older than a key: the value that behaves as its release did.
_BEFORE_THE_KEY = {
    "static_shapes": False,
    "lr_mul": 1.0,
    "freeze": [],
    "model_changes": [],
    "lora_rank": None,
    "early_stopping": None,
    "embedding_lr_mul": 1.0,
    "branch_from": None,
    "word_init": False,
    "region_init": False,
    "decay_share": 0.2,
    "muon_precision": "fp32",
    "match_sighted_batches": False,
    "masking": "token",
    "mask_words": None,
    "mask_words_share": 1.0,
    "mask_replace_prob": 0.8,
    "random_replace_prob": 0.1,
    "train_fraction": 1.0,
}


def without_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop each key whose value is that of runs from before it, so that old and new are equal."""
    return {key: v for key, v in settings.items() if _BEFORE_THE_KEY.get(key, ...) != v}


def setting_differences(
    before: Mapping[str, Any], now: Mapping[str, Any], free: Collection[str]
) -> str:
    earlier = _BEFORE_THE_KEY | dict(before)
    changed = (key for key, value in now.items() if earlier.get(key, value) != value)
    return "; ".join(_difference(key, earlier[key], now[key]) for key in changed if key not in free)


def _difference(key: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) and isinstance(now, dict):
        changed = sorted(name for name in before | now if before.get(name) != now.get(name))
        return f"{key} differs in {', '.join(changed)}"
    if key == BATCHES:
        return f"{key} was {before}, is now {now} (batches_per_update {before} keeps it as it was)"
    return f"{key} was {before}, is now {now}"
