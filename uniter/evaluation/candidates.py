"""Retrieval by the vectors of `itc`, whose best few candidates a matching head reranks."""

import numpy as np

from uniter.runtime.loop import EvalJob, Loop
from uniter_data import Batch, ItmValDataset, Row, RowDataset
from uniter_model import UniterForPretraining
from uniter_model.contrast import row_means

ITC = "itc"


class _Alone(RowDataset):
    """A gallery's captions without images, or its images without captions."""

    def __init__(self, gallery: ItmValDataset, is_image: bool) -> None:
        self._gallery, self._is_image = gallery, is_image

    def sizes(self, seed: int) -> np.ndarray:
        gallery = self._gallery
        regions = gallery.region_counts[gallery.listed_images]
        return 2 + (regions if self._is_image else gallery.txt_db.caption_lens)

    def row(self, index: int, seed: int) -> Row:
        gallery = self._gallery
        if self._is_image:
            return Row(gallery.framed(()), gallery.image(gallery.listed_images.item(index)))
        return Row(gallery.framed(gallery.tokens(index)))


def similarities(model: UniterForPretraining, gallery: ItmValDataset, loop: Loop) -> np.ndarray:
    """The cosines (images, captions), with the images in the order of `all_img_ids`."""

    def job(is_image: bool) -> EvalJob:
        def read(model: UniterForPretraining, batch: Batch) -> dict[str, np.ndarray]:
            means = row_means(model.uniter.encode(batch), batch["row_lens"])
            vectors = model.task_heads[ITC](means, is_image)
            return {"vectors": vectors.cpu().numpy()}

        return EvalJob(_Alone(gallery, is_image), model, read)

    images, texts = (each.arrays()["vectors"] for each in loop.whole([job(True), job(False)]))
    return images @ texts.T


def best_candidates(cosines: np.ndarray, count: int, axis: int) -> np.ndarray:
    """Mark the `count` highest of (images, captions) along an axis."""
    is_chosen, count = np.zeros(cosines.shape, bool), min(count, cosines.shape[axis])
    best = np.argpartition(-cosines, count - 1, axis).take(range(count), axis)
    np.put_along_axis(is_chosen, best, True, axis)
    return is_chosen


def reranked(cosines: np.ndarray, scores: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
    """Put the chosen pairs first, by their `scores`, and the rest after them, by their cosines.

    All are (images, captions).
    """
    below_all = np.float64(scores[is_chosen].min()) - 2
    return np.where(is_chosen, scores, below_all + cosines)
