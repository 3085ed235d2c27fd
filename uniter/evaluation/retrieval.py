"""`eval-retrieval`: recalls among the first images of a database."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from uniter.checkpoints.restore import RestoredModel, restore_model
from uniter.config.commands import RERANKED, RetrievalOptions
from uniter.distributed.base import Engine
from uniter.errors import RunError
from uniter.evaluation.candidates import ITC, best_candidates, reranked, similarities
from uniter.evaluation.inputs import open_images_for, open_text_for
from uniter.evaluation.seeds import training_of
from uniter.outputs import METRICS, claim_folder, save_json
from uniter.reports.tables import ResultTable
from uniter.runtime.device import choose_compute
from uniter.runtime.loop import EvalJob, Loop
from uniter.tasks.downstream.base import read_outputs
from uniter.tasks.downstream.retrieval import RECALL_AT, rivals
from uniter.terminal import say, say_table
from uniter_data import InputError, ItmValDataset
from uniter_data.datasets.downstream.retrieval import ImagesWithCaptions
from uniter_model import UniterForPretraining
from uniter_model.contrast import ContrastHead

_DIRECTIONS = {"image_retrieval": "find the image", "text_retrieval": "find a caption"}
_ALL_PAIRS = -1
_IMAGES_AT_ONCE = 16  # for each rank, between steps of the progress bar


def evaluate_retrieval(job: RetrievalOptions, engine: Engine) -> None:
    """Every rank calls this, and rank 0 writes the results."""
    with engine.together():
        compute = choose_compute(engine, job.precision)
        restored = restore_model(job.checkpoint, job.model_config)
        rerank = _reranked_count(restored, job.rerank)
        task = restored.predicting_task("retrieval") if rerank else None
        img_db = open_images_for(restored, job.img_db, job.region_options)
        txt_db = open_text_for(restored, job.txt_db)
        keys, image_of = txt_db.image_index
        txt_db.keep(image_of < job.max_images)
        gallery = ItmValDataset(txt_db, img_db, job.max_images)
    engine.on_main(lambda: claim_folder(job.output_dir, "eval-retrieval"))

    loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
    model = restored.model.to(compute.device)
    match = partial(_match_scores, task, model, gallery, loop)
    # By the axis that is searched: a caption's ranking of the images, and an image's of captions.
    if ITC not in restored.tasks:
        rankings = [match(None)] * 2
    else:
        rankings = [cosines := similarities(model, gallery, loop)] * 2
        if rerank and np.isfinite(cosines).all():
            count = max(cosines.shape) if rerank == _ALL_PAIRS else rerank
            chosen = [best_candidates(cosines, count, axis) for axis in (0, 1)]
            # Both are logits. Alone, a head that is weaker than the vectors would undo their work.
            scale = cast(ContrastHead, model.task_heads[ITC]).scale.item()
            scores = match(chosen[0] | chosen[1]) + scale * cosines
            rankings = [reranked(cosines, scores, is_chosen) for is_chosen in chosen]
    with engine.together():
        if not all(np.isfinite(ranking).all() for ranking in rankings):
            raise RunError(
                "Some scores are not finite. Run `uniter check`, or use --precision fp32."
            )
    is_own = gallery.place_of == np.arange(len(gallery.all_img_ids))[:, None]
    metrics: dict[str, Any] = {"images": len(is_own), "captions": len(txt_db), "rerank": rerank}
    for axis, (name, ranking) in enumerate(zip(_DIRECTIONS, rankings)):
        ahead = rivals(ranking, is_own)[axis]
        metrics[name] = {f"r{k}": float((ahead < k).mean()) for k in RECALL_AT}
    metrics |= {
        "checkpoint": str(restored.path),
        **job.data_names(),
        **training_of([restored.path]),
    }
    engine.on_main(lambda: _report(job, metrics, len(keys)))


def _reranked_count(restored: RestoredModel, asked: int | None) -> int:
    """Without the vectors of itc, all pairs are scored. Without a matching head, none are."""
    if asked is not None and asked < _ALL_PAIRS:
        raise InputError(f"--rerank is {asked}. Give a count, 0 for none, or -1 for all pairs.")
    if ITC not in restored.tasks and asked not in (None, _ALL_PAIRS):
        raise InputError(f"--rerank needs the vectors of itc, which {restored.path} lacks.")
    matches = "retrieval" in restored.tasks or "itm_output" not in restored.description.untrained
    if asked is None:
        # A head that the last run did not train no longer fits the encoder.
        is_current = not restored.tasks.keys().isdisjoint(("itm", "retrieval"))
        asked = (RERANKED if is_current else 0) if ITC in restored.tasks else _ALL_PAIRS
    if asked and not matches:
        restored.require("itm_output", "Use a checkpoint that was trained with the task itm.")
    return asked


def _match_scores(
    task: Any,
    model: UniterForPretraining,
    gallery: ItmValDataset,
    loop: Loop,
    is_chosen: np.ndarray | None,
) -> np.ndarray:
    """The matching head's scores (images, captions), of all pairs or of the chosen ones."""
    task.config = replace(task.config, val_batch_size=loop.budget)
    work = EvalJob(ImagesWithCaptions(gallery, is_chosen), model, partial(read_outputs, task))
    chunks = loop.chunks([work], _IMAGES_AT_ONCE * loop.engine.world_size, title="images")
    return np.concatenate([results.arrays()["scores"] for (results,) in chunks])


def _report(job: RetrievalOptions, metrics: dict[str, Any], all_images: int) -> None:
    save_json(job.output_dir / METRICS, metrics)
    say(f"{metrics['images']:,} of {all_images:,} images, with {metrics['captions']:,} captions")
    if (count := metrics["rerank"]) != _ALL_PAIRS:
        then = f", and the best {count:,} with the matching head too" if count else " alone"
        say(f"Ranked by the vectors of itc{then}.")
    table = ResultTable(
        ["", *(f"recall at {k}" for k in RECALL_AT)],
        [
            [title, *(f"{r:.1%}" for r in metrics[name].values())]
            for name, title in _DIRECTIONS.items()
        ],
        [{"direction": name, **metrics[name]} for name in _DIRECTIONS],
    )
    table.write(job.output_dir, "eval-retrieval")
    say_table(table.header, table.rows)
