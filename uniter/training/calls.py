"""`uniter.pretrain` and `uniter.finetune`: training from Python."""

import atexit
import json
import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from uniter.config.files import Source, load_config
from uniter.engines.base import Engine
from uniter.engines.launch import connect
from uniter.errors import RunStopped, memory_failures
from uniter.runs import Run
from uniter.training import finetune as finetuning
from uniter.training import pretrain as pretraining
from uniter.training.trainer import Trainer
from uniter_data import InputError


def pretrain(config: Source = None, **keys: Any) -> Run:
    """Train or continue a run. `keys` outrank `config`: a file, a recipe's name or a dict."""
    return _train(config, keys, load_config, pretraining.pretrain)


def finetune(config: Source = None, **keys: Any) -> Run:
    """As `pretrain`, with the keys of `uniter finetune`. `checkpoint` may be a `Run`."""
    if "epochs" in keys:
        keys["num_train_epochs"] = keys.pop("epochs")

    def load(source: Source, overrides: Mapping[str, Any]) -> Any:
        return finetuning.load_finetuning_config(source, overrides, _engine().world_size)

    return _train(config, keys, load, finetuning.finetune)


def _train(
    source: Source, keys: Mapping[str, Any], load: Callable[..., Any], run: Callable[..., Trainer]
) -> Run:
    file = Path(source) if isinstance(source, str | os.PathLike) else None
    config = load(file or _as_in_a_file(source or {}), _as_in_a_file(keys))
    with memory_failures():
        trainer = run(config, _engine(), file)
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
