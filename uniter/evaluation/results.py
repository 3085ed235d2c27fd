"""The files that an MLM evaluation writes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from uniter.errors import RunError
from uniter.evaluation.conditions import Condition, MlmJob
from uniter.evaluation.highlights import Highlights
from uniter.evaluation.report import write_evaluation_report
from uniter.evaluation.token_scores import Chunk
from uniter.evaluation.totals import Totals
from uniter_data import DetectFeatTxtTokDataset
from uniter_data.storage.json_files import write_json
from uniter_data.storage.staging import staged_file


class MlmResults(ExitStack):
    """A context manager. Tokens are streamed out, and no file appears before `finish`."""

    def __init__(self, job: MlmJob, conditions: Sequence[Condition], notes: Sequence[str]) -> None:
        super().__init__()
        self._job, self._notes = job, notes
        self._runs = [condition.name for condition in conditions]
        self._names = list(dict.fromkeys(self._runs))
        self._dataset = dataset = conditions[0].dataset
        self._sighted = dataset if isinstance(dataset, DetectFeatTxtTokDataset) else None
        self._totals = Totals(self._runs, self._sighted.image_of if self._sighted else None)
        self._highlights = Highlights(self._names, dataset.txt_db.vocabulary, len(dataset))
        self._token = cache(dataset.txt_db.vocabulary.token)
        path = self.enter_context(staged_file(job.output_dir / "tokens.jsonl"))
        self._tokens_file = self.enter_context(path.open("w", encoding="utf-8"))

    def add(self, chunk: Chunk) -> None:
        if not np.isfinite(chunk.nll).all():
            token = np.isfinite(chunk.nll).all(0).argmin()
            index = chunk.first + int(np.searchsorted(chunk.lens.cumsum(), token, side="right"))
            raise RunError(
                f"The scores of the {self._dataset.describe(index)} are not finite. "
                "Run `uniter check` on the data, or use --precision fp32."
            )
        self._totals.add(chunk)
        chunk = chunk.by_name(self._runs)
        self._highlights.add(chunk)
        self._tokens_file.writelines(
            json.dumps(line, ensure_ascii=False) + "\n" for line in self._token_lines(chunk)
        )

    def finish(self) -> dict[str, dict[str, Any]]:
        metrics = self._totals.metrics()
        write_evaluation_report(self._job, self._dataset, metrics, self._highlights, self._notes)
        with staged_file(self._job.output_dir / "metrics.json") as path:
            write_json(path, metrics)
        self.close()
        return metrics

    def _token_lines(self, chunk: Chunk) -> Iterator[dict[str, Any]]:
        tokens = zip(
            chunk.targets.tolist(), chunk.nll.T.round(6).tolist(), chunk.guesses[..., 0].T.tolist()
        )
        for index, length in enumerate(chunk.lens.tolist(), chunk.first):
            caption = {"id": self._dataset.caption_id(index)}
            if self._sighted is not None:
                caption["image"] = self._sighted.image_keys[self._sighted.image_of[index]]
            for position, (target, nll, guesses) in zip(range(length), tokens):
                yield caption | {
                    "position": position,
                    "token_id": target,
                    "token": self._token(target),
                    "nll": dict(zip(self._names, nll)),
                    "guess": dict(zip(self._names, map(self._token, guesses))),
                }
