"""Runs `uniter pretrain` as one rank, on the simulated device or sharing a node's only GPU."""

import os
import sys

from tests.gpu import simulated  # isort: skip (the package installs it, which torch must follow)

import torch

from uniter.cli.main import main
from uniter.distributed import exchange, launch


def on_the_first_gpu(connect=launch.connect):
    # NCCL refuses two ranks on one GPU only if it takes them for one host.
    os.environ["NCCL_HOSTID"] = "host" + os.environ.get("HOROVOD_RANK", os.environ.get("RANK", ""))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    engine = connect()
    engine.local_rank = 0
    return engine


if __name__ == "__main__":
    exchange.BUCKET_BYTES = 8192  # so that a small model has several
    if simulated.is_wanted():
        from tests.gpu.simulated import collectives

        collectives.install()
    if torch.cuda.device_count() == 1:
        launch.connect = on_the_first_gpu
    sys.exit(main(["pretrain", *sys.argv[1:]]))
