"""Time to quality on Flickr8k: our fast recipe against the peer's run of the tutorial's.

All three contenders run in turns, a slice of their updates at a time.
"""

from dataclasses import replace
from pathlib import Path

from benchmarks.measure import Setting, ratio, seconds_of
from benchmarks.training import Ours
from uniter.config.files import load_config
from uniter.engines.base import Engine
from uniter.evaluation.conditions import Condition
from uniter.evaluation.token_scores import score_chunks
from uniter.evaluation.totals import Totals
from uniter_data import DetectFeatLmdb, MlmEvalDataset, TxtTokLmdb

SLICES = 20
SAMPLED_UPDATES = 20  # of each slice of the tutorial's recipe, whose updates all cost alike


def run(setting: Setting) -> list[str]:
    slow, fast = (replace(load_config(f"flickr8k-{name}"), n_workers=0) for name in ("mlm", "fast"))
    dev = fast.val_datasets[0]
    if not Path(dev.db[0]).exists():
        return [f"not run: it needs {dev.db[0]}, which docs/tutorial.md prepares"]
    tutorial, ours = Ours(slow), Ours(fast)
    peer = tutorial.peer()
    tutorial.train(2)
    peer.train(tutorial.same_batches_padded())
    scale = slow.num_train_steps / SLICES / SAMPLED_UPDATES
    engine_s, peer_s, fast_s = [], [], []
    for _ in range(SLICES):
        engine_s.append(scale * tutorial.train(SAMPLED_UPDATES)["seconds"])
        batches = tutorial.same_batches_padded()
        peer_s.append(scale * seconds_of(lambda: peer.train(batches)))  # noqa: B023
        fast_s.append(ours.train(fast.num_train_steps // SLICES)["seconds"])

    dataset = MlmEvalDataset(TxtTokLmdb(dev.db[0], -1), DetectFeatLmdb(dev.img[0]))
    condition = Condition("image", ours.trainer.model.eval(), dataset)
    totals = Totals(["image"], None)
    for chunk in score_chunks([condition], 10240, Engine(), ours.trainer.compute, 0):
        totals.add(chunk)
    return [
        f"{totals.metrics()['image']['nll']:.3f} nats per token after {sum(fast_s):.0f} s; the "
        f"peer's {slow.num_train_steps:,} updates take {sum(peer_s):.0f} s, from a sample of "
        f"{SLICES * SAMPLED_UPDATES}",
        f"{ratio(peer_s, fast_s)} as fast: {ratio(peer_s, engine_s)} from the engine, "
        f"{ratio(engine_s, fast_s)} from the recipe",
    ]
