"""`pretrain-siglip` on all training photographs, and the models that start from it."""

import json
import time
from pathlib import Path
from statistics import fmean

import uniter
from benchmarks.seeds import SEEDS, command, show
from benchmarks.transfer.data import (
    DEV,
    FOLDER,
    GALLERY,
    IMAGES,
    PROMPT,
    RUNS,
    TRAIN,
    Split,
    colours,
    json_lines,
)
from uniter.config.commands import Decoding
from uniter.config.files import read_config_values
from uniter.inference.generate_file import caption_prompts, generate_all
from uniter.inference.text_metrics import text_metrics
from uniter_data.storage.json_files import read_json_map

_FINETUNING = "--num_train_steps=300", "--learning_rate=1e-3", "--train_batch_size=1280"
_MATCHING = {"itm": 3, "itc": 1}


def trained(
    name: str,
    captions: Path,
    seed: int,
    *flags: object,
    recipe: str = "pretrain-siglip",
    mix: dict[str, int] | None = None,
) -> Path:
    """A recipe on those captions, maybe with another `mix` of tasks. It does not validate."""
    (dataset,) = read_config_values(recipe)["train_datasets"]
    dataset |= {"db": str(captions), "img": str(IMAGES)}
    dataset |= {"tasks": list(mix), "mix_ratio": list(mix.values())} if mix else {}
    data, run = (
        ("--train_datasets", json.dumps([dataset]), "--val_datasets=[]"),
        RUNS / f"{name}-{seed}",
    )
    command("pretrain", "--config", recipe, *data, "--seed", seed, "--output_dir", run, *flags)
    return run


def pretrained(seed: int) -> Path:
    return trained("train", TRAIN.captions, seed)


def without_labels(run: Path, split: Split) -> dict[str, float]:
    model, output = ("--checkpoint", run, "--img_db", IMAGES), Path(f"{run}-on-{split.name}")
    asking = "--prompt", PROMPT, "--labels", *colours(), "--output_dir", output / "colours"
    command("predict", *model, "--txt_db", split.questions, *asking)
    command("score", *model, "--input", split.foils, "--output", output / "foils.jsonl")
    return {
        "colours": read_json_map(output / "colours/metrics.json")["accuracy"],
        "foils": fmean(line["wins"] for line in json_lines(output / "foils.jsonl")),
        "retrieval": recall(run, split),
    }


def recall(run: Path, split: Split, images: int = GALLERY, rerank: int = 0) -> float:
    """How often a caption finds its image first."""
    output = Path(f"{run}-on-{split.name}/retrieval-{images}-{rerank}")
    data = "--txt_db", split.captions, "--img_db", IMAGES, "--max_images", images, "--n_workers=0"
    command(
        "eval-retrieval", "--checkpoint", run, *data, f"--rerank={rerank}", "--output_dir", output
    )
    return read_json_map(output / "metrics.json")["image_retrieval"]["r1"]


def _finetuned(run: Path, seed: int) -> float:
    output = Path(f"{run}-finetuned")
    task = "--task=classify", "--prompt", PROMPT, "--dropout=0", "--n_workers=0", *_FINETUNING
    data = (
        "--train_txt_db",
        TRAIN.questions,
        "--test_txt_db",
        DEV.questions,
        "--train_img_db",
        IMAGES,
    )
    command("finetune", "--checkpoint", run, "--seed", seed, "--output_dir", output, *task, *data)
    return read_json_map(output / "test/metrics.json")["accuracy"]


def ours() -> None:
    runs = {seed: pretrained(seed) for seed in SEEDS}
    found = (
        without_labels(run, DEV) | {"colours, fine-tuned": _finetuned(run, seed)}
        for seed, run in runs.items()
    )
    show("pretrain-siglip", found)


def caption_metrics(run: Path, split: Split, beams: int = 5) -> dict[str, float]:
    runner = uniter.load(run, img_db=IMAGES).runner
    prompts = caption_prompts(runner, split.captions, False)
    return text_metrics(generate_all(runner, prompts, None, Decoding(beams=beams)))


def captions() -> None:
    runs = (
        trained(
            "caption",
            TRAIN.captions,
            seed,
            "--checkpoint",
            pretrained(seed),
            recipe="caption-siglip",
        )
        for seed in SEEDS
    )
    show("caption-siglip, 5 beams", (caption_metrics(run, DEV) for run in runs), ".1f")


def matcher(seed: int) -> Path:
    """The recipe's model, which goes on to learn a matching head."""
    flags = "--checkpoint", pretrained(seed), "--num_train_steps=900", "--itm_ot_lambda=0"
    return trained("match", TRAIN.captions, seed, *flags, "--learning_rate=1e-3", mix=_MATCHING)


def search() -> None:
    """Among dev's 1,000 images, with one caption each. All pairs are so slow that one seed runs."""
    run, lines = matcher(SEEDS[0]), Path("flickr8k/Flickr8k.token.txt").read_text().splitlines()
    (firsts := FOLDER / "firsts.txt").write_text("\n".join(x for x in lines if "#0\t" in x))
    flags = "--images", DEV.captions.with_suffix(".txt"), "--img_db", IMAGES, "--overwrite"
    command("prepare-text", firsts, *flags, "--output_dir", Split("firsts").captions)
    for rerank in (0, 0, 8, 32, -1):  # the first warms up
        started = time.perf_counter()
        found = recall(run, Split("firsts"), 1000, rerank)
        print(f"rerank {rerank}: {found:.1%} in {time.perf_counter() - started:.1f} s", flush=True)
