"""Photographs of one colour each, with tables about them, and a small extractor in a folder."""

import csv

import numpy as np
import torch
from PIL import Image

from uniter.cli.main import main

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 50, 220)}
HEADER = ("id", "image", "text", "shape", "label")
# Each kind's flags for prepare-task and for finetune, and the label of a photograph by its number.
KINDS = {
    "one": ([], [], lambda n: colour(n)),
    "several": (["--multi_label"], [], lambda n: colour(n) + (";rare" if n % 9 == 0 else "")),
    "number": (["--regression"], [], lambda n: 1000 + 50 * (n % 3)),
    "prompt": (
        ["--keep_columns=shape"],
        ["--prompt=a [MASK] {shape} .", '--label_words={"green": "green circle"}'],
        lambda n: colour(n),
    ),
    "blind": ([], ["--blind"], lambda n: colour(n)),
}
TRAIN, VAL = range(36), range(36, 54)


def colour(number):
    return list(COLOURS)[number % 3]


def run(*args):
    assert main(list(map(str, args))) == 0


def write_table(path, rows, header=HEADER, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


class Album:
    def __init__(self, folder, corpus):
        self.folder, self.photos, self.img_db = folder, folder / "photos", folder / "img"
        self.extractor, self._corpus = folder / "little-vit", corpus
        self._write_extractor()
        self.photos.mkdir()
        for number in (*TRAIN, *VAL):
            self._write_photograph(number)
        flags = ["--extractor", self.extractor, "--grid=2", "--image_size=32"]
        run("prepare-images", self.photos, *flags, "--output_dir", self.img_db)

    def _write_extractor(self):
        from transformers import ViTConfig, ViTModel

        sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = ViTModel(ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))
        model.save_pretrained(self.extractor)
        (self.extractor / "preprocessor_config.json").write_text(
            '{"image_processor_type": "ViTImageProcessor"}'
        )
        (self.extractor / "notes.txt").write_text("private")

    def _write_photograph(self, number):
        """They are large enough to be decoded at a reduced size, and some are stored turned."""
        noise = np.random.default_rng(number).normal(0, 50, (12, 16, 3))
        pixels = (noise + COLOURS[colour(number)]).clip(0, 255).astype(np.uint8)
        exif = Image.Exif()
        exif[0x0112] = 6 if number % 4 == 0 else 1
        Image.fromarray(pixels).resize((320, 240)).save(self.photos / f"{number}.jpg", exif=exif)

    def rows(self, kind, numbers=VAL):
        texts = ["a circle", "the [MASK] beside a square", "", "a square " * 50]
        shapes, label = ["circle", "square", "circle beside a square"], KINDS[kind][2]
        return [[f"r{n}", f"{n}.jpg", texts[n % 4], shapes[n // 3 % 3], label(n)] for n in numbers]

    def prepare(self, kind, rows, name):
        table, flags = write_table(self.folder / f"{name}.csv", rows), KINDS[kind][0]
        data = ["--img_db", self.img_db, "--tokenizer", self._corpus / "train_db/tokenizer"]
        run("prepare-task", "classify", table, *flags, *data, "--output_dir", self.folder / name)
        return self.folder / name

    def finetuning(self, kind, output_dir=None):
        return [
            *("finetune", "--task=classify", "--output_dir", output_dir or self.folder / kind),
            *("--train_txt_db", self.folder / f"{kind}_train", "--train_img_db", self.img_db),
            *("--val_txt_db", self.folder / f"{kind}_val", "--n_workers=0", *KINDS[kind][1]),
            *("--model_config", self._corpus / "micro.json", "--learning_rate=5e-3"),
            *("--num_train_steps=12", "--valid_steps=12", "--dropout=0"),
        ]

    def model(self, kind):
        """A run that is trained at the first call. It validates on KIND_val.csv."""
        if not (self.folder / kind).exists():
            for split, numbers in (("train", TRAIN), ("val", VAL)):
                self.prepare(kind, self.rows(kind, numbers), f"{kind}_{split}")
            run(*self.finetuning(kind))
        return self.folder / kind

    def from_table(self, kind, output_dir, table=None, checkpoint=None):
        model = ["--checkpoint", checkpoint or self.model(kind), "--output_dir", output_dir]
        table = table or self.folder / f"{kind}_val.csv"
        return ["predict", *model, "--input", table, "--image_dir", self.photos]

    def from_databases(self, kind, output_dir, checkpoint=None):
        model = ["--checkpoint", checkpoint or self.model(kind), "--output_dir", output_dir]
        return ["predict", *model, "--txt_db", self.folder / f"{kind}_val", "--img_db", self.img_db]
