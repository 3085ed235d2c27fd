"""`--dry_run`: a few real updates of each task, from which the whole run is estimated."""

import math
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from rich.filesize import decimal
from torch import Tensor

from uniter.checkpoints.folder import RECORD
from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.runtime.memory import host_memory, memory_at_rest, memory_limit, peak_memory
from uniter.terminal import say, say_table, warn
from uniter.training.data import TaskDataset
from uniter.training.epochs import draw_shares
from uniter.training.logging.trackers import check_installed
from uniter.training.messages import announce
from uniter.training.pretrain import trainer_of_a_new_run
from uniter.training.run_folder import PastRun, RunFolder
from uniter.training.schedule import decay_start
from uniter.training.streams import Update
from uniter.training.trainer import Trainer
from uniter.training.validation import validation_jobs

_TIMED_SECONDS = 8  # shared among the tasks
_FEWEST_TIMED, _MOST_TIMED = 4, 200  # updates of a task
_WARM_UPS = 2  # a graph is captured in the second
_VALIDATED_BATCHES = 4
_USABLE = 0.9  # of the memory, as the allocator leaves gaps


@dataclass
class _Memory:
    """One rank's, in bytes."""

    peak: int
    growing: int  # the part of it that grows with the batch
    limit: int
    host: int


def dry_run(config: TrainingConfig, engine: Engine, config_file: Path | None = None) -> None:
    """Every rank calls this, and rank 0 prints the estimates. They are those of a new run."""
    engine.on_main(lambda: _check_folder(config, config_file))
    trainer = trainer_of_a_new_run(config, engine)
    if engine.is_main:
        announce(trainer, PastRun())
    start_up, compute = time.time() - psutil.Process().create_time(), trainer.compute
    at_rest, seconds = memory_at_rest(compute), []
    for task_dataset in trainer.data.train:
        warming_up, per_update = _time_updates(trainer, task_dataset)
        start_up += warming_up
        seconds.append(per_update)
    in_training = peak_memory(compute)
    validation = _validation_seconds(trainer)

    started = time.perf_counter()
    state = trainer.snapshot()[:2] if engine.is_main else ({}, {})
    copying = time.perf_counter() - started
    gradients = sum(p.nbytes for p in trainer.model.parameters() if p.requires_grad)
    fixed = at_rest + gradients + _size(trainer.stepper.optimizer.state_dict(on_cpu=False)[0])
    growing = max(in_training - fixed, 1 << 20)
    memories = engine.gather(
        _Memory(peak_memory(compute), growing, memory_limit(compute, engine), host_memory())
    )
    if engine.is_main:
        say("\nThis was a dry run, and wrote nothing.")
        _say_time(trainer, np.array(seconds), start_up, validation, copying)
        _say_memory(trainer, memories)
        _say_disk(trainer, *map(_size, state))


def _check_folder(config: TrainingConfig, config_file: Path | None) -> None:
    check_installed(config.report_to)
    if (Path(config.output_dir) / RECORD).exists():
        say(f"{config.output_dir} holds a run already. The figures below are for the whole run.")
    else:
        RunFolder(Path(config.output_dir), config_file).inspect()


def _time_updates(trainer: Trainer, task_dataset: TaskDataset) -> tuple[float, float]:
    """The seconds that a task's first updates take beyond the usual, and those of a usual one."""
    only = [replace(each, weight=each is task_dataset) for each in trainer.data.train]
    planned = (replace(update, step=1) for update in trainer.plan(only))
    first = next(planned)
    largest = [_with_batch(first, indices) for indices in _largest_batches(trainer, first)]
    *_, last = warming_up = _run(trainer, [*islice(planned, _WARM_UPS), *largest])
    wanted = _TIMED_SECONDS / len(trainer.data.train) / last
    count = trainer.engine.on_main(lambda: int(np.clip(wanted, _FEWEST_TIMED, _MOST_TIMED)))
    # The loader starts anew, which only its first update waits for.
    _, timed = _run(trainer, islice(planned, 1 + count), reads_back_each=False)
    return max(0, sum(warming_up) - len(warming_up) * timed / count), timed / count


def _largest_batches(trainer: Trainer, update: Update) -> Iterator[np.ndarray]:
    """Of the first epoch: the batch with the most tokens, the most rows, and the longest rows."""
    task_dataset, seed = update.task_dataset, update.requests[0].seed
    plan = task_dataset.plan(trainer.config.train_batch_size, seed)
    sizes = task_dataset.dataset.sizes(seed)
    of_batch = (sizes[batch].astype(np.int64) for batch in plan)
    measures = np.array([(own.sum(), len(own), len(own) * own.max() ** 2) for own in of_batch])
    return (plan[number] for number in sorted(set(measures.argmax(0).tolist())))


def _with_batch(update: Update, indices: np.ndarray) -> Update:
    request = replace(update.requests[0], indices=indices)
    own, every = ([request] * len(each) for each in (update.requests, update.all_requests))
    return replace(update, requests=own, all_requests=every)


