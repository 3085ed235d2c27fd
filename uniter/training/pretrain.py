"""From a config to a finished run: set-up, checks, resuming, and the closing words."""

import gc
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from uniter.checkpoints.broadcast import shared_checkpoint, shared_resume_state
from uniter.checkpoints.folder import CHECKPOINTS
from uniter.checkpoints.locate import Checkpoint
from uniter.config.schema import TrainingConfig
from uniter.engines.base import Engine, RankLostError
from uniter.execution.device import choose_compute
from uniter.execution.limits import ModelLimits
from uniter.reports.pages import REPORT
from uniter.terminal import say, warn
from uniter.training.data import RunData
from uniter.training.decay_restarts import starting_point
from uniter.training.initial import build_model, model_config_of
from uniter.training.report import write_training_report
from uniter.training.run_folder import PastRun, RunFolder, fixed_settings
from uniter.training.trackers import check_installed
from uniter.training.trainer import Trainer
from uniter_data import InputError
from uniter_model.kernels.choice import uses_triton

WARMUP_SHARE = TrainingConfig.warmup_share
_STEPS_UP = "the learning rate steps up to the longer schedule, which reaches zero at the new end."
_WHEN_LENGTHENED = {
    "wsd": "the run goes on from before its decay.",
    "constant": "the learning rate stays as it is.",
}


def pretrain(
    config: TrainingConfig, engine: Engine | None = None, config_file: Path | None = None
) -> Trainer:
    """Train, or continue the run in `output_dir`. Every rank calls this."""
    engine = engine or Engine()
    while True:
        try:
            trainer = _train_with_these_ranks(config, engine, config_file)
            if not _awaits_other_ranks(trainer):
                return trainer
            del trainer
        except RankLostError:
            if not engine.is_elastic:
                raise
            warn("A rank is lost. Meeting the others again, to continue from the last checkpoint.")
        gc.collect()  # the old model's memory is needed for the new one
        engine.rejoin()


def _awaits_other_ranks(trainer: Trainer) -> bool:
    return trainer.engine.is_elastic and not (trainer.is_finished or trainer.was_signalled)


def _train_with_these_ranks(
    config: TrainingConfig, engine: Engine, config_file: Path | None
) -> Trainer:
    with closing(RunFolder(Path(config.output_dir), config_file)) as folder:
        past = engine.on_main(lambda: starting_point(folder.inspect(), config))
        engine.on_main(lambda: check_installed(config.report_to))
        config = _with_warmup(config, past)
        declared = engine.on_main(lambda: fixed_settings(config, engine.world_size))
        engine.on_main(lambda: folder.check_same_settings(past, declared))
        source = past.checkpoint or config.checkpoint
        start = shared_checkpoint(engine, source) if source else None
        trainer = build_trainer(config, engine, start)
        for doubt in trainer.data.doubts(start) if engine.is_main else ():
            warn(doubt)
        if start is not None and past.checkpoint is not None:
            # Idle heads are drawn anew, and come out otherwise once an embedding has grown.
            trainer.model.load_state_dict(start.untrained_weights, strict=False)
        del start  # it holds a second copy of the weights
        settings = engine.on_main(lambda: declared | _settings_of_data(trainer))
        engine.on_main(lambda: folder.check_same_settings(past, settings))
        if past.checkpoint is not None:
            trainer.load_state_dict(*shared_resume_state(engine, past.checkpoint))
        finished = trainer.is_finished
        if not finished:
            engine.on_main(lambda: folder.begin(past, config, settings))
            if engine.is_main:
                _announce(trainer, past)
            trainer.train()
        if engine.is_main:
            if not finished or not (trainer.run / REPORT).exists():
                write_training_report(trainer.run)
            _conclude(trainer, finished)
    return trainer


def build_trainer(config: TrainingConfig, engine: Engine, start: Checkpoint | None) -> Trainer:
    """Everything that can refuse a config, short of writing anything."""
    with engine.together():
        if engine.world_size > (config.batches_per_update or engine.world_size):
            raise InputError(
                f"batches_per_update is {config.batches_per_update}, too few for "
                f"{engine.world_size} ranks. Start at most that many, or raise it in a new run."
            )
        compute = choose_compute(engine, config.precision, config.fp16)
        data = open_data(config, start)
        model, description = build_model(config, data, start)
        data.check_against(ModelLimits.of(model))
        trainer = Trainer(config, data, model, description, engine, compute)
    for parameter in trainer.model.parameters():  # other processors may draw other numbers
        engine.broadcast(parameter.data)
    return trainer


