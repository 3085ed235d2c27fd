"""The training loop. It names no task."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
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
from uniter.distributed.base import Engine
from uniter.runtime.device import Compute
from uniter.runtime.limits import ModelLimits
from uniter.runtime.loader import LoadedBatch, checked, load_batches, worker_count
from uniter.runtime.memory import peak_memory
from uniter.tasks.totals import validation_score
from uniter.training.agreement import Loaded
from uniter.training.data import RunData, TaskDataset
from uniter.training.logging.meter import Meter
from uniter.training.logging.metrics_log import Reporter
from uniter.training.logging.throughput import Throughput
from uniter.training.profiling import Profiler, stage
from uniter.training.recorded import ValidationRecord
from uniter.training.schedule import decay_start
from uniter.training.signals import StopRequest
from uniter.training.static.plans import plan_tasks
from uniter.training.step import Stepper
from uniter.training.streams import Positions, Update, plan_updates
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
        plans = (
            plan_tasks(model.cpu(), data.train, budget) if config.pads_to_static_shapes else None
        )
        self.model = model.to(compute.device).train()
        self.stepper = Stepper(self.model, config, engine, compute, plans)
        self.meter = Meter(self.model, engine, scales_loss=compute.precision == "fp16")
        self.run = Path(config.output_dir)
        self.step = 0
        self.positions: Positions = {}
        self.best = BestSoFar()
        self._recorded: dict[str, Any] = {}  # of the run, in each checkpoint's state
        self.writer, self.was_signalled = BackgroundWriter(), False
        self._upcoming: Loaded | None = None

    @property
    def has_stopped_early(self) -> bool:
        return self.best.validations_since >= (self.config.early_stopping or math.inf)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.num_train_steps or self.has_stopped_early

    @property
    def awaits_other_ranks(self) -> bool:
        """Whether it has stopped only so that an elastic job can change its hosts."""
        return self.engine.is_elastic and not (self.is_finished or self.was_signalled)

    def load_state_dict(self, optimizer: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        self.step, self.positions = state["step"], state["positions"]
        self.stepper.optimizer.load_state_dict(optimizer, state["optimizer"])
        self.meter.load_state_dict(state["meter"])
        self.best = BestSoFar(**state.get("best", {}))

    def continue_with(self, settings: Mapping[str, Any], validation: ValidationRecord) -> None:
        self._recorded = {"settings": settings, "validated_since": validation.since}
        if self.best.step <= validation.since:  # it was the best on other data
            self.best = BestSoFar()

    def train(self) -> None:
        """Train until `num_train_steps`, early stopping, or a signal that asks for a stop."""
        with self.engine.together():
            reporter = Reporter(self.config, self.data.train, self.step, self.engine.is_main)
        throughput = Throughput(self.model, self.engine, self.compute)
        profiler = Profiler(self.config, self.engine, self.compute)
        with StopRequest() as stop_request, reporter, self._finishing_the_last_save():
            with profiler, closing(self.updates()) as updates:
                profiler.before(self.step + 1)
                for update, batches, waited in updates:
                    is_due = self.engine.hosts_changed or self.writer.has_failed
                    stop = self.train_step(update, batches, bool(stop_request) or is_due)
                    throughput.add_update(update.task_dataset.task, map(checked, batches), waited)
                    reporter.advance()
                    self._after_step(reporter, throughput, stop)
                    if stop or self.has_stopped_early:
                        break
                    with throughput.paused():
                        profiler.before(self.step + 1)
                profiler.finish()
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
        saves |= self.step % (config.keep_every or total) == 0
        if logs or validates or saves or stop:
            for spike in self.meter.read_back():
                with self.engine.together():
                    reporter.spiked(spike, self.data.vocabulary)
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
        figures["peak_memory_mb"] = round(max(self.engine.gather(peak_memory(self.compute))) / 1e6)
        with self.engine.together():
            reporter.trained(self.step, self.meter, figures)
        self.meter.begin_window()

    def updates(
        self, planned: Iterable[Update] | None = None
    ) -> Generator[LoadedUpdate, None, None]:
        """Each update to come, this rank's batches for it, and the seconds lost to loading."""
        if planned is None:
            planned = islice(self.plan(self.data.train), self.config.num_train_steps - self.step)
        with closing(self._load_updates(planned)) as loaded:
            if self.engine.world_size == 1:
                yield from loaded
            for current, following in pairwise(chain(loaded, [None])):
                self._upcoming = following and Loaded(following[0].task_dataset.task, following[1])
                yield cast(LoadedUpdate, current)

    def plan(self, task_datasets: Sequence[TaskDataset]) -> Iterator[Update]:
        """Endless updates, from where the run is."""
        config, engine = self.config, self.engine
        return plan_updates(
            task_datasets,
            budget=config.train_batch_size,
            seed=config.seed,
            accumulation=config.gradient_accumulation_steps,
            rank=engine.rank,
            world_size=engine.world_size,
            first_step=self.step + 1,
            positions=self.positions,
            batches_per_update=config.batches_per_update,
        )

    def _load_updates(self, planned: Iterable[Update]) -> Generator[LoadedUpdate, None, None]:
        config, engine = self.config, self.engine
        updates, ahead = tee(planned)
        loaded = load_batches(
            [each.dataset for each in self.data.train],
            (request for update in ahead for request in update.requests),
            ModelLimits.of(self.model),
            self.compute,
            worker_count(config.n_workers, engine, self.compute),
            config.pin_mem,
        )
        with closing(loaded):
            for update in updates:
                started, is_idle = time.perf_counter(), self.compute.idle_test()
                with stage("loading"):
                    batches = list(islice(loaded, len(update.requests)))
                yield update, batches, time.perf_counter() - started if is_idle() else 0.0

    def train_step(self, update: Update, batches: list[LoadedBatch], stop: bool) -> bool:
        """Returns whether any rank was asked to stop."""
        task, seeds = update.task_dataset.task, update.dropout_seeds
        result = self.stepper.train_step(update.step, task, batches, seeds, stop, self._upcoming)
        self.meter.record(update, result)
        self.step, self.positions = update.step, update.positions
        return result.stop

    def _validate(self, reporter: Reporter) -> tuple[float, float]:
        """The loss, and the score by each task's own metric."""
        totals = validate(self.model, self.data.val, self.config, self.engine, self.compute)
        with self.engine.together():
            for task_dataset, sums in zip(self.data.val, totals):
                reporter.validated(self.step, task_dataset, sums)
        figures = [sums.means() for sums in totals]
        tasks = (each.task for each in self.data.val)
        return fmean(each["loss"] for each in figures), fmean(map(validation_score, tasks, figures))

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Any]]:
        """Copies of the weights and of the optimizer's tensors, and the rest of its state."""
        tensors, rest = self.stepper.optimizer.state_dict(on_cpu=False)
        optimizer = self.writer.snapshot("optimizer", tensors)
        return self.writer.snapshot("model", self.model.state_dict()), optimizer, rest

    def save(
        self, val_loss: float | None, sync_log: Callable[[], None], score: float | None = None
    ) -> None:
        """Waits only for a copy of the state, and for any earlier save. `writer` does the rest."""
        weights, optimizer, rest = self.snapshot()
        state = {
            "step": self.step,
            "positions": self.positions,
            "optimizer": rest,
            "meter": deepcopy(self.meter.state_dict()),
            "val_loss": val_loss,
            "train_loss": self.meter.recent_loss,
            "score": score,
            "best": asdict(self.best),
            **self._recorded,
        }
        folder, config = self.run / CHECKPOINTS / f"step_{self.step}", self.config

        def write() -> None:
            sync_log()
            write_checkpoint(folder, self.model, self.description, optimizer, state, weights)
            prune(self.run, config.keep_checkpoints, decay_start(config), config.keep_every)

        self.writer.start(write)
