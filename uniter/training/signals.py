"""Turning SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into a request to save and stop."""

import signal
import threading
from typing import Any, Self

from uniter.runtime.loader import STOP_SIGNALS


class StopRequest:
    """A context manager; true once a signal has come. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self._received: set[int] = set()
        self._previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._received)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            heeded = (n for n in STOP_SIGNALS if not (n == signal.SIGHUP and is_under_nohup))
            self._previous = {number: signal.signal(number, self._on_signal) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)
