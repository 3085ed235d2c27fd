"""Modules that a release had elsewhere stay importable under their released names."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "uniter.hardware": "uniter.execution",
    "uniter.hardware.device": "uniter.execution.device",
    "uniter.hardware.loader": "uniter.execution.loader",
    "uniter.hardware.throughput": "uniter.training.throughput",
    "uniter.limits": "uniter.execution.limits",
    "uniter.reports.evaluation": "uniter.evaluation.report",
    "uniter.reports.training": "uniter.training.report",
    "uniter.training.handover": "uniter.checkpoints.broadcast",
    "uniter.training.reporter": "uniter.training.metrics_log",
    "uniter.training.sums": "uniter.tasks.base",
} | {
    f"uniter.tasks.{name}": f"uniter.tasks.pretraining.{name}"
    for name in ("bert", "itm", "masked_regions", "mlm")
}


class _Forwarder:
    """A finder and loader, so that nothing is imported before it is asked for."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.insert(0, _Forwarder())
