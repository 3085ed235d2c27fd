"""What the downstream tasks learn from the tutorial's models, over three seeds.

Usage, beside the tutorial's data: python -m benchmarks.downstream_learning DATA [TASK] [--KEY V]
DATA holds colour_qa/, snli_ve/ and entities/, which docs/downstream.md describes.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.finetuning import BLIND, RECIPE, over_seeds
from benchmarks.puzzles import write_puzzles
from benchmarks.seeds import DEV, IMAGES, SEEDS, command, spread, trained
from uniter_data import TxtTokLmdb
from uniter_data.storage.json_files import read_json_map

BOXES = Path("data/flickr8k/boxes")
GALLERY = 100


def vqa(data: Path, folder: Path, flags: list[str]) -> None:
    for split, held_out in (("train", ["--val_fraction=0.1"]), ("dev", [])):
        files = (
            data / f"colour_qa/{split}_{kind}.json.gz" for kind in ("questions", "annotations")
        )
        output = ["--img_db", IMAGES, "--output_dir", folder / split]
        command("prepare-task", "vqa", *files, *output, *held_out)
    keys = ["--task=vqa", *_picked_on_training(folder), *RECIPE, *flags]
    over_seeds("vqa", keys, folder, "acc", start="best")


def ve(data: Path, folder: Path, flags: list[str]) -> None:
    for split, held_out in (("train", ["--val_fraction=0.1"]), ("dev", [])):
        output = ["--img_db", IMAGES, "--output_dir", folder / split]
        command("prepare-task", "ve", data / f"snli_ve/{split}.jsonl.gz", *output, *held_out)
    recipe = ["--epochs=4", "--learning_rate=5e-4", "--train_batch_size=1280"]
    keys = ["--task=ve", *_picked_on_training(folder), *recipe, *flags]
    over_seeds("ve", keys, folder, "acc", start="best")
    over_seeds("ve, blind", [*keys, *BLIND], folder, "acc", start="best-blind")


def _picked_on_training(folder: Path) -> list[object]:
    """A tenth of the training images picks the checkpoint, so that dev has no say in it."""
    return [
        *("--train_img_db", IMAGES, "--test_txt_db", folder / "dev"),
        *("--train_txt_db", folder / "train", "--val_txt_db", folder / "train_val"),
    ]


def referring(data: Path, folder: Path, flags: list[str]) -> None:
    files = data / "entities/refs.json.gz", data / "entities/instances.json.gz"
    if not BOXES.exists():
        extractor = ["--grid=3", "--image_size=126", "--output_dir", BOXES]
        command("prepare-images", "flickr8k/images", "--boxes", files[1], *extractor)
    for split in ("train", "val"):
        output = ["--img_db", BOXES, "--output_dir", folder / split]
        command("prepare-task", "referring", *files, "--split", split, *output)
    keys = [
        *("--task=referring", "--train_img_db", BOXES),
        *("--train_txt_db", folder / "train", "--test_txt_db", folder / "val"),
        *("--epochs=3", "--learning_rate=1e-3", "--dropout=0"),
    ]
    over_seeds("referring", [*keys, *flags], folder, "acc", start="best")


def retrieval(data: Path, folder: Path, flags: list[str]) -> None:
    images = list(TxtTokLmdb(DEV, -1).img2txts)[:GALLERY]
    (folder / "images.txt").write_text("\n".join(images))
    chosen = ["--images", folder / "images.txt", "--img_db", IMAGES, "--output_dir", folder / "dev"]
    command("prepare-task", "retrieval", "flickr8k/Flickr8k.token.txt", *chosen)
    dev = ["--txt_db", folder / "dev", "--img_db", IMAGES, "--output_dir", folder / "zero-shot"]
    before = []
    for seed in SEEDS:
        command("predict", "--task=retrieval", "--checkpoint", trained("match", seed), *dev)
        before.append(read_json_map(folder / "zero-shot/scores.json"))
    shown = (f"{name} {spread(each[name] for each in before)}" for name in ("img_r1", "txt_r1"))
    print(f"zero-shot: {'; '.join(shown)}", flush=True)
    keys = [
        *("--task=retrieval", "--train_img_db", IMAGES),
        *("--train_txt_db", "data/flickr8k/train", "--test_txt_db", folder / "dev"),
        *("--train_loss=cls", "--negative_size=3"),
        *("--train_batch_size=32", "--num_train_steps=2600", "--optim=muon"),
        *("--learning_rate=2e-3", "--weight_decay=0.1", "--dropout=0"),
    ]
    over_seeds("retrieval", [*keys, *flags], folder, "img_r1", "txt_r1", start="match")


def nlvr2(data: Path, folder: Path, flags: list[str]) -> None:
    keys = [*write_puzzles("nlvr2", folder), *flags]
    for model in ("triplet", "paired", "paired-attn"):
        over_seeds(f"nlvr2, {model}", [*keys, "--model", model], folder, "acc")


def vcr(data: Path, folder: Path, flags: list[str]) -> None:
    # With NLVR2's smaller batches, some seeds never learn to follow the tag.
    recipe = ["--num_train_steps=1600", "--train_batch_size=2048", "--weight_decay=0.1"]
    keys = [*write_puzzles("vcr", folder), *recipe, *flags]
    over_seeds("vcr", keys, folder, "acc_qa", "acc_qar")


TASKS = {task.__name__: task for task in (vqa, ve, referring, retrieval, nlvr2, vcr)}


def run(data: str, *args: str) -> None:
    chosen = [args[0]] if args and args[0] in TASKS else []
    for name in chosen or TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            TASKS[name](Path(data), Path(scratch), list(args[len(chosen) :]))


if __name__ == "__main__":
    run(*sys.argv[1:])
