"""The page of `ablate`, with the hidden regions on the photographs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uniter.config.commands import AblationOptions
from uniter.evaluation.ablation.scores import Scores
from uniter.evaluation.bootstrap import BITS_IN_A_NAT
from uniter.outputs import REPORT
from uniter.reports.pages import box_percentages, write_page
from uniter.reports.pairs import photo_thumbnails
from uniter.reports.plots import Plot
from uniter.reports.results import Tables
from uniter.runtime.limits import evenly_spaced

_SHOWN_PHRASES = 6


def write_ablation_report(
    job: AblationOptions,
    scores: Scores,
    tables: Tables,
    plots: Sequence[Plot],
    notes: Sequence[str],
) -> None:
    phrases, ((overlap, words), *_) = scores.phrases, scores.words.items()
    to_bits = BITS_IN_A_NAT / scores.tokens
    costs = {name: (own.nll - words["none"].nll).mean(0) * to_bits for name, own in words.items()}
    ranked = np.argsort(-costs["object"], kind="stable")
    sections = {
        "Phrases from across the data": evenly_spaced(len(ranked), _SHOWN_PHRASES).tolist(),
        "Phrases that need their object most": ranked[:_SHOWN_PHRASES].tolist(),
    }
    keys = {phrases.examples[index].image for shown in sections.values() for index in shown}
    photos = dict(photo_thumbnails(phrases.img_db, {key: key for key in keys}, job.image_dir))

    def card(index: int) -> dict[str, Any]:
        example = phrases.examples[index]
        boxes, source = phrases.img_db.regions(example.image).boxes, example.source
        views = []
        for name in ("object", "elsewhere"):
            hidden = phrases.hidden(index, name, overlap)
            shaded = box_percentages(boxes[hidden & ~example.is_whole])
            views.append((name, shaded, (hidden & example.is_whole).any(), costs[name][index]))
        return {
            "image": example.image,
            "photo": photos.get(example.image),
            "words": (source.text[: source.span[0]], source.phrase, source.text[source.span[1] :]),
            "boxes": box_percentages(source.boxes),
            "views": views,
        }

    write_page(
        job.output_dir / REPORT,
        "ablation.html",
        title="Cross-modal ablation",
        checkpoint=", ".join(job.checkpoint),
        input=str(job.input),
        overlap=overlap,
        has_regions=bool(scores.regions),
        tables=tables,
        plots=plots,
        notes=notes,
        lacks_photographs=len(photos) < len(keys),
        sections={heading: list(map(card, shown)) for heading, shown in sections.items()},
    )
