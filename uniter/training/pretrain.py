"""From a config to a finished run: setting it up, checking it and resuming it."""

import gc
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from uniter.checkpoints.broadcast import shared_checkpoint, shared_resume_state
from uniter.checkpoints.folder import Description, checkpoints_of, step_of
from uniter.checkpoints.locate import Checkpoint, read_checkpoint
from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine, RankLostError
from uniter.outputs import REPORT
from uniter.runtime.device import choose_compute
from uniter.runtime.limits import ModelLimits
from uniter.terminal import say, warn
from uniter.training.data import RunData, TaskDataset
from uniter.training.decay_restarts import starting_point
from uniter.training.epochs import counted_epochs
from uniter.training.fit import check_training, check_validation
from uniter.training.initial import build_model, model_config_of
from uniter.training.logging.report import write_training_report
from uniter.training.logging.trackers import check_installed
from uniter.training.messages import announce, conclude, divergences
from uniter.training.recorded import (
    Config,
    ValidationRecord,
    lasting_keys_in_file,
    rows_before_appending,
    with_recorded_values,
)
from uniter.training.repeats import derived_keys, environment_of, repeat_in_words, repeated_batches
from uniter.training.run_folder import PastRun, RunFolder, fixed_settings
from uniter.training.trainer import Trainer
from uniter_data import InputError

Rows = Mapping[str, int]  # as `rows_before_appending` gives them


def pretrain(
    config: TrainingConfig, engine: Engine | None = None, config_file: Path | None = None
) -> Trainer:
    """Train, or continue the run in `output_dir`. Every rank calls this."""
    engine = engine or Engine()
    while True:
        try:
            trainer = _train_with_these_ranks(config, engine, config_file)
            if not trainer.awaits_other_ranks:
                return trainer
            del trainer
        except RankLostError:
            if not engine.is_elastic:
                raise
            warn("A rank is lost. Meeting the others again, to continue from the last checkpoint.")
        gc.collect()  # the old model's memory is needed for the new one
        engine.rejoin()


def _train_with_these_ranks(
    loaded: TrainingConfig, engine: Engine, config_file: Path | None
) -> Trainer:
    with closing(RunFolder(Path(loaded.output_dir), config_file)) as folder:
        record = engine.on_main(lambda: folder.record(loaded.branch_from))
        config = with_recorded_values(loaded, loaded.given, record)
        rows = engine.on_main(lambda: rows_before_appending(config, record))
        config = _counted(config, engine, rows, record)
        past = engine.on_main(lambda: starting_point(folder.inspect(), config))
        engine.on_main(lambda: check_installed(config.report_to))
        config = _as_it_began(config, past)
        declared = engine.on_main(lambda: fixed_settings(config, engine.world_size))
        engine.on_main(lambda: folder.check_same_settings(past, declared))
        source = past.checkpoint or config.checkpoint
        start = shared_checkpoint(engine, source) if source else None
        trainer = build_trainer(config, engine, start, rows, past.checkpoint is not None)
        validation = engine.on_main(partial(check_fit, trainer, start, record, past.checkpoint))
        if start is not None and past.checkpoint is not None:
            # Idle heads are drawn anew, and come out otherwise once an embedding has grown.
            trainer.model.load_state_dict(start.untrained_weights, strict=False)
        initial = None if past.checkpoint else start
        environment = engine.on_main(partial(environment_of, trainer, initial, record))
        del start, initial  # it holds a second copy of the weights
        settings = engine.on_main(lambda: declared | _settings_of_data(trainer))
        engine.on_main(lambda: folder.check_same_settings(past, settings))
        if past.checkpoint is not None:
            trainer.load_state_dict(*shared_resume_state(engine, past.checkpoint))
        trainer.continue_with(settings, validation)
        finished = trainer.is_finished
        if not finished:
            was_lengthened = _changes_its_rates(config, past) or (record or {}).get(
                "was_lengthened"
            )
            record = {
                "config": asdict(config),
                "outcome": settings,
                "environment": environment,
                "validation": asdict(validation),
                "rows": trainer.data.rows,
                "lasting_keys_in_file": lasting_keys_in_file(config.given),
                "derived_keys": derived_keys(config),
                "size_is_a_recipes": config.given.size_is_a_recipes,
                "was_lengthened": bool(was_lengthened),
            }
            if config.given.repeats and past.outcome is None:
                engine.on_main(lambda: say(repeat_in_words(config, record)))
            engine.on_main(lambda: folder.begin(past, record))
            if engine.is_main:
                announce(trainer, past)
            trainer.train()
        if engine.is_main:
            if not finished or not (trainer.run / REPORT).exists():
                write_training_report(trainer.run, divergences(trainer))
            conclude(trainer, finished)
    return trainer


def trainer_of_a_new_run(config: TrainingConfig, engine: Engine) -> Trainer:
    """Make every check that a new run or a new branch makes at its start, and write nothing."""
    past = engine.on_main(lambda: starting_point(PastRun(), config))
    trunk = past.checkpoint and past.checkpoint.absolute().parent.parent
    record = engine.on_main(lambda: RunFolder(trunk).record(None) if trunk else None)
    config = with_recorded_values(config, config.given, record)
    rows = engine.on_main(lambda: rows_before_appending(config, record))
    config = _as_it_began(_counted(config, engine, rows, record), past)
    source = past.checkpoint or config.checkpoint
    start = shared_checkpoint(engine, source) if source else None
    trainer = build_trainer(config, engine, start, rows, past.checkpoint is not None)
    engine.on_main(lambda: check_fit(trainer, start, record, past.checkpoint))
    if past.checkpoint is not None:
        settings = engine.on_main(
            lambda: fixed_settings(config, engine.world_size) | _settings_of_data(trainer)
        )
        engine.on_main(lambda: RunFolder(trainer.run).check_same_settings(past, settings))
        trainer.step = step_of(past.checkpoint)
    return trainer


