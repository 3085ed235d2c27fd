"""The report of an MLM evaluation."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uniter.evaluation.conditions import MEANINGS, MlmJob, listed
from uniter.evaluation.highlights import SHOWN_WORDS, Highlights, ScoredCaption
from uniter.evaluation.totals import metrics_table
from uniter.reports.pages import box_percentages, thumbnail_url, write_page
from uniter.terminal import warn
from uniter_data import DetectFeatTxtTokDataset, InputError, TxtTokDataset
from uniter_data.files.lines import Broken
from uniter_data.prepare.image_keys import KeyMatcher
from uniter_data.prepare.photographs import read_photograph
from uniter_data.prepare.sources import image_files

_THUMBNAIL = 400
_FULL_COLOUR_BITS = 6
_SHOWN_GUESSES, _SHOWN_BOXES = 3, 36


def write_evaluation_report(
    job: MlmJob,
    dataset: TxtTokDataset,
    metrics: Mapping[str, Mapping[str, Any]],
    highlights: Highlights,
    notes: Sequence[str],
) -> None:
    cards = _Cards(dataset, list(metrics), job.image_dir)
    sections = {
        "Captions from across the data": highlights.spread,
        "Captions that gain most": highlights.most,
        "Captions that gain least": highlights.least,
    }
    words, needed = highlights.ranked_words()
    shown = min(SHOWN_WORDS, -(-len(words) // 2))
    header, rows = metrics_table(metrics)
    write_page(
        job.output_dir,
        "evaluation.html",
        title="What the image contributes" if highlights.baseline else "Masked language modelling",
        checkpoint=", ".join(map(str, listed(job.checkpoint))),
        txt_db=str(job.txt_db),
        header=header,
        rows=rows,
        meanings=[(name, MEANINGS[name]) for name in metrics],
        notes=notes,
        baseline=highlights.baseline,
        needed=needed,
        most_words=words[:shown],
        least_words=words[shown:][::-1][:shown],
        widest_bar=max((abs(bits) for _, _, bits in words), default=0) or 1,
        sections=[
            (heading, list(map(cards.of, captions))) for heading, captions in sections.items()
        ],
        colour=_colour,
    )
    if cards.without_photo:
        example = min(cards.without_photo)
        warn(
            f"{job.image_dir} has no readable photograph for {len(cards.without_photo)} of the "
            f"report's images, such as {example!r}."
        )


def _colour(bits: float) -> str:
    """Blue and orange, which stay apart for colour-blind readers."""
    strength = 0.7 * min(1.0, abs(bits) / _FULL_COLOUR_BITS)
    return f"rgb({'47 130 230' if bits > 0 else '240 125 20'} / {strength:.2f})"


class _Cards:
    def __init__(
        self, dataset: TxtTokDataset, names: Sequence[str], image_dir: Path | None
    ) -> None:
        self._dataset, self._names, self._image_dir = dataset, names, image_dir
        files = image_files(image_dir) if image_dir else []
        self._photos = KeyMatcher((name for name in files if not name.endswith(".npz")), image_dir)
        self.without_photo: set[str] = set()

    def of(self, caption: ScoredCaption) -> dict[str, Any]:
        dataset = self._dataset
        card: dict[str, Any] = {
            "id": dataset.caption_id(caption.index),
            "gain": caption.gain,
            "photo": None,
        }
        card["tokens"] = [
            self._token(caption, n, *text) for n, text in enumerate(self._texts(caption))
        ]
        if isinstance(dataset, DetectFeatTxtTokDataset):
            card["image"] = dataset.image_keys[dataset.image_of[caption.index]]
            card["photo"] = self._photo(card["image"]) if self._image_dir else None
            card["boxes"] = box_percentages(dataset.regions(caption.index).boxes[:_SHOWN_BOXES])
        return card

    def _texts(self, caption: ScoredCaption) -> list[tuple[str, str]]:
        """For each token, what comes before it and its own text: as typed, if the record has it."""
        txt_db = self._dataset.txt_db
        raw = txt_db[self._dataset.caption_id(caption.index)].get("raw")
        if isinstance(raw, str) and (spans := txt_db.vocabulary.spans(raw, caption.ids)):
            return spans
        pieces = map(txt_db.vocabulary.piece, caption.ids)
        return [
            (" " * (n > 0 and piece[0] == " "), piece.strip()) for n, piece in enumerate(pieces)
        ]

    def _token(
        self, caption: ScoredCaption, position: int, space: str, text: str
    ) -> dict[str, Any]:
        token = self._dataset.txt_db.vocabulary.token
        conditions = []
        for number, name in enumerate(self._names):
            top = zip(
                caption.guesses[number, position].tolist(), caption.probabilities[number, position]
            )
            guesses = [f"{token(id_)} {probability:.0%}" for id_, probability in top]
            own = math.exp(-caption.nll[number, position])
            conditions.append((name, f"{own:.1%}", ", ".join(guesses[:_SHOWN_GUESSES])))
        return {
            "space": space,
            "text": text,
            "gain": caption.gains[position],
            "conditions": conditions,
        }

    def _photo(self, key: str) -> str | None:
        try:
            name = self._photos.find(key)
        except InputError:  # two files could be meant
            name = None
        picture = (
            read_photograph(self._image_dir / name, _THUMBNAIL)
            if name and self._image_dir
            else None
        )
        if picture is None or isinstance(picture, Broken):
            self.without_photo.add(key)
            return None
        return thumbnail_url(picture, _THUMBNAIL)
