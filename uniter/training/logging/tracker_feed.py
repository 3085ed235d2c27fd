"""Feeding a tracker from a thread, so that training neither waits for it nor fails with it.

metrics.jsonl is the truth: whatever a tracker lacks is sent from there at the next launch.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from uniter.outputs import save_json
from uniter.terminal import warn
from uniter.training.logging.trackers import TRACKERS, Tracker
from uniter_data.errors import first_line
from uniter_data.storage.json_files import read_json_map

Step = tuple[int, dict[str, float]]
RETRY_SECONDS, CLOSING_SECONDS = 60, 60
_SEND, _FLUSH, _CLOSE = range(3)


def forget_tracked_runs(run: Path) -> None:
    """Make the next launch start new tracked runs, as they cannot go back to redo steps."""
    for name in TRACKERS:
        _record_of(run, name).unlink(missing_ok=True)


def _record_of(run: Path, name: str) -> Path:
    return run / "trackers" / f"{name}.json"


class TrackerFeed:
    def __init__(
        self, name: str, run: Path, config: Mapping[str, Any], step: int, past: Iterable[Step]
    ) -> None:
        self._name, self._run, self._config, self._resumed_at = name, run, config, step
        self._unsent, self._is_finished, self._has_warned = deque(past), False, False
        self._tracker: Tracker | None = None
        self._requests: SimpleQueue[int] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()
        self._requests.put(_SEND)

    def log(self, step: Step) -> None:
        self._unsent.append(step)
        self._requests.put(_SEND)

    def flush(self) -> None:
        self._requests.put(_FLUSH)

    def close(self, is_finished: bool) -> None:
        self._is_finished = is_finished
        self._requests.put(_CLOSE)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn(f"no answer in {CLOSING_SECONDS} s")

    def _serve(self) -> None:
        request, retry_at = _SEND, 0.0
        while request != _CLOSE:
            request = self._requests.get()
            if request == _CLOSE or time.monotonic() >= retry_at:
                try:
                    self._carry_out(request)
                except Exception as error:  # the trackers' libraries share no base class
                    self._warn(first_line(error)[:200] or repr(error))
                    retry_at = time.monotonic() + RETRY_SECONDS

    def _carry_out(self, request: int) -> None:
        tracker = self._tracker or self._open()
        while self._unsent:
            step, values = self._unsent[0]
            if step > tracker.step:
                tracker.log(step, values)
                tracker.step = step
            self._unsent.popleft()
        if request == _FLUSH:
            tracker.flush()
        elif request == _CLOSE:
            tracker.close(self._is_finished)
        if request != _SEND:
            self._record(tracker)

    def _open(self) -> Tracker:
        file = _record_of(self._run, self._name)
        earlier = read_json_map(file) if file.exists() else {}
        self._tracker = TRACKERS[self._name](
            self._run, self._config, earlier.get("id"), earlier.get("step", 0), self._resumed_at
        )
        self._record(self._tracker)
        return self._tracker

    def _record(self, tracker: Tracker) -> None:
        save_json(_record_of(self._run, self._name), {"id": tracker.id, "step": tracker.step})

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            warn(
                f"{self._name} has failed ({cause}). Training does not depend on it, and "
                "metrics.jsonl has every line. What it lacks is sent if it answers again."
            )
        self._has_warned = True
