"""Choosing the engine from the launcher's environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from uniter.distributed.base import Engine, SharedError
from uniter.distributed.horovod_engine import HorovodEngine
from uniter.distributed.torch_engine import TorchEngine
from uniter.terminal import say_error
from uniter_data import InputError


def connect() -> Engine:
    if "HOROVOD_SIZE" in os.environ:
        return HorovodEngine(_size("HOROVOD_SIZE"))
    if "TORCHELASTIC_RUN_ID" in os.environ or _size("WORLD_SIZE") > 1:
        return TorchEngine()
    if (mpi_size := max(_size("OMPI_COMM_WORLD_SIZE"), _size("PMI_SIZE"))) > 1:
        return HorovodEngine(mpi_size)
    if _size("SLURM_STEP_NUM_TASKS") > 1:
        raise InputError(
            "srun started several tasks that do not know of each other, and each would train its "
            "own copy. Have srun start torchrun, as scripts/cluster/slurm.sbatch does."
        )
    return Engine()


@contextmanager
def launched() -> Iterator[Engine]:
    """The engine for a command. A failure that the ranks share is printed once."""
    engine = connect()
    try:
        yield engine
    except SharedError as error:
        if engine.is_main:
            say_error(error)
        engine.gather(None)  # a launcher kills rank 0 as soon as another rank exits
        engine.close()
        raise SystemExit(error.status) from None
    engine.close()


def _size(variable: str) -> int:
    return int(os.environ.get(variable) or 1)
