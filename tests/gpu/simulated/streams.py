"""Streams as vector clocks. Work is done at once, and a read that might come too early raises."""

import weakref
from collections import Counter
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

_numbers = count()


class Stream:
    def __init__(self, device=None):
        self.number = next(_numbers)
        # For each stream, the time up to which its work comes before this one's next.
        self.clock = Counter({self.number: 1})

    def wait_stream(self, other):
        self.clock |= other.clock
        other.clock[other.number] += 1

    def synchronize(self):
        host.clock |= self.clock
        self.clock[self.number] += 1

    def is_capturing(self):
        return host.capture is not None

    def record_event(self):
        return SimpleNamespace(query=lambda: True)


DEFAULT = Stream()
host = SimpleNamespace(stream=DEFAULT, clock=Counter(), capture=None, sync_debug_mode="default")
_last_writes = weakref.WeakKeyDictionary()  # storage → bytes → a stream's number and time


@contextmanager
def using(stream):
    outer, host.stream = host.stream, stream
    try:
        yield
    finally:
        host.stream = outer


def wait_for_device(reason):
    """The host blocks until the current stream is done."""
    if host.capture is not None:
        raise RuntimeError(f"CUDA error: {reason} is not permitted when stream is capturing")
    if host.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")
    host.stream.synchronize()


def _bytes_of(twin):
    """The first that it spans, and the one after the last."""
    last = sum((size - 1) * step for size, step in zip(twin.shape, twin.stride()))
    first = twin.storage_offset()
    return first * twin.itemsize, (first + last + 1) * twin.itemsize


def check_reads(twins, reader):
    for twin in twins:
        for (first, end), (writer, time) in _last_writes.get(twin.untyped_storage(), {}).items():
            if host.stream.clock[writer] >= time or host.clock[writer] >= time:
                continue
            read_first, read_end = _bytes_of(twin)
            if twin.numel() and read_first < end and first < read_end:
                raise AssertionError(f"a race between streams: {reader} reads too early")


def note_writes(twins):
    number = host.stream.number
    for twin in twins:
        writes = _last_writes.setdefault(twin.untyped_storage(), {})
        writes[_bytes_of(twin)] = number, host.stream.clock[number]
