"""The files of one checkpoint folder, and the checkpoints of a run."""

import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from uniter.checkpoints.checksums import CHECKSUMS, altered_file, drop_checksum, write_checksums
from uniter.checkpoints.head_names import as_stored
from uniter.errors import RunError
from uniter.privacy import public_name, public_settings
from uniter.terminal import warn
from uniter_data import InputError, RegionRule, Vocabulary
from uniter_data.errors import check_readable
from uniter_data.fit import UNKNOWN_WEIGHTS
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.ownership import TOKENIZER_FILES, FolderKind
from uniter_data.storage.staging import staged_file, staged_folder
from uniter_data.storage.versions import FORMAT_VERSION, check_format_version
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.weights import standalone_weights

CHECKPOINTS, RECORD, LOCK = "checkpoints", "run.json", ".lock"
DECAY_START = "decay_start"  # among the record's settings
CONFIG, WEIGHTS = "config.json", "model.safetensors"
OPTIMIZER, STATE = "optimizer.safetensors", "state.json"
EXTRACTOR, EXTRACTOR_LIST = "extractor", "extractor_files"  # an export's folder, and its key
TUNED = "tuned.json"  # head_settings that were chosen after the checkpoint was saved
_CHECKPOINT = FolderKind(
    "a checkpoint",
    rf"(model|optimizer)\.safetensors|(config|state|tuned)\.json|{CHECKSUMS}|{TOKENIZER_FILES}",
    stamped=CONFIG,
    required=WEIGHTS,
)
Change = str | dict[str, Any]  # a registered change's name, or a task with its head_settings


@dataclass
class Description:
    """All that is known of a model beside its weights. A bare .pt file leaves it empty."""

    config: UniterConfig | None = None
    vocabulary: Vocabulary | None = None
    extractor: dict[str, Any] | None = None  # how its photographs became regions
    region_rule: RegionRule | None = None
    untrained: list[str] = field(default_factory=list)  # parts that still have random weights
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's head_settings
    other_extractors: list[dict[str, Any]] = field(default_factory=list)  # that it also trained on
    knows_masks: bool | None = None  # whether it has learnt to fill a mask, if that is recorded
    model_changes: list[Change] | None = None  # None where that is not recorded
    widths: tuple[int, int] | None = None  # img_dim and img_label_dim
    trained_beside_adapters: list[str] | None = None  # under lora_rank, the other parameters

    @property
    def extractors(self) -> list[dict[str, Any]]:
        return [self.extractor, *self.other_extractors] if self.extractor else self.other_extractors

    def for_export(self) -> Self:
        """Return a copy that holds no local paths."""
        vocabulary = copy(self.vocabulary)
        if vocabulary and vocabulary.name:
            vocabulary.name = public_name(vocabulary.name)
        return replace(
            self,
            vocabulary=vocabulary,
            extractor=self.extractor and _public_extractor(self.extractor),
            other_extractors=list(map(_public_extractor, self.other_extractors)),
            tasks=public_settings(self.tasks),
            model_changes=public_settings(self.model_changes),
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        values = read_json_map(folder / CONFIG)
        check_format_version(values, folder)
        meta, rule = values.get("vocabulary"), values.get("region_rule")
        if (extractor := values.get("extractor")) and values.get(EXTRACTOR_LIST):
            extractor |= {"name": str(folder.absolute() / EXTRACTOR / extractor["name"])}
        tuned = read_json_map(folder / TUNED) if (folder / TUNED).is_file() else {}
        return cls(
            UniterConfig.from_json_file(folder / CONFIG),
            Vocabulary.from_meta(meta, folder / CONFIG, folder) if meta else None,
            extractor,
            RegionRule(**rule) if rule else None,
            values.get("untrained", []),
            {name: own | tuned.get(name, {}) for name, own in values.get("tasks", {}).items()},
            values.get("other_extractors", []),
            values.get("knows_masks"),
            values.get("model_changes"),
            (values["img_dim"], values["img_label_dim"]) if "img_label_dim" in values else None,
            values.get("trained_beside_adapters"),
        )

    def write(self, folder: Path, model: UniterForPretraining) -> None:
        values = {
            "format_version": FORMAT_VERSION,
            **model.config.to_dict(),
            "img_dim": model.img_dim,
            "img_label_dim": model.img_label_dim,
            "vocabulary": self.vocabulary and self.vocabulary.to_meta(),
            "extractor": self.extractor,
            "region_rule": self.region_rule and asdict(self.region_rule),
            "untrained": self.untrained,
            "tasks": self.tasks,
            "other_extractors": self.other_extractors,
            "knows_masks": self.knows_masks,
            "model_changes": self.model_changes,
        }
        if self.trained_beside_adapters is not None:
            values["trained_beside_adapters"] = self.trained_beside_adapters
        write_json(folder / CONFIG, values)
        if self.vocabulary is not None:
            self.vocabulary.save_tokenizer(folder)


def _public_extractor(extractor: dict[str, Any]) -> dict[str, Any]:
    """Drop a local extractor's path. The key `weights` then marks it as a local one."""
    if (name := public_name(extractor["name"])) == extractor["name"]:
        return extractor
    return {"weights": UNKNOWN_WEIGHTS} | extractor | {"name": name}


def write_checkpoint(
    folder: Path,
    model: UniterForPretraining,
    description: Description,
    optimizer: Mapping[str, Tensor],
    state: Mapping[str, Any],
    weights: Mapping[str, Tensor] | None = None,
) -> None:
    """`weights` are a copy of the model's, for a model that trains on meanwhile."""
    try:
        with staged_folder(folder, overwrite=True) as stage:
            save_file(
                as_stored(weights or standalone_weights(model)), stage / WEIGHTS, {"format": "pt"}
            )
            save_file(dict(optimizer), stage / OPTIMIZER)
            description.write(stage, model)
            sizes = {name: (stage / name).stat().st_size for name in (WEIGHTS, OPTIMIZER, CONFIG)}
            sizes |= {file.name: file.stat().st_size for file in stage.glob("tokenizer*")}
            write_json(stage / STATE, {"format_version": FORMAT_VERSION, **state, "files": sizes})
            write_checksums(stage, [*sizes, STATE])
            for name in (WEIGHTS, OPTIMIZER):  # safetensors makes its files private
                shutil.copymode(stage / CONFIG, stage / name)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"{folder} could not be saved ({error}). Earlier checkpoints are intact. Free some "
            "disk space or make it writable, and run the same command to continue from the newest."
        ) from None


