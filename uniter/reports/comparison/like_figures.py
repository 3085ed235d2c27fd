"""Two runs' figures of one name share a column only if they measure the same thing."""

from collections.abc import Sequence
from typing import Any

from toolz import unique

from uniter.config.masking import masking_keys
from uniter.runs import RunSummary
from uniter.tasks.registry import is_registered, task_class

Yardstick = dict[str, Any]  # what a figure depends on, beside the model


def column_names(runs: Sequence[RunSummary]) -> list[dict[str, str]]:
    """For each run, map `split/dataset/task` to a column name that shows what differs."""
    by_digest = all(run.validation.texts or not run.config["val_datasets"] for run in runs)
    yardsticks = [_yardsticks(run, by_digest) for run in runs]
    names: list[dict[str, str]] = [{} for _ in runs]
    for prefix in unique(prefix for of_run in yardsticks for prefix in of_run):
        users = [(n, of_run[prefix]) for n, of_run in enumerate(yardsticks) if prefix in of_run]
        first = users[0][1]
        differing = [key for key in first if any(each[key] != first[key] for _, each in users)]
        data = list(unique(each["data"] for _, each in users))
        for number, each in users:
            shown = each | {"data": data.index(each["data"]) + 1}
            marks = ", ".join(f"{key} {shown[key]}" for key in differing)
            names[number][prefix] = f"{prefix} ({marks})" if marks else prefix
    return names


def _yardsticks(run: RunSummary, by_digest: bool) -> dict[str, Yardstick]:
    """Return what each figure depends on. Older runs lack digests, so paths name their data."""
    found = (
        {"test": {"data": run.config.get("test_txt_db")}} if run.config.get("test_txt_db") else {}
    )
    for split in ("train", "val"):
        for dataset in run.config[f"{split}_datasets"]:
            for task in dataset["tasks"]:
                name = f"{dataset['name']}/{task}"
                yardstick: Yardstick = {"data": None}
                if split == "val":
                    yardstick["data"] = (
                        run.validation.texts[name] if by_digest else str(dataset["db"])
                    )
                options = dataset.get("options", {})
                values = dict(run.config)
                if split == "val":
                    values |= {n[4:]: v for n, v in run.config.items() if n.startswith("val_")}
                values |= vars(masking_keys(run.config, options, split == "train"))
                for key in task_class(task).traits.loss_keys if is_registered(task) else ():
                    yardstick[key] = values[key]
                found[f"{split}/{name}"] = yardstick
    return found
