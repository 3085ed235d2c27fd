"""What pretraining and the image are worth to `classify`, over three seeds.

Usage, where the tutorial's data is prepared: python -m benchmarks.finetuning TRAIN DEV [--KEY V]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.seeds import IMAGES, SEEDS, command, spread, trained
from uniter_data.storage.json_files import read_json_map

BLIND = ["--blind", "--match_sighted_batches=false"]
STARTS = {
    "pretrained": ("best", []),
    "from scratch": (None, ["--model_config", "tiny-deep"]),
    "pretrained, blind": ("best-blind", BLIND),
}
RECIPE = ["--epochs=20", "--learning_rate=1e-3", "--dropout=0", "--train_batch_size=1280"]


def over_seeds(
    name: str, keys: list[Any], folder: Path, *metrics: str, start: str | None = None
) -> None:
    """Prints each condition's mean and range on the test data.

    Each seed starts from its own run of the tutorial's recipe `start`.
    """
    found: dict[str, list[float]] = {}
    for seed in SEEDS:
        output = folder / f"{name} {seed}"
        own = ["--checkpoint", trained(start, seed)] if start else []
        command("finetune", "--seed", seed, "--output_dir", output, "--n_workers=0", *own, *keys)
        for condition, figures in read_json_map(output / "test/metrics.json")["conditions"].items():
            for metric in metrics:
                found.setdefault(f"{condition} {metric}", []).append(figures[metric])
    print(f"{name}: {'; '.join(f'{c} {spread(a)}' for c, a in found.items())}", flush=True)


def run(train_table: str, dev_table: str, *flags: str) -> None:
    """A tenth of the training images picks the checkpoint, so that dev has no say in it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, prepare = Path(scratch), ["prepare-task", "classify", "--img_db", IMAGES]
        command(*prepare, train_table, "--output_dir", folder / "train", "--val_fraction", 0.1)
        command(*prepare, dev_table, "--output_dir", folder / "dev")
        data = ["--train_txt_db", folder / "train", "--val_txt_db", folder / "train_val"]
        data += ["--test_txt_db", folder / "dev", "--train_img_db", IMAGES]
        for name, (start, own) in STARTS.items():
            keys = ["--task=classify", *data, *own, *RECIPE, *flags]
            over_seeds(name, keys, folder, "accuracy", start=start)


if __name__ == "__main__":
    run(*sys.argv[1:])
