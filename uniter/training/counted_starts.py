"""Samples of the training data, from which `word_init` and `region_init` start a new model."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from uniter.runtime.limits import ModelLimits, evenly_spaced
from uniter.tasks import Source
from uniter.training.data import RunData
from uniter_data import InputError, Regions
from uniter_model import UniterForPretraining
from uniter_model.contrast import ContrastHead
from uniter_model.region_init import start_regions_beside_words
from uniter_model.word_init import start_words_from_counts

_COUNTED_CAPTIONS, _COUNTED_IMAGES = 100_000, 10_000
_WHOLE_IMAGE = (0, 0, 1, 1)


def init_words(model: UniterForPretraining, data: RunData) -> None:
    ids: list[int] = []
    for source, share in _shares(_caption_sources(data, "word_init"), model):
        txt_db = source.txt_db
        for index in evenly_spaced(len(txt_db), 1 + int(_COUNTED_CAPTIONS * share)):
            ids += [txt_db.cls_, *txt_db.tokens(int(index)), txt_db.sep]
    start_words_from_counts(model.uniter, model.word_head, _within_vocabulary(ids, model))


def init_regions(model: UniterForPretraining, data: RunData) -> None:
    sighted = [source for source in _caption_sources(data, "region_init") if source.opened_img_dbs]
    features, words, image_of = list[np.ndarray](), list[int](), list[int]()
    for source, share in _shares(sighted, model):
        keys, own_image = source.txt_db.image_index
        chosen = evenly_spaced(len(keys), 1 + int(_COUNTED_IMAGES * share))
        numbers = {number: len(features) + place for place, number in enumerate(chosen.tolist())}
        features += [_image_feature(source.img_db.regions(keys[number])) for number in numbers]
        captions = np.flatnonzero(np.isin(own_image, chosen))
        for index in captions[evenly_spaced(len(captions), 1 + int(_COUNTED_CAPTIONS * share))]:
            tokens = set(source.txt_db.tokens(int(index)))
            words += tokens
            image_of += [numbers[own_image[index]]] * len(tokens)
    if not words:  # a blind control of the same recipe
        return
    # A value that is not finite is for the batch that holds it to report, with its image's name.
    images = torch.from_numpy(np.stack(features)).nan_to_num(0, 0, 0)
    start_regions_beside_words(
        model.uniter, images, _within_vocabulary(words, model), torch.tensor(image_of)
    )
    for head in model.task_heads.values():
        if isinstance(head, ContrastHead):
            head.start_as_identity()


def _image_feature(regions: Regions) -> np.ndarray:
    """(d,): the region that is the whole image, or else the mean of all."""
    is_whole = (regions.boxes[:, :4] == _WHOLE_IMAGE).all(1)
    return (regions.features[is_whole] if is_whole.any() else regions.features).mean(0, np.float32)


def _caption_sources(data: RunData, key: str) -> list[Source]:
    """One for each text database that is trained on, with its images if any task reads them."""
    training = [source for source in data.text_sources if source.training]
    sources: dict[object, Source] = {}
    for source in training:
        if source.txt_db.db_dir not in sources or source.opened_img_dbs:
            sources[source.txt_db.db_dir] = source
    if not sources or any(source.txt_db.extra_words for source in sources.values()):
        raise InputError(f"{key} counts words in databases of captions. Leave it out here.")
    return list(sources.values())


def _shares(
    sources: Sequence[Source], model: UniterForPretraining
) -> Iterator[tuple[Source, float]]:
    total = sum(len(source.txt_db) for source in sources)
    for source in sources:
        ModelLimits.of(model).check_text_db(source.txt_db)
        yield source, len(source.txt_db) / total


def _within_vocabulary(ids: list[int], model: UniterForPretraining) -> torch.Tensor:
    """A stray id is for the batch that holds it to report, with its caption's name."""
    return torch.tensor(ids).clamp(0, model.config.vocab_size - 1)