def _run(trainer: Trainer, updates: Iterable[Update], reads_back_each: bool = True) -> list[float]:
    """Train, and return the seconds of each update, or of the first and of all the others."""
    step, positions, times = trainer.step, trainer.positions, [time.perf_counter()]
    with closing(trainer.updates(updates)) as loaded:
        for update, batches, _ in loaded:
            trainer.train_step(update, batches, stop=False)
            if reads_back_each or len(times) == 1:
                trainer.meter.read_back()  # which waits for the device
                times.append(time.perf_counter())
        if not reads_back_each:
            trainer.meter.read_back()
            times.append(time.perf_counter())
    trainer.step, trainer.positions = step, positions
    return np.diff(times).tolist()


def _validation_seconds(trainer: Trainer) -> float:
    """From the first few batches of each validation set."""
    parts = trainer.model, trainer.data.val, trainer.config, trainer.engine, trainer.compute
    (loop, jobs), total = validation_jobs(*parts), 0.0
    for job in jobs:
        sizes = job.dataset.sizes(0)
        tokens = _VALIDATED_BATCHES * (job.budget or loop.budget) * trainer.engine.world_size
        size, started = (
            min(len(sizes), math.ceil(tokens / max(sizes.mean(), 1))),
            time.perf_counter(),
        )
        with closing(loop.chunks([job], size)) as chunks:
            next(chunks)
        total += (time.perf_counter() - started) * sizes.sum() / max(sizes[:size].sum(), 1)
    return total


def _steps_at(trainer: Trainer, *intervals: int | None) -> np.ndarray:
    """The updates to come that are multiples of any of these, and the last."""
    total = trainer.config.num_train_steps
    multiples = (np.arange(every, total, every) for every in filter(None, intervals))
    steps = np.unique(np.concatenate([*multiples, [total]]))
    return steps[steps > trainer.step]


def _saved_steps(trainer: Trainer) -> np.ndarray:
    """At most these, as each validation may find a new best."""
    config = trainer.config
    best = config.valid_steps if config.keeps_best and trainer.data.val else None
    steps = _steps_at(trainer, config.save_steps, config.keep_every, best)
    start = decay_start(config) or 0
    return np.union1d(steps, [start]) if start > trainer.step else steps


def _say_time(
    trainer: Trainer, seconds: np.ndarray, start_up: float, validation: float, copying: float
) -> None:
    config, train = trainer.config, trainer.data.train
    updates = draw_shares(train) * (config.num_train_steps - trainer.step)
    rows = [
        [each.name, f"{count:,.0f}", f"{own:.3g}", _duration(count * own)]
        for each, count, own in zip(train, updates, seconds)
    ]
    total = float(updates @ seconds)
    for name, count, own in (
        ("validation", len(_steps_at(trainer, config.valid_steps)), validation),
        ("saving", len(_saved_steps(trainer)), copying),
        ("start-up", 1, start_up),
    ):
        rows += [[name, f"{count:,}", f"{own:.3g}", _duration(count * own)]] if own else []
        total += count * own
    say_table(["", "times", "seconds each", "in all"], rows)
    say(f"Expected time: {_duration(total)} ({total:,.0f} s).")


def _say_memory(trainer: Trainer, memories: list[_Memory]) -> None:
    tightest = min(memories, key=lambda own: (_USABLE * own.limit - own.peak) / own.growing)
    where = "of a GPU" if trainer.compute.is_gpu else "for a rank"
    host = f" A rank takes up to {decimal(max(m.host for m in memories))} of its host's memory."
    say(
        f"Peak memory: {decimal(max(own.peak for own in memories))}, out of "
        f"{decimal(tightest.limit)} {where}.{host if trainer.compute.is_gpu else ''}"
    )
    room = _USABLE * tightest.limit - tightest.peak
    size = trainer.config.train_batch_size
    # Batches that the data cannot fill say nothing of a larger size.
    filled = max(
        len(p.dataset) if p.by_count else int(p.sizes(0).sum()) for p in trainer.data.train
    )
    largest = max(1, int(min(size, filled) * (1 + room / tightest.growing)))
    rounded = largest - largest % 10 ** max(0, len(str(largest)) - 2)
    say(f"Largest batch size: train_batch_size {rounded:,} should fit, and it is {size:,} now.")


def _say_disk(trainer: Trainer, weights: int, optimizer: int) -> None:
    config, steps = trainer.config, _saved_steps(trainer)
    whole = len(steps)
    if config.keep_checkpoints > 0:
        # Beside the newest: the best, the start of a decay, and the one being written.
        others = bool(trainer.data.val) + (decay_start(config) is not None) + 1
        whole = min(whole, config.keep_checkpoints + others)
    kept = int((steps[: -config.keep_checkpoints] % (config.keep_every or math.inf) == 0).sum())
    alone = min(kept, len(steps) - whole)
    needed = whole * (weights + optimizer) + alone * weights
    more = f", and the weights of {alone:,} more" if alone else ""
    say(
        f"Disk: up to {decimal(needed)}, for {whole:,} checkpoints of "
        f"{decimal(weights + optimizer)}{more}."
    )
    folder = Path(config.output_dir).absolute()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if needed > free:
        warn(f"Only {decimal(free)} are free at {config.output_dir}. Keep fewer checkpoints.")


def _size(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
