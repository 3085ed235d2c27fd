"""`eval-mlm` on one database: score every token under each condition, and write the results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

import numpy as np
from toolz import groupby

from uniter.config.commands import MlmOptions
from uniter.distributed.base import Engine
from uniter.errors import RunError
from uniter.evaluation.conditions import Condition, open_conditions
from uniter.evaluation.groups import NO_GROUP, WORD_CLASS, Grouping, own_fields
from uniter.evaluation.highlights import Highlights
from uniter.evaluation.mlm_tables import Scored, plots_of, tables_of
from uniter.evaluation.report import write_evaluation_report
from uniter.evaluation.seeds import training_of
from uniter.evaluation.task_metrics import resampled_units
from uniter.evaluation.token_scores import Chunk, score_chunks
from uniter.evaluation.totals import Totals
from uniter.outputs import METRICS, REPORT, TOKENS, claim_folder, save_json, staged_text
from uniter.reports.results import say_tables, write_results
from uniter.runtime.device import choose_compute
from uniter.runtime.loop import Loop
from uniter.terminal import say, warn
from uniter_data.batching.gather import concat_ranges
from uniter_data.storage.text_db import NO_IMAGE

_TOKEN_FIELDS = ("id", "position", "word", "token_id", "token", "nll", "guess")


def evaluate_mlm(job: MlmOptions, engine: Engine, inputs: Mapping[str, Any] | None = None) -> None:
    """Every rank calls this, and rank 0 writes the results.

    One evaluation of a series records its `inputs`, and leaves the printing to the series.
    """
    with ExitStack() as stack:
        with engine.together():
            compute = choose_compute(engine, job.precision)
            conditions, notes = open_conditions(job)
            for condition in conditions:
                condition.model.to(compute.device)
        with engine.together():
            if engine.is_main:
                results = stack.enter_context(_MlmResults(job, conditions, notes, inputs))
        loop = Loop.of(engine, compute, job.batch_size, job.n_workers)
        chunks = score_chunks(conditions, loop, "evaluating")
        for chunk in stack.enter_context(closing(chunks)):
            engine.on_main(lambda: results.add(chunk))  # noqa: B023
        engine.on_main(lambda: results.finish())


class _MlmResults(ExitStack):
    """A context manager. Tokens are streamed out, and no file appears before `finish`."""

    def __init__(
        self,
        job: MlmOptions,
        conditions: Sequence[Condition],
        notes: Sequence[str],
        inputs: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self._job, self._notes, self._inputs = job, notes, inputs
        self._runs = [condition.name for condition in conditions]
        self._names = list(dict.fromkeys(self._runs))
        self._dataset = dataset = conditions[0].dataset
        self._vocabulary = vocabulary = dataset.txt_db.vocabulary
        # Read now, as a live run may prune the checkpoints before they are scored.
        self._models = {
            name: training_of([each.checkpoint for each in runs])
            | {"checkpoints": [str(each.checkpoint) for each in runs]}
            for name, runs in groupby(lambda condition: condition.name, conditions).items()
        }
        self._image_of = resampled_units(dataset)
        self._grouping = Grouping(dataset.txt_db, job.group_by, job.word_classes)
        self._totals = Totals(self._runs, vocabulary.unk)
        self._of_group: dict[tuple[str, str], Totals] = {}
        self._highlights = Highlights(self._names, vocabulary, len(dataset))
        self._token = cache(lambda id_: vocabulary.shown([id_])[0])
        claim_folder(job.output_dir, "eval-mlm")
        self._tokens_file = self.enter_context(staged_text(job.output_dir / TOKENS))

    def add(self, chunk: Chunk) -> None:
        if not np.isfinite(chunk.nll).all():
            token = np.isfinite(chunk.nll).all(0).argmin()
            index = chunk.first + int(np.searchsorted(chunk.lens.cumsum(), token, side="right"))
            raise RunError(
                f"The scores of the {self._dataset.describe(index)} are not finite. "
                "Run `uniter check` on the data, or use --precision fp32."
            )
        captions = np.arange(len(chunk.lens)) + chunk.first
        ids = list(map(self._dataset.caption_id, captions.tolist()))
        records = [own_fields(self._dataset.txt_db[id_]) for id_ in ids]
        images = np.repeat(self._image_of[captions], chunk.lens)
        self._totals.add(chunk, images, slice(None))
        for grouping, group, chosen in self._grouping.groups(records, chunk.targets, chunk.lens):
            if (grouping, group) not in self._of_group:
                self._of_group[grouping, group] = Totals(self._runs, self._vocabulary.unk)
            self._of_group[grouping, group].add(chunk, images, chosen)

        words = None
        if self._vocabulary.tokenizer is not None:
            words = self._vocabulary.words.numbers(chunk.targets, chunk.lens)
        chunk = chunk.by_name(self._runs)
        self._highlights.add(chunk, concat_ranges(0, chunk.lens) if words is None else words)
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        lines = self._token_lines(chunk, ids, records, words)
        self._tokens_file.writelines(encode(line) + "\n" for line in lines)

    def finish(self) -> None:
        job, metrics = self._job, self._metrics()
        scored = [Scored(job.txt_db.absolute().name, metrics)]
        tables, plots = tables_of(scored, is_single=True), plots_of(scored, over_steps=False)
        # The metrics go first and come last, so they are there only beside a whole result.
        (job.output_dir / METRICS).unlink(missing_ok=True)
        write_evaluation_report(
            job, self._dataset, metrics, tables, plots, self._highlights, self._notes
        )
        self.close()
        wrote = write_results(job.output_dir, "eval-mlm", tables, plots, METRICS, TOKENS, REPORT)
        save_json(job.output_dir / METRICS, metrics)
        if unmet := [c for c in self._grouping.classes if (WORD_CLASS, c) not in self._of_group]:
            warn(f"{job.txt_db} has no word of these classes: {', '.join(unmet)}.")
        if self._inputs is None:
            say_tables(tables)
            for note in (*self._notes, wrote):
                say(note)

    def _metrics(self) -> dict[str, dict[str, Any]]:
        metrics = self._totals.metrics()
        for name, figures in metrics.items():
            figures |= self._models[name] | self._job.data_names()
            figures["whole_words"] = self._job.whole_words
            figures |= {"inputs": self._inputs} if self._inputs else {}
        of_groups = {key: totals.metrics() for key, totals in self._of_group.items()}
        sizes = {key: of_group[self._names[0]]["tokens"] for key, of_group in of_groups.items()}
        for grouping, group in sorted(sizes, key=lambda key: (key[1] == NO_GROUP, -sizes[key])):
            for name, figures in of_groups[grouping, group].items():
                metrics[name].setdefault("groups", {}).setdefault(grouping, {})[group] = figures
        return metrics

    def _token_lines(
        self,
        chunk: Chunk,
        ids: Sequence[str],
        records: Sequence[Mapping[str, Any]],
        words: np.ndarray | None,
    ) -> Iterator[dict[str, Any]]:
        tokens = zip(
            [None] * len(chunk.targets) if words is None else words.tolist(),
            chunk.targets.tolist(),
            chunk.nll.T.round(6).tolist(),
            chunk.guesses[..., 0].T.tolist(),
        )
        for id_, record, length in zip(ids, records, chunk.lens.tolist()):
            image = {"image": record["image"]} if record.get("image", NO_IMAGE) != NO_IMAGE else {}
            own = {
                f"record_{name}" if name in _TOKEN_FIELDS else name: value
                for name, value in record.items()
                if name != "image" and not (name == "id" and str(value) == id_)
            }
            for position, (word, target, nll, guesses) in zip(range(length), tokens):
                yield {
                    "id": id_,
                    **image,
                    "position": position,
                    "word": word,
                    "token_id": target,
                    "token": self._token(target),
                    "nll": dict(zip(self._names, nll)),
                    "guess": dict(zip(self._names, map(self._token, guesses))),
                    **own,
                }
