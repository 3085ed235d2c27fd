"""What a run says when it starts and when it ends."""

from uniter.checkpoints.folder import CHECKPOINTS, best_checkpoints, checkpoints_of
from uniter.config.files import read_model_config
from uniter.outputs import REPORT
from uniter.terminal import say, warn
from uniter.training.epochs import passes_in_words
from uniter.training.run_folder import PastRun
from uniter.training.trainer import Trainer
from uniter_model.kernels.packed_attention import attention_kernel
from uniter_model.kernels.transport import runs_on_triton

_STEPS_UP = "the learning rate steps up to the longer schedule, which reaches zero at the new end."
_WHEN_LENGTHENED = {
    "wsd": "the run goes on from before its decay.",
    "constant": "the learning rate stays as it is.",
}


def announce(trainer: Trainer, past: PastRun) -> None:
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
    if config.checkpoint and config.given.size_is_a_recipes:
        layers, width = model.config.num_hidden_layers, model.config.hidden_size
        named = read_model_config(config.model_config)
        if (layers, width) != (named.num_hidden_layers, named.hidden_size):
            say(
                f"The recipe's model_config, {config.model_config}, yields to the checkpoint's "
                f"size: {layers} layers of {width}."
            )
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
    describe_data(trainer)
    for warning in trainer.data.warnings():
        warn(warning)
    if changes := trainer.description.model_changes:
        names = (name if isinstance(name, str) else name["task"] for name in changes)
        say(f"The network is changed by {', '.join(names)}.")
    if config.profile_step and config.profile_step <= trainer.step:
        say(f"The run is past profile_step {config.profile_step:,}, so nothing is traced.")
    if config.lora_rank and not config.checkpoint:
        warn("Without --checkpoint, lora_rank adapts random weights, which stay frozen.")
    if config.freeze or config.lora_rank:
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        say(f"Frozen: {frozen / 1e6:.2f}M parameters.")
    if config.pads_to_static_shapes:
        _announce_static_shapes(trainer)


def describe_data(trainer: Trainer) -> None:
    passes = list(passes_in_words(trainer.config, trainer.data.train, trainer.engine.world_size))
    for line in (*(line for line, _ in passes), *trainer.data.notes()):
        say(line)
    for warning in filter(None, (warning for _, warning in passes)):
        warn(warning)


def _announce_static_shapes(trainer: Trainer) -> None:
    how = "replayed as CUDA graphs" if trainer.stepper.graphs.captures else "without CUDA graphs"
    if trainer.compute.is_gpu and trainer.config.activation_checkpointing:
        how += ", which activation_checkpointing rules out"
    device, config = trainer.compute.device, trainer.model.config
    head_width = config.hidden_size // config.num_attention_heads
    whose = attention_kernel(device, head_width)
    windows = " (PyTorch's in layers with a window)" if config.attention_window else ""
    say(f"Static shapes, with {whose} attention{windows}, {how}:")
    for name, plan in trainer.stepper.plans.items():
        transport = ""
        if trainer.data.tasks[name].traits.aligns_words and trainer.config.itm_ot_lambda:
            words, regions = (plan.shape.maxima[key] for key in ("max_txt_len", "max_num_bb"))
            whose = "Triton's" if runs_on_triton(device, True, words, regions) else "PyTorch's"
            transport = f"; {whose} transport on {words} × {regions}"
        say(f"  {name}: {plan}{transport}")


def conclude(trainer: Trainer, was_finished: bool) -> None:
    saved = trainer.run / CHECKPOINTS / f"step_{trainer.step}"
    diverged = divergences(trainer)
    if trainer.has_stopped_early:
        say(
            f"Stopped early, as {trainer.config.early_stopping} validations in a row gained "
            f"nothing. Saved {saved}."
        )
    elif was_finished:
        config = trainer.config
        fix = f"Raise num_train_{'epochs' if config.num_train_epochs else 'steps'} to train further"
        fix = "Pass another --output_dir to repeat it" if config.given.repeats else fix
        say(f"This run is finished already: see {saved}. {fix}.")
    elif trainer.awaits_other_ranks:
        say(f"The hosts have changed. Saved {saved}, to continue on the new ones.")
    elif trainer.step < trainer.config.num_train_steps:
        say(f"Stopped by a signal, and saved {saved}. Run the same command to continue.")
    else:
        ending = "Ended" if diverged else "Finished"
        say(f"{ending}, and saved {saved}. The curves are in {trainer.run / REPORT}.")
    for line in diverged:
        say(line)
    if trainer.config.keeps_best and trainer.best.step:
        best = saved.with_name(f"step_{trainer.best.step}")
        say(f"The best by validation is {best}, which --checkpoint {trainer.run} stands for.")


def divergences(trainer: Trainer) -> list[str]:
    """A sentence for each task whose loss has ended far above its lowest, and what to do."""
    found = {name: health.divergence() for name, health in trainer.meter.health.items()}
    lines = [f"The run diverged: the loss of {name} {how}." for name, how in found.items() if how]
    if not lines:
        return []
    kept, by = checkpoints_of(trainer.run), "validation"
    ranked = best_checkpoints(kept, "score") or best_checkpoints(kept, "val_loss")
    if not ranked:
        ranked, by = best_checkpoints(kept, "train_loss") or kept[::-1], "training loss"
    best = f"The best checkpoint that it kept, by {by}, is {ranked[0]}."
    if len(kept) == 1:
        best = f"The only checkpoint that it kept is {kept[0]}, from after that."
    return [*lines, f"{best} Try a lower learning_rate, or a longer warm-up."]
