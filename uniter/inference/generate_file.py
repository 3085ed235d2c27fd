"""`generate` over a whole data set, scored against its references."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from toolz import partition_all

from uniter.config.commands import Decoding
from uniter.evaluation.inputs import open_text_for
from uniter.inference.generation import generate_texts
from uniter.inference.runner import Runner, naming
from uniter.outputs import staged_text
from uniter.terminal import ProgressBar
from uniter_data import (
    CaptionDataset,
    DetectFeatLmdb,
    InputError,
    NliDataset,
    RegionCaptionDataset,
    Row,
    Seq2SeqDataset,
)
from uniter_data.datasets.generation.prefix import prefix_row
from uniter_data.datasets.generation.text_pairs import TextPairs

_PROMPTS_AT_ONCE = 512


@dataclass
class Prompt:
    row: Row
    fields: dict[str, Any]  # what names it in the output
    references: list[str]


@dataclass
class Prompts:
    count: int
    get: Callable[[int], Prompt]
    note: str | None = None


def caption_prompts(runner: Runner, txt_db: Path, shuffled: bool = False) -> Prompts:
    """Make a prompt of each image, with its captions as references. `shuffled` swaps images."""
    dataset = CaptionDataset(open_text_for(runner.restored, txt_db), _img_db(runner))
    by_image = np.argsort(dataset.image_of, kind="stable")
    captions = np.split(by_image, np.bincount(dataset.image_of).cumsum()[:-1])
    if shuffled and len(captions) < 2:
        raise InputError(f"{txt_db} has a single image. Leave out --shuffled.")

    def reference(index: int) -> str:
        record = dataset.txt_db[dataset.caption_id(index)]
        return record.get("raw") or runner.vocabulary.decode(
            record["input_ids"], with_special=False
        )

    def get(image: int) -> Prompt:
        shown = int(dataset.other_images(captions[image][:1], 0)[0]) if shuffled else image
        row = prefix_row((), [runner.vocabulary.cls], dataset.image(shown))
        references = list(map(reference, captions[image]))
        return Prompt(row, {"image": dataset.image_keys[image]}, references)

    return Prompts(len(captions), get)


def region_prompts(runner: Runner, path: Path, options: Mapping[str, Any]) -> Prompts:
    dataset = RegionCaptionDataset(path, _img_db(runner), runner.vocabulary, **options)

    def get(index: int) -> Prompt:
        regions = dataset.regions(index)
        box = regions.boxes[-1, :4].astype(float).round(3).tolist()
        row = prefix_row((), [dataset.begin], regions, marked=True)
        return Prompt(row, {"image": dataset.keys[index], "box": box}, [dataset.texts[index]])

    return Prompts(len(dataset), get, dataset.note)


def text_prompts(runner: Runner, task: str, path: Path, options: Mapping[str, Any]) -> Prompts:
    dataset: TextPairs = (NliDataset if task == "nli" else Seq2SeqDataset)(
        path, runner.vocabulary, **options
    )

    def get(index: int) -> Prompt:
        row = prefix_row(dataset.sources[index], [dataset.begin])
        with naming(f"The {dataset.describe(index)}"):
            runner.check(row)
        return Prompt(
            row, {"source": dataset.source_texts[index]}, [dataset.target_texts[index].strip()]
        )

    return Prompts(len(dataset), get, dataset.note)


def generate_all(
    runner: Runner, prompts: Prompts, output: Path | None, how: Decoding
) -> list[tuple[str, list[str]]]:
    """Return each generated text, with its references as the tokenizer spells them.

    A model can write no other case or spacing. `output` gets the references as they were given.
    """
    results: list[tuple[str, list[str]]] = []
    lines = staged_text(output) if output else nullcontext()
    with ProgressBar("generating", prompts.count) as bar, lines as file:
        for chunk in partition_all(_PROMPTS_AT_ONCE, map(prompts.get, range(prompts.count))):
            rows = [prompt.row for prompt in chunk]
            texts = generate_texts(runner, rows, how, len(results))
            for prompt, text in zip(chunk, texts):
                results.append((text, list(map(runner.vocabulary.respelt, prompt.references))))
                if file is not None:
                    line = prompt.fields | {"generated": text, "references": prompt.references}
                    file.write(json.dumps(line, ensure_ascii=False) + "\n")
            bar.advance(len(chunk))
    return results


def _img_db(runner: Runner) -> DetectFeatLmdb:
    if runner.images.img_db is None:
        raise InputError("This task needs --img_db, and a model that was trained with images.")
    return runner.images.img_db
