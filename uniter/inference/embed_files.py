"""`embed`: vectors into .npy files as they come, with their ids in a file beside them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from toolz import partition_all

from uniter.evaluation.inputs import open_text_for
from uniter.inference.results import Embedding
from uniter.inference.runner import Runner, Sentence, naming
from uniter.inference.scoring import embeddings
from uniter.terminal import ProgressBar, warn
from uniter_data import InputError
from uniter_data.datasets.base import DetectFeatTxtTokDataset, TxtTokDataset
from uniter_data.readers.columns import ID, IMAGE, OPTIONAL_IMAGE, TEXT
from uniter_data.readers.examples import ExampleReader
from uniter_data.readers.options import ReadOptions
from uniter_data.storage.json_files import write_json
from uniter_data.storage.ownership import FolderKind, Inputs
from uniter_data.storage.staging import staged_folder
from uniter_data.storage.text_db import as_img_fname
from uniter_data.storage.versions import FORMAT_VERSION

Item = tuple[dict[str, Any], Sentence]  # the fields that name it, and what is embedded
_AT_ONCE = 256
_VECTORS = FolderKind(
    "a folder of vectors",
    r"(pooled|mean|words|regions)\.npy|ids\.jsonl|meta\.json",
    stamped="meta.json",
    required="ids.jsonl",
)


def caption_items(runner: Runner, path: Path) -> Iterator[Item]:
    txt_db, img_db = open_text_for(runner.restored, path), runner.images.img_db
    dataset = TxtTokDataset(txt_db) if img_db is None else DetectFeatTxtTokDataset(txt_db, img_db)
    for index in range(len(dataset)):
        fields = {"id": dataset.caption_id(index)}
        if isinstance(dataset, DetectFeatTxtTokDataset):
            fields["image"] = dataset.image_keys[dataset.image_of[index]]
        yield fields, Sentence(dataset.tokens(index), [], dataset.regions(index))


def image_items(runner: Runner) -> Iterator[Item]:
    """Each image of the database, with no words between CLS and SEP."""
    if (img_db := runner.images.img_db) is None:
        raise InputError(f"{runner.restored.path} was trained on text alone. Give it text.")
    for key in img_db:
        yield {"id": key, "image": key}, Sentence([], [], img_db.regions(key))


def open_texts(path: Path, options: ReadOptions, needs_images: bool) -> ExampleReader:
    columns = [
        TEXT.preferring("text", "caption", "sentence", takes_several=True),
        replace(IMAGE if needs_images else OPTIONAL_IMAGE, takes_several=True),
        ID.preferring("id", "key"),
    ]
    return ExampleReader([path], columns, options, kept=(), with_content=True)


def table_items(runner: Runner, reader: ExampleReader) -> Iterator[Item]:
    """Yield an item for each text of each row."""
    for row in reader.examples(warn):
        names = [image.key or image.name for image in row.images]
        fields = {"id": row.id} | ({"image": as_img_fname(names)} if names else {})
        for text in row.texts or [""]:
            with naming(row.where):
                sentence = runner.sentence(text, row.images)
            yield fields | {"text": text}, sentence


class _GrowingArray:
    """A growing .npy file. numpy pads the header, so it can be rewritten with the final shape."""

    def __init__(self, file: IO[bytes], width: int, dtype: str) -> None:
        self._file, self._width, self._dtype, self.rows = file, width, np.dtype(dtype), 0
        self.write_header()

    def append(self, vectors: np.ndarray) -> list[int]:
        """vectors: (n, H) or (H,). Returns their first row, and the one after their last."""
        first, self.rows = self.rows, self.rows + vectors.size // self._width
        self._file.write(vectors.astype(self._dtype).tobytes())
        return [first, self.rows]

    def write_header(self) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(
            self._file, header | {"shape": (self.rows, self._width)}
        )


def write_vectors(
    runner: Runner,
    items: Iterable[Item],
    kinds: Sequence[str],
    output_dir: Path,
    dtype: str = "float32",
    overwrite: bool = False,
    inputs: Inputs = (),
) -> dict[str, int]:
    """Write an .npy file for each of the `kinds`, and return how many vectors each holds."""
    width = runner.restored.model.config.hidden_size
    with staged_folder(output_dir, overwrite, _VECTORS, inputs) as stage, ExitStack() as stack:
        bar = stack.enter_context(ProgressBar("embedding", None))
        ids = stack.enter_context((stage / "ids.jsonl").open("w", encoding="utf-8"))
        arrays = {
            kind: _GrowingArray(
                stack.enter_context((stage / f"{kind}.npy").open("wb")), width, dtype
            )
            for kind in dict.fromkeys(kinds)
        }
        for chunk in partition_all(_AT_ONCE, items):
            for item, states in zip(chunk, embeddings(runner, [s for _, s in chunk])):
                ids.write(json.dumps(_append(runner, arrays, item, states)) + "\n")
            bar.advance(len(chunk))
        for kind, array in arrays.items():
            if not array.rows:
                raise InputError(f"The input gives no vectors of {kind}. Check it, or --vectors.")
            array.write_header()
        counts = {kind: array.rows for kind, array in arrays.items()}
        about = {"checkpoint": str(runner.restored.path), "width": width, "vectors": counts}
        write_json(stage / "meta.json", {"format_version": FORMAT_VERSION, **about})
    return counts


def _append(
    runner: Runner, arrays: dict[str, _GrowingArray], item: Item, states: Embedding
) -> dict[str, Any]:
    """Append an item's vectors to the arrays, and return its line of ids.jsonl."""
    (line, sentence), words = item, states.tokens[1:-1]
    if "pooled" in arrays:
        arrays["pooled"].append(states.pooled)
    if "mean" in arrays:
        arrays["mean"].append(states.mean)
    if "words" in arrays:
        line["words"] = arrays["words"].append(words)
        line["tokens"] = runner.vocabulary.shown(sentence.ids)
    if "regions" in arrays:
        line["regions"] = arrays["regions"].append(states.regions)
        line["boxes"] = sentence.boxes.astype(float).round(4).tolist()
    return line
