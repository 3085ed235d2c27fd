"""What `pretrain-siglip` knows with no labels and with few, beside SigLIP itself.

Usage, beside flickr8k/: python -m benchmarks.transfer DATA [PART…]
DATA holds colour_qa/, which docs/downstream.md describes. Data and runs are kept.
"""

import gzip
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from toolz import partition_all
from torch import Tensor
from transformers import AutoTokenizer, SiglipTextModel

from benchmarks.seeds import FOIL_MAKER, SEEDS, command, spread
from uniter.config.files import read_config_values
from uniter_data import DetectFeatLmdb, TxtTokLmdb
from uniter_data.storage.json_files import read_json_map

SIGLIP = "google/siglip-base-patch16-224"
FOLDER, RUNS = Path("data/siglip"), Path("runs/siglip")
IMAGES = FOLDER / "img"
PROMPT = "A [MASK] {object} ."
SIGLIPS_PROMPTS = ("a {label} {object}.", "a photo of a {label} {object}.")
GALLERY = 100
_FINETUNING = (
    "--num_train_steps=300",
    "--learning_rate=1e-3",
    "--dropout=0",
    "--n_workers=0",
    "--train_batch_size=1280",
)
_SIGLIPS_TOKENS = 64  # it was trained on texts that were padded to this length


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


# ASIDE is half of the training photographs that have questions. With all of them set aside, the
# other captions would hardly ever give those objects a colour.
TRAIN, DEV, ASIDE = Split("train"), Split("dev"), Split("aside")
REST = FOLDER / "rest"  # the captions of all other training photographs


def prepare(data: Path) -> None:
    if not IMAGES.exists():
        extractor = "--extractor", SIGLIP, "--pooled", "--grid=3", "--precision=bf16"
        command("prepare-images", "flickr8k/images", *extractor, "--output_dir", IMAGES)
    if REST.exists():
        return
    train, dev = (_questions(data / "colour_qa", split) for split in (TRAIN, DEV))
    aside = set(sorted({row["image"] for row in train})[::2])
    _prepare_split(TRAIN, _listed(TRAIN), train)
    _prepare_split(DEV, _listed(DEV), dev)
    _prepare_split(ASIDE, aside, train)
    _prepare_captions(_listed(TRAIN) - aside, REST)


def _prepare_split(split: Split, photographs: set[str], questions: list[dict[str, str]]) -> None:
    _prepare_captions(photographs, split.captions)
    split.foils.write_bytes(subprocess.check_output([sys.executable, FOIL_MAKER, split.captions]))
    asked = (row for row in questions if row["image"] in photographs)
    split.table.write_text("\n".join(map(json.dumps, asked)))
    output = "--img_db", IMAGES, "--output_dir", split.questions, "--overwrite"
    command("prepare-task", "classify", split.table, "--keep_columns=object", *output)


def _listed(split: Split) -> set[str]:
    return set(Path(f"flickr8k/Flickr_8k.{split.name}Images.txt").read_text().split())


def _prepare_captions(photographs: set[str], output: Path) -> None:
    (listed := output.with_suffix(".txt")).write_text("\n".join(sorted(photographs)))
    flags = "--images", listed, "--img_db", IMAGES, "--output_dir", output, "--overwrite"
    command("prepare-text", "flickr8k/Flickr8k.token.txt", *flags)


def _questions(folder: Path, split: Split) -> list[dict[str, str]]:
    questions, answers = (
        json.loads(gzip.decompress((folder / f"{split.name}_{kind}.json.gz").read_bytes()))[kind]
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


def _labels() -> list[str]:
    return sorted({row["label"] for row in _lines(TRAIN.table)})


def pretrained(captions: Path, seed: int) -> Path:
    """The recipe on those captions. It does not validate, so dev has no say in it."""
    run = RUNS / f"{captions.name}-{seed}"
    (dataset,) = read_config_values("pretrain-siglip")["train_datasets"]
    datasets = json.dumps([dataset | {"db": str(captions), "img": str(IMAGES)}])
    flags = "--train_datasets", datasets, "--val_datasets=[]", "--seed", seed, "--output_dir", run
    command("pretrain", "--config=pretrain-siglip", *flags)
    return run


def without_labels(run: Path, split: Split) -> dict[str, float]:
    model, output = ("--checkpoint", run, "--img_db", IMAGES), Path(f"{run}-on-{split.name}")
    asking = "--prompt", PROMPT, "--labels", *_labels(), "--output_dir", output / "colours"
    command("predict", *model, "--txt_db", split.questions, *asking)
    command("score", *model, "--input", split.foils, "--output", output / "foils.jsonl")
    searching = "--max_images", GALLERY, "--output_dir", output / "retrieval"
    command("eval-retrieval", *model, "--txt_db", split.captions, *searching)
    return {
        "colours": _accuracy(output / "colours"),
        "foils": fmean(line["wins"] for line in _lines(output / "foils.jsonl")),
        "retrieval": read_json_map(output / "retrieval/metrics.json")["image_retrieval"]["r1"],
    }


def _lines(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines()))


