"""The hooks with which a task shapes the files of `predict`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from uniter.tasks.downstream.report_hooks import Outputs

Stage = Callable[[str], Path]  # where to write the output file of that name


class SubmissionHooks:
    """A part of DownstreamTask. Without `submission`, `predict` writes predictions.jsonl."""

    submission: ClassVar[str] = ""  # the file that `write_submission` writes

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        """One example's line of predictions.jsonl, from its row of each output."""
        return {name: value.tolist() for name, value in output.items()}

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        """Write the file `submission`, from all examples' outputs in input order."""
        raise NotImplementedError


def as_cell(value: Any) -> Any:
    """No text may pass for a spreadsheet's formula."""
    is_formula = isinstance(value, str) and re.match(r"(?!-[\d.]+\Z)\s*[-+=@]", value)
    return f"'{value}" if is_formula else value
