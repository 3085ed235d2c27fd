"""A plugin that brings about the real fault which FAULT names, on the last rank at update 3."""

import os
import resource
import time

import psutil

from uniter.training.trainer import Trainer

real_train_step, real_save = Trainer.train_step, Trainer.save
FAULT = os.environ["FAULT"]


def train_step(trainer, update, batches, stop):
    if update.step == 3 and trainer.engine.rank == trainer.engine.world_size - 1:
        if FAULT == "worker":
            psutil.Process().children()[-1].kill()
        elif FAULT == "memory":  # in the backward pass, once the first buckets may have left
            resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
            weight = trainer.model.uniter.encoder.layer[0].output.dense.weight
            weight.register_hook(lambda grad: grad.new_empty(1 << 42))
    return real_train_step(trainer, update, batches, stop)


def save(trainer, *args):
    time.sleep(8 * (FAULT == "slow save"))
    real_save(trainer, *args)


Trainer.train_step, Trainer.save = train_step, save
