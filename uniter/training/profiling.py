"""`profile_step`: a trace of a few updates, by PyTorch's profiler."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.runtime.device import Compute
from uniter.terminal import say, warn
from uniter_data.storage.staging import staged_file

PROFILE, TRACED_UPDATES = "profile", 3
_MOST_ALLOCATIONS = 100_000


def stage(name: str) -> AbstractContextManager[Any]:
    """Name a part of the update in a trace. Without a profiler, this launches nothing."""
    is_traced = torch.autograd._profiler_enabled()
    return torch.profiler.record_function(name) if is_traced else nullcontext()


class Profiler(ExitStack):
    """A context manager. Each rank writes files of its own."""

    def __init__(self, config: TrainingConfig, engine: Engine, compute: Compute) -> None:
        super().__init__()
        self._first, self._engine, self._is_gpu = config.profile_step or 0, engine, compute.is_gpu
        self._folder = Path(config.output_dir) / PROFILE
        self._profile: torch.profiler.profile | None = None

    def before(self, step: int) -> None:
        """Call this before the batches of update `step` are loaded."""
        if step == self._first:
            if self._is_gpu:
                torch.cuda.memory._record_memory_history(max_entries=_MOST_ALLOCATIONS)
                self.callback(torch.cuda.memory._record_memory_history, None)
            self._profile = self.enter_context(torch.profiler.profile(acc_events=True))
        elif step == self._first + TRACED_UPDATES:
            self.finish()

    def finish(self) -> None:
        if (profile := self._profile) is None:
            return
        self._profile, name = None, f"step_{self._first}_rank_{self._engine.rank}"
        try:
            if self._is_gpu:
                with staged_file(self._folder / f"{name}.memory.pickle") as path:
                    torch.cuda.memory._dump_snapshot(str(path))
            self.close()
            with staged_file(self._folder / f"{name}.trace.json") as path:
                profile.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:  # training matters more than its trace
            self.close()
            return warn(f"The profile could not be written in {self._folder} ({error}).")
        if self._engine.is_main:
            say(f"Wrote a trace in {self._folder}. Open it at https://ui.perfetto.dev.")
