"""`eval-mlm`: score every token under each condition, and write the results."""

from contextlib import ExitStack, closing
from typing import Any

from uniter.engines.base import Engine
from uniter.evaluation.conditions import MlmJob, open_conditions
from uniter.evaluation.inputs import prepare_output_dir
from uniter.evaluation.results import MlmResults
from uniter.evaluation.token_scores import score_chunks
from uniter.evaluation.totals import metrics_table
from uniter.execution.device import choose_compute
from uniter.execution.loader import worker_count
from uniter.terminal import say, say_table


def evaluate_mlm(job: MlmJob, engine: Engine | None = None) -> dict[str, dict[str, Any]]:
    """Every rank calls this, and gets what metrics.json holds."""
    engine = engine or Engine()
    with ExitStack() as stack:
        with engine.together():
            compute = choose_compute(engine, job.precision)
            conditions, notes = open_conditions(job)
            for condition in conditions:
                condition.model.to(compute.device)
        with engine.together():
            if engine.is_main:
                prepare_output_dir(job.output_dir)
                results = stack.enter_context(MlmResults(job, conditions, notes))
        workers = worker_count(job.n_workers, engine, compute)
        chunks = score_chunks(conditions, job.batch_size, engine, compute, workers, "evaluating")
        for chunk in stack.enter_context(closing(chunks)):
            engine.on_main(lambda: results.add(chunk))  # noqa: B023
        metrics = engine.on_main(lambda: results.finish())
    if engine.is_main:
        say_table(*metrics_table(metrics))
        for note in notes:
            say(note)
        say(f"Wrote metrics.json, tokens.jsonl and report.html in {job.output_dir}.")
    return metrics
