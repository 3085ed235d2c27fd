"""The checkpoints of runs that may still be training, and whether more will come."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

from uniter.checkpoints.checksums import file_digest, listed_checksums
from uniter.checkpoints.folder import (
    DECAY_START,
    LOCK,
    RECORD,
    STATE,
    WEIGHTS,
    checkpoints_of,
    step_of,
)
from uniter.checkpoints.run_log import logged_lines
from uniter.config.differences import without_defaults
from uniter.terminal import say, warn
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.locks import is_locked

_TIMEOUTS_FOR_A_START = 10  # a new run checks its data before it writes anything


def is_run(path: Path) -> bool:
    return (path / RECORD).is_file()


class RunState:
    """A run as it was at one moment."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = {step_of(folder): folder for folder in checkpoints_of(path)}
        self._record = read_json_map(path / RECORD)
        # Read after the checkpoints were listed, so that it reaches the newest of them.
        lines = (line for line in logged_lines(path) if line["split"] == "train")
        self._losses = [(line["step"], line.get("loss")) for line in lines]

    def history(self, step: int) -> list[Any]:
        """Tells what led to that step, even once its checkpoint is pruned.

        It stays the same when the run is resumed or lengthened, unless that step is trained anew.
        """
        settings = without_defaults(self._record["outcome"])
        settings |= dict.fromkeys(("num_train_steps", DECAY_START))
        logged = bisect_right(self._losses, step, key=itemgetter(0))
        return [settings, self._losses[logged - 1 : logged]]

    @property
    def is_finished(self) -> bool:
        if not self.checkpoints:
            return False
        config, step = self._record["config"], max(self.checkpoints)
        with suppress(InputError):
            best = read_json_map(self.checkpoints[step] / STATE).get("best", {})
            if best.get("validations_since", 0) >= (config.get("early_stopping") or float("inf")):
                return True
        return step >= config["num_train_steps"]


def weights_digest(checkpoint: Path) -> str:
    return listed_checksums(checkpoint).get(WEIGHTS) or file_digest(checkpoint / WEIGHTS)


class Watch:
    """Decides how long to go on. A run that is stopped has `timeout` seconds to start again."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._last_alive = timeout, time.monotonic()
        self._is_alive = self._has_spoken = False

    def awaits_start(self, paths: Sequence[Path]) -> bool:
        if (absent := next((path for path in paths if not is_run(path)), None)) is None:
            return False
        seconds = self._timeout * _TIMEOUTS_FOR_A_START
        if time.monotonic() - self._last_alive > seconds:
            raise InputError(
                f"No run has begun in {absent}. Check the path, or raise --watch_timeout."
            )
        if not self._has_spoken:
            say(f"Waiting up to {seconds:,.0f} s for a run to begin in {absent}.")
        self._has_spoken = True
        return True

    def look(self, paths: Sequence[Path]) -> None:
        """Call this before listing checkpoints, or a run's last one could come in between."""
        was_alive, self._is_alive = self._is_alive, any(is_locked(path / LOCK) for path in paths)
        if was_alive or self._is_alive:
            self._last_alive = time.monotonic()

    def goes_on(self, runs: Sequence[RunState]) -> bool:
        unfinished = [run for run in runs if not run.is_finished]
        if self._is_alive or (unfinished and time.monotonic() - self._last_alive < self._timeout):
            return True
        for run in unfinished:
            warn(f"{run.path} has stopped before its end. Run this again when it is resumed.")
        return False
