"""`uniter.load`, and the object that it returns."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from toolz import partition_all

from uniter.checkpoints.restore import restore_model, vocabulary_for
from uniter.config.commands import MAX_NEW_TOKENS, Decoding
from uniter.evaluation.inputs import open_images_for
from uniter.evaluation.zero_shot import predicting_task
from uniter.inference.downstream import DownstreamCalls
from uniter.inference.generation import Box, generate_texts, prompt_row
from uniter.inference.images import ImageFinder, ImageLike
from uniter.inference.results import Prediction
from uniter.inference.runner import Runner, Sentence, naming
from uniter.inference.scoring import (
    attentions,
    embeddings,
    fill_masks,
    match_probabilities,
    score_sentences,
)
from uniter.runtime.device import compute_on
from uniter.tasks.downstream.base import read_outputs
from uniter.tasks.downstream.promptable import PromptableTask
from uniter_data import Batch, InputError, Row
from uniter_data.datasets.base import CLS_ONLY

Texts = str | Sequence[str]
Columns = Mapping[str, Any]  # for the braces of a prompt
Images = ImageLike | Sequence[ImageLike]
SENTENCES_AT_ONCE = 128


def load(
    checkpoint: str | os.PathLike[str],
    model_config: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    img_db: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    batch_size: int = 10240,
    region_options: Mapping[str, Any] | None = None,
    plugins: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    answers: str | os.PathLike[str] | None = None,
    precision: str = "fp32",
) -> "Model":
    """Open a run folder, a checkpoint's folder, a Hugging Face Hub id, or a UNITER .pt file.

    A .pt file needs its `model_config`. With `img_db`, images can be named by their keys.
    The head of a task of your own needs its file among the `plugins`. `answers` is
    ans2label.json, for a VQA model that lacks it. `precision` is as in a training config.
    """
    files = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    restored = restore_model(checkpoint, os.fspath(model_config) if model_config else None, files)
    if answers is not None:
        restored.predicting_task(options={"answers": answers})
    vocabulary = vocabulary_for(restored, tokenizer)
    compute = compute_on(device, precision)
    restored.model.to(compute.device)
    stored = (
        open_images_for(restored, Path(img_db), region_options)
        if img_db and restored.sees_regions
        else None
    )
    images = ImageFinder(restored, stored, compute)
    return Model(Runner(restored, vocabulary, images, compute, batch_size))


class Model(DownstreamCalls):
    """Each method takes one text and gives one result, or takes a list and gives a list.

    An image is a photograph (a path or a PIL image), a key, `Regions`, or None for blind.
    One image serves all texts, and one text all images.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.network = runner, runner.restored.model

    def fill_mask(self, texts: Texts, images: Images = None, top_k: int = 5) -> Any:
        """For each [MASK] of a text, a list of `Guess`, best first."""
        encode = partial(self.runner.sentence, with_masks=True)
        return self._each(texts, images, partial(fill_masks, top_k=top_k), encode=encode)

    def score(self, texts: Texts, images: Images = None, method: str = "token") -> Any:
        """A `Score`: the pseudo-log-likelihood by `token` or `word-l2r`."""
        return self._each(texts, images, partial(score_sentences, method=method))

    def match(self, texts: Texts, images: Images) -> Any:
        """The ITM head's probability that the text describes the image."""
        self.runner.restored.require("itm_output", "Use a checkpoint that was trained with itm.")
        return self._each(texts, images, match_probabilities, needs_image=True)

    def predict(
        self,
        texts: Texts | Columns | Sequence[Columns] = "",
        images: Images = None,
        task: str | None = None,
        prompt: str | None = None,
        labels: Sequence[str] | None = None,
        label_words: Mapping[str, str] | None = None,
    ) -> Any:
        """A `Prediction`, as a line of `uniter predict`. Long text is cut as it is there.

        A `prompt` with `labels` needs no fine-tuning. A dict in place of a text fills its braces.
        """
        asked = {"prompt": prompt, "labels": labels, "label_words": label_words}
        chosen = predicting_task(self.runner.restored, task, asked)
        if chosen.traits.python_call != "predict":
            raise InputError(
                f"The task {chosen.name} has a call of its own: {chosen.traits.python_call}."
            )
        needs_image = chosen.needs_regions(chosen.head_settings)

        def read(batch: Batch) -> list[Prediction]:
            outputs = read_outputs(chosen, self.network, batch)
            rows = zip(*outputs.values())
            return [Prediction(chosen.prediction(dict(zip(outputs, row)))) for row in rows]

        is_free, asking = chosen.traits.takes_any_row, None
        encode = partial(self.runner.sentence, cuts=True, may_be_empty=is_free)
        if isinstance(chosen, PromptableTask) and chosen.has_prompt:
            asking = chosen.read_prompt(self.runner.vocabulary)
            encode = partial(self.runner.prompted, asking)

        def rows_of(sentence: Sentence) -> list[Row]:
            regions = sentence.regions if needs_image else None
            row = Row(self.runner.framed(sentence.ids), regions, CLS_ONLY)
            return asking.rows(sentence.ids, row) if asking else [row]

        def run(runner: Runner, sentences: list[Sentence]) -> list[Prediction]:
            return runner.map_examples(list(map(rows_of, sentences)), read)

        # A row may lack its image, but a call that gives none at all has forgotten them.
        is_needed = needs_image and not (is_free and images is not None)
        return self._each(texts, images, run, is_needed, encode)

    def ask(self, questions: Texts, images: Images = None) -> Any:
        """A `Prediction` of a VQA model: its `answer`, and the likeliest ones' `probabilities`."""
        return self.predict(questions, images, "vqa")

    def embed(self, texts: Texts, images: Images = None) -> Any:
        """An `Embedding`: the last layer's token and region vectors, with `mean` and `pooled`."""
        return self._each(texts, images, embeddings)

    def attention(self, texts: Texts, images: Images, layer: int = -1) -> Any:
        """An `Attention`: one layer's word-to-region weights."""
        return self._each(texts, images, partial(attentions, layer=layer), needs_image=True)

    def generate(
        self,
        texts: Texts | None = None,
        images: Images = None,
        boxes: Box | Sequence[Box] | None = None,
        begin_token: int | str | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        **decoding: Any,
    ) -> Any:
        """Caption an image or a box (x, y, width, height) in it, or answer a text.

        It is greedy, unless given `beams` and `length_penalty`, or to sample `temperature`,
        `top_k`, `top_p` and `seed`.
        """
        how = Decoding(max_new_tokens=max_new_tokens, **decoding)
        is_one_box = boxes is not None and len(boxes) > 0 and isinstance(boxes[0], Real)
        inputs, is_single = _paired(texts, images, np.asarray(boxes) if is_one_box else boxes)
        generated: list[str] = []
        for chunk in partition_all(SENTENCES_AT_ONCE, inputs):
            prompts = []
            for number, (text, image, box) in enumerate(chunk, len(generated) + 1):
                with naming(f"Input {number}"):
                    prompts.append(prompt_row(self.runner, text, image, box, begin_token))
            if len({tuple(row.extras) for row in prompts}) > 1:
                raise InputError("Give a box for every image, or for none.")
            generated += generate_texts(self.runner, prompts, how, len(generated))
        return generated[0] if is_single else generated

    def _each(
        self,
        texts: Any,
        images: Images,
        run: Callable[[Runner, list[Sentence]], Sequence[Any]],
        needs_image: bool = False,
        encode: Callable[[Any, ImageLike], Sentence] | None = None,
    ) -> Any:
        """Pair texts with images, and `run` them in chunks. `encode` makes each a Sentence."""
        inputs, is_single = _paired(texts, images)
        if not self.runner.restored.sees_regions and any(image is not None for _, image in inputs):
            warnings.warn("This model was trained on text alone, and ignores images.", stacklevel=3)
        results: list[Any] = []
        for chunk in partition_all(SENTENCES_AT_ONCE, inputs):
            sentences = []
            for number, (text, image) in enumerate(chunk, len(results) + 1):
                with naming(f"Input {number}"):
                    sentence = (encode or self.runner.sentence)(text, image)
                    if needs_image and sentence.regions is None:
                        raise InputError("this needs an image, and a model trained with images.")
                sentences.append(replace(sentence, image=image))
            results += run(self.runner, sentences)
        return results[0] if is_single else results


def _paired(*columns: Any) -> tuple[list[tuple], bool]:
    """Zip the columns, repeating any single value. Also return whether all were single values."""
    lists = [
        list(c) if isinstance(c, Sequence) and not isinstance(c, str) else None for c in columns
    ]
    lengths = {len(values) for values in lists if values is not None}
    if len(lengths) > 1:
        raise InputError(f"The lists have different lengths, {sorted(lengths)}. Pair them up.")
    count = next(iter(lengths), 1)
    repeated = ([c] * count if v is None else v for c, v in zip(columns, lists))
    return list(zip(*repeated)), not lengths
