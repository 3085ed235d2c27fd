"""A plugin by which a test watches a job's ranks, and keeps the job from finishing too soon.

Each rank notes its updates in RUN.ranks, and takes its time while RUN.slow exists.
"""

import os
import time

from uniter.training.trainer import Trainer

real_train_step = Trainer.train_step


def train_step(trainer, update, batches, stop):
    engine = trainer.engine
    with trainer.run.with_suffix(".ranks").open("a") as file:
        file.write(f"{os.getpid()} {engine.rank} {engine.world_size} {update.step}\n")
    time.sleep(0.4 * trainer.run.with_suffix(".slow").exists())
    return real_train_step(trainer, update, batches, stop)


Trainer.train_step = train_step
