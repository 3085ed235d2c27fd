"""Interleaved timing, and the memory of a process."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    folder: Path  # for made-up data, shared by the benchmarks of a run
    device: str
    repeats: int
    rehearses: bool = False  # the GPU's benchmarks on a CPU, shrunk, to check that they run

    @property
    def is_gpu(self) -> bool:
        return self.device == "cuda"


def in_own_process(function: Callable[..., T], setting: Setting, *args: Any) -> T:
    """So that no benchmark inherits another's memory, threads or compiled code."""
    if not setting.is_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, setting, *args).result()


def _call(function: Callable[..., T], *args: Any) -> T:
    multiprocessing.set_start_method(None, force=True)  # loader workers start as for users
    return function(*args)


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def interleaved(works: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, list[float]]:
    """Seconds for each repeat, taken in turns after a round of warming up."""
    rounds = [{name: seconds_of(work) for name, work in works.items()} for _ in range(repeats + 1)]
    return {name: [times[name] for times in rounds[1:]] for name in works}


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of paired ratios, with the lowest and the highest."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators)]
    return f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def memory_mb(field: str, pid: int | str = "self", file: str = "status") -> float:
    """A line of /proc/PID/status, such as VmHWM (the peak), or of another such `file`."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text())
    assert match, field
    return int(match[1]) * 1024 / 1e6
