"""`eval-mlm` on several databases or checkpoints. Each evaluation has a folder of its own.

What is scored already is known from those folders alone, so a killed command loses nothing.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from toolz import isdistinct

from uniter.checkpoints.checksums import altered_file
from uniter.checkpoints.folder import LOCK, STATE, WEIGHTS
from uniter.checkpoints.locate import read_checkpoint
from uniter.config.commands import MlmOptions, MlmSeriesOptions
from uniter.distributed.base import Engine, SharedError
from uniter.evaluation.conditions import MEANINGS
from uniter.evaluation.followed_runs import RunState, Watch, is_run, weights_digest
from uniter.evaluation.inputs import data_digest
from uniter.evaluation.mlm import evaluate_mlm
from uniter.evaluation.mlm_tables import Scored, plots_of, tables_of
from uniter.evaluation.seeds import digest_of
from uniter.outputs import METRICS, REPORT, RESULTS, claim_folder, save_json
from uniter.paths import short_names
from uniter.reports.pages import write_page
from uniter.reports.results import say_tables, write_results
from uniter.terminal import say, warn
from uniter_data import InputError
from uniter_data.readers.word_lists import read_word_classes
from uniter_data.storage.json_files import read_json_map
from uniter_data.storage.locks import lock

_POLL_SECONDS = 2
_WAIT = "wait"


@dataclass
class _Evaluation:
    job: MlmOptions
    data: str
    step: int | None
    folder: str  # below the series' own
    settings: str  # a digest of all that decides the figures, but for the runs' weights
    weights: list[str]  # digests of the runs' checkpoints at that step, as far as they exist
    controls: str  # a digest of the history of the controls' runs

    @property
    def inputs(self) -> dict[str, Any]:
        controls = self.controls if self.job.blind_checkpoint else None
        return {"settings": self.settings, "weights": self.weights, "controls": controls}

    def stored(self) -> Scored | None:
        """The result of these very inputs. It may hold a control that has been pruned since."""
        with suppress(InputError, StopIteration, KeyError, TypeError):
            metrics = read_json_map(self.job.output_dir / METRICS)
            inputs = next(iter(metrics.values()))["inputs"]
            is_same = inputs["settings"] == self.settings and inputs["controls"] in (
                None,
                self.controls,
            )
            if is_same and set(self.weights) <= set(inputs["weights"]):
                return Scored(self.data, metrics, self.folder)
        return None


def evaluate_series(job: MlmSeriesOptions, engine: Engine) -> None:
    """Every rank calls this, and rank 0 decides what comes next and writes the results."""
    with engine.together():
        if len(job.img_db) not in (0, 1, len(job.txt_db)):
            raise InputError("Give --img_db one database, or one for each of --txt_db.")
        if len({path.resolve() for path in job.txt_db}) < len(job.txt_db):
            raise InputError("--txt_db names a database twice. Name each once.")
    if len(job.txt_db) == 1 and not (job.every_checkpoint or job.watch):
        return evaluate_mlm(job.single(0), engine)
    with _Series(job) as series:
        while (work := engine.on_main(series.next)) is not None:
            if not isinstance(work, _Evaluation):
                time.sleep(_POLL_SECONDS)  # on all ranks, as none may wait long for another
                continue
            try:
                evaluate_mlm(work.job, engine, work.inputs)
            except (InputError, OSError, SharedError):
                if not engine.on_main(lambda: series.has_lost(work)):
                    raise
            else:
                engine.on_main(lambda: series.add(work))
        engine.on_main(series.finish)


class _Series(ExitStack):
    def __init__(self, job: MlmSeriesOptions) -> None:
        super().__init__()
        self._job, self._over_steps = job, job.every_checkpoint or job.watch
        self._watch = Watch(job.watch_timeout) if job.watch else None
        self._models = [Path(name).expanduser() for name in job.checkpoint if self._over_steps]
        self._runs: dict[Path, RunState] = {}
        self._damaged: set[Path] = set()
        self._is_claimed, self._scored_now = False, 0

    def next(self) -> _Evaluation | str | None:
        """The next evaluation to make, or _WAIT, or None at the end."""
        self._data_digests  # noqa: B018 (bad data is refused before any wait)
        if self._watch and self._watch.awaits_start([p for p in self._models if not _is_fixed(p)]):
            return _WAIT
        for path in (path for path in self._models if not is_run(path)):
            raise InputError(f"{path} is no run's folder. Name one, to score every checkpoint.")
        controls = (Path(name).expanduser() for name in self._job.blind_checkpoint)
        followed = [*self._models, *(c for c in controls if self._over_steps and is_run(c))]
        if self._watch:
            self._watch.look(followed)
        self._runs = {path: RunState(path) for path in followed}
        for evaluation in self._evaluations(self._kept_steps()):
            if evaluation.stored() is None and self._is_readable(evaluation):
                self._claim()
                return evaluation
        return _WAIT if self._watch and self._watch.goes_on(list(self._runs.values())) else None

    def has_lost(self, evaluation: _Evaluation) -> bool:
        """Whether an evaluation failed because its run has pruned a checkpoint meanwhile."""
        for folder in (folder for folder in self._of_runs(evaluation) if not folder.exists()):
            warn(f"{folder} was pruned before it was scored. Set keep_every in the run to keep it.")
            return True
        return False

    def add(self, evaluation: _Evaluation) -> None:
        if (scored := evaluation.stored()) is not None:
            step = "" if evaluation.step is None else f"step {evaluation.step:,}  "
            losses = (f"{name} {figures['nll']:.4f}" for name, figures in scored.metrics.items())
            say(f"Scored {step}{evaluation.data}  nll: {', '.join(losses)}")
        self._scored_now += 1
        self._write(self._results())

    def finish(self) -> None:
        if not (results := self._results()):
            runs = " and ".join(map(str, self._models))
            raise InputError(f"There is no checkpoint at a step of {runs}. Train further first.")
        self._claim()
        wrote = self._write(results)
        say_tables({RESULTS: tables_of(results, is_single=False)[RESULTS]})
        earlier = len(results) - self._scored_now
        say(f"Evaluations: {self._scored_now:,} new, {earlier:,} from before.")
        say(wrote)

    def _claim(self) -> None:
        if not self._is_claimed:
            folder = self._job.output_dir
            claim_folder(folder, "eval-mlm")
            busy = f"Another eval-mlm is writing in {folder}. Stop it, or name another folder."
            self.callback(lock(folder / LOCK, busy).release)
            self._is_claimed = True

    def _kept_steps(self) -> Sequence[int | None]:
        """The steps at which every one of the models' runs has a checkpoint."""
        if not self._over_steps:
            return [None]
        return sorted(set.intersection(*(set(self._runs[p].checkpoints) for p in self._models)))

    def _evaluations(self, steps: Sequence[int | None]) -> Iterator[_Evaluation]:
        job = self._job
        for step in steps:
            models, controls = (self._at(step, n) for n in (job.checkpoint, job.blind_checkpoint))
            histories = {path: run.history(step or 0) for path, run in self._runs.items()}
            history, weights = [histories.pop(path, None) for path in self._models], []
            of_controls = digest_of(list(histories.values()))
            for name in (*models, *controls):
                with suppress(FileNotFoundError):  # it has just been pruned
                    weights += [] if name in self._fixed_weights else [weights_digest(Path(name))]
            for number, (data, digest) in enumerate(self._data_digests.items()):
                own = {"checkpoint": models, "blind_checkpoint": controls}
                folder = data if step is None else f"step_{step}/{data}"
                single = job.single(number, output_dir=job.output_dir / folder, **own)
                settings = digest_of([self._options, digest, history])
                yield _Evaluation(single, data, step, folder, settings, weights, of_controls)

    def _at(self, step: int | None, names: Sequence[str]) -> list[str]:
        """Each run's checkpoint at that step. If one of the runs has none, there are none."""
        runs = [self._runs.get(Path(name).expanduser()) for name in names]
        found = [run.checkpoints.get(step or 0) if run else n for run, n in zip(runs, names)]
        return list(map(str, found)) if all(found) else []

    def _of_runs(self, evaluation: _Evaluation) -> set[Path]:
        """Its checkpoints that belong to the followed runs."""
        names = (*evaluation.job.checkpoint, *evaluation.job.blind_checkpoint)
        return {Path(name) for name in names if name not in self._fixed_weights}

    def _is_readable(self, evaluation: _Evaluation) -> bool:
        folders = self._of_runs(evaluation)
        for folder in folders - self._damaged:
            with suppress(FileNotFoundError):  # `has_lost` will tell
                if (altered := altered_file(folder, STATE, [WEIGHTS])) and folder.exists():
                    warn(f"{folder} is passed over: {altered} does not match its checksum.")
                    self._damaged.add(folder)
        return not folders & self._damaged

    @cached_property
    def _data_digests(self) -> dict[str, str]:
        singles = map(self._job.single, range(len(self._job.txt_db)))
        digests = (data_digest(each.txt_db, each.img_db, each.region_options) for each in singles)
        names = [Path(os.path.abspath(path)).name for path in self._job.txt_db]
        return dict(zip(names if isdistinct(names) else short_names(self._job.txt_db), digests))

    @cached_property
    def _fixed_weights(self) -> dict[str, str]:
        """A digest for each model that is the same at every step."""
        names = (*self._job.checkpoint, *self._job.blind_checkpoint)
        return {
            n: read_checkpoint(n).digest() for n in names if Path(n).expanduser() not in self._runs
        }

    @cached_property
    def _options(self) -> list[Any]:
        job = self._job
        classes = job.word_classes and read_word_classes(job.word_classes)
        asked = [job.whole_words, job.group_by, classes, job.no_shuffled, job.precision]
        return [*asked, job.model_config, list(self._fixed_weights.values()), len(job.checkpoint)]

    def _results(self) -> list[Scored]:
        """All that is scored with these inputs, also of checkpoints that are pruned by now."""
        steps: Sequence[int | None] = [None]
        if self._over_steps:
            newest = min(max(self._runs[path].checkpoints, default=0) for path in self._models)
            names = (
                path.name.removeprefix("step_") for path in self._job.output_dir.glob("step_*")
            )
            steps = sorted(int(n) for n in names if n.isdecimal() and int(n) <= newest)
        found = filter(None, (evaluation.stored() for evaluation in self._evaluations(steps)))
        return sorted(found, key=lambda scored: list(self._data_digests).index(scored.data))

    def _write(self, results: Sequence[Scored]) -> str:
        job = self._job
        tables, plots = tables_of(results, is_single=False), plots_of(results, self._over_steps)
        conditions = {name for scored in results for name in scored.metrics}
        write_page(
            job.output_dir / REPORT,
            "series.html",
            title="Masked words across checkpoints and data",
            checkpoint=", ".join(job.checkpoint),
            tables=tables,
            plots=plots,
            meanings=[(name, meaning) for name, meaning in MEANINGS.items() if name in conditions],
            lacks_controls=bool(job.blind_checkpoint)
            and any("control" not in scored.metrics for scored in results),
        )
        listed = [
            {"data": s.data, "step": s.step, "folder": s.folder, "conditions": s.metrics}
            for s in results
        ]
        save_json(job.output_dir / METRICS, {"whole_words": job.whole_words, "evaluations": listed})
        return write_results(job.output_dir, "eval-mlm", tables, plots, METRICS, REPORT)


def _is_fixed(path: Path) -> bool:
    """Whether it is a model's file or folder, in which no run will ever begin."""
    return path.is_file() or (path / WEIGHTS).is_file()