def open_data(config: TrainingConfig, start: Checkpoint | None) -> RunData:
    positions = model_config_of(config, start).max_position_embeddings
    data = RunData(config, start.description.vocabulary if start else None, positions)
    if config.early_stopping and not data.val:
        raise InputError("early_stopping needs validation data. Add some, or leave it out.")
    return data


def _with_warmup(config: TrainingConfig, past: PastRun) -> TrainingConfig:
    """A lengthened run keeps the default warm-up that it began with."""
    if config.warmup_steps is not None:
        return config
    default = round(config.warmup_share * config.num_train_steps)
    earlier = past.outcome or past.trunk
    return replace(config, warmup_steps=earlier["warmup_steps"] if earlier else default)


def _settings_of_data(trainer: Trainer) -> dict[str, Any]:
    """These keys count by what they stand for, so files may move between launches."""
    return {
        "precision": trainer.compute.precision,
        "train_datasets": {
            pair.name: [number, pair.weight, pair.fingerprint()]
            for number, pair in enumerate(trainer.data.train)
        },
    }


def _announce(trainer: Trainer, past: PastRun) -> None:
    config, engine, model = trainer.config, trainer.engine, trainer.model
    if past.outcome and past.outcome["num_train_steps"] < config.num_train_steps:
        say(
            f"num_train_steps goes from {past.outcome['num_train_steps']} to "
            f"{config.num_train_steps}. The warm-up stays at {config.warmup_steps} updates, and "
            + _WHEN_LENGTHENED.get(config.decay, _STEPS_UP)
        )
    if past.trunk:
        say(f"Branching from {past.checkpoint}, with a decay up to {config.num_train_steps}.")
    elif past.checkpoint is not None:
        say(f"Resuming from {past.checkpoint}.")
    elif model.load_report is not None:
        say(f"Starting from {config.checkpoint}. {model.load_report}")
    if config.fp16 and config.precision == "auto" and not trainer.compute.is_gpu:
        say("There is no GPU, so training is in float32 although fp16 is true.")
    ranks = (
        f"{engine.world_size} ranks under {engine.name}" if engine.world_size > 1 else engine.name
    )
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"Training {size / 1e6:.1f}M parameters on {trainer.compute}, {ranks}.")
    if batches := config.batches_per_update:
        shares = sorted({batches // engine.world_size, -(-batches // engine.world_size)})
        say(
            f"batches_per_update outranks gradient_accumulation_steps: an update has {batches} "
            f"batches, {' or '.join(map(str, shares))} for each rank."
        )
    for pair in trainer.data.train:
        say(f"{pair.name}: {len(pair.dataset):,} examples")
    for note in trainer.data.notes():
        say(note)
    if config.freeze:
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        say(f"Frozen: {frozen / 1e6:.2f}M parameters.")
    if config.static_shapes:
        _announce_static_shapes(trainer)


def _announce_static_shapes(trainer: Trainer) -> None:
    how = "replayed as CUDA graphs" if trainer.stepper.graphs.captures else "without CUDA graphs"
    if trainer.compute.is_gpu and trainer.config.activation_checkpointing:
        how += ", which activation_checkpointing rules out"
    kernels = "Triton's" if uses_triton(trainer.compute.device, static=True) else "PyTorch's"
    say(f"Static shapes, on {kernels} kernels, {how}:")
    for name, plan in trainer.stepper.plans.items():
        say(f"  {name}: {plan}")


def _conclude(trainer: Trainer, was_finished: bool) -> None:
    saved = trainer.run / CHECKPOINTS / f"step_{trainer.step}"
    if trainer.has_stopped_early:
        say(
            f"Stopped early, as {trainer.config.early_stopping} validations in a row gained "
            f"nothing. Saved {saved}."
        )
    elif was_finished:
        say(f"This run is finished already: see {saved}. Raise num_train_steps to train further.")
    elif _awaits_other_ranks(trainer):
        say(f"The hosts have changed. Saved {saved}, to continue on the new ones.")
    elif trainer.step < trainer.config.num_train_steps:
        say(f"Stopped by a signal, and saved {saved}. Run the same command to continue.")
    else:
        say(f"Finished, and saved {saved}. The curves are in {trainer.run / REPORT}.")
    if trainer.config.keeps_best and trainer.best.step:
        best = saved.with_name(f"step_{trainer.best.step}")
        say(f"The best by validation is {best}, which --checkpoint {trainer.run} stands for.")
