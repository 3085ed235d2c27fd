"""Muon against AdamW at the same number of updates, each at its best rate.

Usage, where the tutorial's data is prepared: python -m benchmarks.optimizers [small|bert] [OPTIM]
The first seed walks along the rates, by factors of 2, until both neighbours are worse.
"""

import io
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import uniter
from benchmarks.seeds import IMAGES, SEEDS, command, spread

BERT, UNCASED = "google/bert_uncased_L-2_H-128_A-2", Path("data/flickr8k-uncased")
FIRST_RATES = {
    ("small", "adamw"): 2e-3,
    ("small", "muon"): 5e-3,
    ("bert", "adamw"): 2e-3,
    ("bert", "muon"): 4e-3,
}


@cache
def _keys(start: str) -> dict[str, Any]:
    """What differs from `flickr8k-sprint`."""
    if start == "small":
        return {"model_config": "small", "num_train_steps": 200}
    keys: dict[str, Any] = {"checkpoint": BERT, "model_config": ""}
    for name, split in (("train_datasets", "train"), ("val_datasets", "dev")):
        if not (UNCASED / split).exists():
            command(
                *("prepare-text", "flickr8k/Flickr8k.token.txt", "--tokenizer", BERT),
                *("--images", f"flickr8k/Flickr_8k.{split}Images.txt", "--img_db", IMAGES),
                *("--output_dir", UNCASED / split),
            )
        keys[name] = [{"name": "flickr8k", "db": UNCASED / split, "img": IMAGES, "tasks": "mlm"}]
    return keys | {"local_init": False, "word_init": False}


@cache
def _loss(start: str, optim: str, rate: float, seed: int) -> float:
    folder = f"runs/optimizers/{start}-{optim}-{rate:g}-{seed}"
    keys = _keys(start) | {
        "optim": optim,
        "learning_rate": rate,
        "seed": seed,
        "val_mlm_prob": 0.35,
    }
    with redirect_stdout(io.StringIO()):
        run = uniter.pretrain("flickr8k-sprint", output_dir=folder, **keys)
    loss = run.metrics["val/flickr8k/mlm/loss"]
    print(f"  {start}, {optim} at {rate:g}, seed {seed}: {loss:.3f}", flush=True)
    return loss


def compare(start: str, optim: str) -> None:
    rate, best = 0.0, FIRST_RATES[start, optim]
    while rate != best:
        rate = best
        best = min((rate, rate / 2, rate * 2), key=lambda r: _loss(start, optim, r, SEEDS[0]))
    losses = spread((_loss(start, optim, rate, seed) for seed in SEEDS), ".3f")
    print(f"{start}, {optim} at {rate:g}: {losses}", flush=True)


if __name__ == "__main__":
    chosen = [pair for pair in FIRST_RATES if set(sys.argv[1:]) <= set(pair)]
    if not chosen:
        sys.exit(__doc__)
    for pair in chosen:
        compare(*pair)
