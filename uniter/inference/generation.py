"""Prompts for generation, and running them."""

from collections.abc import Sequence

from uniter.inference.images import ImageLike
from uniter.inference.runner import Runner
from uniter_data import InputError, Row
from uniter_data.datasets.generation.prefix import prefix_row, token_id
from uniter_model.decoding import greedy_decode

MAX_NEW_TOKENS = 64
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


def generate_texts(runner: Runner, prompts: Sequence[Row], max_new_tokens: int) -> list[str]:
    model, vocabulary = runner.restored.model, runner.vocabulary
    runner.restored.require("cls.predictions", "Use a checkpoint that was trained to generate.")
    generated = runner.map_rows(
        prompts, lambda batch: greedy_decode(model, batch, vocabulary.sep, max_new_tokens)
    )
    return [vocabulary.encoder.backend.decode(ids).strip() for ids in generated]
