"""What pretraining and the image are worth to `classify`, over three seeds.

Usage, where the tutorial has run: python -m benchmarks.finetuning TRAIN_TABLE DEV_TABLE [--KEY V]
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

from uniter.cli.main import main
from uniter_data.storage.json_files import read_json_map

IMAGES, PRETRAINED = "data/flickr8k/img", "runs/flickr8k-mlm"
STARTS = {
    "pretrained": ["--checkpoint", PRETRAINED],
    "from scratch": ["--model_config", "tiny"],
    "pretrained, blind": ["--checkpoint", PRETRAINED, "--blind"],
}
RECIPE = ["--epochs=20", "--learning_rate=1e-3", "--dropout=0", "--train_batch_size=1280"]
SEEDS = (1, 2, 3)


def command(*args: object) -> None:
    with redirect_stdout(io.StringIO()):
        if status := main(list(map(str, args))):
            raise SystemExit(status)


def over_seeds(name: str, keys: list[Any], folder: Path, *metrics: str) -> None:
    """Prints each condition's mean and range on the test data."""
    found: dict[str, list[float]] = {}
    for seed in SEEDS:
        output = folder / f"{name} {seed}"
        command("finetune", "--seed", seed, "--output_dir", output, "--n_workers=0", *keys)
        for condition, figures in read_json_map(output / "test/metrics.json")["conditions"].items():
            for metric in metrics:
                found.setdefault(f"{condition} {metric}", []).append(figures[metric])
    shown = (f"{c} {fmean(a):.1%} ({min(a):.1%} to {max(a):.1%})" for c, a in found.items())
    print(f"{name}: {'; '.join(shown)}", flush=True)


def run(train_table: str, dev_table: str, *flags: str) -> None:
    """A tenth of the training images picks the checkpoint, so that dev has no say in it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, prepare = Path(scratch), ["prepare-task", "classify", "--img_db", IMAGES]
        command(*prepare, train_table, "--output_dir", folder / "train", "--val_fraction", 0.1)
        command(*prepare, dev_table, "--output_dir", folder / "dev")
        data = ["--train_txt_db", folder / "train", "--val_txt_db", folder / "train_val"]
        data += ["--test_txt_db", folder / "dev", "--train_img_db", IMAGES]
        for name, start in STARTS.items():
            over_seeds(
                name, ["--task=classify", *data, *start, *RECIPE, *flags], folder, "accuracy"
            )


if __name__ == "__main__":
    run(*sys.argv[1:])
