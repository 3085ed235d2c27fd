"""How long training waits for a checkpoint of `base`, against a save in the foreground."""

import time
from statistics import median
from unittest.mock import patch

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, memory_mb, ratio, seconds_of
from benchmarks.training import Ours
from uniter.checkpoints import folder
from uniter.training.trainer import Trainer

_TICK_SECONDS, _STALL_SECONDS = 0.001, 0.02


def run(setting: Setting) -> list[str]:
    options = {"output_dir": str(setting.folder / "saving"), "keep_checkpoints": 1}
    size = "tiny" if setting.rehearses else "base"
    ours = Ours(mlm_config(*databases(setting), size, train_batch_size=512, n_workers=0, **options))
    ours.train(1)  # the optimizer has no state before
    rounds = [
        (_in_the_foreground(ours.trainer), *_in_the_background(ours.trainer))
        for _ in range(setting.repeats + 1)
    ]
    plain, waits, stalls, totals, _ = zip(*rounds[1:])
    lost = [wait + stall for wait, stall in zip(waits, stalls)]
    first_plain, first_wait, first_stall, _, extra = rounds[0]
    return [
        f"training waits {ratio(lost, plain)} as long: {median(waits):.2f} s for the copy and "
        f"{median(stalls):.2f} s for the interpreter's lock, against {median(plain):.2f} s",
        f"a run's first save: {first_wait + first_stall:.2f} s against {first_plain:.2f} s",
        f"the checkpoint is whole after {median(totals):.2f} s; the copy takes {extra:,.0f} MB",
    ]


def _in_the_foreground(trainer: Trainer) -> float:
    """Without checksums, so that they do not flatter the ratio."""

    def save() -> None:
        target = trainer.run / folder.CHECKPOINTS / f"step_{trainer.step}"
        tensors, rest = trainer.stepper.optimizer.state_dict()
        folder.write_checkpoint(target, trainer.model, trainer.description, tensors, rest)
        folder.prune(trainer.run, 1)

    trainer.step += 1
    with patch.object(folder, "write_checksums"):
        return seconds_of(save)


def _in_the_background(trainer: Trainer) -> tuple[float, float, float, float]:
    """Seconds in the call, stalled afterwards, and until the end; and the MB that it added."""
    trainer.step += 1
    before, started = memory_mb("RssAnon"), time.perf_counter()
    trainer.save(None, lambda: None)
    waited, stalled = time.perf_counter() - started, 0.0
    while trainer.writer.is_writing:
        tick = seconds_of(lambda: time.sleep(_TICK_SECONDS))
        stalled += tick * (tick > _STALL_SECONDS)
    trainer.writer.wait()
    return waited, stalled, time.perf_counter() - started, memory_mb("RssAnon") - before
