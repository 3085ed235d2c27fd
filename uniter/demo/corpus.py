"""Writing the demo's scenes as real databases."""

import string
from pathlib import Path

import numpy as np

from uniter.demo.scenes import BACKDROPS, COLOURS, HEIGHT, SHAPES, TEMPLATES, WIDTH, Scene
from uniter_data import DetectFeatLmdbWriter, TxtTokLmdbWriter, Vocabulary
from uniter_data.storage.json_files import write_json


def demo_vocabulary() -> Vocabulary:
    """A real WordPiece tokenizer: the scenes' words, and single characters for all else."""
    from transformers import BertTokenizer

    fixed = [word for template in TEMPLATES for word in template.split() if word.isalpha()]
    letters = string.ascii_letters + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *SHAPES, *BACKDROPS, *fixed]
    tokens += [*letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    ids = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
    return Vocabulary.from_tokenizer(BertTokenizer(vocab=ids, do_lower_case=False), "uniter-demo")


def write_corpus(folder: Path, train_scenes: int = 3000, val_scenes: int = 200) -> None:
    """img_db, train_db and val_db, each split's region phrases, and pictures of the val scenes."""
    generator = np.random.default_rng(0)
    vocabulary = demo_vocabulary()
    encode = vocabulary.encoder
    (folder / "pictures").mkdir(parents=True)
    with DetectFeatLmdbWriter(folder / "img_db") as images:
        for split, count in (("train", train_scenes), ("val", val_scenes)):
            scenes = {f"{split}_{n:04}": Scene.random(generator) for n in range(count)}
            with TxtTokLmdbWriter(folder / f"{split}_db", vocabulary) as texts:
                for name, scene in scenes.items():
                    images.add(f"{name}.npz", scene.arrays(generator))
                    for caption, ids in zip(scene.captions(), encode(scene.captions())):
                        texts.add(str(len(texts)), ids, f"{name}.npz", raw=caption)
                    if split == "val":
                        scene.picture().save(folder / "pictures" / f"{name}.png")
            write_json(folder / f"{split}_regions.json", _region_phrases(scenes), indent=None)


def _region_phrases(scenes: dict[str, Scene]) -> list[dict]:
    """In Visual Genome's format, with the image's size beside its regions."""
    return [
        {
            "id": name,
            "width": WIDTH,
            "height": HEIGHT,
            "regions": [
                {"phrase": f"the {t}", "x": t.x, "y": t.y, "width": t.side, "height": t.side}
                for t in scene.things
            ],
        }
        for name, scene in scenes.items()
    ]
