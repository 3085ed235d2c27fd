"""The tasks that generate text."""

from uniter.tasks.generation.prefix import (
    CaptionTask,
    NliTask,
    PrefixTask,
    RegionCaptionTask,
    Seq2SeqTask,
)

__all__ = ["CaptionTask", "NliTask", "PrefixTask", "RegionCaptionTask", "Seq2SeqTask"]
