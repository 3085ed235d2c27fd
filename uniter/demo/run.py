"""The demo: write a corpus, train, evaluate, and show some guesses."""

import json
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

from uniter.config.commands import MlmOptions
from uniter.config.files import load_config
from uniter.demo.corpus import write_corpus
from uniter.demo.scenes import BACKDROPS, COLOURS, SHAPES
from uniter.distributed.base import Engine
from uniter.evaluation.mlm import evaluate_mlm
from uniter.terminal import say, say_table
from uniter.training.pretrain import pretrain
from uniter_data import InputError
from uniter_data.storage.json_files import write_json
from uniter_data.storage.ownership import content_of

SHOWN_CAPTIONS = 6


def demo(folder: Path) -> None:
    if folder.is_file() or content_of(folder):
        raise InputError(f"{folder} exists already. Pass a new folder as --output_dir.")
    data = folder / "data"
    say(f"Drawing scenes and writing their databases in {data}.")
    write_corpus(data)
    dataset = {"name": "scenes", "img": [str(data / "img_db")], "tasks": ["mlm"]}
    recipe = {
        "output_dir": str(folder / "run"),
        "model_config": "tiny",
        "train_datasets": [{**dataset, "db": [str(data / "train_db")]}],
        "val_datasets": [{**dataset, "db": [str(data / "val_db")]}],
        "train_batch_size": 896,
        "num_train_steps": 500,
        "valid_steps": 250,
        "learning_rate": 2e-3,
        "mlm_prob": 0.3,
        "dropout": 0.0,
        "fp16": False,
        "n_workers": 0,
    }
    write_json(folder / "config.json", recipe)
    pretrain(load_config(folder / "config.json"))

    say("\nEvery token of the held-out captions, masked in turn:")
    job = MlmOptions(
        checkpoint=[str(folder / "run")],
        txt_db=data / "val_db",
        img_db=data / "img_db",
        image_dir=data / "pictures",
        output_dir=folder / "eval",
        n_workers=0,
    )
    evaluate_mlm(job, Engine())
    say("")
    say_table(["held-out caption", "true", "with the image", "blind"], _guesses(folder / "eval"))


def _guesses(results: Path) -> list[list[str]]:
    rows = []
    with (results / "tokens.jsonl").open(encoding="utf-8") as file:
        captions = groupby(map(json.loads, file), itemgetter("id"))
        for number, (_, lines) in enumerate(islice(captions, 0, 3 * SHOWN_CAPTIONS, 3)):
            tokens = list(lines)
            kind = (COLOURS, SHAPES, BACKDROPS)[number % 3]
            masked = next(token for token in tokens if token["token"] in kind)
            text = " ".join("[MASK]" if token is masked else token["token"] for token in tokens)
            rows.append([text, masked["token"], masked["guess"]["image"], masked["guess"]["blind"]])
    return rows
