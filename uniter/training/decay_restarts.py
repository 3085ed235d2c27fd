"""Under `wsd`, a run goes on from before its decay: when it is lengthened, or in a branch."""

from dataclasses import replace
from pathlib import Path

from uniter.checkpoints.folder import DECAY_START, RECORD, checkpoints_of, damage, step_of
from uniter.config.schema import TrainingConfig
from uniter.training.run_folder import PastRun
from uniter.training.schedule import branch_step
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map


def starting_point(past: PastRun, config: TrainingConfig) -> PastRun:
    """`past`, with the checkpoint that this launch continues from."""
    if config.branch_from and config.decay != "wsd":
        raise InputError("branch_from starts a decay. Set decay to wsd.")
    earlier = past.outcome or {}
    if DECAY_START in earlier and config.num_train_steps > earlier["num_train_steps"]:
        past = _before_the_decay(past, Path(config.output_dir), earlier[DECAY_START])
    if config.branch_from and past.checkpoint is None:
        checkpoint = Path(config.branch_from).expanduser()
        return replace(past, checkpoint=checkpoint, trunk=_trunk(checkpoint, config))
    return past


def _before_the_decay(past: PastRun, run: Path, start: int) -> PastRun:
    """Go back to the last checkpoint before the decay, or else to the run's beginning."""
    folders = [folder for folder in checkpoints_of(run) if folder not in past.damaged]
    stable = (f for f in reversed(folders) if step_of(f) <= start and damage(f) is None)
    checkpoint = next(stable, None)
    later = [f for f in folders if checkpoint is None or step_of(f) > step_of(checkpoint)]
    return replace(past, checkpoint=checkpoint, decayed=tuple(reversed(later)))


def _trunk(checkpoint: Path, config: TrainingConfig) -> dict:
    """The fixed settings of the run that `checkpoint` is from."""
    step, record = branch_step(str(checkpoint)), checkpoint.absolute().parent.parent / RECORD
    if not (checkpoint.is_dir() and record.is_file()):
        raise InputError(f"branch_from: {checkpoint} is no checkpoint in a run's folder. Check it.")
    if problem := damage(checkpoint):
        raise InputError(f"branch_from: {checkpoint} is damaged ({problem}). Name another.")
    settings = read_json_map(record)["outcome"]
    last = step if settings["decay"] == "constant" else settings.get(DECAY_START, -1)
    if not settings["warmup_steps"] <= step <= last:
        raise InputError(
            f"branch_from: {checkpoint} was not saved at the full rate. Name one from between the "
            "warm-up and the decay of a run whose decay is wsd or constant."
        )
    if config.num_train_steps <= step:
        raise InputError(f"The branch decays from update {step}. Set num_train_steps above that.")
    return settings
