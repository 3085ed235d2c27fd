"""`uniter.pretrain` and `uniter.finetune`: training from Python."""

import atexit
import json
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch._dynamo  # noqa: F401 (an optimizer would import it, and so keep the first model alive)

from uniter.config.files import ConfigSource, load_config
from uniter.distributed.base import Engine
from uniter.distributed.launch import connect
from uniter.errors import RunStopped, memory_failures
from uniter.runs import Run
from uniter.training import finetune as finetuning
from uniter.training import pretrain as pretraining
from uniter.training.trainer import Trainer
from uniter_data import InputError


def pretrain(config: ConfigSource = None, **keys: Any) -> Run:
    """Train or continue a run. `keys` outrank `config`: a file, a recipe's name or a dict."""
    return _train(config, keys, load_config, pretraining.pretrain)


def finetune(config: ConfigSource = None, **keys: Any) -> Run:
    """As `pretrain`, with the keys of `uniter finetune`. `checkpoint` may be a `Run`."""
    return _train(config, keys, finetuning.load_finetuning_config, finetuning.finetune)


def _train(
    source: ConfigSource,
    keys: Mapping[str, Any],
    load: Callable[..., Any],
    run: Callable[..., Trainer],
) -> Run:
    keys = {"num_train_epochs" if name == "epochs" else name: v for name, v in keys.items()}
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    config = load(file or _as_in_a_file(source or {}), _as_in_a_file(keys))
    with memory_failures():
        trainer = run(config, _engine(), file)
    # Libraries such as matplotlib leave cycles that keep their callers' frames, and so `trainer`.
    del trainer.model, trainer.stepper, trainer.meter
    if not trainer.is_finished:  # or a loop over seeds would go on to the next
        raise RunStopped(f"{trainer.run} was stopped by a signal. The same call continues it.")
    return _engine().on_main(lambda: Run(trainer.run))


@cache
def _engine() -> Engine:
    """Ranks meet once, however many runs a script trains."""
    engine = connect()
    atexit.register(engine.close)
    return engine


def _as_in_a_file(values: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Run | os.PathLike):
            return os.fspath(value.path if isinstance(value, Run) else value)
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):  # numpy's and torch's numbers
            return value.tolist()
        raise InputError(f"A config cannot hold {value!r}. Give text, numbers, lists and dicts.")

    return json.loads(json.dumps(values, default=plain))