def _accuracy(predicted: Path) -> float:
    return read_json_map(predicted / "metrics.json")["conditions"]["image"]["accuracy"]


def _finetuning(train: Split, test: Split) -> list[object]:
    return [
        *("--task=classify", "--prompt", PROMPT, *_FINETUNING, "--train_img_db", IMAGES),
        *("--train_txt_db", train.questions, "--test_txt_db", test.questions),
    ]


def _finetuned(run: Path, seed: int) -> float:
    output = Path(f"{run}-finetuned")
    flags = "--checkpoint", run, "--seed", seed, "--output_dir", output
    command("finetune", *flags, *_finetuning(TRAIN, DEV))
    return _accuracy(output / "test")


def ours() -> None:
    runs = {seed: pretrained(TRAIN.captions, seed) for seed in SEEDS}
    found = [
        without_labels(run, DEV) | {"colours, fine-tuned": _finetuned(run, seed)}
        for seed, run in runs.items()
    ]
    for name in found[0]:
        print(f"pretrain-siglip, {name}: {spread(each[name] for each in found)}", flush=True)


def curve() -> None:
    """Pretraining sees neither the photographs that are fine-tuned on nor those of the test."""
    flags = "--checkpoint", pretrained(REST, SEEDS[0]), "--output_dir", RUNS / "curve"
    command("label-curve", *flags, *_finetuning(ASIDE, DEV))
    print((RUNS / "curve/compared/sweep.md").read_text())


class Siglip:
    """The download as it is. An image's vector is its first region, which its own head pooled."""

    def __init__(self) -> None:
        self._img_db = DetectFeatLmdb(IMAGES)
        self._tokenizer = AutoTokenizer.from_pretrained(SIGLIP)
        self._model = SiglipTextModel.from_pretrained(SIGLIP).eval()

    @torch.no_grad()
    def cosines(self, texts: Sequence[str], images: Sequence[str]) -> Tensor:
        """(texts, images)"""
        shape = {"padding": "max_length", "max_length": _SIGLIPS_TOKENS, "truncation": True}
        batches = (
            self._tokenizer(list(batch), return_tensors="pt", **shape).input_ids
            for batch in partition_all(32, texts)
        )
        of_texts = torch.cat([self._model(ids).pooler_output for ids in batches])
        of_images = torch.stack([self._img_db[name][0][0] for name in images])
        return F.normalize(of_texts) @ F.normalize(of_images.float()).T


def siglip() -> None:
    model, labels, questions = Siglip(), _labels(), TxtTokLmdb(DEV.questions, -1)
    rows = [questions[id_] for id_ in questions.caption_ids]
    nouns = sorted({row["object"] for row in rows})
    for prompt in SIGLIPS_PROMPTS:
        texts = [prompt.format(label=label, object=noun) for noun in nouns for label in labels]
        cosines = model.cosines(texts, [row["img_fname"] for row in rows])
        chosen = cosines.unflatten(0, (len(nouns), -1)).argmax(1)  # (nouns, rows)
        right = (
            labels[chosen[nouns.index(row["object"]), number]] == row["label"]
            for number, row in enumerate(rows)
        )
        print(f"SigLIP, colours, as {prompt!r}: {fmean(right):.1%}", flush=True)

    pairs = _lines(DEV.foils)
    true, false = (
        model.cosines([pair[key] for pair in pairs], [pair["image"] for pair in pairs]).diagonal()
        for key in ("caption", "foil")
    )
    print(f"SigLIP, foils: {(true > false).float().mean():.1%}", flush=True)

    captions = TxtTokLmdb(DEV.captions, -1)
    gallery = list(captions.img2txts)[:GALLERY]
    own = [(n, captions[id_]["raw"]) for n, x in enumerate(gallery) for id_ in captions.img2txts[x]]
    found = model.cosines([text for _, text in own], gallery).argmax(1).tolist()
    print(f"SigLIP, retrieval: {fmean(n == each for (n, _), each in zip(own, found)):.1%}")


PARTS = {part.__name__: part for part in (ours, siglip, curve)}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not PARTS.keys() >= set(sys.argv[2:]):
        sys.exit(f"{__doc__}The parts are {', '.join(PARTS)}.")
    prepare(Path(sys.argv[1]))
    for name in sys.argv[2:] or PARTS:
        PARTS[name]()
