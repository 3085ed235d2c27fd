"""Prompts for generation, and running them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uniter.config.commands import Decoding
from uniter.inference.images import ImageLike
from uniter.inference.runner import Runner
from uniter.tasks.generation.prefix import A_BOX, A_TEXT, AN_IMAGE
from uniter_data import Batch, InputError, Row
from uniter_data.datasets.generation.prefix import prefix_row, token_id
from uniter_data.randomness import derive_seed
from uniter_model.decoding import beam_decode, greedy_decode, sample_decode

Box = Sequence[float]


def prompt_row(
    runner: Runner,
    text: str | None,
    image: ImageLike,
    box: Box | None = None,
    begin_token: int | str | None = None,
) -> Row:
    if text is None and image is None:
        raise InputError("there is nothing to start from. Give a text or an image.")
    if image is not None and not runner.restored.sees_regions:
        raise InputError("the model was trained on text alone. Give a text, and no image.")
    if box is not None and image is None:
        raise InputError("a box needs an image. Give one.")
    vocabulary = runner.vocabulary
    begin = vocabulary.cls if begin_token is None else token_id(vocabulary, begin_token)
    source = [] if text is None else runner.sentence(text, None).ids
    regions = runner.images.regions(image) if box is None else runner.images.boxed(image, box)
    return prefix_row(source, [begin], regions, marked=box is not None)


def generate_texts(runner: Runner, prompts: Sequence[Row], how: Decoding, first: int) -> list[str]:
    """Decode a text for each prompt. Samples are seeded by its number, counted from `first`."""
    model, end = runner.restored.model, runner.vocabulary.sep
    for kind in set(map(_kind_of, prompts)):
        runner.restored.require_generation(kind)
    most = min(how.max_new_tokens, model.config.max_position_embeddings)

    def decode(batch: Batch) -> list[list[int]]:
        if how.samples:
            options = how.temperature or 1.0, how.top_k, how.top_p or 1.0
            return sample_decode(model, batch, end, batch["draws"], *options)
        if how.beams:
            penalty = 1.0 if how.length_penalty is None else how.length_penalty
            return beam_decode(model, batch, end, most, how.beams, penalty)
        return greedy_decode(model, batch, end, most)

    if how.samples:
        prompts = [_with_draws(row, how.seed, n, most) for n, row in enumerate(prompts, first)]
    shared = replace(runner, batch_size=max(1, runner.batch_size // (how.beams or 1)))
    generated = shared.map_rows(prompts, decode)
    return [runner.vocabulary.decode(ids, with_special=False) for ids in generated]


def _kind_of(prompt: Row) -> str:
    if prompt.regions is None:
        return A_TEXT
    return A_BOX if "region_marked" in prompt.extras else AN_IMAGE


def _with_draws(row: Row, seed: int, number: int, count: int) -> Row:
    draws = np.random.default_rng(derive_seed(seed, "sampling", number)).random((1, count))
    return replace(row, extras=row.extras | {"draws": draws})
