"""How checkpoints were trained. Only those that differ in their seed alone may be pooled."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from uniter.checkpoints.folder import CHECKPOINTS, RECORD, STATE
from uniter.config.differences import setting_differences, without_defaults
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map

_ONE_AT_A_TIME = "Evaluate them one at a time."


def check_seeds_of_one_recipe(checkpoints: Sequence[Path]) -> None:
    if len(checkpoints) < 2:
        return
    for (first, ours), (second, theirs) in combinations(
        [(path, _settings(path)) for path in checkpoints], 2
    ):
        problem = setting_differences(ours, theirs, ["seed"])
        if problem or ours["seed"] == theirs["seed"]:
            raise InputError(
                f"{first} and {second} are not two seeds of one recipe "
                f"({problem or 'their seed is the same'}), so a mean would mislead. "
                + _ONE_AT_A_TIME
            )


def training_of(checkpoints: Sequence[Path]) -> dict[str, Any]:
    """What an evaluation records of its runs, so that `compare` can tell seeds of one recipe."""
    with suppress(InputError):  # an export, or UNITER's file, records nothing
        first, *others = map(_settings, checkpoints)
        step = first["update"] if isinstance(first["update"], int) else None
        seeds = [settings["seed"] for settings in (first, *others)]
        return {
            "step": step,
            "recipe": digest_of(without_defaults(first) | {"seed": 0}),
            "seeds": seeds,
        }
    return {}


def digest_of(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _settings(checkpoint: Path) -> dict[str, Any]:
    """Return the settings of a checkpoint's run, with its step unless it was picked as best."""
    folder = checkpoint.parent if checkpoint.is_file() else checkpoint
    state = read_json_map(folder / STATE) if (folder / STATE).is_file() else {}
    settings, record = state.get("settings"), folder.resolve().parent.parent / RECORD
    if not settings and state and folder.resolve().parent.name == CHECKPOINTS and record.is_file():
        settings = read_json_map(record)["outcome"]
    if not settings:
        raise InputError(
            f"{checkpoint} does not record its run's settings, so it cannot be pooled with other "
            f"seeds. {_ONE_AT_A_TIME}"
        )
    return settings | {"update": state["step"] if state.get("score") is None else "the best"}
