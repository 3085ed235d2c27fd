"""Watching and killing real training processes."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support import PRETRAIN, launcher
from uniter.checkpoints.run_log import read_metrics

TIMING = {"tokens_per_s", "seconds_per_update", "data_wait", "mfu", "peak_memory_mb"}


def log_without_timing(run):
    return [{k: v for k, v in line.items() if k not in TIMING} for line in read_metrics(run)]


def last_step(run):
    return max((line["step"] for line in read_metrics(run)), default=0)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


@contextmanager
def running(kind, ranks, config, *flags, script=PRETRAIN):
    command = list(map(str, [*launcher(kind, ranks), script, "--config", config, *flags]))
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def rank_process(process, rank):
    return next(
        child
        for child in process.children(recursive=True)
        if child.environ().get("HOROVOD_RANK", child.environ().get("RANK")) == str(rank)
    )


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))
