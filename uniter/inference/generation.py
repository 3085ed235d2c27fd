"""Prompts for generation, and running them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from uniter.inference.images import ImageLike
from uniter.inference.runner import Runner
from uniter_data import Batch, InputError, Row
from uniter_data.datasets.generation.prefix import prefix_row, token_id
from uniter_data.randomness import derive_seed
from uniter_model.decoding import beam_decode, greedy_decode, sample_decode

MAX_NEW_TOKENS, MAX_BEAMS = 64, 256
Box = Sequence[float]


@dataclass(frozen=True)
class Decoding:
    """Greedy, unless it has `beams`, or any of `temperature`, `top_k` and `top_p`, which sample."""

    beams: int | None = None
    length_penalty: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        most = {"beams": MAX_BEAMS, "temperature": 1e6, "top_k": 10**9, "top_p": 1}
        for name, limit in most.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= limit:
                raise InputError(f"{name} is {value}. Make it above 0 and at most {limit:,.0f}.")
        if self.beams and self.samples:
            raise InputError("Beam search does not sample. Give beams, or temperature and top_*.")
        if self.length_penalty is not None and not (
            self.beams and math.isfinite(self.length_penalty)
        ):
            raise InputError("length_penalty is a number that goes with beams. Give both.")

    @property
    def samples(self) -> bool:
        return any((self.temperature, self.top_k, self.top_p))


GREEDY = Decoding()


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


def generate_texts(
    runner: Runner,
    prompts: Sequence[Row],
    max_new_tokens: int,
    how: Decoding = GREEDY,
    first: int = 0,
) -> list[str]:
    """`first` is the place of these prompts among all, on which a sample depends."""
    model, end = runner.restored.model, runner.vocabulary.sep
    runner.restored.require("cls.predictions", "Use a checkpoint that was trained to generate.")
    most = min(max_new_tokens, model.config.max_position_embeddings)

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
    return [runner.vocabulary.encoder.backend.decode(ids).strip() for ids in generated]


def _with_draws(row: Row, seed: int, number: int, count: int) -> Row:
    draws = np.random.default_rng(derive_seed(seed, "sampling", number)).random((1, count))
    return replace(row, extras=row.extras | {"draws": draws})
