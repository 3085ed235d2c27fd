"""`embed`: vectors into .npy files as they come, with their ids in a file beside them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from toolz import partition_all

from uniter.evaluation.inputs import open_text_for
from uniter.inference.results import Embedding
from uniter.inference.runner import Runner, Sentence, naming
from uniter.inference.score_file import table_rows
from uniter.inference.states import embeddings
from uniter.terminal import ProgressBar
from uniter_data import InputError
from uniter_data.datasets.base import DetectFeatTxtTokDataset, TxtTokDataset
from uniter_data.files.tables import Table
from uniter_data.storage.json_files import write_json
from uniter_data.storage.ownership import FolderKind, Inputs
from uniter_data.storage.staging import staged_folder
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


def table_items(runner: Runner, table: Table) -> Iterator[Item]:
    """A row's id is that of its `id` column, or else its number from 0."""
    for number, row in enumerate(table_rows(table)):
        fields = {"id": row.text("id") if "id" in table.names else str(number)}
        fields |= {"image": row.text("image")} if row.text("image") else {}
        with naming(row.where):
            sentence = runner.sentence(row.text("text"), fields.get("image"))
        yield fields | {"text": row.text("text")}, sentence


class _GrowingArray:
    """numpy leaves room in a header for the first axis to grow, so it is written again last."""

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
    """Returns how many vectors of each kind there are."""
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
    """Returns the item's line of ids.jsonl."""
    (line, sentence), words = item, states.tokens[1:-1]
    if "pooled" in arrays:
        arrays["pooled"].append(states.pooled)
    if "mean" in arrays:
        arrays["mean"].append((words if len(words) else states.regions).mean(0))
    if "words" in arrays:
        line["words"] = arrays["words"].append(words)
        line["tokens"] = list(map(runner.vocabulary.token, sentence.ids))
    if "regions" in arrays:
        line["regions"] = arrays["regions"].append(states.regions)
        boxes = np.zeros((0, 4)) if sentence.regions is None else sentence.regions.boxes[:, :4]
        line["boxes"] = boxes.astype(float).round(4).tolist()
    return line
