"""The data that a task builds its dataset from."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from uniter.config.masking import masking_keys
from uniter.config.schema import MaskingKeys, TrainingConfig
from uniter.runtime.limits import check_not_empty
from uniter_data import (
    DetectFeatLmdb,
    ImageLmdbGroup,
    TxtTokLmdb,
    Vocabulary,
)
from uniter_data.errors import InputError
from uniter_data.storage.joined_images import JoinedImages, image_folders
from uniter_data.storage.task_dbs import is_vcr, open_captions

OpenText = Callable[[Path, int], TxtTokLmdb]  # from a folder and max_txt_len


@dataclass
class Source:
    """One `db` of a config's dataset, with the `img` that it pairs with."""

    db: Path
    img: Path | None
    training: bool
    max_txt_len: int
    images: ImageLmdbGroup
    options: dict[str, Any] = field(default_factory=dict)  # the dataset's `options`
    positions: int | None = None  # the model's, where longer text is to be cut
    predicting: bool = False  # for `predict`, where labels may be absent or new
    open_text: OpenText | None = None  # by default, as captions
    first_rows: int | None = None  # what the database had when the run began, if it has grown
    is_new_run: bool = False  # only then may a task refuse data that would train, but not as meant
    vocabulary: Vocabulary = field(init=False)  # the run's, set before tasks see the source

    @cached_property
    def txt_db(self) -> TxtTokLmdb:
        txt_db = (self.open_text or open_captions)(self.db, self.max_txt_len)
        if self.first_rows is not None:
            txt_db.keep_first(self.first_rows)
        check_not_empty(txt_db)
        if self.positions is not None:
            txt_db.cut_to(self.positions - 2)
        return txt_db

    @property
    def img_dbs(self) -> list[DetectFeatLmdb]:
        """One, or the two of "annotated;detected"."""
        assert self.img is not None, "the task must set uses_regions"
        return [self.images[folder] for folder in image_folders(self.img)]

    @property
    def opened_img_dbs(self) -> list[DetectFeatLmdb]:
        """The image databases that some task has opened."""
        opened = self.images.path2imgdb
        folders = [folder.resolve() for folder in image_folders(self.img)] if self.img else []
        return [opened[folder] for folder in folders if folder in opened]

    @property
    def img_db(self) -> DetectFeatLmdb:
        if is_vcr(self.db):
            return cast(DetectFeatLmdb, JoinedImages(self.img_dbs, self.txt_db.image_index[0][0]))
        if len(self.img_dbs) != 1:
            raise InputError(
                f"{self.img} names two folders, which only VCR's data takes. Name one."
            )
        return self.img_dbs[0]

    def rate(self, key: str, config: TrainingConfig) -> float:
        """Validation has rates of its own, so that the figures of all runs compare."""
        return getattr(config, key if self.training else f"val_{key}")

    def masking(self, config: TrainingConfig) -> MaskingKeys:
        """The masking keys that hold here, after the dataset's `options`."""
        where = f"The options of {self.db}" if self.options else "The config"
        return masking_keys(vars(config), self.options, self.training, where)

    def options_among(self, names: Container[str]) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}
