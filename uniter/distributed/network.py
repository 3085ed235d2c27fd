"""Which network interface ranks meet on, how long they wait for each other, and hanging up."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from uniter.terminal import warn
from uniter_data import InputError

TIMEOUT = "UNITER_TIMEOUT_SECONDS"
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


class Connection(NamedTuple):
    descriptor: int
    family: int
    own_address: Any


def timeout_seconds(default: int) -> int:
    given = os.environ.get(TIMEOUT, "").strip() or str(default)
    if not given.isdecimal() or not int(given):
        raise InputError(f"{TIMEOUT} is {given!r}. Make it a positive whole number.")
    return int(given)


def follow_nccl_interface() -> None:
    """Left alone, Gloo goes by the host name, which often resolves to loopback."""
    if os.environ.get(_NCCL) and not os.environ.get(_GLOO):
        if name := nccl_interface(os.environ[_NCCL]):
            os.environ[_GLOO] = name
        else:
            warn(f"{_NCCL}={os.environ[_NCCL]} matches none of {', '.join(addresses())}.")


def nccl_interface(setting: str) -> str | None:
    """NCCL takes a list of prefixes; after `=` they are whole names, and after `^` left out."""
    excludes, patterns = setting.startswith("^"), setting.removeprefix("^")
    wanted = [name.strip() for name in patterns.removeprefix("=").split(",") if name.strip()]

    def place(name: str) -> int:
        matches = [name == w if patterns.startswith("=") else name.startswith(w) for w in wanted]
        return [*matches, True].index(True)

    chosen = [name for name in addresses() if (place(name) == len(wanted)) == excludes]
    return min(chosen, key=lambda name: (name == "lo", place(name)), default=None)


def gloo_interface() -> tuple[str, str]:
    """The interface that this rank uses, or would under torchrun, and what decides that."""
    if name := os.environ.get("HOROVOD_GLOO_IFACE"):
        return name, "horovodrun"
    followed = nccl_interface(os.environ[_NCCL]) if os.environ.get(_NCCL) else None
    if name := os.environ.get(_GLOO) or followed:
        return name, _NCCL if name == followed else _GLOO
    try:
        own = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        own = None
    return next((name for name, of in addresses().items() if own in of), "lo"), "the host name"


def addresses() -> dict[str, list[str]]:
    """The addresses of each network interface that is up and has any."""
    import psutil

    states, families = psutil.net_if_stats(), (socket.AF_INET, socket.AF_INET6)
    found = {
        name: [a.address for a in of if a.family in families and "%" not in a.address]
        for name, of in psutil.net_if_addrs().items()
        if name in states and states[name].isup
    }
    return {name: of for name, of in found.items() if of}


def tcp_connections() -> set[Connection]:
    """This process's open TCP connections, whichever library made them."""
    import psutil

    found = psutil.Process().net_connections("tcp")
    return {Connection(each.fd, each.family, each.laddr) for each in found if each.raddr}


def hang_up(connections: Iterable[Connection]) -> None:
    """Tell the other ends that these have ended. Closing them is left to their library."""
    for descriptor, family, own_address in connections:
        # The library may have closed it already, and the number may be another file's by now.
        with suppress(OSError), socket.fromfd(descriptor, family, socket.SOCK_STREAM) as copy:
            if copy.getsockname()[:2] == own_address:
                copy.shutdown(socket.SHUT_RDWR)
