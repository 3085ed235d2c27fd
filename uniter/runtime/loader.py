"""Turning requests for batches into batches on the device, ahead of their use."""

import gc
import io
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from uniter.distributed.base import Engine
from uniter.errors import EXPECTED_ERRORS, RunError, memory_failures
from uniter.plugins import LoadedPlugins
from uniter.runtime.device import Compute, cores_per_rank
from uniter.runtime.limits import ModelLimits
from uniter_data import Batch, RowDataset, pack_rows

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
LoadedBatch = Batch | Exception
_MORE_SHARED_MEMORY = "Start Docker with `--ipc=host` or `--shm-size=16g`, or set n_workers to 0."


@dataclass(frozen=True)
class Request:
    dataset: int
    indices: np.ndarray
    seed: int


class _Batches(Dataset):
    def __init__(self, datasets: Sequence[RowDataset], limits: ModelLimits) -> None:
        # First, so that a worker that is not forked has the plugins before it meets their classes.
        self.plugins = LoadedPlugins()
        self.datasets, self.limits = datasets, limits

    def __getitem__(self, request: Request) -> LoadedBatch:
        """A failure comes back as a value: DataLoader would bury its message in a traceback."""
        try:
            with memory_failures(), _shared_memory_failures():
                batch = self._read(request)
                if get_worker_info() is not None:  # the queue's thread would fail unheard
                    for tensor in filter(torch.is_tensor, batch.values()):
                        tensor.share_memory_()
                return batch
        except EXPECTED_ERRORS as error:
            return error

    def _read(self, request: Request) -> Batch:
        dataset = self.datasets[request.dataset]
        try:
            batch = pack_rows(dataset.rows(request.indices, request.seed))
            self.limits.check_batch(batch)
        except ValueError:
            self.limits.check_examples(dataset, request.indices, request.seed)
            raise
        return batch


@contextmanager
def _shared_memory_failures() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        if "No space left" not in str(error):
            raise
        raise RunError(f"Shared memory (/dev/shm) is full. {_MORE_SHARED_MEMORY}") from None


def worker_count(wanted: int, engine: Engine, compute: Compute) -> int:
    """Results do not depend on this, so we start no workers that would only compete for cores."""
    cores = cores_per_rank(engine)
    return min(wanted, cores if compute.is_gpu else max(1, cores // 8))


def load_batches(
    datasets: Sequence[RowDataset],
    requests: Iterable[Request],
    limits: ModelLimits,
    compute: Compute,
    workers: int = 0,
    pin: bool = True,
) -> Generator[LoadedBatch, None, None]:
    """One batch for each request, in order."""
    loader: DataLoader = DataLoader(
        _Batches(datasets, limits),
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin and compute.is_gpu,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),
    )
    batches = _from_workers(loader) if workers else loader
    yield from _copy_ahead(batches, compute.device) if compute.is_gpu else batches


def _from_workers(loader: DataLoader) -> Iterator[LoadedBatch]:
    """Ends with a failure if a worker dies."""
    try:
        with memory_failures(), _shared_memory_failures():
            handler = signal.getsignal(signal.SIGCHLD)
            batches = _started(loader)
            # torch's own handler would raise wherever this rank is, and leave the others waiting.
            if threading.current_thread() is threading.main_thread() and handler is not None:
                signal.signal(signal.SIGCHLD, handler)
            yield from batches
    except RunError as error:
        yield error
    except (RuntimeError, EOFError, ConnectionError, FileNotFoundError) as error:
        if str(error).startswith("Caught "):  # a fault in a dataset's code needs its traceback
            raise
        yield RunError(
            f"A loader worker has died ({error}). Lower n_workers if memory or shared memory ran "
            "out, or run `uniter check` on the data. Then run the same command to continue."
        )


def _started(loader: DataLoader) -> Iterator[LoadedBatch]:
    try:
        return iter(loader)
    except OSError as error:
        with redirect_stderr(io.StringIO()):  # a half-made iterator prints a traceback when freed
            traceback.clear_frames(error.__traceback__)
        raise


def checked(batch: LoadedBatch) -> Batch:
    if isinstance(batch, Exception):
        raise batch
    return batch


def to_device(batch: Mapping[str, Any], device: torch.device) -> Batch:
    return Batch(
        (name, value.to(device, non_blocking=True) if torch.is_tensor(value) else value)
        for name, value in batch.items()
    )


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals out the same 32 streams in turn, so each loader may not take a new one."""
    return torch.cuda.Stream(device)


def _copy_ahead(batches: Iterable[Any], device: torch.device) -> Iterator[LoadedBatch]:
    """Copy on a side stream. The host runs ahead of the GPU, so copies overlap earlier batches."""
    side = _copy_stream(device)
    for batch in batches:
        if not isinstance(batch, Exception):
            with torch.cuda.stream(side):
                batch = to_device(batch, device)
            main = torch.cuda.current_stream(device)
            main.wait_stream(side)
            for tensor in filter(torch.is_tensor, batch.values()):
                tensor.record_stream(main)
        yield batch


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    gc.freeze()  # a collection would write to, and so copy, every page of inherited objects
    _follow_parent()


def _follow_parent() -> None:
    """Outlive a signal to the whole job, so that the parent can save, but never the parent."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def exit_after(wait: Callable[[], None]) -> None:
        wait()
        os._exit(0)

    def signal_from_parent() -> None:  # which an exiting Python sends, and then waits for us
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
            pass

    waits: list[Callable[[], None]] = [parent.join]
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        waits.append(signal_from_parent)
    for wait in waits:
        threading.Thread(target=exit_after, args=(wait,), daemon=True).start()
