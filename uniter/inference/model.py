"""`uniter.load`, and the object that it returns."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from toolz import partition_all

from uniter.checkpoints.restore import restore_model, vocabulary_for
from uniter.evaluation.inputs import open_images_for
from uniter.execution.device import Compute
from uniter.inference.downstream import DownstreamCalls
from uniter.inference.generation import MAX_NEW_TOKENS, Box, Decoding, generate_texts, prompt_row
from uniter.inference.images import ImageFinder, ImageLike
from uniter.inference.results import Attention, Prediction
from uniter.inference.runner import Runner, Sentence, naming
from uniter.inference.scoring import fill_masks, score_sentences
from uniter.inference.states import embeddings, match_probabilities, word_region_weights
from uniter_data import Batch, InputError

Texts = str | Sequence[str]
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
) -> "Model":
    """Open a run folder, a checkpoint's folder, a Hugging Face Hub id, or a UNITER .pt file.

    A .pt file needs its `model_config`. With `img_db`, images can be named by their keys.
    The head of a task of your own needs its file among the `plugins`. `answers` is
    ans2label.json, for a VQA model that lacks it.
    """
    files = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    restored = restore_model(checkpoint, os.fspath(model_config) if model_config else None, files)
    if answers is not None:
        restored.predicting_task(options={"answers": answers})
    vocabulary = vocabulary_for(restored, tokenizer)
    compute = Compute(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    restored.model.to(compute.device)
    stored = (
        open_images_for(restored, Path(img_db), region_options)
        if img_db and restored.sees_regions
        else None
    )
    images = ImageFinder(restored, stored, compute.device)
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
        return self._each(
            texts, images, lambda s, _: fill_masks(self.runner, s, top_k), with_masks=True
        )

    def score(self, texts: Texts, images: Images = None, method: str = "token") -> Any:
        """A `Score`: the pseudo-log-likelihood by `token` or `word-l2r`."""
        return self._each(texts, images, lambda s, _: score_sentences(self.runner, s, method))

    def match(self, texts: Texts, images: Images) -> Any:
        """The ITM head's probability that the text describes the image."""
        self.runner.restored.require("itm_output", "Use a checkpoint that was trained with itm.")
        return self._each(
            texts, images, lambda s, _: match_probabilities(self.runner, s), needs_image=True
        )

    def predict(self, texts: Texts, images: Images = None, task: str | None = None) -> Any:
        """A `Prediction`, as a line of `uniter predict`. Long text is cut as it is there."""
        chosen = self.runner.restored.predicting_task(task)
        if chosen.python_call != "predict":
            raise InputError(f"The task {chosen.name} has a call of its own: {chosen.python_call}.")
        needs_image = chosen.needs_regions(chosen.head_settings)

        def read(batch: Batch) -> list[Prediction]:
            outputs = chosen.read_outputs(self.network, batch)
            rows = zip(*outputs.values())
            return [Prediction(chosen.prediction(dict(zip(outputs, row)))) for row in rows]

        def run(sentences: list[Sentence], _: Sequence[ImageLike]) -> list[Prediction]:
            rows = [
                chosen.row(self.runner.framed(s.ids), s.regions if needs_image else None)
                for s in sentences
            ]
            return self.runner.map_rows(rows, read)

        return self._each(texts, images, run, needs_image=needs_image, cuts=True)

    def ask(self, questions: Texts, images: Images = None) -> Any:
        """A `Prediction` of a VQA model: its `answer`, and the likeliest ones' `probabilities`."""
        return self.predict(questions, images, "vqa")

    def embed(self, texts: Texts, images: Images = None) -> Any:
        """An `Embedding`: the last layer's token and region vectors, and the pooled one."""
        return self._each(texts, images, lambda s, _: embeddings(self.runner, s))

    def attention(self, texts: Texts, images: Images, layer: int = -1) -> Any:
        """An `Attention`: one layer's word-to-region weights."""

        def run(sentences: list[Sentence], of_images: Sequence[ImageLike]) -> list[Attention]:
            return [
                Attention(
                    list(map(self.runner.vocabulary.token, sentence.ids)),
                    sentence.regions.boxes[:, :4].astype("f4"),
                    weights,
                    self.runner.images.photograph(image),
                )
                for sentence, image, weights in zip(
                    sentences, of_images, word_region_weights(self.runner, sentences, layer)
                )
                if sentence.regions is not None
            ]

        return self._each(texts, images, run, needs_image=True)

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
        how = Decoding(**decoding)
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
            generated += generate_texts(self.runner, prompts, max_new_tokens, how, len(generated))
        return generated[0] if is_single else generated

    def _each(
        self,
        texts: Texts,
        images: Images,
        run: Callable[[list[Sentence], Sequence[ImageLike]], Sequence[Any]],
        with_masks: bool = False,
        needs_image: bool = False,
        cuts: bool = False,
    ) -> Any:
        inputs, is_single = _paired(texts, images)
        if not self.runner.restored.sees_regions and any(image is not None for _, image in inputs):
            warnings.warn("This model was trained on text alone, and ignores images.", stacklevel=3)
        results: list[Any] = []
        for chunk in partition_all(SENTENCES_AT_ONCE, inputs):
            sentences = []
            for number, (text, image) in enumerate(chunk, len(results) + 1):
                with naming(f"Input {number}"):
                    sentences.append(self.runner.sentence(text, image, with_masks, cuts))
                    if needs_image and sentences[-1].regions is None:
                        raise InputError("this needs an image, and a model trained with images.")
            results += run(sentences, [image for _, image in chunk])
        return results[0] if is_single else results


def _paired(*columns: Any) -> tuple[list[tuple], bool]:
    """The columns zipped, single values repeated, and whether all of them were single."""
    lists = [
        list(c) if isinstance(c, Sequence) and not isinstance(c, str) else None for c in columns
    ]
    lengths = {len(values) for values in lists if values is not None}
    if len(lengths) > 1:
        raise InputError(f"The lists have different lengths, {sorted(lengths)}. Pair them up.")
    count = next(iter(lengths), 1)
    return list(
        zip(*([c] * count if v is None else v for c, v in zip(columns, lists)))
    ), not lengths
