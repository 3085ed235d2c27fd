"""MLM training against the peer. Our time includes loading; the peer's batches lie ready."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import median

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, interleaved, ratio, seconds_of
from benchmarks.peer import Collate, PeerTrainer, padded_batch
from benchmarks.peer_process import PeerProcess
from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.runtime.loader import checked
from uniter.training.logging.throughput import Throughput
from uniter.training.pretrain import build_trainer
from uniter_data import mlm_collate
from uniter_data.batching.padding import PaddedBatch

Timer = Callable[[list[PaddedBatch]], float]


class Ours:
    """The real trainer, a few updates at a time."""

    def __init__(
        self, config: TrainingConfig, engine: Engine | None = None, collate: Collate = mlm_collate
    ) -> None:
        self._collate = collate
        self.trainer = build_trainer(config, engine or Engine(), None)
        self._updates = self.trainer.updates()
        self._throughput = Throughput(self.trainer.model, self.trainer.engine, self.trainer.compute)
        self.done: list = []

    def train(self, updates: int) -> dict[str, float]:
        """The figures that a run would log, and the `seconds` taken."""
        self.done = []
        self._throughput.restart()
        for update, batches, waited in islice(self._updates, updates):
            self.trainer.train_step(update, batches, stop=False)
            self._throughput.add_update(update.task_dataset.task, map(checked, batches), waited)
            self.done.append(update)
        self.trainer.meter.read_back()
        figures = self._throughput.report()
        return figures | {"seconds": figures["seconds_per_update"] * updates}

    def same_batches_padded(self, most: int | None = None) -> list[PaddedBatch]:
        compute = self.trainer.compute
        return [
            padded_batch(u.task_dataset.dataset, u.requests[0], compute, self._collate)
            for u in self.done[:most]
        ]

    def close(self) -> None:
        """Ends the loader's workers."""
        self._updates.close()

    def peer(self, compiled: bool = False) -> PeerTrainer:
        model = self.trainer.model
        return PeerTrainer(model.config, model.img_dim, self.trainer.compute, compiled)


def small(setting: Setting) -> list[str]:
    return _on_cpu(setting, "small", 10240)


def base(setting: Setting) -> list[str]:
    return _on_cpu(setting, "base", 2560)


def muon(setting: Setting) -> list[str]:
    """What orthogonalising adds to an update. It costs the same whatever the batch."""
    lines = []
    for budget in (3200, 10240):
        keys = {"train_batch_size": budget, "n_workers": 0, "dropout": 0}
        works = {
            optim: partial(
                Ours(mlm_config(*databases(setting), "small", optim=optim, **keys)).train, 2
            )
            for optim in ("muon", "adamw")
        }
        times = interleaved(works, setting.repeats)
        lines.append(
            f"small, {budget:,} tokens: {ratio(times['muon'], times['adamw'])} AdamW's time"
        )
    return lines


def _on_cpu(setting: Setting, size: str, budget: int) -> list[str]:
    """A peer in our process gains from our allocator settings, so a second one runs apart."""
    with PeerProcess() as apart:
        ours = Ours(mlm_config(*databases(setting), size, train_batch_size=budget, n_workers=0))
        apart.build(ours.trainer.model.config, ours.trainer.model.img_dim, ours.trainer.compute)
        peers = {
            "the peer": apart.seconds_to_train,
            "the peer when it is given our allocator settings": timed(ours.peer()),
        }
        return compare(ours, peers, updates=1, warm_ups=2, repeats=setting.repeats)


def timed(peer: PeerTrainer) -> Timer:
    return lambda batches: seconds_of(lambda: peer.train(batches))


def compare(
    ours: Ours, peers: dict[str, Timer], updates: int, warm_ups: int, repeats: int
) -> list[str]:
    rounds = []
    for _ in range(warm_ups + repeats):
        figures, batches = ours.train(updates), ours.same_batches_padded()
        rounds.append(figures | {name: seconds(batches) for name, seconds in peers.items()})
    column = {name: [figures[name] for figures in rounds[warm_ups:]] for name in rounds[0]}
    return [
        f"on {ours.trainer.compute}, with batches of {ours.trainer.config.train_batch_size:,}: "
        f"{median(column['tokens_per_s']):,.0f} tokens/s, {median(column['mfu']):.0%} of the "
        f"matrix-product peak, {median(column['data_wait']):.1%} of the time waiting for data",
        *(f"{ratio(column[name], column['seconds'])} {name}" for name in peers),
    ]
