"""From `ablate`'s options to its files."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from uniter.checkpoints.restore import RestoredModel, vocabulary_for
from uniter.config.commands import AblationOptions
from uniter.distributed.base import Engine
from uniter.evaluation.ablation.inputs import fields_of, read_phrases
from uniter.evaluation.ablation.report import write_ablation_report
from uniter.evaluation.ablation.scores import REGION_HEADS, Scores, score_phrases
from uniter.evaluation.ablation.tables import plots_of, tables_of
from uniter.evaluation.conditions import coverage, restore_seeds
from uniter.evaluation.groups import NO_GROUP, groups_of
from uniter.evaluation.inputs import open_images_for
from uniter.evaluation.seeds import training_of
from uniter.outputs import METRICS, PHRASES, REPORT, claim_folder, save_json, staged_text
from uniter.reports.pairs import check_image_dir
from uniter.reports.results import say_tables, write_results
from uniter.runtime.device import choose_compute
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loop import Loop
from uniter.terminal import say
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.datasets.pretraining.ablation import Phrases, WordAblation
from uniter_data.readers.options import ReadOptions

OVERLAP, MAX_OVERLAPS = 0.5, 50
_OWN_FIELDS = ("boxes", "tokens", "hidden_regions", "nll", "region", *REGION_HEADS)


def ablate(job: AblationOptions, options: ReadOptions, engine: Engine) -> None:
    """Every rank calls this, and rank 0 writes the results."""
    with engine.together():
        overlaps = list(dict.fromkeys(job.overlap or [OVERLAP]))
        if len(overlaps) > MAX_OVERLAPS or not all(0 <= share <= 1 for share in overlaps):
            raise InputError(f"Give --overlap up to {MAX_OVERLAPS} shares, each from 0 to 1.")
        check_image_dir(job.image_dir)
        compute = choose_compute(engine, job.precision)
        restored, *_ = models = restore_seeds(job.checkpoint, job.model_config)
        if not restored.sees_regions:
            raise InputError(
                f"{restored.path} was trained on text alone, so there is no image to hide. Use a "
                "checkpoint that was trained with mlm."
            )
        img_db, *_ = (open_images_for(each, job.img_db, job.region_options) for each in models)
        vocabulary = vocabulary_for(restored, job.tokenizer)
        phrases = read_phrases(job, options, img_db, vocabulary, is_quiet=not engine.is_main)
        plain = WordAblation(phrases, "none", OVERLAP)
        longest = np.argmax([len(example.input_ids) for example in phrases.examples])
        ModelLimits.of(restored.model).check_examples(plain, np.array([longest]), 0)
        region_losses, notes = _region_losses(restored, img_db)
        about = {"checkpoints": [str(each.path) for each in models]}
        about |= training_of([each.path for each in models])
        for each in models:
            each.model.to(compute.device)
    engine.on_main(lambda: claim_folder(job.output_dir, "ablate"))
    loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
    scores = score_phrases(phrases, models, overlaps, region_losses, vocabulary.unk, loop)
    notes += [*_notes_on_regions(scores), coverage(len(models), 0)]
    engine.on_main(lambda: _write(job, scores, about, notes))


def _region_losses(restored: RestoredModel, img_db: DetectFeatLmdb) -> tuple[list[str], list[str]]:
    """The losses of the trained region heads, and notes on those that cannot be had."""
    losses = [n for n, head in REGION_HEADS.items() if head not in restored.description.untrained]
    if not losses:
        return [], ["The model has no trained region head, so only words are predicted."]
    if "mrckl" in losses and img_db.widths[1] != restored.model.img_label_dim:
        note = f"{img_db.img_dir} lacks the model's soft labels, so its class head is not scored."
        return [name for name in losses if name != "mrckl"], [note]
    return losses, []


def _notes_on_regions(scores: Scores) -> Iterator[str]:
    phrases: Phrases = scores.phrases
    if phrases.grids:
        images = len(set(phrases.image_of.tolist()))
        whose = "" if len(phrases.grids) == images else f" of {len(phrases.grids):,} images"
        yield f"The regions{whose} are a grid, so overlap is a share of the smaller box."
    words = next(iter(scores.words.values()))
    if unmet := int((words["object"].hidden == 0).sum()):
        yield f"{unmet:,} phrases have no region over the overlap, so 'object' hides nothing there."
    if short := int((words["object"].hidden > words["elsewhere"].hidden).sum()):
        yield (
            f"For {short:,} phrases, too few other regions are left, so 'elsewhere' hides fewer. "
            "'object over elsewhere' leaves those phrases out."
        )


def _write(
    job: AblationOptions, scores: Scores, about: dict[str, Any], notes: Sequence[str]
) -> None:
    metrics = {"input": str(job.input), "img_db": str(job.img_db), **about, **_metrics(job, scores)}
    tables, plots, folder = tables_of(metrics), plots_of(metrics), job.output_dir
    # The metrics go first and come last, so they are there only beside a whole result.
    (folder / METRICS).unlink(missing_ok=True)
    with staged_text(folder / PHRASES) as file:
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        file.writelines(encode(line) + "\n" for line in _phrase_lines(scores))
    write_ablation_report(job, scores, tables, plots, notes)
    wrote = write_results(folder, "ablate", tables, plots, METRICS, PHRASES, REPORT)
    save_json(folder / METRICS, metrics)
    say_tables(tables)
    for note in (*notes, wrote):
        say(note)


def _metrics(job: AblationOptions, scores: Scores) -> dict[str, Any]:
    examples, overlap = scores.phrases.examples, next(iter(scores.words))
    every = np.arange(len(examples))
    metrics = {"overlap": overlap, **scores.word_metrics(overlap, every)}
    metrics |= scores.region_metrics(every)
    if len(scores.words) > 1:
        curve = ({"overlap": x, **scores.word_metrics(x, every)} for x in sorted(scores.words))
        metrics["overlaps"] = list(curve)
    for name in job.group_by:
        members = defaultdict(list)
        for index, example in enumerate(examples):
            for group in groups_of(fields_of(example.source, example.image), name):
                members[group].append(index)
        for group in sorted(members, key=lambda group: (group == NO_GROUP, -len(members[group]))):
            chosen = np.array(members[group])
            figures = scores.word_metrics(overlap, chosen) | scores.region_metrics(chosen)
            metrics.setdefault("groups", {}).setdefault(name, {})[group] = figures
    return metrics


def _phrase_lines(scores: Scores) -> Iterator[dict[str, Any]]:
    (overlap, words), *_ = scores.words.items()
    for index, example in enumerate(scores.phrases.examples):
        count = len(example.places)
        fields = fields_of(example.source, example.image).items()
        line: dict[str, Any] = {
            f"record_{name}" if name in _OWN_FIELDS else name: v for name, v in fields
        } | {
            "boxes": example.source.boxes.round(4).tolist(),
            "tokens": count,
            "hidden_regions": {
                name: np.flatnonzero(scores.phrases.hidden(index, name, overlap)).tolist()
                for name in ("object", "elsewhere")
            },
            "nll": {name: round(s.nll[:, index].mean() / count, 6) for name, s in words.items()},
        }
        for name, losses in scores.regions.items():
            line["region"] = example.best_region
            for loss, values in losses.items():
                line.setdefault(loss, {})[name] = round(values[:, index].mean(), 6)
        yield line
