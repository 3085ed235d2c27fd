"""How well one static shape for each task holds an epoch of real data.

python -m benchmarks.shapes CONFIG
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from uniter.config.files import load_config
from uniter.config.schema import TrainingConfig
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter.training.streams import Stream
from uniter_data import pack_rows
from uniter_data.batching.static import token_count


@dataclass
class Figures:
    name: str
    plan: str
    batches: int = 0
    plain: int = 0
    tokens: int = 0
    fillers: int = 0

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.plan}; {self.plain} of {self.batches} batches on the plain path; "
            f"{self.fillers / (self.fillers + self.tokens):.1%} filler tokens"
        )


def epoch_figures(config: TrainingConfig, least_batches: int = 300) -> Iterator[Figures]:
    """Over whole epochs of the batches that the run would take, until there are enough."""
    trainer = build_trainer(replace(config, static_shapes=True), Engine(), None)
    for number, pair in enumerate(trainer.data.train):
        plan = trainer.stepper.plans[pair.task.name]
        stream = Stream(number, pair, config.train_batch_size, config.seed)
        figures = Figures(pair.name, str(plan))
        while stream.cursor or figures.batches < least_batches:
            request, _ = stream.take()
            batch = pack_rows(pair.dataset.rows(request.indices, request.seed))
            fits, tokens = plan.shape.holds(batch), token_count(batch)
            figures.batches += 1
            figures.plain += not fits
            figures.tokens += tokens
            figures.fillers += fits * (plan.shape.tokens - tokens)
        yield figures


if __name__ == "__main__":
    for each in epoch_figures(load_config(sys.argv[1])):
        print(each)
