"""Writing a checkpoint while training goes on."""

import threading
from collections.abc import Callable, Mapping

import torch
from torch import Tensor


class BackgroundWriter:
    """One write at a time, from copies on the CPU."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._copies: dict[tuple[str, str], Tensor] = {}

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def snapshot(self, group: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The copies last from save to save, as fresh memory takes longer to get than to fill."""
        self.wait()
        for name, tensor in tensors.items():
            if (group, name) not in self._copies:
                self._copies[group, name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._copies[group, name].copy_(tensor)
        return {name: self._copies[group, name] for name in tensors}

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except Exception as error:
                self._failure = error

        self.wait()
        self._thread = threading.Thread(target=run, daemon=True)  # a second Ctrl-C does not wait
        self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def wait(self) -> None:
        """Raises what the write did."""
        self.join()
        if self._failure is not None:
            raise self._failure

    def release(self) -> None:
        self.wait()
        self._copies = {}
