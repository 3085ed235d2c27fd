"""A loaded model's calls for the tasks whose input is more than one text and one image."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from toolz import partition_all

from uniter.inference.generation import Box
from uniter.inference.images import ImageLike
from uniter.inference.results import Found, Prediction, Ranked
from uniter.inference.runner import Runner, naming
from uniter.tasks.downstream.base import read_outputs
from uniter.tasks.downstream.nlvr2 import Nlvr2Task
from uniter.tasks.downstream.published import PublishedTask
from uniter_data import Batch, InputError, Regions, Row, pack_rows
from uniter_data.datasets.base import CLS_ONLY
from uniter_data.datasets.downstream.referring import referring_row
from uniter_data.datasets.downstream.vcr import choice_row
from uniter_data.prepare.downstream.vcr import tagged_ids, tagged_words
from uniter_data.storage.joined_images import joined
from uniter_data.storage.task_dbs import PERSON_TOKENS

Tagged = str | Sequence[str | Sequence[int]]  # "Is [0] cold?", or as in VCR's files
_IMAGES_AT_ONCE = 256


class DownstreamCalls:
    runner: Runner

    def rank(self, caption: str, images: Sequence[ImageLike]) -> list[Ranked]:
        """The images, best first. A model that was only pretrained ranks them zero-shot."""
        if isinstance(images, str) or not isinstance(images, Sequence):
            raise InputError("Give a list of images to rank.")
        task, input_ids, scores = self._task("retrieval"), self._framed(caption), []
        for chunk in partition_all(_IMAGES_AT_ONCE, enumerate(images, 1)):
            rows = [
                Row(input_ids, self._regions(image, f"Image {n}"), CLS_ONLY) for n, image in chunk
            ]
            scores += self._scores(task, rows)
        order = np.argsort(np.negative(scores), kind="stable").tolist()
        return [Ranked(images[index], index, scores[index]) for index in order]

    def find(self, phrase: str, image: ImageLike, boxes: Sequence[Box] | None = None) -> Found:
        """Among `boxes` (x, y, width, height) in a photograph, or else the image's own regions."""
        task, images = self._task("referring"), self.runner.images
        regions = self._regions(image) if boxes is None else images.in_boxes(image, boxes)
        (scores,) = self._scores(task, [referring_row(self._framed(phrase), regions)])
        corners = regions.boxes[:, :4].astype(np.float32)
        photograph = images.photograph(image) or images.stored_photograph(image)
        return Found(phrase, corners, _softmax(scores), photograph)

    def verify(self, sentence: str, left: ImageLike, right: ImageLike) -> Prediction:
        """NLVR2's `label`, and the `probability` that the sentence is true of the two images."""
        task = cast(Nlvr2Task, self._task("nlvr2"))
        images = self._regions(left, "The left image"), self._regions(right, "The right image")
        batch = pack_rows(task.example_rows(self._framed(sentence), images))
        outputs = self.runner.run_batch(batch, partial(read_outputs, task))
        return Prediction(task.prediction({name: values[0] for name, values in outputs.items()}))

    def choose(
        self,
        question: Tagged,
        answers: Sequence[Tagged],
        image: ImageLike,
        rationales: Sequence[Tagged] = (),
        boxes: Sequence[Box] | None = None,
        objects: Sequence[str] | None = None,
    ) -> Prediction:
        """VCR's `answer`, and the `rationale` for it, as indices, with their probabilities.

        A tag names one of `boxes`, which are people unless `objects` gives their classes.
        """
        task, vocabulary = self._task("vcr"), self.runner.vocabulary
        if isinstance(answers, str) or isinstance(rationales, str) or not answers:
            raise InputError("Give a list of answers to choose from, and of any rationales.")
        parts = [] if boxes is None else [self.runner.images.in_boxes(image, boxes)]
        if boxes is None or task.head_settings.get("reads_detected", True):
            parts.append(self._regions(image))
        names = list(objects or ["person"] * (PERSON_TOKENS if boxes is None else len(boxes)))
        try:
            texts = [tagged_words(_tags(text), names) for text in (question, *answers, *rationales)]
        except ValueError as error:
            raise InputError(f"A text does not fit the boxes: {error}.") from None
        asked, *choices = tagged_ids(texts, vocabulary)
        regions, given, result = joined(*parts), [asked], Prediction()
        for name, own in (
            ("answer", choices[: len(answers)]),
            ("rationale", choices[len(answers) :]),
        ):
            if rows := [choice_row(vocabulary, regions, *given, text) for text in own]:
                chances = _softmax([logits[1] for logits in self._scores(task, rows)])
                result.update(
                    {name: int(chances.argmax()), f"{name}_probabilities": chances.tolist()}
                )
                given.append(own[result[name]])
        return result

    def _task(self, name: str) -> PublishedTask:
        return cast(PublishedTask, self.runner.restored.predicting_task(name))

    def _framed(self, text: str) -> np.ndarray:
        with naming("The text"):
            return self.runner.framed(self.runner.sentence(text, None, cuts=True).ids)

    def _regions(self, image: ImageLike, where: str = "The image") -> Regions:
        with naming(where):
            if (regions := self.runner.images.regions(image)) is None:
                raise InputError("it is missing, or the model was trained on text alone.")
            return regions

    def _scores(self, task: PublishedTask, rows: Sequence[Row]) -> list[Any]:
        def read(batch: Batch) -> list[Any]:
            return task.scores(self.runner.restored.model, batch).tolist()

        return self.runner.map_rows(rows, read)


def _tags(text: Tagged) -> list[Any]:
    if not isinstance(text, str):
        return [part if isinstance(part, str) else list(part) for part in text]
    parts = re.split(r"\[(\d{1,3}(?:, *\d{1,3})*)]", text)
    return [list(map(int, part.split(","))) if n % 2 else part for n, part in enumerate(parts)]


def _softmax(scores: Sequence[float]) -> np.ndarray:
    weights = np.exp(np.subtract(scores, max(scores)))
    return weights / weights.sum()
