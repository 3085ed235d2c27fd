"""MLM training against the peer. Our time includes loading; the peer's batches lie ready."""

from itertools import islice
from statistics import median

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, ratio, seconds_of
from benchmarks.peer import PeerTrainer, padded_batch
from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.hardware.loader import checked
from uniter.hardware.throughput import Throughput
from uniter.training.pretrain import build_trainer
from uniter_data import Batch


class Ours:
    """The real trainer, a few updates at a time."""

    def __init__(self, config: TrainingConfig, engine: Engine | None = None) -> None:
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
            self._throughput.add_update(update.pair.task, map(checked, batches), waited)
            self.done.append(update)
        self.trainer.meter.read_back()
        figures = self._throughput.report()
        return figures | {"seconds": figures["seconds_per_update"] * updates}

    def same_batches_padded(self) -> list[Batch]:
        compute = self.trainer.compute
        return [padded_batch(u.pair.dataset, u.requests[0], compute) for u in self.done]

    def peer(self, compiled: bool = False) -> PeerTrainer:
        model = self.trainer.model
        return PeerTrainer(model.config, model.img_dim, self.trainer.compute, compiled)


def small(setting: Setting) -> list[str]:
    return _compare(setting, "small", budget=10240, updates=1)


def base(setting: Setting) -> list[str]:
    return _compare(setting, "base", budget=10240 if setting.is_gpu else 2560, updates=1)


def _compare(setting: Setting, size: str, budget: int, updates: int) -> list[str]:
    lines = []
    updates = 100 if setting.is_gpu else updates  # there, a round must meet every shape
    for compiled in (False, True)[: 1 + setting.is_gpu]:
        workers = 8 if setting.is_gpu else 0
        options = {"train_batch_size": budget, "n_workers": workers, "compile": compiled}
        ours = Ours(mlm_config(*databases(setting), size, **options))
        peer = ours.peer(compiled)
        rounds = []
        for _ in range(setting.repeats + 1):
            figures, batches = ours.train(updates), ours.same_batches_padded()
            rounds.append(figures | {"peer": seconds_of(lambda: peer.train(batches))})  # noqa: B023
        column = {name: [figures[name] for figures in rounds[1:]] for name in rounds[0]}
        lines += [
            f"{size} on {ours.trainer.compute}, {budget:,} tokens{', both compiled' * compiled}: "
            f"{ratio(column['peer'], column['seconds'])} the peer",
            f"{median(column['tokens_per_s']):,.0f} tokens/s, {median(column['mfu']):.0%} of the "
            f"matrix-product peak, {median(column['data_wait']):.1%} of the time waiting for data",
        ]
    return lines
