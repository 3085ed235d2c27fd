"""Whether data fits a model, checked before the work starts and again on every batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from uniter_data import Batch, InputError, Row, RowDataset, TxtTokLmdb
from uniter_data.storage.task_dbs import task_of
from uniter_model import UniterForPretraining

# Start-up reads this many evenly spaced records; `uniter check` reads them all.
SAMPLED_CAPTIONS = 20_000
SAMPLED_EXAMPLES = 256
_SAMPLED_TOKENS = 500_000  # an example of retrieval may be thousands of rows


def evenly_spaced(total: int, most: int) -> np.ndarray:
    return np.linspace(0, total - 1, min(total, most)).astype(np.int64)


@dataclass(frozen=True)
class ModelLimits:
    vocab_size: int
    positions: int
    img_dim: int

    @classmethod
    def of(cls, model: UniterForPretraining) -> Self:
        return cls(model.config.vocab_size, model.config.max_position_embeddings, model.img_dim)

    def check_batch(self, batch: Batch) -> None:
        features = batch.get("region_features")
        if problem := self._problem(
            _all_ids(
                batch["token_ids"].numpy(), batch["targets"].numpy() if "targets" in batch else None
            ),
            int(batch["token_positions"].max()) + 1,
            None if features is None else features.size(1),
        ):
            raise InputError(f"An example {problem}")

    def check_examples(self, dataset: RowDataset, indices: np.ndarray, seed: int) -> None:
        """Like `check_batch`, but slower, and it names the example."""
        for index in indices.tolist():
            for row in dataset.rows(np.array([index]), seed):
                if problem := self.row_problem(row):
                    raise InputError(f"The {dataset.describe(index)} {problem}")

    def check_sample(self, dataset: RowDataset) -> None:
        sizes = dataset.sizes(0)
        most = min(SAMPLED_EXAMPLES, 1 + _SAMPLED_TOKENS // int(sizes.max(initial=1)))
        self.check_examples(dataset, evenly_spaced(len(sizes), most), 0)

    def check_text_db(self, txt_db: TxtTokLmdb, most: int = SAMPLED_CAPTIONS) -> None:
        if txt_db.vocabulary.size > self.vocab_size:
            raise InputError(
                f"{txt_db.db_dir} has a vocabulary of {txt_db.vocabulary.size:,} "
                f"({txt_db.vocabulary.name}), but the model's is {self.vocab_size:,}. "
                "Tokenize the captions with the model's tokenizer, or use a model that fits."
            )
        longest = int(txt_db.caption_lens.argmax())
        for index in [longest, *evenly_spaced(len(txt_db), most).tolist()]:
            ids = np.array([0, *txt_db.tokens(index), 0])
            if problem := self._problem(ids, len(ids), None):
                raise InputError(
                    f"{txt_db.db_dir}: caption {txt_db.caption_ids[index]!r} {problem}"
                )

    def row_problem(self, row: Row) -> str | None:
        width = None if row.regions is None else row.regions.features.shape[1]
        positions = row.extras.get("token_positions")
        length = len(row.input_ids) if positions is None else int(positions.max()) + 1
        return self._problem(_all_ids(row.input_ids, row.targets), length, width)

    def _problem(self, ids: np.ndarray, length: int, width: int | None) -> str | None:
        if ids.dtype.kind != "i":
            return "has token ids that are not whole numbers. Rebuild the data."
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            return (
                f"has the token id {ids.min() if ids.min() < 0 else ids.max()}, outside the "
                f"model's vocabulary of {self.vocab_size:,}. Use the model's tokenizer."
            )
        if length > self.positions:
            return (
                f"has {length} tokens with CLS and SEP, but the model has {self.positions} "
                "positions. Shorten it, or leave it out."
            )
        if width not in (None, self.img_dim):
            return (
                f"has features {width} wide, but the model takes {self.img_dim}. "
                "Use features of the kind that the model was trained on."
            )
        return None


def _all_ids(ids: np.ndarray, targets: np.ndarray | None) -> np.ndarray:
    """With the targets, where those are whole numbers; negative ones mean "ignore"."""
    if targets is None or targets.dtype.kind != "i":
        return ids
    return np.append(ids, targets.clip(0))


def check_not_empty(txt_db: TxtTokLmdb) -> None:
    if not (txt_db.caption_lens.any() or (len(txt_db) and task_of(txt_db) == "classify")):
        fix = "Name another database."
        if txt_db.too_long:
            limit = txt_db.max_txt_len
            fix = f"All {txt_db.too_long:,} are longer than max_txt_len {limit}: raise it."
        raise InputError(f"{txt_db.db_dir} is empty: it has no captions to use. {fix}")


def check_budget(dataset: RowDataset, sizes: np.ndarray, budget: int, key: str) -> None:
    """sizes: (N,) tokens of each example."""
    if sizes.max() > budget:
        raise InputError(
            f"The {dataset.describe(int(sizes.argmax()))} takes {sizes.max()} tokens, more than "
            f"{key} ({budget}). Batch sizes count tokens: raise it to at least {sizes.max()}."
        )
