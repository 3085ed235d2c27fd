"""What the downstream tasks learn from the tutorial's models, over three seeds.

Usage, where the tutorial has run: python -m benchmarks.downstream_learning DATA [TASK] [--KEY V]
DATA holds colour_qa/, snli_ve/ and entities/, which docs/downstream.md describes.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.finetuning import IMAGES, PRETRAINED, RECIPE, command, over_seeds
from benchmarks.puzzles import write_puzzles
from uniter_data import TxtTokLmdb
from uniter_data.storage.json_files import read_json_map

MATCHING, BOXES = "runs/flickr8k-itm", Path("data/flickr8k/boxes")
GALLERY = 100


def vqa(data: Path, folder: Path, flags: list[str]) -> None:
    for split, held_out in (("train", ["--val_fraction=0.1"]), ("dev", [])):
        files = (
            data / f"colour_qa/{split}_{kind}.json.gz" for kind in ("questions", "annotations")
        )
        output = ["--img_db", IMAGES, "--output_dir", folder / split]
        command("prepare-task", "vqa", *files, *output, *held_out)
    over_seeds("vqa", ["--task=vqa", *_picked_on_training(folder), *RECIPE, *flags], folder, "acc")


def ve(data: Path, folder: Path, flags: list[str]) -> None:
    for split, held_out in (("train", ["--val_fraction=0.1"]), ("dev", [])):
        output = ["--img_db", IMAGES, "--output_dir", folder / split]
        command("prepare-task", "ve", data / f"snli_ve/{split}.jsonl.gz", *output, *held_out)
    recipe = ["--epochs=4", "--learning_rate=5e-4", "--train_batch_size=1280"]
    keys = ["--task=ve", *_picked_on_training(folder), *recipe, *flags]
    over_seeds("ve", keys, folder, "acc")
    over_seeds("ve, blind", [*keys, "--blind"], folder, "acc")


def _picked_on_training(folder: Path) -> list[object]:
    """A tenth of the training images picks the checkpoint, so that dev has no say in it."""
    return [
        *("--checkpoint", PRETRAINED, "--train_img_db", IMAGES, "--test_txt_db", folder / "dev"),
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
        *("--task=referring", "--checkpoint", PRETRAINED, "--train_img_db", BOXES),
        *("--train_txt_db", folder / "train", "--test_txt_db", folder / "val"),
        *("--epochs=3", "--learning_rate=1e-3", "--dropout=0"),
    ]
    over_seeds("referring", [*keys, *flags], folder, "acc")


def retrieval(data: Path, folder: Path, flags: list[str]) -> None:
    images = list(TxtTokLmdb("data/flickr8k/dev", -1).img2txts)[:GALLERY]
    (folder / "images.txt").write_text("\n".join(images))
    chosen = ["--images", folder / "images.txt", "--img_db", IMAGES, "--output_dir", folder / "dev"]
    command("prepare-task", "retrieval", "flickr8k/Flickr8k.token.txt", *chosen)
    dev = ["--txt_db", folder / "dev", "--img_db", IMAGES, "--output_dir", folder / "zero-shot"]
    command("predict", "--task=retrieval", "--checkpoint", MATCHING, *dev)
    scores = read_json_map(folder / "zero-shot/scores.json")
    print(f"zero-shot: img_r1 {scores['img_r1']:.1%}; txt_r1 {scores['txt_r1']:.1%}")
    keys = [
        *("--task=retrieval", "--checkpoint", MATCHING, "--train_img_db", IMAGES),
        *("--train_txt_db", "data/flickr8k/train", "--test_txt_db", folder / "dev"),
        *("--negative_size=31", "--hard_neg_size=3", "--train_batch_size=16"),
        *("--num_train_steps=1500", "--learning_rate=3e-4", "--dropout=0"),
    ]
    over_seeds("retrieval", [*keys, *flags], folder, "img_r1", "txt_r1")


def nlvr2(data: Path, folder: Path, flags: list[str]) -> None:
    keys = [*write_puzzles("nlvr2", folder), *flags]
    for model in ("triplet", "paired", "paired-attn"):
        over_seeds(f"nlvr2, {model}", [*keys, "--model", model], folder, "acc")


def vcr(data: Path, folder: Path, flags: list[str]) -> None:
    over_seeds("vcr", [*write_puzzles("vcr", folder), *flags], folder, "acc_qa", "acc_qar")


TASKS = {task.__name__: task for task in (vqa, ve, referring, retrieval, nlvr2, vcr)}


def run(data: str, *args: str) -> None:
    chosen = [args[0]] if args and args[0] in TASKS else []
    for name in chosen or TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            TASKS[name](Path(data), Path(scratch), list(args[len(chosen) :]))


if __name__ == "__main__":
    run(*sys.argv[1:])
