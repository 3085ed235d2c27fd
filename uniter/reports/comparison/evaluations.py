"""Reading evaluations' folders for `compare`, and pooling those that differ only in seed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from toolz import groupby, isdistinct, merge, unique

from uniter.evaluation.ablation.scores import REGION_HEADS
from uniter.evaluation.bootstrap import BITS_IN_A_NAT
from uniter.outputs import METRICS, PHRASES, TOKENS, maker_of
from uniter.paths import short_names
from uniter.reports.comparison.differences import Compared, Figure
from uniter.reports.plots import Line, Plot
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map

Metrics = Mapping[str, Any]
STEP, _CONTROLLED = "step", "object over elsewhere (bits)"
# One model gives other figures under each of these. The values are for a file that lacks the key.
_WAYS_OF_ASKING = {
    "prompt": None,
    "label_words": None,
    "labels": None,
    "tuned_thresholds": None,
    "rerank": -1,
}
Scores = dict[str, tuple[float, float]]  # by figure: a count, and a mean over so many


def is_evaluation(folder: Path) -> bool:
    return (folder / METRICS).is_file() and maker_of(folder / METRICS) is not None


@dataclass
class _Evaluation:
    name: str
    recipe: list[Any] | None = None  # evaluations are pooled only if this is the same
    seeds: Sequence[int] = ()
    # By each figure's name and by what it was measured on.
    figures: dict[tuple[str, str], Figure] = field(default_factory=dict)
    curves: dict[tuple[str, str], dict[int, np.ndarray]] = field(default_factory=dict)  # by step
    data_names: dict[str, str] = field(default_factory=dict)  # by what a figure was measured on

    def note_training(self, metrics: Metrics, control: Metrics | None = None) -> None:
        self.seeds = metrics.get("seeds", ())
        if "recipe" in metrics:
            images = Path(metrics.get("img_db") or "").name
            of_control = control and control.get("recipe", control.get("checkpoints"))
            asking = [metrics.get(key, default) for key, default in _WAYS_OF_ASKING.items()]
            self.recipe = [metrics["recipe"], images, of_control, asking]
        if metrics.get(STEP) is not None:
            self.figures[STEP, ""] = Figure(np.array([metrics[STEP]], float), is_subtracted=False)


def compared_evaluations(folders: Sequence[Path]) -> tuple[list[Compared], list[Plot]]:
    """The groups, and the curves of those that were scored at every checkpoint."""
    folders = list(unique(folders, key=Path.resolve))
    evaluations = list(map(_read, folders, short_names(folders)))
    keys = list(unique(key for each in evaluations for key in each.figures))
    names: dict[tuple[str, str], str] = {}
    data_names = merge(each.data_names for each in evaluations)
    for name, own in groupby(0, keys).items():
        marks = [data_names.get(measured_on) for _, measured_on in own]
        if not (all(marks) and isdistinct(marks)):
            marks = [f"data {number}" for number in range(1, len(own) + 1)]
        names |= {key: f"{name} ({mark})" if own[1:] else name for key, mark in zip(own, marks)}
    groups, lines = [], defaultdict(list)
    for style, members in enumerate(_seeds_together(evaluations)):
        figures = {
            names[key]: _pooled([m.figures[key] for m in members]) for key in members[0].figures
        }
        seeds = [seed for member in members for seed in member.seeds]
        groups.append(Compared(", ".join(member.name for member in members), seeds, figures))
        for key in members[0].curves:
            curves = [member.curves.get(key, {}) for member in members]
            steps = sorted(set.intersection(*map(set, curves)))
            runs = (np.concatenate([curve[step] for curve in curves]) for step in steps)
            points = (
                (step, each.mean(), each.min(), each.max()) for step, each in zip(steps, runs)
            )
            lines[key].append(Line.through(groups[-1].name, points))
            lines[key][-1].style = style
    return groups, [Plot("", "update", names[key], lines[key]) for key in keys if key in lines]


def _seeds_together(evaluations: Sequence[_Evaluation]) -> list[list[_Evaluation]]:
    groups: list[list[_Evaluation]] = []
    for each in evaluations:
        for group in groups:
            is_alike = (
                each.recipe == group[0].recipe and each.figures.keys() == group[0].figures.keys()
            )
            if each.recipe and is_alike and all(set(each.seeds).isdisjoint(m.seeds) for m in group):
                group.append(each)
                break
        else:
            groups.append([each])
    return groups


def _pooled(figures: Sequence[Figure]) -> Figure:
    by_run = np.concatenate([figure.by_run for figure in figures])
    if figures[0].by_image is None:
        return replace(figures[0], by_run=by_run)
    weights = [len(figure.by_run) for figure in figures]
    by_image = np.average(np.array([figure.by_image for figure in figures]), 0, weights)
    reference = float(np.average([figure.reference for figure in figures], 0, weights))
    return replace(figures[0], by_run=by_run, by_image=by_image, reference=reference)


def _read(folder: Path, name: str) -> _Evaluation:
    command, metrics = maker_of(folder / METRICS), read_json_map(folder / METRICS)
    evaluation = _Evaluation(name)
    evaluation.note_training(metrics, metrics.get("conditions", {}).get("control"))
    try:
        if command == "ablate":
            evaluation.figures |= _ablation_figures(folder, metrics)
        elif command == "eval-mlm":
            _read_masked_words(evaluation, folder, metrics)
        else:
            parts = metrics.get("conditions") or {
                n: metrics[n] for n in metrics if "_retrieval" in n
            }
            data = str([metrics.get(key) for key in ("txt_db", "input", "examples", "images")])
            evaluation.figures |= {
                (f"{part}/{metric}", data): Figure(np.array([value]))
                for part, figures in parts.items()
                for metric, value in figures.items()
                if isinstance(value, int | float)
            }
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder} is not a whole evaluation ({error!r}). Run it again.") from None
    return evaluation


def _read_masked_words(evaluation: _Evaluation, folder: Path, metrics: Metrics) -> None:
    """A series stands for its last step."""
    listed = metrics.get("evaluations", [{"data": "", "step": None, "conditions": metrics}])
    for data, series in groupby("data", listed).items():
        last = series[-1]["conditions"]
        first = next(iter(last.values()))
        evaluation.note_training(first, last.get("control"))
        file, setting = (
            folder / series[-1].get("folder", "") / TOKENS,
            first.get("whole_words", False),
        )
        sums, digest = _by_image(file, ("id", "image", "token_id"), setting, _token_scores)
        evaluation.data_names[digest] = data or Path(first.get("txt_db", "")).name
        for name, by_run in _by_run(last).items():
            figure = evaluation.figures[name, digest] = Figure(by_run, *sums[name])
            if name.startswith("control/"):
                figure.is_subtracted, figure.reference = "gain" in name, last["control"]["nll"]
            if len(series) > 1:
                at_steps = ((each["step"], _by_run(each["conditions"])) for each in series)
                curve = {step: found[name] for step, found in at_steps if name in found}
                evaluation.curves[name, digest] = curve


def _token_scores(line: Metrics) -> Scores:
    return {name: (1, value) for name, value in _with_gains(line["nll"]).items()}


def _ablation_figures(folder: Path, metrics: Metrics) -> dict[tuple[str, str], Figure]:
    identity = ("image", "text", "phrase", "start", "tokens", "boxes")
    sums, digest = _by_image(folder / PHRASES, identity, metrics["overlap"], _phrase_scores)
    by_run = _by_run(metrics["words"])
    if controlled := metrics.get("object_over_elsewhere"):
        by_run[_CONTROLLED] = np.array(controlled["by_run"])
    for name, figures in metrics.get("regions", {}).items():
        losses = filter(figures.__contains__, REGION_HEADS)
        by_run |= {f"regions/{name}/{loss}": np.array(figures[f"{loss}_by_run"]) for loss in losses}
    # Other regions leave the control other phrases, and are predicted with other losses.
    hidden = [figures["hidden_regions"] for figures in metrics["words"].values()]
    of_regions = f"{digest} {Path(metrics['img_db']).name} {hidden}"
    return {
        (name, of_regions if name.startswith(("regions/", _CONTROLLED)) else digest): Figure(
            runs, *sums[name]
        )
        for name, runs in by_run.items()
    }


def _phrase_scores(line: Metrics) -> Scores:
    tokens, nll, hidden = line["tokens"], line["nll"], line["hidden_regions"]
    scores = {name: (tokens, value) for name, value in _with_gains(nll).items()}
    if len(hidden["object"]) == len(hidden["elsewhere"]):
        scores[_CONTROLLED] = tokens, (nll["object"] - nll["elsewhere"]) * BITS_IN_A_NAT
    for loss in REGION_HEADS:
        scores |= {f"regions/{name}/{loss}": (1, v) for name, v in line.get(loss, {}).items()}
    return scores


def _by_run(conditions: Metrics) -> dict[str, np.ndarray]:
    nll = {name: np.array(f.get("nll_by_run", [f["nll"]])) for name, f in conditions.items()}
    if "control" not in nll:
        return _with_gains(nll)
    # A control's seeds have nothing to do with the model's, so each run meets their mean.
    figures = _with_gains(nll | {"control": nll["control"].mean(keepdims=True)})
    return figures | {"control/nll": nll["control"]}


def _with_gains(nll: Mapping[str, Any]) -> dict[str, Any]:
    """Name each condition's loss, and add its excess in bits over that with the whole image."""
    (first, own), *others = nll.items()
    word = {"image": "gain", "none": "cost"}.get(first)
    excess = {f"{name}/{word} (bits)": (v - own) * BITS_IN_A_NAT for name, v in others if word}
    return {f"{name}/nll": values for name, values in nll.items()} | excess


def _by_image(
    file: Path, identity: Sequence[str], setting: Any, scores_of: Callable[[Metrics], Scores]
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], str]:
    """Each figure's sums and counts by image, and a digest of what the file's lines are about."""
    digest = hashlib.sha256(str(setting).encode())
    totals: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    with file.open(encoding="utf-8") as opened:
        for line in map(json.loads, opened):
            digest.update(ascii(list(map(line.get, identity))).encode())
            image = str(line.get("image", line.get("id")))
            for name, (count, mean) in scores_of(line).items():
                totals[name][image][0] += count * mean
                totals[name][image][1] += count
    columns = {name: np.array(list(own.values())).T for name, own in totals.items()}
    return {name: (own[0], own[1]) for name, own in columns.items()}, digest.hexdigest()
