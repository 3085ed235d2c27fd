"""`eval-retrieval`: rank every caption against every image with the ITM head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from uniter.checkpoints.restore import restore_model
from uniter.engines.base import Engine
from uniter.errors import RunError
from uniter.evaluation.inputs import (
    EvaluationJob,
    open_images_for,
    open_text_for,
    prepare_output_dir,
)
from uniter.execution.device import choose_compute
from uniter.execution.limits import check_budget
from uniter.execution.loop import Loop, Reading
from uniter.tasks.downstream.retrieval import RECALL_AT, rivals
from uniter.terminal import say, say_table, warn
from uniter_data import Batch, DetectFeatTxtTokDataset, Row, RowDataset
from uniter_data.datasets.downstream.items import CLS_ONLY
from uniter_data.storage.json_files import write_json
from uniter_data.storage.staging import staged_file
from uniter_model import UniterForPretraining
from uniter_model.objectives import match_scores


@dataclass(kw_only=True)
class RetrievalJob(EvaluationJob):
    max_images: int = 1000


class _Pairs(RowDataset):
    """The first images, each with all of their captions: index = image × captions + caption."""

    def __init__(self, dataset: DetectFeatTxtTokDataset, max_images: int) -> None:
        self.dataset, self.images = dataset, min(max_images, len(dataset.image_keys))
        self.captions = np.flatnonzero(dataset.image_of < self.images)
        self.text_lens = dataset.txt_db.caption_lens[self.captions] + 2

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        images, captions = np.divmod(indices, len(self.captions))
        regions = {image: self.dataset.image(image) for image in set(images.tolist())}
        return [
            Row(self.dataset.framed(self.dataset.tokens(caption)), regions[image], CLS_ONLY)
            for image, caption in zip(images.tolist(), self.captions[captions].tolist())
        ]

    def describe(self, index: int) -> str:
        return self.dataset.describe(self.captions[index % len(self.captions)])

    def __len__(self) -> int:
        return self.images * len(self.captions)

    def size_reader(self, seed: int) -> Callable[[int, int], np.ndarray]:
        def sizes(first: int, end: int) -> np.ndarray:
            images, captions = np.divmod(np.arange(first, min(end, len(self))), len(self.captions))
            return self.text_lens[captions] + self.dataset.region_counts[images]

        return sizes


def _read_margins(model: UniterForPretraining, batch: Batch) -> dict[str, np.ndarray]:
    logits, _ = match_scores(model, batch)
    return {"margin": (logits[:, 1] - logits[:, 0]).cpu().numpy()}


def evaluate_retrieval(job: RetrievalJob, engine: Engine | None = None) -> dict[str, Any]:
    """Every rank calls this, and gets what metrics.json holds."""
    engine = engine or Engine()
    with engine.together():
        compute = choose_compute(engine, job.precision)
        restored = restore_model(job.checkpoint, job.model_config)
        restored.require("itm_output", "Use a checkpoint that was trained with the task itm.")
        if "retrieval" in restored.tasks and engine.is_main:
            warn("This uses the pretraining head. For the fine-tuned one, run `uniter predict`.")
        assert job.img_db is not None
        img_db = open_images_for(restored, job.img_db, job.region_options)
        dataset = DetectFeatTxtTokDataset(open_text_for(restored, job.txt_db), img_db)
        pairs = _Pairs(dataset, job.max_images)
        longest = pairs.text_lens + dataset.region_counts[: pairs.images].max()
        check_budget(pairs, longest, job.batch_size, "--batch_size")
    engine.on_main(lambda: prepare_output_dir(job.output_dir))

    loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
    reading = Reading(pairs, restored.model.to(compute.device), _read_margins)
    # Whole images at a time, so that a batch holds each one's regions once.
    chunks = loop.chunks([reading], engine.world_size * len(pairs.captions), title="pairs")
    margins = [results.arrays()["margin"] for (results,) in chunks]
    scores = np.concatenate(margins).reshape(pairs.images, -1)
    with engine.together():
        if not np.isfinite(scores).all():
            raise RunError(
                "Some scores are not finite. Run `uniter check`, or use --precision fp32."
            )
    metrics = recalls(scores, dataset.image_of[pairs.captions])
    engine.on_main(lambda: _report(job, metrics, len(dataset.image_keys)))
    return metrics


def recalls(scores: np.ndarray, image_of: np.ndarray) -> dict[str, Any]:
    """scores: (images, captions). image_of: (captions,). A tie counts against the model."""
    is_own = image_of == np.arange(len(scores))[:, None]
    ahead_of = dict(zip(("image_retrieval", "text_retrieval"), rivals(scores, is_own)))
    return {"images": len(scores), "captions": len(image_of)} | {
        name: {f"r{k}": float((ahead < k).mean()) for k in RECALL_AT}
        for name, ahead in ahead_of.items()
    }


def _report(job: RetrievalJob, metrics: dict[str, Any], all_images: int) -> None:
    with staged_file(job.output_dir / "metrics.json") as path:
        write_json(path, metrics)
    say(f"{metrics['images']:,} of {all_images:,} images, with {metrics['captions']:,} captions")
    titles = {"image_retrieval": "find the image", "text_retrieval": "find a caption"}
    say_table(
        ["", *(f"recall at {k}" for k in RECALL_AT)],
        [[title, *(f"{r:.1%}" for r in metrics[name].values())] for name, title in titles.items()],
    )
