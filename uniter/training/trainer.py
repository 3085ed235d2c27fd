"""The training loop. It names no task."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import asdict
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from torch import Tensor

from uniter.checkpoints.background import BackgroundWriter
from uniter.checkpoints.folder import CHECKPOINTS, Description, prune, write_checkpoint
from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine
from uniter.execution.device import Compute
from uniter.execution.limits import ModelLimits
from uniter.execution.loader import LoadedBatch, checked, load_batches, worker_count
from uniter.training.agreement import Loaded
from uniter.training.data import RunData
from uniter.training.meter import Meter
from uniter.training.metrics_log import Reporter
from uniter.training.schedule import decay_start
from uniter.training.signals import StopRequest
from uniter.training.static.plans import plan_tasks
from uniter.training.step import Stepper
from uniter.training.streams import Positions, Update, plan_updates
from uniter.training.throughput import Throughput
from uniter.training.validation import BestSoFar, validate
from uniter_model import UniterForPretraining
from uniter_model.kernels.choice import uses_triton

LoadedUpdate = tuple[Update, list[LoadedBatch], float]


class Trainer:
    def __init__(
        self,
        config: TrainingConfig,
        data: RunData,
        model: UniterForPretraining,
        description: Description,
        engine: Engine,
        compute: Compute,
    ) -> None:
        self.config, self.data, self.description = config, data, description
        self.engine, self.compute = engine, compute
        uses_triton(compute.device)  # refuses a wrong choice before anything is written
        budget = config.train_batch_size
        plans = plan_tasks(model.cpu(), data.train, budget) if config.static_shapes else None
        self.model = model.to(compute.device).train()
        self.stepper = Stepper(self.model, config, engine, compute, plans)
        self.meter = Meter(engine, scales_loss=compute.precision == "fp16")
        self.run = Path(config.output_dir)
        self.step = 0
        self.positions: Positions = {}
        self.best = BestSoFar()
        self.writer, self.was_signalled = BackgroundWriter(), False
        self._upcoming: Loaded | None = None

    @property
    def has_stopped_early(self) -> bool:
        return self.best.validations_since >= (self.config.early_stopping or math.inf)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.num_train_steps or self.has_stopped_early

    def load_state_dict(self, optimizer: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.step, self.positions = state["step"], state["positions"]
        self.stepper.optimizer.load_state_dict(optimizer, state["optimizer"])
        self.meter.load_state_dict(state["meter"])
        self.best = BestSoFar(**state.get("best", {}))

    def train(self) -> None:
        """Up to `num_train_steps`, early stopping, or a signal that asks for a stop."""
        with self.engine.together():
            reporter = Reporter(self.config, self.data.train, self.step, self.engine.is_main)
        throughput = Throughput(self.model, self.engine, self.compute)
        with StopRequest() as stop_request, reporter, self._finishing_the_last_save():
            with closing(self.updates()) as updates:
                for update, batches, waited in updates:
                    is_due = self.engine.hosts_changed or self.writer.has_failed
                    stop = self.train_step(update, batches, bool(stop_request) or is_due)
                    throughput.add_update(update.pair.task, map(checked, batches), waited)
                    reporter.advance()
                    self._after_step(reporter, throughput, stop)
                    if stop or self.has_stopped_early:
                        break
            self.engine.on_main(self.writer.release)
            self.was_signalled = any(self.engine.gather(bool(stop_request)))

    @contextmanager
    def _finishing_the_last_save(self) -> Iterator[None]:
        """Whatever ends the run, a checkpoint on its way is a good one."""
        try:
            yield
        except Exception:
            self.writer.join()
            raise

    def _after_step(self, reporter: Reporter, throughput: Throughput, stop: bool) -> None:
        config, total = self.config, self.config.num_train_steps
        logs, validates, saves = (
            self.step % (interval or total) == 0 or self.step == total
            for interval in (config.log_steps, config.valid_steps, config.save_steps)
        )
        saves |= self.step == decay_start(config)  # a longer run goes on from here
        if logs or validates or saves or stop:
            self.meter.read_back()
        if logs:
            self._log(reporter, throughput)
        val_loss = score = None
        if validates and self.data.val:
            with throughput.paused():
                val_loss, score = self._validate(reporter)
            saves |= self.best.record(self.step, score) and config.keeps_best
        if self.has_stopped_early and not logs:
            self._log(reporter, throughput)
        reporter.end_step(self.is_finished)
        if saves or stop or self.has_stopped_early:
            score = score if config.keeps_best else None
            with throughput.paused():
                self.engine.on_main(lambda: self.save(val_loss, reporter.sync, score))

    def _log(self, reporter: Reporter, throughput: Throughput) -> None:
        figures = throughput.report() | self.stepper.optimizer.figures(self.step)
        with self.engine.together():
            reporter.trained(self.step, self.meter, figures)
        self.meter.window = {}

    def updates(self) -> Generator[LoadedUpdate, None, None]:
        """Each update to come, this rank's batches for it, and the seconds lost to loading."""
        with closing(self._load_updates()) as loaded:
            if self.engine.world_size == 1:
                yield from loaded
            for current, following in pairwise(chain(loaded, [None])):
                self._upcoming = following and Loaded(following[0].pair.task, following[1])
                yield cast(LoadedUpdate, current)

    def _load_updates(self) -> Generator[LoadedUpdate, None, None]:
        config, engine = self.config, self.engine
        planned = plan_updates(
            self.data.train,
            budget=config.train_batch_size,
            seed=config.seed,
            accumulation=config.gradient_accumulation_steps,
            rank=engine.rank,
            world_size=engine.world_size,
            first_step=self.step + 1,
            positions=self.positions,
            batches_per_update=config.batches_per_update,
        )
        updates, ahead = tee(islice(planned, config.num_train_steps - self.step))
        loaded = load_batches(
            [pair.dataset for pair in self.data.train],
            (request for update in ahead for request in update.requests),
            ModelLimits.of(self.model),
            self.compute,
            worker_count(config.n_workers, engine, self.compute),
            config.pin_mem,
        )
        with closing(loaded):
            for update in updates:
                started, is_idle = time.perf_counter(), self.compute.idle_test()
                batches = list(islice(loaded, len(update.requests)))
                yield update, batches, (time.perf_counter() - started) * is_idle()

    def train_step(self, update: Update, batches: list[LoadedBatch], stop: bool) -> bool:
        """Returns whether any rank was asked to stop."""
        task, seeds = update.pair.task, update.dropout_seeds
        result = self.stepper.train_step(update.step, task, batches, seeds, stop, self._upcoming)
        self.meter.record(update, result)
        self.step, self.positions = update.step, update.positions
        return result.stop

    def _validate(self, reporter: Reporter) -> tuple[float, float]:
        """The loss, and the score by each task's own metric."""
        totals = validate(self.model, self.data.val, self.config, self.engine, self.compute)
        with self.engine.together():
            for pair, sums in zip(self.data.val, totals):
                reporter.validated(self.step, pair, sums)
        figures = [sums.means() for sums in totals]
        scores = (pair.task.validation_score(each) for pair, each in zip(self.data.val, figures))
        return fmean(each["loss"] for each in figures), fmean(scores)

    def save(
        self, val_loss: float | None, sync_log: Callable[[], None], score: float | None = None
    ) -> None:
        """Waits only for a copy of the state, and for any earlier save. `writer` does the rest."""
        tensors, rest = self.stepper.optimizer.state_dict(on_cpu=False)
        optimizer = self.writer.snapshot("optimizer", tensors)
        weights = self.writer.snapshot("model", self.model.state_dict())
        state = {
            "step": self.step,
            "positions": self.positions,
            "optimizer": rest,
            "meter": deepcopy(self.meter.state_dict()),
            "val_loss": val_loss,
            "score": score,
            "best": asdict(self.best),
        }
        folder = self.run / CHECKPOINTS / f"step_{self.step}"

        def write() -> None:
            sync_log()
            write_checkpoint(folder, self.model, self.description, optimizer, state, weights)
            prune(self.run, self.config.keep_checkpoints, decay_start(self.config))

        self.writer.start(write)
