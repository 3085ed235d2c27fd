"""VQA fine-tuning and the full retrieval matrix, with `small`, against the peer."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.data import FEATURE_WIDTH, VOCABULARY, databases
from benchmarks.measure import Setting, in_own_process, interleaved, memory_mb, ratio
from benchmarks.peer import Peer, PeerTrainer
from benchmarks.peer_process import PeerProcess
from benchmarks.training import Ours, compare, timed
from uniter.config.files import read_model_config
from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.runtime.device import Compute, choose_compute
from uniter.runtime.loader import to_device
from uniter.runtime.loop import EvalJob, Loop
from uniter.tasks import Source
from uniter.tasks.downstream.retrieval import RetrievalTask
from uniter.tasks.downstream.vqa import UNITERS_ANSWERS
from uniter.tasks.totals import read_for_validation, sum_up_validation
from uniter.training.finetune import load_finetuning_config
from uniter_data import (
    Batch,
    ImageLmdbGroup,
    ItmEvalDataset,
    TxtTokLmdb,
    TxtTokLmdbWriter,
    vqa_collate,
)
from uniter_data.batching.padding import PaddedBatch
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.backbone import Pooler
from uniter_model.heads import AnswerHead
from uniter_model.losses import answer_losses

BUDGET, PEERS_ROWS = 10240, 400  # the peer's is UNITER's inf_minibatch_size


class PooledPeer(Peer):
    def __init__(self, config: UniterConfig, img_dim: int) -> None:
        super().__init__(config, img_dim)
        self.pooler, self.rank_output = Pooler(config), nn.Linear(config.hidden_size, 1)
        self.vqa_output = AnswerHead(config.hidden_size, UNITERS_ANSWERS)

    def forward(self, batch: PaddedBatch) -> Tensor:
        scores = self.vqa_output(self.pooler(self.hidden(batch)))
        return answer_losses(scores, batch["targets"]).sum(1).mean()

    @torch.no_grad()
    def rank(self, batch: Batch) -> Tensor:
        return self.rank_output(self.pooler(self.hidden(batch)))


def vqa(setting: Setting) -> list[str]:
    """As for `small`: our time includes loading, and the peer's batches lie ready."""
    captions, img_db = databases(setting)
    texts, generator = TxtTokLmdb(captions, -1), np.random.default_rng(0)
    with TxtTokLmdbWriter(setting.folder / "questions", VOCABULARY) as writer:
        for id_ in texts.caption_ids:
            labels = generator.choice(UNITERS_ANSWERS, 2, replace=False).tolist()
            writer.add(id_, **texts[id_], target={"labels": labels, "scores": [1.0, 0.3]})
    keys = {"task": "vqa", "output_dir": "unused", "model_config": "small", "n_workers": 0}
    keys["num_train_steps"] = 1000
    data = {"train_txt_db": str(setting.folder / "questions"), "train_img_db": str(img_db)}
    with PeerProcess() as apart:
        ours = Ours(load_finetuning_config(None, keys | data), collate=vqa_collate)
        sizes = ours.trainer.model.config, FEATURE_WIDTH, ours.trainer.compute, False, PooledPeer
        apart.build(*sizes)
        peers = {
            "the peer": apart.seconds_to_train,
            "the peer when it is given our allocator settings": timed(PeerTrainer(*sizes)),
        }
        return compare(ours, peers, updates=1, warm_ups=2, repeats=setting.repeats)


def _our_matrix(
    config: UniterConfig, source: Source, compute: Compute
) -> "partial[dict[str, float]]":
    task = RetrievalTask(
        "retrieval", TrainingConfig(output_dir="", model_config="", train_datasets=[])
    )
    model = UniterForPretraining(config, FEATURE_WIDTH)
    model.task_heads[task.name] = task.build_head(config)
    return partial(_recalls, task, model.to(compute.device).eval(), source, compute)


def _recalls(
    task: RetrievalTask, model: UniterForPretraining, source: Source, compute: Compute
) -> dict[str, float]:
    reading = EvalJob(task.dataset(source), model, partial(read_for_validation, task))
    (results,) = Loop(Engine(), compute, BUDGET).whole([reading])
    return sum_up_validation(task, results).means()


def _source(txt_db: Path, img_db: Path) -> Source:
    return Source(txt_db, img_db, False, -1, ImageLmdbGroup(), predicting=True)


def retrieval(setting: Setting) -> list[str]:
    """Both include loading. The peer's rows are sorted by their regions, as UNITER's are."""
    compute, config = choose_compute(Engine()), read_model_config("small")
    images = 400 if setting.is_gpu else 4 if setting.rehearses else 30
    source = _source(*databases(setting, images))
    peer = PooledPeer(config, FEATURE_WIDTH).to(compute.device).eval()
    padded = ItmEvalDataset(source.txt_db, source.img_db, PEERS_ROWS)
    padded.listed_images = padded.region_counts.argsort()

    def theirs() -> None:
        for batch in (batch for index in range(len(padded)) for batch in padded[index]):
            with compute.autocast():
                peer.rank(to_device(batch, compute.device)).cpu()

    times = interleaved(
        {"ours": _our_matrix(config, source, compute), "peer": theirs}, setting.repeats
    )
    size = f"{len(padded):,} captions by {images} images"
    return [f"small on {compute}, {size}: {ratio(times['peer'], times['ours'])} the peer"]


def retrieval_memory(setting: Setting) -> list[str]:
    """With a model so small that the matrix is all that grows."""
    peaks = {
        images: in_own_process(_peak, setting, *databases(setting, images))
        for images in (250, 500, 1000)
    }
    return [f"{5 * images**2:,} pairs: {peak:,.0f} MB" for images, peak in peaks.items()]


def _peak(setting: Setting, txt_db: Path, img_db: Path) -> float:
    config = UniterConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    _our_matrix(config, _source(txt_db, img_db), choose_compute(Engine()))()
    return memory_mb("VmHWM") - memory_mb("RssFile")  # the database's pages are the system's