def store_tuned_settings(folder: Path, task: str, settings: Mapping[str, Any]) -> None:
    """They have a file of their own, so that the checkpoint stays whole throughout."""
    with staged_file(folder / TUNED) as path:
        write_json(path, {task: settings})


def damage(folder: Path) -> str | None:
    """Why a checkpoint is not whole, if it is not. This reads all of it."""
    if problem := _missing_part(folder):
        return problem
    altered = altered_file(folder, STATE)
    return altered and f"{altered} does not match its checksum"


def _missing_part(folder: Path) -> str | None:
    check_readable(folder)  # what we may not read is not damaged
    check_readable(folder / STATE)
    try:
        sizes = dict(read_json_map(folder / STATE)["files"])
    except (InputError, KeyError, TypeError, ValueError):
        return f"{STATE} is missing or truncated"
    for name, size in sizes.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if (found := (folder / name).stat().st_size) != size:
            return f"{name} is truncated or altered: {found} of {size} bytes"
    return None


def checkpoints_of(run: Path) -> list[Path]:
    """Oldest first."""
    found = [p for p in (run / CHECKPOINTS).glob("step_*") if re.fullmatch(r"step_\d+", p.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def best_checkpoints(folders: Sequence[Path], key: str) -> list[Path]:
    """The best first, by the highest `score` or the lowest loss, and the earlier of equals.

    Only those compete that were validated on the same data as the newest. `folders`: oldest first.
    """
    values, since = {}, 0
    for folder in folders:
        with suppress(InputError):  # a damaged state has none
            state = read_json_map(folder / STATE)
            since = state.get("validated_since", 0)
            if isinstance(value := state.get(key), int | float):
                values[folder] = value
    current = (folder for folder in values if step_of(folder) > since)
    return sorted(current, key=values.__getitem__, reverse=key == "score")


def prune(
    run: Path, keep: int, kept_step: int | None = None, keep_every: int | None = None
) -> None:
    """Remove all but the newest `keep` whole checkpoints, the best, and that of `kept_step`.

    One whose step is a multiple of `keep_every` loses only the optimizer's state.
    """
    whole = [folder for folder in checkpoints_of(run) if _missing_part(folder) is None]
    best = next(iter(best_checkpoints(whole, "score") or best_checkpoints(whole, "val_loss")), None)
    for folder in whole[:-keep] if keep > 0 else []:
        if folder == best or step_of(folder) == kept_step:
            continue
        if keep_every and step_of(folder) % keep_every == 0:
            drop_checksum(folder, OPTIMIZER)
            (folder / OPTIMIZER).unlink()
        elif stranger := _CHECKPOINT.stranger_in(folder):
            warn(f"{folder} is kept, as it holds {stranger.name}. Move that out to have it pruned.")
        else:
            # Renamed first, so that a kill never leaves half a checkpoint under its own name.
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.removed")))
