"""Trains like scripts/pretrain.py, then saves each rank's own weights beside the config.

With OVERFLOW_AT set, rank 1's gradient is infinite at that update.
"""

import os
import sys
from pathlib import Path

import torch

from uniter.config.files import load_config
from uniter.distributed.launch import launched
from uniter.training.pretrain import pretrain
from uniter.training.trainer import Trainer
from uniter_model.weights import standalone_weights

config_file = Path(sys.argv[1])
overflow_at = int(os.environ.get("OVERFLOW_AT", 0))
real_train_step = Trainer.train_step


def save(trainer, label):
    path = config_file.with_name(f"{config_file.stem}.{label}.{trainer.engine.rank}.pt")
    torch.save(standalone_weights(trainer.model), path)


def train_step(trainer, update, batches, stop):
    if update.step != overflow_at:
        return real_train_step(trainer, update, batches, stop)
    factor = torch.inf if trainer.engine.rank == 1 else 1
    hook = trainer.model.word_head.bias.register_hook(lambda grad: grad * factor)
    save(trainer, "before")
    stop = real_train_step(trainer, update, batches, stop)
    save(trainer, "after")
    hook.remove()
    return stop


Trainer.train_step = train_step
with launched() as engine:
    save(pretrain(load_config(config_file), engine), "final")
