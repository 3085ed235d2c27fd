"""The report of an MLM evaluation."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from uniter.config.commands import MlmOptions
from uniter.evaluation.conditions import MEANINGS
from uniter.evaluation.highlights import SHOWN_WORDS, Highlights, ScoredCaption
from uniter.outputs import REPORT
from uniter.reports.pages import box_percentages, write_page
from uniter.reports.pairs import photo_thumbnails
from uniter.reports.plots import Plot
from uniter.reports.results import Tables
from uniter.terminal import warn
from uniter_data import DetectFeatTxtTokDataset, TxtTokDataset, TxtTokLmdb, Vocabulary

_FULL_COLOUR_BITS = 6
_SHOWN_GUESSES, _SHOWN_BOXES = 3, 36


def write_evaluation_report(
    job: MlmOptions,
    dataset: TxtTokDataset,
    metrics: Mapping[str, Mapping[str, Any]],
    tables: Tables,
    plots: Sequence[Plot],
    highlights: Highlights,
    notes: Sequence[str],
) -> None:
    sections = {
        "Captions from across the data": highlights.spread,
        "Captions that gain most": highlights.most,
        "Captions that gain least": highlights.least,
    }
    photos = _photos(dataset, chain(*sections.values()), job.image_dir)
    words, needed = highlights.ranked_words()
    shown = min(SHOWN_WORDS, -(-len(words) // 2))
    write_page(
        job.output_dir / REPORT,
        "evaluation.html",
        title="What the image contributes" if highlights.baseline else "Masked language modelling",
        checkpoint=", ".join(map(str, job.checkpoint)),
        txt_db=str(job.txt_db),
        tables=tables,
        plots=plots,
        meanings=[(name, MEANINGS[name]) for name in metrics],
        notes=notes,
        baseline=highlights.baseline,
        needed=needed,
        most_words=words[:shown],
        least_words=words[shown:][::-1][:shown],
        widest_bar=max((abs(bits) for _, _, bits in words), default=0) or 1,
        sections=[
            (heading, [_card(dataset, list(metrics), photos, caption) for caption in captions])
            for heading, captions in sections.items()
        ],
        colour=_colour,
    )
    if missing := [key for key, photo in photos.items() if photo is None]:
        warn(
            f"{job.image_dir} has no readable photograph for {len(missing)} of the "
            f"report's images, such as {min(missing)!r}."
        )


def _colour(bits: float) -> str:
    """Shade a gain blue and a loss orange, which stay apart for colour-blind readers."""
    strength = 0.7 * min(1.0, abs(bits) / _FULL_COLOUR_BITS)
    return f"rgb({'47 130 230' if bits > 0 else '240 125 20'} / {strength:.2f})"


def _photos(
    dataset: TxtTokDataset, shown: Iterable[ScoredCaption], image_dir: Path | None
) -> dict[str, str | None]:
    """Map the captions' image keys to thumbnails, or to None where `image_dir` has none."""
    if not (image_dir and isinstance(dataset, DetectFeatTxtTokDataset)):
        return {}
    keys = {dataset.image_keys[dataset.image_of[caption.index]] for caption in shown}
    found = dict(photo_thumbnails(dataset.img_db, {key: key for key in keys}, image_dir))
    return {key: found.get(key) for key in keys}


def _card(
    dataset: TxtTokDataset,
    names: Sequence[str],
    photos: Mapping[str, str | None],
    caption: ScoredCaption,
) -> dict[str, Any]:
    txt_db, id_ = dataset.txt_db, dataset.caption_id(caption.index)
    card: dict[str, Any] = {"id": id_, "gain": caption.gain, "photo": None, "tokens": []}
    for position, (space, text) in enumerate(_spelling(txt_db, id_, caption.ids)):
        token = {"space": space, "text": text, "gain": caption.gains[position]}
        conditions = list(_guesses(txt_db.vocabulary, names, caption, position))
        card["tokens"].append(token | {"conditions": conditions})
    if isinstance(dataset, DetectFeatTxtTokDataset):
        card["image"] = dataset.image_keys[dataset.image_of[caption.index]]
        card["photo"] = photos.get(card["image"])
        card["boxes"] = box_percentages(dataset.regions(caption.index).boxes[:_SHOWN_BOXES])
    return card


def _spelling(txt_db: TxtTokLmdb, id_: str, ids: list[int]) -> list[tuple[str, str]]:
    """Return what comes before each token, and its text: as typed, if the record has it."""
    raw = txt_db[id_].get("raw")
    if isinstance(raw, str) and (spans := txt_db.vocabulary.spans(raw, ids)):
        return spans
    pieces = enumerate(txt_db.vocabulary.pieces(ids))
    return [(" " if n > 0 and piece[:1] == " " else "", piece.strip()) for n, piece in pieces]


def _guesses(
    vocabulary: Vocabulary, names: Sequence[str], caption: ScoredCaption, position: int
) -> Iterator[tuple[str, str, str]]:
    """Yield each condition's name, its probability of the true token, and its top guesses."""
    for number, name in enumerate(names):
        ids, chances = caption.guesses[number, position], caption.probabilities[number, position]
        guesses = [f"{vocabulary.shown([id_])[0]} {p:.0%}" for id_, p in zip(ids.tolist(), chances)]
        own = math.exp(-caption.nll[number, position])
        yield name, f"{own:.1%}", ", ".join(guesses[:_SHOWN_GUESSES])
