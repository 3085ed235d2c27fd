"""The interface that ranks talk through. The base class is the single process."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from uniter.errors import EXPECTED_ERRORS, RunError, error_message, exit_status, memory_failures

T = TypeVar("T")


class SharedError(Exception):
    """One rank's failure, raised on all of them so that none is left waiting."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RankLostError(RunError):
    """Another rank has died, or has not answered in time."""


@contextmanager
def losing_ranks(*failures: type[Exception]) -> Iterator[None]:
    """Around a library's collectives, which report a lost rank as one of these `failures`."""
    try:
        with memory_failures():
            yield
    except RunError:
        raise
    except failures as error:
        cause = re.sub(r"\[\S+:\d+\] ", "", str(error)).strip().split("\n")[0].split(". ")[0]
        raise RankLostError(
            f"Contact with another rank is lost ({cause[:160]}). If it was killed, as for want of "
            "memory, run the same command to continue. If it is slow, raise "
            "UNITER_TIMEOUT_SECONDS. If the ranks never met, run `uniter doctor` on each host."
        ) from None


class Engine:
    name = "one process"
    rank = 0
    world_size = 1
    local_rank = 0
    local_size = 1
    is_elastic = False  # whether this process outlives the loss of another, by `rejoin`
    hosts_changed = False  # the launcher has told this rank that hosts have come or gone

    def sum_async(self, tensor: Tensor, name: str) -> Callable[[], Any]:
        """Start summing `tensor` over ranks, in place. Call the result to wait for it."""
        return lambda: None

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        return [value]

    def rejoin(self) -> None:
        """Meet whichever ranks there are now. This process may get another rank."""

    def close(self) -> None:
        pass

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        self.sum_async(tensor, "sum")()
        return tensor

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, all ranks raise. It must not itself communicate."""
        failure = None
        try:
            with memory_failures():
                yield
        except EXPECTED_ERRORS as error:
            if self.world_size == 1 or isinstance(error, RankLostError):
                raise
            failure = error_message(error), exit_status(error)
        for reported in self.gather(failure):
            if reported is not None:
                raise SharedError(*reported)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone; all ranks get its result, or its failure."""
        result: Any = None
        with self.together():
            if self.is_main:
                result = action()
        return self.gather(result)[0]
