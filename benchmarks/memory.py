"""The peak memory of `base` updates, each contender in a fresh process."""

import torch

from benchmarks.data import FEATURE_WIDTH, databases, mlm_config
from benchmarks.measure import Setting, in_own_process, memory_mb, ratio
from benchmarks.peer import PeerTrainer, padded_batch
from benchmarks.training import Ours
from uniter.config.files import read_model_config
from uniter.runtime.device import Compute
from uniter.training.data import RunData
from uniter.training.streams import plan_updates

UPDATES = 5  # the optimizer's state exists from the second on, and the heap settles later


def run(setting: Setting) -> list[str]:
    databases(setting)
    contenders = ("peer", "ours", "checkpointed")
    rounds = [
        [in_own_process(_peak, setting, name) for name in contenders]
        for _ in range(1 if setting.is_gpu else setting.repeats)  # a GPU's count is exact
    ]
    peer, ours, checkpointed = zip(*rounds)
    return [
        f"base: {ratio(ours, peer)} the peer's peak, {max(ours):,.0f} against {max(peer):,.0f} MB",
        f"with activation_checkpointing: {ratio(checkpointed, peer)}, {max(checkpointed):,.0f} MB",
    ]


def _peak(setting: Setting, contender: str) -> float:
    budget = 10240 if setting.is_gpu else 2560
    options = {"n_workers": 0, "activation_checkpointing": contender == "checkpointed"}
    options["static_shapes"] = setting.is_gpu
    size, budget = ("tiny", 512) if setting.rehearses else ("base", budget)
    config = mlm_config(*databases(setting), size, train_batch_size=budget, **options)
    if contender == "peer":  # with the default allocator, which gives memory back soonest
        compute = Compute(torch.device(setting.device), "bf16" if setting.is_gpu else "fp32")
        peer = PeerTrainer(read_model_config(size), FEATURE_WIDTH, compute)
        updates = plan_updates(RunData(config).train, budget=budget, seed=config.seed)
        for _, update in zip(range(UPDATES), updates):
            peer.train([padded_batch(update.task_dataset.dataset, update.requests[0], compute)])
    else:
        Ours(config).train(UPDATES)
    return torch.cuda.max_memory_allocated() / 1e6 if setting.is_gpu else memory_mb("VmHWM")
