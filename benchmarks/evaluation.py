"""`eval-mlm` with the image, against the peer on padded batches. Both include loading."""

import os
from pathlib import Path

import numpy as np

from benchmarks.data import FEATURE_WIDTH, databases
from benchmarks.measure import Setting, interleaved, ratio
from benchmarks.peer import Peer
from uniter.config.files import read_model_config
from uniter.distributed.base import Engine
from uniter.evaluation.conditions import Condition
from uniter.evaluation.token_scores import score_chunks
from uniter.runtime.device import choose_compute
from uniter.runtime.loader import to_device
from uniter.runtime.loop import Loop
from uniter_data import DetectFeatLmdb, MlmEvalDataset, TxtTokLmdb, mlm_eval_collate
from uniter_data.batching.plan import plan_in_order
from uniter_model import UniterForPretraining
from uniter_model.kernels.choice import VARIABLE, triton_unsupported_reason

BUDGET = 10240


def run(setting: Setting) -> list[str]:
    compute, config = choose_compute(Engine()), read_model_config("small")
    if setting.is_gpu and not triton_unsupported_reason(compute.device):
        os.environ.setdefault(VARIABLE, "triton")
    images, workers = (400, 8) if setting.is_gpu else (2 if setting.rehearses else 20, 0)
    txt_path, img_path = databases(setting, images)
    dataset = MlmEvalDataset(TxtTokLmdb(txt_path, -1), DetectFeatLmdb(img_path))
    model = UniterForPretraining(config, FEATURE_WIDTH).to(compute.device).eval()
    peer = Peer(config, FEATURE_WIDTH).to(compute.device).eval()

    def ours() -> None:
        condition = Condition("image", model, dataset, Path("untrained"))
        list(score_chunks([condition], Loop(Engine(), compute, BUDGET, workers)))

    def theirs() -> None:
        for indices in plan_in_order(np.arange(len(dataset)), dataset.sizes(0), BUDGET):
            batch = mlm_eval_collate([dataset[index] for index in indices])
            with compute.autocast():
                peer.evaluate(to_device(batch, compute.device))

    times = interleaved({"ours": ours, "peer": theirs}, setting.repeats)
    return [f"small on {compute}: {ratio(times['peer'], times['ours'])} the peer"]
