"""Made-up NLVR2 and VCR data, whose answers need both images, or the tagged box."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.finetuning import command
from uniter_data import DetectFeatLmdbWriter
from uniter_data.storage.image_db import ANNOTATED_RULE
from uniter_data.storage.image_layout import norm_boxes
from uniter_data.storage.json_files import write_json

COLOURS, HATS = ("red", "blue", "green", "white"), ("cap", "helmet", "crown", "hood")
_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] left right what colour is wears"
_WIDTH, _PEOPLE, _EXAMPLES = 16, 3, {"train": 3000, "dev": 400}


def _regions(classes: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """classes: (regions, traits), each below 4. The regions stand side by side, left to right."""
    features = generator.normal(0, 0.2, (len(classes), _WIDTH))
    features[:, : 4 * classes.shape[1]] += np.eye(4)[classes].reshape(len(classes), -1)
    edges = np.linspace(0, 1, len(classes) + 1)
    corners = np.stack([edges[:-1], 0 * edges[1:], edges[1:], 0 * edges[1:] + 1], 1)
    return {"features": features, "norm_bb": norm_boxes(corners)}


def _nlvr2(id_: str, generator: np.random.Generator) -> tuple[dict[str, Any], dict[str, Any]]:
    """A false sentence is wrong about one side, so one image alone gives at most 75%."""
    colours = generator.integers(4, size=2)
    said, is_true = colours.copy(), generator.random() < 0.5
    said[generator.integers(2)] += 0 if is_true else generator.integers(1, 4)
    sentence = f"left {COLOURS[said[0] % 4]} right {COLOURS[said[1] % 4]}"
    images = {
        f"nlvr2_{id_}-0-img{side}.npz": _regions(np.full((2, 1), colour), generator)
        for side, colour in enumerate(colours)
    }
    return {"identifier": f"{id_}-0-0", "sentence": sentence, "label": str(is_true)}, images


def _vcr(id_: str, generator: np.random.Generator) -> tuple[dict[str, Any], dict[str, Any]]:
    """All people differ in colour and hat, so ignoring the tag gives a third of the answers."""
    traits = np.stack([generator.permutation(4)[:_PEOPLE] for _ in range(2)], 1)
    tag = int(generator.integers(_PEOPLE))
    row = {
        "annot_id": id_,
        "img_fn": f"{id_}.jpg",
        "objects": ["person"] * _PEOPLE,
        "question": ["what", "colour", "is", [tag]],
        "answer_choices": [[colour] for colour in COLOURS],
        "rationale_choices": [["wears", hat] for hat in HATS],
        "answer_label": int(traits[tag, 0]),
        "rationale_label": int(traits[tag, 1]),
    }
    return row, {f"vcr_gt_{id_.partition('-')[0]}_{id_}.npz": _regions(traits, generator)}


def write_puzzles(task: str, folder: Path) -> list[Any]:
    """Returns the flags of `finetune` that train on them from scratch, and test on others."""
    generator, tokenizer = np.random.default_rng(0), folder / "tokenizer"
    tokenizer.mkdir(parents=True)
    (tokenizer / "vocab.txt").write_text("\n".join([*_WORDS.split(), *COLOURS, *HATS]))
    write_json(tokenizer / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    with DetectFeatLmdbWriter(folder / "img", ANNOTATED_RULE) as writer:
        for split, count in _EXAMPLES.items():
            made = [
                {"nlvr2": _nlvr2, "vcr": _vcr}[task](f"{split}-{n}", generator)
                for n in range(count)
            ]
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(r) + "\n" for r, _ in made))
            for key, arrays in (item for _, images in made for item in images.items()):
                writer.add(key, arrays)
    for split in _EXAMPLES:
        data = [
            "--img_db",
            folder / "img",
            "--tokenizer",
            tokenizer,
            "--output_dir",
            folder / split,
        ]
        command("prepare-task", task, folder / f"{split}.jsonl", *data)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    more = {"intermediate_size": 128, "vocab_size": 19, "initializer_range": 0.1}
    write_json(folder / "model.json", sizes | more)
    return [
        *(
            "--task",
            task,
            "--model_config",
            folder / "model.json",
            "--train_img_db",
            folder / "img",
        ),
        *("--train_txt_db", folder / "train", "--test_txt_db", folder / "dev"),
        *("--train_batch_size=1024", "--learning_rate=4e-3", "--dropout=0"),
        *("--optim=muon", "--num_train_steps=800"),
    ]