def build_trainer(
    config: TrainingConfig,
    engine: Engine,
    start: Checkpoint | None,
    rows: Rows | None = None,
    resumes: bool = False,
) -> Trainer:
    """Everything that can refuse a config, short of writing anything."""
    with engine.together():
        if engine.world_size > (config.batches_per_update or engine.world_size):
            raise InputError(
                f"batches_per_update is {config.batches_per_update}, too few for "
                f"{engine.world_size} ranks. Start at most that many, or raise it in a new run."
            )
        compute = choose_compute(engine, config.precision, config.fp16)
        data = open_data(config, start, rows, is_new_run=not resumes)
        model, description = build_model(config, data, start, resumes)
        data.check_against(ModelLimits.of(model))
        trainer = Trainer(config, data, model, description, engine, compute)
        del model  # importing a tokenizer can keep this frame alive, long after the run
    for parameter in trainer.model.parameters():  # other processors may draw other numbers
        engine.broadcast(parameter.data)
    return trainer


def check_fit(
    trainer: Trainer,
    start: Checkpoint | None,
    record: Mapping[str, Any] | None = None,
    resumed: Path | None = None,
) -> ValidationRecord:
    """Checks what is new to the run, and returns what it validates on from now."""
    config, data, step = trainer.config, trainer.data, step_of(resumed) if resumed else 0
    if record is None:
        check_training(config, data, trainer.model, start)
    validation = ValidationRecord(
        step,
        {each.name: each.fingerprint() for each in data.val},
        {each.name: each.text_fingerprint() for each in data.val},
    )
    if record is not None and validation.continues(record, asdict(config)):
        validation.since = min(step, ValidationRecord.read(record).since)
    else:
        for note in check_validation(config, data, trainer.model, trainer.description):
            say(note)
    return validation


def open_data(
    config: TrainingConfig,
    start: Checkpoint | None,
    rows: Rows | None = None,
    is_new_run: bool = True,
) -> RunData:
    positions = model_config_of(config, start).max_position_embeddings
    data = RunData(
        config, start.description.vocabulary if start else None, positions, rows, is_new_run
    )
    if config.early_stopping and not data.val:
        raise InputError("early_stopping needs validation data. Add some, or leave it out.")
    return data


def _counted(
    config: TrainingConfig,
    engine: Engine,
    rows: Rows | None = None,
    record: Mapping[str, Any] | None = None,
) -> TrainingConfig:
    """Fill in the keys that rank 0 works out. Each rank keeps its own paths."""

    def open_train() -> list[TaskDataset]:
        alone = config.replaced(val_datasets=[], early_stopping=None)
        return open_data(alone, _for_its_description(config), rows, is_new_run=False).train

    def keys() -> dict[str, Any]:
        found = repeated_batches(config, engine.world_size)
        found |= counted_epochs(config.replaced(**found), engine.world_size, open_train, record)
        if (config.profile_step or 0) > (
            steps := found.get("num_train_steps", config.num_train_steps)
        ):
            raise InputError(f"profile_step is beyond the run's {steps:,} updates. Lower it.")
        return found

    return config.replaced(**engine.on_main(keys))


def _for_its_description(config: TrainingConfig) -> Checkpoint | None:
    """A checkpoint with the run's positions and tokenizer. Its initial one may be gone by now."""
    trunk = [Path(config.branch_from)] if config.branch_from else []
    for folder in [*reversed(checkpoints_of(Path(config.output_dir))), *trunk]:
        with suppress(InputError):  # it is damaged, which is dealt with later
            return Checkpoint(folder, {}, Description.read(folder))
    return read_checkpoint(config.checkpoint) if config.checkpoint else None


def _changes_its_rates(config: TrainingConfig, past: PastRun) -> bool:
    """Whether the run is being lengthened so that a new run of that length would differ."""
    steps = past.outcome["num_train_steps"] if past.outcome and past.checkpoint else None
    return config.decay in ("linear", "cosine") and steps not in (None, config.num_train_steps)


def _as_it_began(config: Config, past: PastRun) -> Config:
    """Fill in the defaults that the run began with, which it keeps even when lengthened."""
    earlier = past.outcome or past.trunk
    if earlier and config.muon_precision == "auto":
        config = config.replaced(muon_precision=earlier.get("muon_precision", "fp32"))
    if config.warmup_steps is None:
        config = config.replaced(
            warmup_steps=earlier["warmup_steps"] if earlier else config.usual_warmup
        )
    return config


def _settings_of_data(trainer: Trainer) -> dict[str, Any]:
    """Describe the settings that need the opened data, so that files may move between launches."""
    return {
        "precision": trainer.compute.precision,
        "muon_precision": trainer.stepper.optimizer.muon_precision,
        "match_sighted_batches": any(p.unseen_regions is not None for p in trainer.data.train),
        "train_datasets": {
            each.name: [number, each.weight, each.fingerprint()]
            for number, each in enumerate(trainer.data.train)
        },
    }
