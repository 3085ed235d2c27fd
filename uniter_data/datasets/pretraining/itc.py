"""Image-text contrast: a caption and its image, each in a row of its own."""

import numpy as np

from uniter_data.batching.packing import Row
from uniter_data.datasets.base import DetectFeatTxtTokDataset
from uniter_data.errors import InputError
from uniter_data.randomness import derive_seed
from uniter_data.storage.image_db import DetectFeatLmdb
from uniter_data.storage.text_db import TxtTokLmdb


class ItcDataset(DetectFeatTxtTokDataset):
    """An example is a row of text, then a row of regions. Both have its `image_ids`."""

    def __init__(self, txt_db: TxtTokLmdb, img_db: DetectFeatLmdb) -> None:
        super().__init__(txt_db, img_db)
        if len(self.image_keys) < 2:
            raise InputError(
                f"The captions of {txt_db.db_dir} have a single image, so itc has no negatives. "
                "Add images, or drop the task itc."
            )

    def sizes(self, seed: int) -> np.ndarray:
        return self.row_lens() + 2  # the image's row has a CLS and a SEP too

    def rows(self, indices: np.ndarray, seed: int) -> list[Row]:
        self.request_regions(indices)
        rows = []
        for index in indices.tolist():
            # By key, so that captions in several databases agree on their image.
            image = {
                "image_ids": np.array([derive_seed(self.image_keys[self.image_of.item(index)])])
            }
            for ids, regions in ((self.tokens(index), None), ((), self.regions(index))):
                framed = self.framed(ids)
                extras = image | self.txt_db.row_extras(framed)
                rows.append(Row(framed, regions, extras=extras))
        return rows
