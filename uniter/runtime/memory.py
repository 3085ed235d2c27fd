"""How much memory this rank has needed, and how much it could have. All figures are in bytes."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from uniter.distributed.base import Engine
from uniter.runtime.device import Compute

_CGROUPS = Path("/sys/fs/cgroup")


def peak_memory(compute: Compute) -> int:
    return torch.cuda.max_memory_reserved(compute.device) if compute.is_gpu else host_memory()


def host_memory() -> int:
    """This process's memory. On a CPU we never give any back, so it is also the peak.

    The databases' pages do not count, as the kernel takes them back when it needs to.
    """
    return _resident("RssAnon") + _resident("RssShmem") + min(_resident("RssFile"), _libraries())


def memory_at_rest(compute: Compute) -> int:
    """What is in use before the first update, when little of the databases has been read."""
    if compute.is_gpu:
        return torch.cuda.memory_reserved(compute.device)
    return _resident("RssAnon") + _resident("RssShmem") + _resident("RssFile")


@cache
def _libraries() -> int:
    """Measured once, after the first updates, as this walks all of a large database's pages."""
    libraries = (m for m in psutil.Process().memory_maps() if not m.path.endswith(".mdb"))
    return sum(mapped.rss for mapped in libraries if mapped.path.startswith("/"))


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def memory_limit(compute: Compute, engine: Engine) -> int:
    """All that this rank could use: what it has, and what is free or is its share of the host's."""
    if compute.is_gpu:
        free, _ = torch.cuda.mem_get_info(compute.device)
        return free + torch.cuda.memory_reserved(compute.device)
    share = host_memory() + psutil.virtual_memory().available // engine.local_size
    return min([share, *(limit // engine.local_size for limit in _job_limits())])


def _job_limits() -> list[int]:
    """The limits of this process's control groups, as Docker and Slurm set them."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # "max" stands for none
                        limits.append(int((_CGROUPS / file).read_text()))
    return limits
