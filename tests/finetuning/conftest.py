"""Questions about the demo's scenes, whose answers only the image holds."""

import csv

import pytest

from tests.finetuning.album import Album
from tests.support import write_json
from uniter.cli.main import main
from uniter.demo.scenes import BACKDROPS
from uniter_data import TxtTokLmdb


class Questions:
    def __init__(self, corpus, folder):
        self.corpus, self.folder, self.img_db = corpus, folder, corpus / "img_db"

    def scenes(self, split):
        """Each image's name, and the words of its captions."""
        db = TxtTokLmdb(self.corpus / f"{split}_db", -1)
        return {
            key.removesuffix(".npz"): {word for id_ in ids for word in db[id_]["raw"].split()}
            for key, ids in db.img2txts.items()
        }

    def rows(self, split, label=None):
        label = label or backdrop
        return [
            [f"q{number}", image, "the " * (1 + number % 5) + "on", label(words)]
            for number, (image, words) in enumerate(self.scenes(split).items())
        ]

    def prepare(self, name, rows, *flags, header=("id", "image", "text", "label")):
        with (self.folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        assert main(list(map(str, self.command(name, *flags)))) == 0
        return self.folder / name

    def command(self, name, *flags):
        return [
            *("prepare-task", "classify", self.folder / f"{name}.csv", "--img_db", self.img_db),
            *("--tokenizer", self.corpus / "train_db/tokenizer", "--overwrite"),
            *("--output_dir", self.folder / name, *flags),
        ]

    def config(self, run, train="train", val="val", **keys):
        values = {
            "task": "classify",
            "output_dir": str(run),
            "train_txt_db": str(self.folder / train),
            "train_img_db": str(self.img_db),
            "val_txt_db": val and str(self.folder / val),
            "train_batch_size": 448,
            "learning_rate": 3e-3,
            "log_steps": 5,
            "n_workers": 0,
        }
        if "checkpoint" not in keys:
            values["model_config"] = str(self.corpus / "micro.json")
        return write_json(run.with_suffix(".json"), values | keys)

    def predicting(self, checkpoint, txt_db, output_dir):
        data = ["--txt_db", self.folder / txt_db, "--img_db", self.img_db, "--n_workers", 0]
        return ["predict", "--checkpoint", checkpoint, *data, "--output_dir", output_dir]


def backdrop(words):
    (found,) = words & set(BACKDROPS)
    return found


@pytest.fixture(scope="session")
def questions(corpus, tmp_path_factory):
    made = Questions(corpus, tmp_path_factory.mktemp("questions"))
    for split in ("train", "val"):
        made.prepare(split, made.rows(split))
    return made


@pytest.fixture(scope="session")
def finetuned(questions, trained):
    run = questions.folder / "finetuned"
    config = questions.config(run, checkpoint=str(trained), num_train_epochs=6)
    assert main(["finetune", "--config", str(config)]) == 0
    return run


@pytest.fixture(scope="session")
def album(corpus, tmp_path_factory):
    return Album(tmp_path_factory.mktemp("album"), corpus)
