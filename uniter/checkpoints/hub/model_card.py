"""The README.md of an exported model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from uniter.checkpoints.folder import CHECKPOINTS, RECORD, STATE
from uniter.checkpoints.hub.contents import Contents
from uniter.checkpoints.restore import RestoredModel
from uniter.checkpoints.run_log import named_numbers
from uniter.privacy import public_name, without_folders
from uniter.runs import Run
from uniter.terminal import printable
from uniter_data.datasets.downstream.prompt_template import columns_of
from uniter_data.storage.json_files import read_json_map


def model_card(
    restored: RestoredModel,
    name: str,
    contents: Contents,
    processor: Mapping[str, Any],
    with_onnx: bool,
) -> str:
    """`processor` has the settings of the export's processor."""
    environment = Environment(
        loader=PackageLoader("uniter.checkpoints.hub", ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _as_text, "public": public_name, "literal": _as_literal}
    return environment.get_template("model_card.md").render(
        name=name,
        classifier=contents.classifier,
        processor=processor,
        prompt_columns=columns_of(processor["prompt"] or ""),
        with_onnx=with_onnx,
        model=restored.model,
        parameters=sum(parameter.numel() for parameter in restored.model.parameters()),
        description=restored.description,
        sees_regions=restored.sees_regions,
        training=_training(restored.path.resolve()),
    )


def _training(checkpoint: Path) -> dict[str, Any] | None:
    """Known only for a checkpoint that lies in its run."""
    checkpoint = checkpoint.parent if checkpoint.is_file() else checkpoint
    if checkpoint.parent.name != CHECKPOINTS or not (checkpoint.parents[1] / RECORD).is_file():
        return None
    run, step = Run(checkpoint.parents[1]), read_json_map(checkpoint / STATE)["step"]
    if not checkpoint.name.endswith(f"_{step}"):  # set aside, and the log is no longer about it
        return None
    lines = [
        line for line in run.current_history if line["split"] == "val" and line["step"] <= step
    ]
    return {
        "config": run.config,
        "step": step,
        "validated_at": lines[-1]["step"] if lines else None,
        "metrics": {name: v for line in lines for name, v in named_numbers(line).items()},
    }


def _as_literal(value: object) -> str:
    """As Python, which cannot end its block of code."""
    return ascii(value).replace("`", r"\x60")


def _as_text(value: object) -> str:
    """Neither Markdown nor HTML."""
    return re.sub(
        r"[][\\`*_<>|&!#~$]", r"\\\g<0>", " ".join(printable(without_folders(str(value))).split())
    )
