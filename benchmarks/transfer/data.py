"""Flickr8k with SigLIP's features, its colour questions and its phrases, in the splits we need."""

import gzip
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.seeds import FOIL_MAKER, command
from uniter_data.storage.json_files import write_json

SIGLIP = "google/siglip-base-patch16-224"
FOLDER, RUNS = Path("data/siglip"), Path("runs/siglip")
IMAGES, BOXES = FOLDER / "img", FOLDER / "boxes"
PROMPT = "A [MASK] {object} ."
GALLERY = 100
_EXTRACTOR = "--extractor", SIGLIP, "--pooled", "--grid=3"


@dataclass(frozen=True)
class Split:
    """Captions, their foils, and the questions about the same photographs."""

    name: str

    @property
    def captions(self) -> Path:
        return FOLDER / self.name

    @property
    def foils(self) -> Path:
        return FOLDER / f"{self.name}_foils.jsonl"

    @property
    def table(self) -> Path:
        return FOLDER / f"{self.name}_colours.jsonl"

    @property
    def questions(self) -> Path:
        return FOLDER / f"{self.name}_colours"

    @property
    def phrases(self) -> Path:
        return FOLDER / f"{self.name}_phrases"


# ASIDE is half of the training photographs that have questions. With all of them set aside, the
# other captions would hardly ever give those objects a colour. It is cut into TUNED and CHOOSING.
TRAIN, DEV, ASIDE = Split("train"), Split("dev"), Split("aside")
TUNED, CHOOSING = Split("tuned"), Split("choosing")
REST = FOLDER / "rest"  # the captions of all other training photographs


def prepare(data: Path) -> None:
    if not IMAGES.exists():
        command("prepare-images", "flickr8k/images", *_EXTRACTOR, "--output_dir", IMAGES)
    if BOXES.exists():
        return
    train, dev = (_questions(data / "colour_qa", split) for split in (TRAIN, DEV))
    aside = sorted({row["image"] for row in train})[::2]
    photographs = {TRAIN: _listed(TRAIN), DEV: _listed(DEV), ASIDE: set(aside)}
    photographs |= {CHOOSING: set(aside[::5]), TUNED: set(aside) - set(aside[::5])}
    for split, own in photographs.items():
        _prepare_split(split, own, train + dev)
    _prepare_captions(photographs[TRAIN] - set(aside), REST)
    _prepare_phrases(data / "entities", {s: photographs[s] for s in (TUNED, CHOOSING, DEV)})


def _prepare_split(split: Split, photographs: set[str], questions: list[dict[str, str]]) -> None:
    _prepare_captions(photographs, split.captions)
    if split in (DEV, ASIDE):
        split.foils.write_bytes(
            subprocess.check_output([sys.executable, FOIL_MAKER, split.captions])
        )
    asked = (row for row in questions if row["image"] in photographs)
    split.table.write_text("\n".join(map(json.dumps, asked)))
    output = "--img_db", IMAGES, "--output_dir", split.questions, "--overwrite"
    command("prepare-task", "classify", split.table, "--keep_columns=object", *output)


def _prepare_phrases(folder: Path, photographs: dict[Split, set[str]]) -> None:
    """Only these photographs' boxes are extracted, which spares most of the time."""
    refs, instances = (_unzipped(folder / f"{name}.json.gz") for name in ("refs", "instances"))
    split_of = {
        image["id"]: split.name
        for image in instances["images"]
        for split, own in photographs.items()
        if image["file_name"] in own
    }
    instances["images"] = [each for each in instances["images"] if each["id"] in split_of]
    instances["annotations"] = [a for a in instances["annotations"] if a["image_id"] in split_of]
    refs = [
        ref | {"split": split_of[ref["image_id"]]} for ref in refs if ref["image_id"] in split_of
    ]
    files = FOLDER / "refs.json", FOLDER / "instances.json"
    for file, content in zip(files, (refs, instances)):
        write_json(file, content)
    for split in photographs:
        output = "--split", split.name, "--output_dir", split.phrases, "--overwrite"
        command("prepare-task", "referring", *files, *output)
    command(
        "prepare-images", "flickr8k/images", "--boxes", files[1], *_EXTRACTOR, "--output_dir", BOXES
    )


def _unzipped(file: Path) -> Any:
    return json.loads(gzip.decompress(file.read_bytes()))


def _listed(split: Split) -> set[str]:
    return set(Path(f"flickr8k/Flickr_8k.{split.name}Images.txt").read_text().split())


def _prepare_captions(photographs: set[str], output: Path) -> None:
    (listed := output.with_suffix(".txt")).write_text("\n".join(sorted(photographs)))
    flags = "--images", listed, "--img_db", IMAGES, "--output_dir", output, "--overwrite"
    command("prepare-text", "flickr8k/Flickr8k.token.txt", *flags)


def _questions(folder: Path, split: Split) -> list[dict[str, str]]:
    questions, answers = (
        _unzipped(folder / f"{split.name}_{kind}.json.gz")[kind]
        for kind in ("questions", "annotations")
    )
    labels = {answer["question_id"]: answer["multiple_choice_answer"] for answer in answers}
    return [
        {
            "image": each["image"],
            "text": each["question"],
            "object": each["question"].rstrip("?").split()[-1],
            "label": labels[each["question_id"]],
        }
        for each in questions
    ]


def colours() -> list[str]:
    return sorted({row["label"] for row in json_lines(TRAIN.table)})


def json_lines(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines()))
